// Stacks that can be left and resumed.
#pragma once
#include <sys/mman.h>

#include <cstdint>

#include "lr_hooks.h"

// A thread on the GPU may have 512 KB of local memory. Pages are taken only when they are touched.
constexpr long STACK_BYTES = 768 << 10, STACK_GUARD_BYTES = 1 << 16;

inline char* new_stack() {
  int flags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE;
  void* start = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) lr_cpu_fail("out of memory for the stacks of threads");
  mprotect(start, STACK_GUARD_BYTES, PROT_NONE);
  return (char*)start;
}

#if defined(__x86_64__) && defined(__ELF__) && !defined(LR_UCONTEXT)

// swapcontext makes a system call each time; this only swaps the registers that a callee must keep.
extern "C" void swap_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
swap_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

struct Fiber {
  void* top = nullptr;

  void prepare(void (*entry)()) {
    // Stacks start at different offsets in a page, or they would all compete for the same cache sets.
    static int made = 0;
    void** end = (void**)(new_stack() + STACK_BYTES - made++ % 64 * 320);
    end[-2] = (void*)entry;
    top = end - 8;
  }

  void switch_to(Fiber& next) { swap_stacks(&top, next.top); }
};

#else
#include <ucontext.h>

struct Fiber {
  ucontext_t context;

  void prepare(void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = new_stack() + STACK_GUARD_BYTES;
    context.uc_stack.ss_size = STACK_BYTES - STACK_GUARD_BYTES;
    makecontext(&context, entry, 0);
  }

  void switch_to(Fiber& next) { swapcontext(&context, &next.context); }
};

#endif
