// The barriers, meetings and queues that lr_hooks.h declares.
#pragma once
#include "threads.h"

lr_cpu_index threadIdx, blockIdx, blockDim, gridDim;
lr_cpu_place lr_cpu_here;

// Counts the caller in, and says whether it is the last of `count`.
static bool arrive(Meeting& meeting, long key, int count, const char* mismatch) {
  if (meeting.arrived && meeting.key != key) lr_cpu_fail(mismatch, int(meeting.key), int(key));
  meeting.key = key;
  return ++meeting.arrived == count;
}

void lr_cpu_sync_block(int line) {
  Meeting& barrier = scheduler.block().barrier;
  const char* mismatch = "divergent barrier: threads wait at the __syncthreads of line %d and of line %d";
  if (arrive(barrier, line, lr_cpu_here.block_threads, mismatch)) scheduler.open(barrier);
  else scheduler.wait_at(barrier, "a __syncthreads barrier");
}

void lr_cpu_named_barrier(int id, int count, bool wait) {
  if (id < 0 || id > 15 || count % 32) lr_cpu_fail("there is no barrier %d for %d threads", id, count);
  Meeting& barrier = scheduler.block().named_barriers[id];
  const char* mismatch = "one named barrier expects both %d and %d threads";
  if (arrive(barrier, count, count, mismatch)) scheduler.open(barrier);
  else if (wait) scheduler.wait_at(barrier, "a named barrier");
}

// A meeting of `count` threads among the `span` from number `first` on. `key` tells it from others there.
static void meet(int first, int span, int count, long key, const char* what, void* record,
                 lr_cpu_action action) {
  std::vector<Meeting>& meetings = scheduler.block().meetings[first / 32];
  Meeting *meeting = nullptr, *unused = nullptr;
  for (Meeting& other : meetings) {
    if (!other.arrived) unused = &other;
    else if (other.key == key) meeting = &other;
  }
  if (!meeting) meeting = unused ? unused : &meetings.emplace_back();
  if (meeting->arrived && meeting->action != action)
    lr_cpu_fail("divergent threads: %s meets a different operation, %s", what, meeting->waiting->waits_for);
  meeting->key = key;
  meeting->action = action;
  scheduler.current->record = record;
  if (++meeting->arrived < count) return scheduler.wait_at(*meeting, what);
  if (action) {
    static void* records[1024];
    memset(records, 0, span * sizeof *records);
    records[lr_cpu_here.thread - first] = record;
    for (Thread* other = meeting->waiting; other; other = other->next_waiting)
      records[other->number - first] = other->record;
    action(records);
  }
  scheduler.open(*meeting);
}

void lr_cpu_meet_warp(unsigned mask, const char* what, void* record, lr_cpu_action action) {
  int lane = lr_cpu_here.thread % 32, first = lr_cpu_here.thread - lane;
  if (!(mask >> lane & 1)) lr_cpu_fail("the mask %#x of %s leaves out the calling lane", mask, what);
  if (int lanes = lr_cpu_here.block_threads - first; lanes < 32) mask &= (1u << lanes) - 1;
  meet(first, 32, mask == ~0u ? 32 : __builtin_popcount(mask), mask, what, record, action);
}

void lr_cpu_meet_threads(int count, const char* what, void* record, lr_cpu_action action) {
  int first = lr_cpu_here.thread / count * count;
  meet(first, count, count, -(first * 2048L + count), what, record, action);
}

void lr_cpu_cluster_arrive() {
  Thread& thread = *scheduler.current;
  if (thread.cluster_arrivals++ != thread.cluster_waits)
    lr_cpu_fail("a second arrival at the cluster barrier with no wait in between");
  if (++scheduler.cluster_barrier.arrived == int(scheduler.threads.size())) {
    ++scheduler.cluster_phase;
    scheduler.open(scheduler.cluster_barrier);
  }
}

void lr_cpu_cluster_wait() {
  Thread& thread = *scheduler.current;
  if (++thread.cluster_waits != thread.cluster_arrivals)
    lr_cpu_fail("a wait at the cluster barrier with no arrival before it");
  if (scheduler.cluster_phase < thread.cluster_waits)
    scheduler.wait_at(scheduler.cluster_barrier, "the cluster barrier");
}

void lr_cpu_spin(const char* what, bool (*done)(const void*), const void* context) {
  scheduler.spin(what, done, context);
}

static int items_for(int bytes) { return (bytes + sizeof(Queue::Item) - 1) / sizeof(Queue::Item); }

static Queue& queue_named(const void* name) {
  std::vector<Queue>& queues = scheduler.current->queues;
  for (Queue& queue : queues)
    if (queue.name == name) return queue;
  return queues.emplace_back(Queue{name});
}

void lr_cpu_enqueue(const void* queue, void (*run)(const void*), const void* data, int bytes) {
  std::vector<Queue::Item>& items = queue_named(queue).items;
  size_t at = items.size();
  items.resize(at + 1 + items_for(bytes));
  items[at] = {run, items_for(bytes)};
  memcpy(items.data() + at + 1, data, bytes);
}

void lr_cpu_commit(const void* name) {
  Queue& queue = queue_named(name);
  queue.items.push_back({nullptr, 0});
  ++queue.groups;
}

void lr_cpu_complete(const void* name, int pending) {
  Queue& queue = queue_named(name);
  auto item = queue.items.begin();
  for (; queue.groups > pending; item += 1 + item->data_items) {
    if (item->run) item->run(&*item + 1);
    else --queue.groups;
  }
  queue.items.erase(queue.items.begin(), item);
}

static Block& block_of(int rank) {
  if (rank < 0 || rank >= lr_cpu_here.cluster_blocks)
    lr_cpu_fail("there is no rank %d in a cluster of %d", rank, lr_cpu_here.cluster_blocks);
  return scheduler.blocks[rank];
}

void* lr_cpu_block_memory(const void* key, int bytes, int rank) {
  std::vector<Block::State>& states = block_of(rank).states;
  for (Block::State& state : states)
    if (state.key == key) return state.memory.data();
  return states.emplace_back(Block::State{key, std::vector<Queue::Item>(items_for(bytes))}).memory.data();
}

unsigned char* lr_cpu_shared_of(int rank) { return block_of(rank).shared->data; }
