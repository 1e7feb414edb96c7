// The simulated GPU. It is a process of its own, so that a faulty kernel cannot harm the caller.
//
// It serves calls from its standard input, in the form that ../process.py writes. A fault is described on
// the standard error, and ends the process.
#include <dlfcn.h>
#include <signal.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "hooks.h"

static char kernel_name[1024];
static pid_t caller;

static void print_place() {
  if (*kernel_name) fprintf(stderr, "kernel %s", kernel_name);
  if (scheduler.current)
    fprintf(stderr, ", block (%u, %u, %u), thread (%u, %u, %u)", blockIdx.x, blockIdx.y, blockIdx.z,
            threadIdx.x, threadIdx.y, threadIdx.z);
  if (*kernel_name) fputs(": ", stderr);
}

void lr_cpu_fail(const char* format, ...) {
  print_place();
  va_list args;
  va_start(args, format);
  vfprintf(stderr, format, args);
  _exit(1);
}

#ifdef LR_SANITIZE
extern "C" void __asan_on_error() { print_place(); }
extern "C" const char* __asan_default_options() {
  return "detect_leaks=0:detect_stack_use_after_return=0:print_legend=0";
}
#endif

static void on_signal(int number, siginfo_t* info, void*) {
  if (number == SIGALRM) {  // A kernel that never ends must not outlive its caller.
    if (getppid() != caller) _exit(1);
    alarm(1);
  } else if (number == SIGFPE) {
    lr_cpu_fail("an integer division by zero, or one that overflows");
  } else if (number == SIGILL) {
    lr_cpu_fail("an illegal instruction");
  } else {
    Allocation::report_fault((const unsigned char*)info->si_addr);
  }
}

static void handle_signals() {
  static char memory[1 << 17];
  stack_t stack = {};
  stack.ss_sp = memory;
  stack.ss_size = sizeof memory;
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGALRM}) sigaction(number, &action, nullptr);
  signal(SIGINT, SIG_IGN);  // The caller decides what Ctrl-C stops.
  caller = getppid();
  alarm(1);
}

static void read_bytes(void* to, long bytes) {
  if (long(fread(to, 1, bytes, stdin)) != bytes) _exit(0);
}

static long read_number() {
  int64_t number;
  read_bytes(&number, sizeof number);
  return number;
}

static std::vector<char> read_text() {
  std::vector<char> text(read_number() + 1);
  read_bytes(text.data(), text.size() - 1);
  return text;
}

static lr_cpu_index read_index() {
  return {unsigned(read_number()), unsigned(read_number()), unsigned(read_number())};
}

static void serve_launch(void* library, const std::vector<Allocation*>& buffers, bool reverse) {
  snprintf(kernel_name, sizeof kernel_name, "%s", read_text().data());
  Launch launch;
  launch.kernel = (decltype(launch.kernel))dlsym(library, read_text().data());
  if (!launch.kernel) lr_cpu_fail("%s", dlerror());
  launch.grid = read_index();
  launch.block = read_index();
  launch.shared_bytes = read_number();
  launch.cluster = read_number();
  launch.reverse = reverse;
  std::vector<lr_tensor_map> storage(read_number());  // the largest and most aligned kind of argument
  for (lr_tensor_map& argument : storage) {
    long buffer = read_number(), bytes = read_number();
    read_bytes(&argument, bytes);
    if (buffer >= 0) argument.base = buffers[buffer]->data;
    launch.args.push_back(&argument);
    launch.sizes.push_back(bytes);
  }
  scheduler.run(launch);
  *kernel_name = 0;
}

static void serve_call(FILE* replies) {
  void* library = dlopen(read_text().data(), RTLD_NOW);
  if (!library) lr_cpu_fail("%s", dlerror());
  bool reverse = read_number();
  std::vector<Allocation*> buffers(read_number()), results;
  for (Allocation*& buffer : buffers) {
    std::vector<char> name = read_text();
    long bytes = read_number(), align = read_number(), offset = read_number();
    bool is_given = read_number(), is_result = read_number();
    buffer = new Allocation(name.data(), bytes, align, offset);
    if (is_given) read_bytes(buffer->data, bytes);
    if (is_result) results.push_back(buffer);
    else if (is_given) buffer->make_read_only();
  }
  for (long launches = read_number(); launches > 0; --launches) serve_launch(library, buffers, reverse);
  fputc('+', replies);
  for (Allocation* result : results) fwrite(result->data, 1, result->bytes, replies);
  fflush(replies);
  Allocation::release(nullptr);
}

int main() {
  handle_signals();
  FILE* replies = fdopen(dup(STDOUT_FILENO), "w");
  dup2(STDERR_FILENO, STDOUT_FILENO);  // Nothing that is printed may get among the replies.
  for (;;) serve_call(replies);
}
