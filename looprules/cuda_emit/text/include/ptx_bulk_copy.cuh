// Bulk tensor copies, and the barriers in shared memory that count them (sm_90 and later).

struct alignas(64) lr_tensor_map {
  unsigned long long opaque[16];
};

__device__ __forceinline__ void lr_prefetch_map(const lr_tensor_map& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// True in one lane of a whole warp.
__device__ __forceinline__ bool lr_elect() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// A barrier ends a phase once it has seen `arrivals` arrivals and all the bytes that they announced.
__device__ __forceinline__ void lr_mbarrier_init(void* barrier, int arrivals) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
}

// Shows the cluster the barriers that this thread has set up.
__device__ __forceinline__ void lr_fence_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

__device__ __forceinline__ void lr_mbarrier_arrive(void* barrier) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at) : "memory");
}

// Arrives at the same barrier of another block of the cluster.
__device__ __forceinline__ void lr_mbarrier_arrive_at(void* barrier, int rank) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; "
               "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(at), "r"(rank) : "memory");
}

// Arrives, and announces `bytes` of bulk copies.
__device__ __forceinline__ void lr_mbarrier_expect(void* barrier, int bytes) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
}

// Stores 4 or 8 bytes to the shared memory of a block of the cluster, where `barrier` counts them.
template <class T> __device__ __forceinline__ void lr_push_async(T* shared, int rank, T value, void* barrier) {
  unsigned to = __cvta_generic_to_shared(shared), at = __cvta_generic_to_shared(barrier);
  asm("mapa.shared::cluster.u32 %0, %0, %2; mapa.shared::cluster.u32 %1, %1, %2;" : "+r"(to), "+r"(at) : "r"(rank));
  unsigned words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < int(sizeof(T)) / 4; ++i)
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 ::"r"(to + 4 * i), "r"(words[i]), "r"(at) : "memory");
}

// Waits for the end of the phase of that parity. The phase before the first counts as ended.
__device__ __forceinline__ void lr_mbarrier_wait(const void* barrier, int parity) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               ::"r"(at), "r"(parity) : "memory");
}

// Starts to copy the box of `map` whose first element is at `corner`, innermost coordinate first. With several
// BLOCKS it is multicast to the same place, and counted by the same barrier, in each block of the cluster.
template <int BLOCKS = 1, class... Coordinates>
__device__ __forceinline__ void lr_copy_box(void* barrier, void* shared, const lr_tensor_map& map,
                                            Coordinates... corner) {
  const unsigned to = __cvta_generic_to_shared(shared), at = __cvta_generic_to_shared(barrier);
  const int c[5] = {int(corner)...};
#define COPY(rank, coordinates, how, whom)                                                                   \
  asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes" how     \
               " [%0], [%1, {" coordinates "}], [%2]" whom ";" ::"r"(to), "l"(&map), "r"(at), "r"(c[0]),     \
               "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]), "h"(short((1 << BLOCKS) - 1)) : "memory");
#define RANK(rank, coordinates)                                                                              \
  if constexpr (sizeof...(corner) == rank && BLOCKS == 1) COPY(rank, coordinates, "", "")                    \
  if constexpr (sizeof...(corner) == rank && BLOCKS > 1) COPY(rank, coordinates, ".multicast::cluster", ", %8")
  RANK(2, "%3, %4") RANK(3, "%3, %4, %5") RANK(4, "%3, %4, %5, %6") RANK(5, "%3, %4, %5, %6, %7")
#undef RANK
#undef COPY
}

// Starts to copy a tile to the box of `map` whose first element is at `corner`.
template <class... Coordinates>
__device__ __forceinline__ void lr_store_box(const void* shared, const lr_tensor_map& map, Coordinates... corner) {
  const unsigned from = __cvta_generic_to_shared(shared);
  const int c[5] = {int(corner)...};
#define STORE(rank, coordinates)                                                                             \
  if constexpr (sizeof...(corner) == rank)                                                                   \
    asm volatile("cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group [%0, {" coordinates "}], [%1];" \
                 ::"l"(&map), "r"(from), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]) : "memory");
  STORE(2, "%2, %3") STORE(3, "%2, %3, %4") STORE(4, "%2, %3, %4, %5") STORE(5, "%2, %3, %4, %5, %6")
#undef STORE
}

__device__ __forceinline__ void lr_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's bulk stores have read their tiles.
template <int PENDING_GROUPS> __device__ __forceinline__ void lr_wait_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// An exit that no launch can take. Without it ptxas does all of an epilogue's arithmetic first, and spills.
__device__ __forceinline__ void lr_keep_order() {
  asm volatile("{ .reg .pred p; .reg .u32 z; mov.u32 z, %%ntid.z; setp.gt.u32 p, z, %0; @p exit; }" ::"n"(64) : "memory");
}

// Starts to copy one tap of a run of windows. First come the channel and the first window's corner, innermost
// coordinate first, and then the tap's offset along each side of the image.
template <class... Coordinates>
__device__ __forceinline__ void lr_copy_box_im2col(void* barrier, void* shared, const lr_tensor_map& map,
                                                   Coordinates... coordinates) {
  constexpr int rank = sizeof...(coordinates) / 2 + 1;
  const unsigned to = __cvta_generic_to_shared(shared), at = __cvta_generic_to_shared(barrier);
  const int c[8] = {int(coordinates)...};
  const short tap[3] = {short(c[rank]), short(c[rank + 1]), short(c[rank + 2])};
#define COPY(n, corner, offsets)                                                                         \
  if constexpr (rank == n)                                                                               \
    asm volatile("cp.async.bulk.tensor." #n "d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes " \
                 "[%0], [%1, {" corner "}], [%2], {" offsets "};" ::"r"(to), "l"(&map), "r"(at),         \
                 "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]), "h"(tap[0]), "h"(tap[1]),        \
                 "h"(tap[2]) : "memory");
  COPY(3, "%3, %4, %5", "%8") COPY(4, "%3, %4, %5, %6", "%8, %9") COPY(5, "%3, %4, %5, %6, %7", "%8, %9, %10")
#undef COPY
}

// A barrier for `threads` threads of the block. Number 0 is that of __syncthreads.
__device__ __forceinline__ void lr_sync_team(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
