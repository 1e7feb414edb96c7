// CUDA's mathematical functions and bit intrinsics. The C library supplies most of the former.
#pragma once

#define LR_UNARY(name)                         \
  extern "C" double name(double) noexcept;     \
  extern "C" float name##f(float) noexcept;    \
  inline float name(float x) { return name##f(x); }
#define LR_BINARY(name)                            \
  extern "C" double name(double, double) noexcept; \
  extern "C" float name##f(float, float) noexcept; \
  inline float name(float x, float y) { return name##f(x, y); }
LR_UNARY(exp) LR_UNARY(exp2) LR_UNARY(expm1) LR_UNARY(log) LR_UNARY(log2) LR_UNARY(log10) LR_UNARY(log1p)
LR_UNARY(sqrt) LR_UNARY(cbrt) LR_UNARY(erf) LR_UNARY(erfc) LR_UNARY(fabs)
LR_UNARY(sin) LR_UNARY(cos) LR_UNARY(tan) LR_UNARY(asin) LR_UNARY(acos) LR_UNARY(atan)
LR_UNARY(sinh) LR_UNARY(cosh) LR_UNARY(tanh) LR_UNARY(asinh) LR_UNARY(acosh) LR_UNARY(atanh)
LR_UNARY(floor) LR_UNARY(ceil) LR_UNARY(trunc) LR_UNARY(round) LR_UNARY(nearbyint) LR_UNARY(rint)
LR_BINARY(pow) LR_BINARY(fmod) LR_BINARY(atan2) LR_BINARY(copysign) LR_BINARY(hypot)
#undef LR_UNARY
#undef LR_BINARY

extern "C" double fma(double, double, double) noexcept;
extern "C" float fmaf(float, float, float) noexcept;
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(x); }
inline double exp10(double x) { return pow(10.0, x); }
inline float exp10f(float x) { return exp10(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }

// As on the GPU, a number beats a NaN and +0 is greater than -0.
#define LR_FLOAT(T, f)                                                                              \
  inline bool isnan(T x) { return x != x; }                                                         \
  inline bool isinf(T x) { return __builtin_isinf(x); }                                             \
  inline bool isfinite(T x) { return __builtin_isfinite(x); }                                       \
  inline bool signbit(T x) { return __builtin_signbit(x); }                                         \
  inline T fmax##f(T a, T b) { return a > b || b != b || (a == b && signbit(b)) ? a : b; }          \
  inline T fmin##f(T a, T b) { return a < b || b != b || (a == b && signbit(a)) ? a : b; }          \
  inline T max(T a, T b) { return fmax##f(a, b); }                                                  \
  inline T min(T a, T b) { return fmin##f(a, b); }                                                  \
  inline T abs(T x) { return fabs(x); }
LR_FLOAT(float, f)
LR_FLOAT(double, )
#undef LR_FLOAT

// CUDA has exactly these overloads, so a mix of widths is as ambiguous here as it is there.
#define LR_MIN_MAX(R, A, B)                                 \
  inline R max(A a, B b) { return (R)a > (R)b ? a : b; }    \
  inline R min(A a, B b) { return (R)a < (R)b ? a : b; }
#define LR_INTEGER(T)                                                                    \
  LR_MIN_MAX(T, T, T) LR_MIN_MAX(unsigned T, unsigned T, unsigned T)                     \
  LR_MIN_MAX(unsigned T, T, unsigned T) LR_MIN_MAX(unsigned T, unsigned T, T)            \
  inline T abs(T x) { return x < 0 ? -x : x; }
LR_INTEGER(int)
LR_INTEGER(long)
LR_INTEGER(long long)
#undef LR_INTEGER
#undef LR_MIN_MAX
inline long long llabs(long long x) { return abs(x); }

template <class To, class From>
To lr_cpu_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
inline float __int_as_float(int x) { return lr_cpu_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return lr_cpu_bits<float>(x); }
inline int __float_as_int(float x) { return lr_cpu_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return lr_cpu_bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return lr_cpu_bits<double>(x); }
inline long long __double_as_longlong(double x) { return lr_cpu_bits<long long>(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
