// Atomic updates whose result does not depend on their order. Each paragraph is pasted into the programs that use it.

// CUDA adds, and works on bits, only in unsigned integers of both widths.
template <int BYTES> struct lr_unsigned { using type = unsigned; };
template <> struct lr_unsigned<8> { using type = unsigned long long; };

template <class T, class X> __device__ __forceinline__ void lr_atomic_sum(T* at, X x) {
  using Bits = typename lr_unsigned<sizeof(T)>::type;
  atomicAdd((Bits*)at, Bits(T(x)));
}

template <class T, class X> __device__ __forceinline__ void lr_atomic_bitwise_and(T* at, X x) {
  using Bits = typename lr_unsigned<sizeof(T)>::type;
  atomicAnd((Bits*)at, Bits(T(x)));
}

template <class T, class X> __device__ __forceinline__ void lr_atomic_bitwise_or(T* at, X x) {
  using Bits = typename lr_unsigned<sizeof(T)>::type;
  atomicOr((Bits*)at, Bits(T(x)));
}

template <class T, class X> __device__ __forceinline__ void lr_atomic_bitwise_xor(T* at, X x) {
  using Bits = typename lr_unsigned<sizeof(T)>::type;
  atomicXor((Bits*)at, Bits(T(x)));
}

// Floats have no atomic extremes. Most updates change nothing, and so end at the first load.
template <bool LARGEST> __device__ __forceinline__ void lr_atomic_extreme(float* at, float x) {
  for (unsigned old = *(volatile unsigned*)at, seen;; old = seen) {
    const float before = lr_reinterpret<float>(old);
    const unsigned next = lr_reinterpret<unsigned>(LARGEST ? fmaxf(before, x) : fminf(before, x));
    if (x != x || next == old || (seen = atomicCAS((unsigned*)at, old, next)) == old) return;
  }
}

template <class T, class X> __device__ __forceinline__ void lr_atomic_max(T* at, X x) { atomicMax(at, T(x)); }
__device__ __forceinline__ void lr_atomic_max(float* at, float x) { lr_atomic_extreme<true>(at, x); }

template <class T, class X> __device__ __forceinline__ void lr_atomic_min(T* at, X x) { atomicMin(at, T(x)); }
__device__ __forceinline__ void lr_atomic_min(float* at, float x) { lr_atomic_extreme<false>(at, x); }

// Every thread that stores here stores the same bits.
template <class T, class X> __device__ __forceinline__ void lr_atomic_store(T* at, X x) { *at = x; }
