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
  friend T __hadd_rn(T a, T b) { return a + b; }
  friend T __hsub_rn(T a, T b) { return a - b; }
  friend T __hmul_rn(T a, T b) { return a * b; }
  friend T __hmax(T a, T b) { return fmaxf(a, b); }
  friend T __hmin(T a, T b) { return fminf(a, b); }
};

template <class T>
struct lr_cpu_pair {
  T x, y;

  using Pair = lr_cpu_pair;
  friend Pair __hadd2_rn(Pair a, Pair b) { return {a.x + b.x, a.y + b.y}; }
  friend Pair __hsub2_rn(Pair a, Pair b) { return {a.x - b.x, a.y - b.y}; }
  friend Pair __hmul2_rn(Pair a, Pair b) { return {a.x * b.x, a.y * b.y}; }
};

// Each digit of `choice` picks a byte of `high` and `low`.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i)
    picked |= unsigned(((unsigned long long)high << 32 | low) >> (choice >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return picked;
}
