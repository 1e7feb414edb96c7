// Bulk tensor copies and mbarriers. A box holds poison until somebody waits for its barrier.
#pragma once
#include "lr_swizzle.h"
#include "shared_memory.h"

struct lr_cpu_mbarrier {
  unsigned phase : 2, arrivals : 15, missing : 15;
  int bytes;

  void count(int arrived, int announced) {
    if (arrived > int(missing)) lr_cpu_fail("more threads arrive at an mbarrier than it expects");
    missing -= arrived, bytes += announced;
    if (!missing && !bytes) ++phase, missing = arrivals;
  }
};

typedef lr_tensor_map lr_cpu_loose_map __attribute__((aligned(8)));

struct lr_cpu_box {
  const lr_cpu_mbarrier* barrier;
  unsigned phase;
  // A copy, since the thread that started the box may have ended by the time that it lands.
  lr_cpu_loose_map map;
  long offset;
  int corner[8];  // In im2col mode, the tap's offsets follow.

  int extent(int axis) const {
    return (map.box[axis] + map.element_strides[axis] - 1) / map.element_strides[axis];
  }

  long bytes() const {
    long total = map.element_bytes;
    if (map.is_im2col) return total * map.box[0] * map.box[1];
    for (int axis = 0; axis < map.rank; ++axis) total *= extent(axis);
    return total;
  }

  // Whether `at` lies in the bounding box along `axis`, which is a side of the image.
  bool holds(int axis, long at) const {
    return map.edges[axis - 1][0] <= at && at < map.shape[axis] + map.edges[axis - 1][1];
  }

  void land_pixels() const {
    const int size = map.element_bytes, last = map.rank - 1;
    long at[5];
    for (int axis = 1; axis <= last; ++axis) at[axis] = corner[axis];
    for (long pixel = 0; pixel < map.box[1]; ++pixel) {
      long from = 0;
      bool inside = true;
      for (int axis = 1; axis <= last; ++axis) {
        const long tap = at[axis] + (axis < last ? corner[last + axis] : 0);
        inside &= 0 <= tap && tap < map.shape[axis];
        from += tap * map.strides[axis - 1];
      }
      for (long i = 0, channel = corner[0]; i < map.box[0]; ++i, ++channel) {
        const long place = offset + (pixel * map.box[0] + i) * size;
        void* to = lr_cpu_here.shared + lr_cpu_swizzle(place, map.swizzle_bytes);
        const bool exists = inside && 0 <= channel && channel < map.shape[0];
        exists ? memcpy(to, map.base + from + channel * size, size) : memset(to, 0, size);
      }
      for (int axis = 1; at[axis] += map.element_strides[axis], axis < last && !holds(axis, at[axis]); ++axis)
        at[axis] = map.edges[axis - 1][0];
    }
  }

  void land() const {
    if (map.is_im2col) return land_pixels();
    each([](void* tile, void* tensor, int size) { tensor ? memcpy(tile, tensor, size) : memset(tile, 0, size); });
  }

  // Calls `move` with both places of each element. That in the tensor is null if it lies outside.
  void each(void (*move)(void* tile, void* tensor, int size)) const {
    const int size = map.element_bytes;
    for (long element = 0, count = bytes() / size; element < count; ++element) {
      long rest = element, from = 0;
      bool inside = true;
      for (int axis = 0; axis < map.rank; rest /= extent(axis++)) {
        long at = corner[axis] + rest % extent(axis) * map.element_strides[axis];
        inside &= 0 <= at && at < map.shape[axis];
        from += at * (axis ? map.strides[axis - 1] : size);
      }
      void* to = lr_cpu_here.shared + lr_cpu_swizzle(offset + element * size, map.swizzle_bytes);
      move(to, inside ? map.base + from : nullptr, size);
    }
  }
};

struct lr_cpu_boxes {
  static constexpr int CAPACITY = 256;
  int count;
  lr_cpu_box in_flight[CAPACITY];
};

inline bool lr_elect() { return lr_cpu_here.thread % 32 == 0; }
inline void lr_prefetch_map(const lr_tensor_map&) {}

inline void lr_mbarrier_init(void* barrier, int arrivals) {
  lr_cpu_shared_offset(barrier, 8, "an mbarrier");
  lr_check_aligned(barrier, 8);
  *(lr_cpu_mbarrier*)barrier = {0, unsigned(arrivals), unsigned(arrivals), 0};
}

inline void lr_fence_barriers() {}
inline void lr_mbarrier_arrive(void* barrier) { ((lr_cpu_mbarrier*)barrier)->count(1, 0); }
inline void lr_mbarrier_arrive_at(void* barrier, int rank) { lr_mbarrier_arrive(lr_peer(barrier, rank)); }
inline void lr_mbarrier_expect(void* barrier, int bytes) { ((lr_cpu_mbarrier*)barrier)->count(1, bytes); }

template <class T>
void lr_push_async(T* shared, int rank, T value, void* barrier) {
  *lr_peer(shared, rank) = value;
  lr_peer((lr_cpu_mbarrier*)barrier, rank)->count(0, -int(sizeof(T)));
}

inline void lr_mbarrier_wait(const void* address, int parity) {
  auto barrier = (const lr_cpu_mbarrier*)address;
  lr_cpu_wait_until("an mbarrier", [=] { return int(barrier->phase % 2) != parity; });
  lr_cpu_boxes& boxes = lr_cpu_block_state<lr_cpu_boxes>();
  int kept = 0;
  for (int i = 0; i < boxes.count; ++i) {
    const lr_cpu_box& box = boxes.in_flight[i];
    if (box.barrier == barrier && box.phase != barrier->phase) box.land();
    else boxes.in_flight[kept++] = box;
  }
  boxes.count = kept;
}

template <class... Coordinates>
lr_cpu_box lr_cpu_checked_box(const void* shared, const lr_tensor_map& map, Coordinates... corner) {
  lr_cpu_box box{nullptr, 0, map, 0, {int(corner)...}};
  if (sizeof...(corner) != (map.is_im2col ? 2 * map.rank - 2 : map.rank))
    lr_cpu_fail("a bulk copy and its tensor map differ in rank");
  for (int axis = 1; map.is_im2col && axis < map.rank - 1; ++axis)
    if (!box.holds(axis, box.corner[axis])) lr_cpu_fail("a run of pixels starts outside its bounding box");
  if (box.corner[0] * map.element_bytes % 16) lr_cpu_fail("a bulk copy starts at a misaligned element");
  box.offset = lr_cpu_shared_offset(shared, box.bytes(), "a bulk copy");
  lr_check_aligned(shared, 128);
  return box;
}

template <int BLOCKS = 1, class... Coordinates>
void lr_copy_box(void* address, void* shared, const lr_tensor_map& map, Coordinates... corner) {
  lr_cpu_box box = lr_cpu_checked_box(shared, map, corner...);
  for (int i = 0; i < BLOCKS; ++i) {
    const int rank = BLOCKS > 1 ? i : lr_cpu_here.rank;
    auto barrier = (lr_cpu_mbarrier*)lr_peer(address, rank);
    box.barrier = barrier, box.phase = barrier->phase;
    memset(lr_peer(shared, rank), lr_cpu_poison, box.bytes());
    lr_cpu_boxes& boxes = lr_cpu_block_state<lr_cpu_boxes>(rank);
    if (boxes.count == boxes.CAPACITY) lr_cpu_fail("too many bulk copies that nobody waits for");
    boxes.in_flight[boxes.count++] = box;
    barrier->count(0, -box.bytes());
  }
}

inline char lr_cpu_stores;

// The tile is read only when the store is waited for.
template <class... Coordinates>
void lr_store_box(const void* shared, const lr_tensor_map& map, Coordinates... corner) {
  if (((corner < 0) || ...)) lr_cpu_fail("a bulk store starts before its tensor");
  lr_cpu_defer(&lr_cpu_stores, [box = lr_cpu_checked_box(shared, map, corner...)] {
    box.each([](void* tile, void* tensor, int size) { tensor && memcpy(tensor, tile, size); });
  });
}

inline void lr_commit_stores() { lr_cpu_commit(&lr_cpu_stores); }
template <int PENDING_GROUPS> void lr_wait_stores() { lr_cpu_complete(&lr_cpu_stores, PENDING_GROUPS); }
inline void lr_keep_order() {}

template <class... Coordinates>
void lr_copy_box_im2col(void* address, void* shared, const lr_tensor_map& map, Coordinates... corner) {
  if (!map.is_im2col) lr_cpu_fail("a run of pixels needs a tensor map in im2col mode");
  lr_copy_box(address, shared, map, corner...);
}

inline void lr_sync_team(int number, int threads) { lr_cpu_named_barrier(number, threads, true); }
