// Runs the threads of one cluster at a time, one thread at a time.
//
// The first thread that can run always does, and goes on until it must wait. So a thread, a warp or a block
// gets as far ahead of the others as its barriers allow, and a missing barrier changes the result. A thread
// that never waits leaves its fiber to the next one.
#pragma once
#include <vector>

#include "fiber.h"
#include "memory.h"

struct Launch {
  void (*kernel)(void* const* args, const long* sizes);
  std::vector<void*> args;
  std::vector<long> sizes;
  lr_cpu_index grid, block;
  long shared_bytes;
  int cluster;
  bool reverse;
};

// Asynchronous work of one kind, oldest first. Each item is followed by its data.
struct Queue {
  struct alignas(16) Item {
    void (*run)(const void*);  // null at the end of a group
    int data_items;
  };
  const void* name;
  std::vector<Item> items;
  int groups = 0;
};

struct Thread {
  lr_cpu_index index;
  int number, rank, turn;
  Fiber* fiber = nullptr;
  const char* waits_for = nullptr;
  Thread* next_waiting = nullptr;
  void* record = nullptr;
  bool (*spin_done)(const void*) = nullptr;
  const void* spin_context = nullptr;
  int cluster_arrivals = 0, cluster_waits = 0;
  std::vector<Queue> queues;
};

// Threads that wait for one another. All must come with the same `key`.
struct Meeting {
  long key = 0;
  int arrived = 0;
  lr_cpu_action action = nullptr;
  Thread* waiting = nullptr;
};

struct Block {
  struct State {
    const void* key;
    std::vector<Queue::Item> memory;
  };
  Allocation* shared;
  int started = 0, finished = 0;
  Meeting barrier, named_barriers[16];
  std::vector<Meeting> meetings[32];  // by the warp of their first thread
  std::vector<State> states;
};

struct Scheduler {
  const Launch* launch = nullptr;
  std::vector<Thread> threads;  // in the order in which they get their turns
  std::vector<Block> blocks;
  Thread* current = nullptr;
  Meeting cluster_barrier;
  int cluster_phase = 0;

  void run(const Launch& next);
  void wait(const char* what);
  void wait_at(Meeting& meeting, const char* what);
  void open(Meeting& meeting);
  void spin(const char* what, bool (*done)(const void*), const void* context);
  Block& block() { return blocks[current->rank]; }

 private:
  std::vector<uint64_t> ready;  // a bit for each turn
  size_t first_ready_word = 0;
  std::vector<Thread*> spinning;
  std::vector<Fiber*> idle;
  Fiber home, *running = &home;
  unsigned first_block = 0;

  void run_cluster();
  void run_thread();
  void make_ready(const Thread& thread);
  Thread* take_ready();
  void enter(Thread* thread);
  void resume(Thread* thread);
  [[noreturn]] static void serve();
};

inline Scheduler scheduler;

inline void Scheduler::run(const Launch& next) {
  launch = &next;
  gridDim = next.grid;
  blockDim = next.block;
  int size = blockDim.x * blockDim.y * blockDim.z, count = size * next.cluster;
  lr_cpu_here = {0, size, 0, next.cluster, nullptr, next.shared_bytes};
  Allocation* arguments = Allocation::newest;
  blocks.assign(next.cluster, {});
  for (Block& block : blocks) block.shared = new Allocation("shared memory", next.shared_bytes, 1024, 0);
  threads.assign(count, {});
  for (int turn = 0; turn < count; ++turn) {
    Thread& thread = threads[turn];
    unsigned position = next.reverse ? count - 1 - turn : turn, number = position % size;
    thread.index = {number % blockDim.x, number / blockDim.x % blockDim.y, number / blockDim.x / blockDim.y};
    thread.number = number;
    thread.rank = position / size;
    thread.turn = turn;
  }
  ready.assign((count + 63) / 64, 0);

  long across = gridDim.x / next.cluster, clusters = across * gridDim.y * gridDim.z;
  for (long i = 0; i < clusters; ++i) {
    long position = next.reverse ? clusters - 1 - i : i;
    first_block = position % across * next.cluster;
    blockIdx.y = position / across % gridDim.y;
    blockIdx.z = position / across / gridDim.y;
    run_cluster();
  }
  Allocation::check_bands();
  Allocation::release(arguments);
}

inline void Scheduler::run_cluster() {
  cluster_barrier = {};
  cluster_phase = 0;
  for (Block& block : blocks) {
    block.started = block.finished = 0;
    for (Meeting& barrier : block.named_barriers) barrier = {};
    block.states.clear();
  }
  for (const Thread& thread : threads) make_ready(thread);
  resume(take_ready());
  for (Thread& thread : threads) {
    if (!thread.fiber) continue;
    enter(&thread);
    int exited = block().finished;
    lr_cpu_fail("deadlock: this thread waits for ever at %s, which not all threads reach (%d of the "
                "block's %d have exited)", thread.waits_for, exited, lr_cpu_here.block_threads);
  }
  for (Block& block : blocks)
    if (blocks.size() > 1 && !is_poison(block.shared->data, block.shared->bytes))
      lr_cpu_fail("a write to the shared memory of a block that has exited");
}

// Shared memory is poison outside its block's lifetime, so a peer that comes too early or too late shows.
inline void Scheduler::run_thread() {
  Thread& thread = *current;
  Block& home_block = block();
  Allocation& shared = *home_block.shared;
  if (home_block.started++ == 0 && blocks.size() > 1 && !is_poison(shared.data, shared.bytes))
    lr_cpu_fail("a write to the shared memory of a block that has not started or has exited");
  thread.fiber = running;
  launch->kernel(launch->args.data(), launch->sizes.data());
  thread.fiber = nullptr;
  thread.cluster_arrivals = thread.cluster_waits = 0;
  thread.queues.clear();
  if (++home_block.finished == lr_cpu_here.block_threads) memset(shared.data, lr_cpu_poison, shared.bytes);
}

inline void Scheduler::serve() {
  for (Scheduler& self = scheduler;;) {
    self.run_thread();
    self.idle.push_back(self.running);
    self.resume(self.take_ready());
  }
}

inline void Scheduler::make_ready(const Thread& thread) {
  size_t word = thread.turn / 64;
  ready[word] |= uint64_t(1) << thread.turn % 64;
  if (word < first_ready_word) first_ready_word = word;
}

inline Thread* Scheduler::take_ready() {
  for (; first_ready_word < ready.size(); ++first_ready_word) {
    if (uint64_t& word = ready[first_ready_word]) {
      int bit = __builtin_ctzll(word);
      word &= word - 1;
      return &threads[first_ready_word * 64 + bit];
    }
  }
  first_ready_word = 0;
  // Polling may itself complete asynchronous work that an earlier spinner waits for, hence two rounds.
  for (int round = 0; round < 2; ++round) {
    size_t still = 0, before = spinning.size();
    for (Thread* thread : spinning) {
      enter(thread);
      if (thread->spin_done(thread->spin_context)) make_ready(*thread);
      else spinning[still++] = thread;
    }
    spinning.resize(still);
    if (still < before) return take_ready();
  }
  return nullptr;
}

inline void Scheduler::enter(Thread* thread) {
  current = thread;
  if (!thread) return;
  threadIdx = thread->index;
  blockIdx.x = first_block + thread->rank;
  lr_cpu_here.thread = thread->number;
  lr_cpu_here.rank = thread->rank;
  lr_cpu_here.shared = block().shared->data;
}

// Goes on with `thread`, or with the code that started the cluster if there is none.
inline void Scheduler::resume(Thread* thread) {
  enter(thread);
  Fiber *from = running, *to = thread ? thread->fiber : &home;
  if (!to && idle.empty()) {
    to = new Fiber;
    to->prepare(serve);
  } else if (!to) {
    to = idle.back();
    idle.pop_back();
  }
  running = to;
  if (to != from) from->switch_to(*to);
}

inline void Scheduler::wait(const char* what) {
  current->waits_for = what;
  resume(take_ready());
}

inline void Scheduler::wait_at(Meeting& meeting, const char* what) {
  current->next_waiting = meeting.waiting;
  meeting.waiting = current;
  wait(what);
}

// Releases those who wait. The caller, who came last, queues up behind any that have an earlier turn.
inline void Scheduler::open(Meeting& meeting) {
  for (Thread* thread = meeting.waiting; thread; thread = thread->next_waiting) make_ready(*thread);
  meeting = {};
  make_ready(*current);
  wait("its turn");
}

inline void Scheduler::spin(const char* what, bool (*done)(const void*), const void* context) {
  current->spin_done = done;
  current->spin_context = context;
  do {
    spinning.push_back(current);
    wait(what);
  } while (!done(context));
}
