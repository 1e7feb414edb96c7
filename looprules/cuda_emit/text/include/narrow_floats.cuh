// Casts to 8-bit floats and to tf32. Each paragraph is pasted into the programs that use it.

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
