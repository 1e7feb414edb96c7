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
LR_UNARY(exp) LR_UNARY(exp2) LR_UNARY(log) LR_UNARY(log2) LR_UNARY(log10) LR_UNARY(log1p)
LR_UNARY(sqrt) LR_UNARY(erf) LR_UNARY(fabs)
LR_UNARY(sin) LR_UNARY(cos) LR_UNARY(tan) LR_UNARY(asin) LR_UNARY(acos) LR_UNARY(atan)
LR_UNARY(sinh) LR_UNARY(cosh) LR_UNARY(tanh) LR_UNARY(asinh) LR_UNARY(acosh) LR_UNARY(atanh)
LR_UNARY(floor) LR_UNARY(ceil) LR_UNARY(trunc) LR_UNARY(round) LR_UNARY(nearbyint)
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

template <class To, class From>
To lr_cpu_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
inline float __int_as_float(int x) { return lr_cpu_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return lr_cpu_bits<float>(x); }
inline double __longlong_as_double(long long x) { return lr_cpu_bits<double>(x); }
inline long long __double_as_longlong(double x) { return lr_cpu_bits<long long>(x); }

inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}
