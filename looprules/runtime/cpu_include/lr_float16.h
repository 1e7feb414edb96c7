// Both 16-bit floats. Operations are done in double and rounded once, to nearest even, which is exact.
#pragma once
#include "lr_math.h"

template <int FRACTION_BITS>
struct lr_cpu_float16 {
  static constexpr int BIAS = (1 << (14 - FRACTION_BITS)) - 1;
  static constexpr int SIGN = 0x8000, INFINITE = 0x7fff >> FRACTION_BITS << FRACTION_BITS;
  unsigned short bits;

  lr_cpu_float16() = default;
  lr_cpu_float16(double x) : bits(nearest(x)) {}
  lr_cpu_float16(float x) : bits(nearest(x)) {}
  lr_cpu_float16(int x) : bits(nearest(x)) {}
  lr_cpu_float16(unsigned x) : bits(nearest(x)) {}
  lr_cpu_float16(long long x) : bits(nearest(x < 0 ? -sticky(-x) : sticky(x))) {}
  lr_cpu_float16(unsigned long long x) : bits(nearest(sticky(x))) {}

  operator float() const {
    if (BIAS == 127) return __uint_as_float(unsigned(bits) << 16);
    unsigned sign = unsigned(bits & SIGN) << 16, rest = unsigned(bits & ~SIGN) << (23 - FRACTION_BITS);
    if ((bits & INFINITE) == INFINITE) return __uint_as_float(sign | 0x7f800000 | rest);
    return __uint_as_float(sign | rest) * __uint_as_float(unsigned(254 - BIAS) << 23);
  }

  // A double that rounds to 16 bits as `x` does: the bits that it cannot hold become one sticky bit.
  static double sticky(unsigned long long x) { return x >> 53 ? (x >> 11 | (x % 2048 != 0)) * 2048.0 : x; }

  __attribute__((noinline)) static unsigned short nearest(double x) {
    if (x != x) return 0x7fff;
    int sign = signbit(x) ? SIGN : 0;
    int exponent = max(int(__double_as_longlong(x) >> 52 & 0x7ff) - 1023, 1 - BIAS);
    if (exponent > BIAS) return sign | INFINITE;
    // Added to `shifter`, whose last place is worth the result's, |x| is rounded by the hardware.
    double shifter = __longlong_as_double((long long)(exponent - FRACTION_BITS + 52 + 1023) << 52);
    int significand = __double_as_longlong(fabs(x) + shifter) - __double_as_longlong(shifter);
    return sign | (((exponent + BIAS - 1) << FRACTION_BITS) + significand);
  }

  using T = lr_cpu_float16;
  friend T operator+(T a, T b) { return double(a) + double(b); }
  friend T operator-(T a, T b) { return double(a) - double(b); }
  friend T operator*(T a, T b) { return double(a) * double(b); }
  friend T operator/(T a, T b) { return double(a) / double(b); }
  friend T operator-(T a) { return -double(a); }
  friend T& operator+=(T& a, T b) { return a = a + b; }
  friend T& operator-=(T& a, T b) { return a = a - b; }
  friend T& operator*=(T& a, T b) { return a = a * b; }
  friend T& operator/=(T& a, T b) { return a = a / b; }
  friend T __hadd_rn(T a, T b) { return a + b; }
  friend T __hsub_rn(T a, T b) { return a - b; }
  friend T __hmul_rn(T a, T b) { return a * b; }
  friend T __hadd(T a, T b) { return a + b; }
  friend T __hsub(T a, T b) { return a - b; }
  friend T __hmul(T a, T b) { return a * b; }
  friend T __hdiv(T a, T b) { return a / b; }
  friend T __hneg(T a) { return -a; }
  friend T __hfma(T a, T b, T c) { return double(a) * double(b) + double(c); }
  friend T __hmax(T a, T b) { return fmaxf(a, b); }
  friend T __hmin(T a, T b) { return fminf(a, b); }
  friend T __habs(T a) { return fabsf(a); }
  friend bool __hisnan(T a) { return isnan(float(a)); }
};

template <class T>
struct alignas(4) lr_cpu_pair {
  T x, y;

  using P = lr_cpu_pair;
  friend P __hadd2(P a, P b) { return {a.x + b.x, a.y + b.y}; }
  friend P __hsub2(P a, P b) { return {a.x - b.x, a.y - b.y}; }
  friend P __hmul2(P a, P b) { return {a.x * b.x, a.y * b.y}; }
  friend P __hadd2_rn(P a, P b) { return __hadd2(a, b); }
  friend P __hsub2_rn(P a, P b) { return __hsub2(a, b); }
  friend P __hmul2_rn(P a, P b) { return __hmul2(a, b); }
  friend P __hfma2(P a, P b, P c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
  friend P __hmax2(P a, P b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; }
  friend P __hmin2(P a, P b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; }
  friend float __low2float(P a) { return a.x; }
  friend float __high2float(P a) { return a.y; }
};

// The conversions whose names spell out the type: `name` is half or bfloat16.
#define LR_CONVERSIONS(T, Pair, name)                                                          \
  inline T __float2##name(float x) { return x; }                                               \
  inline T __float2##name##_rn(float x) { return x; }                                          \
  inline T __double2##name(double x) { return x; }                                             \
  inline T __int2##name##_rn(int x) { return x; }                                              \
  inline T __ll2##name##_rn(long long x) { return x; }                                         \
  inline T __ull2##name##_rn(unsigned long long x) { return x; }                               \
  inline float __##name##2float(T x) { return x; }                                             \
  inline T __ushort_as_##name(unsigned short x) { return lr_cpu_bits<T>(x); }                  \
  inline T __short_as_##name(short x) { return lr_cpu_bits<T>(x); }                            \
  inline unsigned short __##name##_as_ushort(T x) { return x.bits; }                           \
  inline short __##name##_as_short(T x) { return x.bits; }                                     \
  inline Pair __floats2##name##2_rn(float x, float y) { return {x, y}; }                       \
  inline Pair __float22##name##2_rn(float2 v) { return {v.x, v.y}; }                           \
  inline Pair __halves2##name##2(T x, T y) { return {x, y}; }                                  \
  inline float2 __##name##22float2(Pair v) { return {v.x, v.y}; }
