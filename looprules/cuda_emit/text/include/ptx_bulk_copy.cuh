// Bulk tensor copies, and the barriers in shared memory that count them (sm_90 and later).

struct alignas(64) lr_tensor_map {
  unsigned long long opaque[16];
};

__device__ __forceinline__ void lr_prefetch_map(const lr_tensor_map& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// A barrier ends a phase once it has seen `arrivals` arrivals and all the bytes that they announced.
__device__ __forceinline__ void lr_mbarrier_init(void* barrier, int arrivals) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void lr_mbarrier_arrive(void* barrier) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at) : "memory");
}

// Arrives, and announces `bytes` of bulk copies.
__device__ __forceinline__ void lr_mbarrier_expect(void* barrier, int bytes) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
}

// Waits for the end of the phase of that parity. The phase before the first counts as ended.
__device__ __forceinline__ void lr_mbarrier_wait(const void* barrier, int parity) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               ::"r"(at), "r"(parity) : "memory");
}

// Starts to copy the box of `map` whose first element is at `corner`, innermost coordinate first.
template <class... Coordinates>
__device__ __forceinline__ void lr_copy_box(void* barrier, void* shared, const lr_tensor_map& map,
                                            Coordinates... corner) {
  const unsigned to = __cvta_generic_to_shared(shared), at = __cvta_generic_to_shared(barrier);
  const int c[5] = {int(corner)...};
#define COPY(rank, coordinates)                                                                          \
  if constexpr (sizeof...(corner) == rank)                                                               \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes "  \
                 "[%0], [%1, {" coordinates "}], [%2];" ::"r"(to), "l"(&map), "r"(at), "r"(c[0]),        \
                 "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]) : "memory");
  COPY(2, "%3, %4") COPY(3, "%3, %4, %5") COPY(4, "%3, %4, %5, %6") COPY(5, "%3, %4, %5, %6, %7")
#undef COPY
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
