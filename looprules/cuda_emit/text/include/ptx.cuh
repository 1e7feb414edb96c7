// Helpers that only a GPU can run. Each paragraph is pasted into the programs that use it.

__device__ __forceinline__ unsigned char* lr_shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return bytes;
}

// The cpu back end stops here at a misaligned access.
__device__ __forceinline__ void lr_check_aligned(const void*, int) {}

__device__ __forceinline__ float lr_ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float lr_rcp(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float lr_rcp_ftz(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float lr_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// (a & b) | c in one instruction; given two constants the compiler takes two.
__device__ __forceinline__ unsigned lr_and_or(unsigned a, unsigned b, unsigned c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Only 16-byte copies can bypass the L1 cache.
template <int BYTES> __device__ __forceinline__ void lr_copy_async(void* shared, const void* global) {
  const unsigned to = __cvta_generic_to_shared(shared);
  if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(BYTES) : "memory");
}

__device__ __forceinline__ void lr_commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING_GROUPS> __device__ __forceinline__ void lr_wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_GROUPS) : "memory");
}

__device__ __forceinline__ void lr_cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;"); }

__device__ __forceinline__ void lr_cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

__device__ __forceinline__ void lr_cluster_sync() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
template <class T> __device__ __forceinline__ T* lr_peer(T* shared, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}
