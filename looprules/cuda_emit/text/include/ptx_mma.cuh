// What feeds the matrix instructions of one warp (sm_80 and later). matrix_instructions.py writes those.

// Loads COUNT matrices of 8 rows of 16 bytes. Lane 8 * i + r gives the address of row r of matrix i.
template <int COUNT, bool TRANSPOSE>
__device__ __forceinline__ void lr_load_matrices(unsigned* to, const void* row) {
  const unsigned at = __cvta_generic_to_shared(row);
  if constexpr (COUNT == 4 && TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(at) : "memory");
  else if constexpr (COUNT == 4)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(at) : "memory");
  else if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1]) : "r"(at) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1]) : "r"(at) : "memory");
}

// Unlike a shift, this costs nothing if the halves are put together again.
template <int UPPER> __device__ __forceinline__ unsigned short lr_half_of(unsigned word) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[UPPER];
}

// Makes a left operand's four registers of the 16 bytes of elements that a lane has computed.
template <class T> __device__ __forceinline__ void lr_pack_fragment(unsigned* to, const T* from) {
  const unsigned short* bits = (const unsigned short*)from;
  const unsigned char* bytes = (const unsigned char*)from;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if constexpr (sizeof(T) == 2)
      asm("mov.b32 %0, {%1, %2};" : "=r"(to[i]) : "h"(bits[2 * i]), "h"(bits[2 * i + 1]));
    else
      to[i] = __byte_perm(__byte_perm(bytes[4 * i], bytes[4 * i + 1], 0x40),
                          __byte_perm(bytes[4 * i + 2], bytes[4 * i + 3], 0x40), 0x5410);
}

// Starts a copy to shared memory, which is of zeros and reads nothing unless `valid`.
template <int BYTES>
__device__ __forceinline__ void lr_copy_async_or_zero(void* shared, const void* global, bool valid) {
  const unsigned to = __cvta_generic_to_shared(shared), count = valid ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "r"(count) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 ::"r"(to), "l"(global), "n"(BYTES), "r"(count) : "memory");
}
