// What the simulated GPU offers to kernels and to the twins of their PTX helpers.
// No header in this folder includes a system header: that is what keeps compiles quick.
#pragma once

struct lr_cpu_index {
  unsigned x, y, z;
};

// Where the running thread is. `thread` counts through the block, x fastest.
struct lr_cpu_place {
  int thread, block_threads, rank, cluster_blocks;
  unsigned char* shared;
  long shared_bytes;
};

// What a tensor map argument holds here. Dimensions run from the innermost outwards; `strides[i]` is the
// stride in bytes of dimension i + 1.
struct alignas(64) lr_tensor_map {
  unsigned char* base;
  long long shape[5], strides[4];
  int box[5];
  unsigned char element_strides[5], rank, element_bytes, swizzle_bytes;
  short edges[3][2];
  bool is_im2col;
};

// Fresh memory is filled with this byte, which makes a NaN of every float type.
constexpr int lr_cpu_poison = 0xff;

// Gets the record of each thread in a meeting, by its position in the warp or group; null for absent lanes.
using lr_cpu_action = void (*)(void* const* records);

extern "C" {
extern lr_cpu_index threadIdx, blockIdx, blockDim, gridDim;
extern lr_cpu_place lr_cpu_here;

// Ends the call with an error that names the kernel, the block and the thread.
[[noreturn]] void lr_cpu_fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Waits for the lanes of `mask`. The last to come runs `action`, if any, once for all of them.
void lr_cpu_meet_warp(unsigned mask, const char* what, void* record, lr_cpu_action action);
// The same for the aligned group of `count` consecutive threads that the caller is in.
void lr_cpu_meet_threads(int count, const char* what, void* record, lr_cpu_action action);

void lr_cpu_sync_block(int line);
// Counts the caller at barrier `id` (0 to 15), which opens once `count` threads have come.
void lr_cpu_named_barrier(int id, int count, bool wait);
void lr_cpu_cluster_arrive();
void lr_cpu_cluster_wait();

// Lets others run until `done(context)` holds. It is a deadlock if nothing else can happen.
void lr_cpu_spin(const char* what, bool (*done)(const void*), const void* context);

// Asynchronous work of the calling thread, which happens as late as it may. `queue` is any address that
// names a kind of work. `lr_cpu_complete` runs all committed groups but the newest `pending`.
void lr_cpu_enqueue(const void* queue, void (*run)(const void*), const void* data, int bytes);
void lr_cpu_commit(const void* queue);
void lr_cpu_complete(const void* queue, int pending);

// `bytes` of memory for each `key` and each block of the cluster, zeroed before the cluster starts.
void* lr_cpu_block_memory(const void* key, int bytes, int rank);
unsigned char* lr_cpu_shared_of(int rank);
}

template <class Condition>
void lr_cpu_wait_until(const char* what, const Condition& done) {
  if (!done()) lr_cpu_spin(what, [](const void* f) -> bool { return (*(const Condition*)f)(); }, &done);
}

// `work` is copied byte for byte, so it must capture by value.
template <class Work>
void lr_cpu_defer(const void* queue, const Work& work) {
  lr_cpu_enqueue(queue, [](const void* f) { (*(const Work*)f)(); }, &work, sizeof work);
}

template <class State>
State& lr_cpu_block_state(int rank = lr_cpu_here.rank) {
  static char key;
  return *(State*)lr_cpu_block_memory(&key, sizeof(State), rank);
}

// The offset of `bytes` bytes at `address` in this block's shared memory, where they must lie.
inline long lr_cpu_shared_offset(const void* address, long bytes, const char* what) {
  long offset = (const unsigned char*)address - lr_cpu_here.shared;
  if (offset < 0 || offset + bytes > lr_cpu_here.shared_bytes)
    lr_cpu_fail("%s is out of bounds of the %ld bytes of shared memory", what, lr_cpu_here.shared_bytes);
  return offset;
}

inline void lr_check_aligned(const void* address, int bytes) {
  if (int past = (unsigned long)address % bytes)
    lr_cpu_fail("misaligned access: %d bytes at an address %d past a multiple of %d", bytes, past, bytes);
}
