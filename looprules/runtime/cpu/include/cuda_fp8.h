// Stands in for the toolkit's header of this name. As there, a cast to an 8-bit float saturates.
#pragma once
#include "cuda_fp16.h"

template <int FRACTION_BITS, int HIGHEST>
struct lr_cpu_float8 {
  static constexpr int BIAS = (1 << (6 - FRACTION_BITS)) - 1, SIGN = 0x80, NOT_A_NUMBER = 0x7f;
  unsigned char __x;

  lr_cpu_float8() = default;
  explicit lr_cpu_float8(double x) : __x(x != x ? NOT_A_NUMBER : (signbit(x) ? SIGN : 0) | nearest(fabs(x))) {}

  explicit operator float() const {
    const int rest = __x & ~SIGN;
    // The codes above the highest number are infinity, if there is room for it, and then NaN.
    const unsigned special = rest == HIGHEST + 1 && rest != NOT_A_NUMBER ? 0x7f800000 : 0x7fffffff;
    const float size = rest > HIGHEST ? __uint_as_float(special) : value_of(rest);
    return __x & SIGN ? -size : size;
  }
  explicit operator half() const { return float(*this); }

  static float value_of(int code) {
    return __uint_as_float(unsigned(code) << (23 - FRACTION_BITS)) * __uint_as_float(unsigned(254 - BIAS) << 23);
  }

  __attribute__((noinline)) static int nearest(double size) {
    int below = 0;
    for (int bit = 64; bit; bit /= 2)
      if (below + bit <= HIGHEST && value_of(below + bit) <= size) below += bit;
    if (below == HIGHEST) return below;
    const double middle = (double(value_of(below)) + value_of(below + 1)) / 2;
    return below + (size > middle || (size == middle && below % 2));
  }
};

using __nv_fp8_e4m3 = lr_cpu_float8<3, 0x7e>;
using __nv_fp8_e5m2 = lr_cpu_float8<2, 0x7b>;
