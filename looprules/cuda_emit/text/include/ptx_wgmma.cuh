// Matrix instructions of four warps (sm_90a). The products themselves have an operand for each register,
// so matrix_instructions.py writes the one that a kernel needs.

// Describes the part, `offset` elements in, of a tile that is swizzled in panels WIDTH bytes wide and
// PANEL bytes apart.
template <int WIDTH, int PANEL, class T>
__device__ __forceinline__ unsigned long long lr_describe_tile(const T* tile, unsigned offset) {
  constexpr unsigned long long mode = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : 3, eight_rows = 8 * WIDTH;
  const unsigned at = __cvta_generic_to_shared(tile);
  return mode << 62 | eight_rows / 16 << 32 | (PANEL / 16 << 16) + (at & 0x3FFFF) / 16 + offset / (16 / unsigned(sizeof(T)));
}

__device__ __forceinline__ void lr_wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void lr_wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING_GROUPS>
__device__ __forceinline__ void lr_wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// Keeps the compiler from moving uses of the registers of a product across this point.
template <int COUNT>
__device__ __forceinline__ void lr_pin(float* sums) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int COUNT, class Integer>
__device__ __forceinline__ void lr_pin(Integer* words) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(words[i])::"memory");
}

// Shows this thread's stores in shared memory to the tensor cores and the copy engine.
__device__ __forceinline__ void lr_fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Gives up registers, or takes those that other warps gave up.
template <int REGISTERS, bool MORE>
__device__ __forceinline__ void lr_set_registers() {
  if constexpr (MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
