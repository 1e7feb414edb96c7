// 8-bit floats, tf32, and pairs of 16-bit floats. Each paragraph is pasted into the programs that use it.

template <class A, class B> constexpr bool lr_is_same = false;
template <class A> constexpr bool lr_is_same<A, A> = true;

// Rounds to nearest even. The hardware saturates; the language overflows, to infinity or for want of that to NaN.
template <class T, class From> __device__ __forceinline__ T lr_float8(From x) {
  T rounded(x);
  const From size = x < 0 ? -x : x;
  const bool has_infinity = lr_is_same<T, __nv_fp8_e5m2>;
  rounded.__x += has_infinity ? size >= 61440 : size > 464;
  return rounded;
}

template <class T> __device__ __forceinline__ T lr_tf32(T x) {
  return __int_as_float(lr_reinterpret<int>(float(x)) & ~0x1fff);
}

// Two 16-bit floats in a word.
template <class T> __device__ __forceinline__ unsigned lr_pair(T low, T high) {
  return __byte_perm(lr_reinterpret<unsigned short>(low), lr_reinterpret<unsigned short>(high), 0x5410);
}

template <class Pair> __device__ __forceinline__ unsigned lr_add_pairs(unsigned a, unsigned b) {
  return lr_reinterpret<unsigned>(__hadd2_rn(lr_reinterpret<Pair>(a), lr_reinterpret<Pair>(b)));
}

template <class Pair> __device__ __forceinline__ unsigned lr_sub_pairs(unsigned a, unsigned b) {
  return lr_reinterpret<unsigned>(__hsub2_rn(lr_reinterpret<Pair>(a), lr_reinterpret<Pair>(b)));
}

template <class Pair> __device__ __forceinline__ unsigned lr_mul_pairs(unsigned a, unsigned b) {
  return lr_reinterpret<unsigned>(__hmul2_rn(lr_reinterpret<Pair>(a), lr_reinterpret<Pair>(b)));
}

// Two neighbouring bytes of a thread's own, each in a half of a word.
__device__ __forceinline__ unsigned lr_two_bytes(const void* first) {
  unsigned short both;
  memcpy(&both, first, 2);
  return __byte_perm(both, 0, 0x4140);
}
