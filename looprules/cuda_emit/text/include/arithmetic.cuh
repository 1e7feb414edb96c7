// Scalar functions that C++ lacks. Each paragraph is pasted into the programs that use it.

__device__ __forceinline__ float lr_infinity() { return __int_as_float(0x7f800000); }

__device__ __forceinline__ float lr_nan() { return __int_as_float(0x7fffffff); }

template <class T> __device__ __forceinline__ T lr_floordiv(T a, T b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class T> __device__ __forceinline__ T lr_floormod(T a, T b) {
  const T rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> __device__ __forceinline__ T lr_abs(T x) { return x < 0 ? T(0ULL - x) : x; }

template <class T> __device__ __forceinline__ T lr_popcount(T x) {
  return __popcll((unsigned long long)x << (64 - 8 * sizeof(T)));
}

template <class T> __device__ __forceinline__ T lr_clz(T x) {
  return x ? __clzll((unsigned long long)x << (64 - 8 * sizeof(T))) : 8 * sizeof(T);
}

template <class To, class From> __device__ __forceinline__ To lr_reinterpret(From x) {
  To same_bits;
  memcpy((void*)&same_bits, &x, sizeof(To));
  return same_bits;
}

// a / b for a finite `a`, and `b` from 1 to 2^64. That needs a division's Newton step, but no branch for special cases.
__device__ __forceinline__ float lr_quotient(float a, float b) {
  const float inverse = lr_rcp_ftz(b), guess = a * inverse;
  return fmaf(fmaf(-b, guess, a), inverse, guess);
}

// a / b, correctly rounded from 2^-20 to 2^70. The compiler works out what depends on `b` once for all `a`.
__device__ __forceinline__ float lr_divide_by_shared(float a, float b) {
  const float scale = fabsf(b) < 0x1p-40f ? 0x1p90f : fabsf(b) > 0x1p40f ? 0x1p-90f : 1.0f;
  const float top = a * scale, bottom = b * scale, inverse = 1.0f / bottom;
  const float guess = top * inverse, better = fmaf(fmaf(-bottom, guess, top), inverse, guess);
  return better == better ? better : guess;
}

// exp(-x) would overflow where the result is still a subnormal.
__device__ __forceinline__ float lr_sigmoid(float x) {
  const float small = expf(-fabsf(x));
  return lr_quotient(x < 0 ? small : 1.0f, 1.0f + small);
}
__device__ __forceinline__ double lr_sigmoid(double x) {
  const double small = exp(-fabs(x));
  return (x < 0 ? small : 1.0) / (1.0 + small);
}

__device__ __forceinline__ float lr_fast_exp(float x) { return lr_ex2(x * 1.44269504f); }

// log2(erfc(t)) is smooth, and this fit of it falls for ever, so it needs no clamp.
__device__ __forceinline__ float lr_fast_erfc(float x) {
  const float t = fabsf(x);
  const float tail = lr_ex2(t * (-1.6275887f + t * (-0.9201634f + t * (-0.14588605f + t * (0.0277889f - t * 0.00255107f)))));
  return x < 0 ? 2.0f - tail : tail;
}

// (word >> shift & mask) - offset, exactly: the field is planted in a float whose unit in that place is 1.
template <class T> __device__ __forceinline__ float lr_field(T word, int shift, unsigned mask, int offset) {
  if (shift >= 16) word >>= 16, shift -= 16;
  const unsigned zero = (150 - shift) << 23;
  return __int_as_float(lr_and_or(word, mask << shift, zero)) - (__int_as_float(zero) + offset);
}
