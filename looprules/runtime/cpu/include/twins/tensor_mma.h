// ldmatrix and mma.sync, with the fragment layouts of the PTX manual.
#pragma once
#include "lr_operands.h"

template <int COUNT, bool TRANSPOSE>
void lr_load_matrices(unsigned* to, const void* row) {
  struct Record { unsigned* to; const unsigned short* row; } mine{to, (const unsigned short*)row};
  if (lr_cpu_lane() < 8 * COUNT) {
    lr_cpu_shared_offset(row, 16, "a row of ldmatrix");
    lr_check_aligned(row, 16);
  }
  lr_cpu_meet_warp(~0u, "ldmatrix", &mine, [](void* const* records) {
    auto lanes = (Record* const*)records;
    auto element = [&](int matrix, int r, int c) -> unsigned {
      return TRANSPOSE ? lanes[8 * matrix + c]->row[r] : lanes[8 * matrix + r]->row[c];
    };
    for (int lane = 0; lane < warpSize; ++lane)
      for (int matrix = 0, r = lane / 4, c = lane % 4 * 2; matrix < COUNT; ++matrix)
        lanes[lane]->to[matrix] = element(matrix, r, c) | element(matrix, r, c + 1) << 16;
  });
}

inline void lr_pack_fragment(unsigned* to, const void* from) { memcpy(to, from, 16); }
template <int UPPER> unsigned short lr_half_of(unsigned word) { return word >> 16 * UPPER; }

// Whatever their type, a row's elements lie in eight words: four neighbouring lanes have one each, twice over.
template <class A, class B, class Sum>
void lr_cpu_mma(Sum* d, const unsigned* a, const unsigned* b) {
  struct Record { Sum* d; const unsigned *a, *b; } mine{d, a, b};
  lr_cpu_meet_warp(~0u, "mma.sync", &mine, [](void* const* records) {
    auto lanes = (Record* const*)records;
    constexpr int DEPTH = 32 / sizeof(A), PACKED = 4 / sizeof(A);
    Sum left[16][DEPTH], right[8][DEPTH];
    for (int k = 0; k < DEPTH; ++k) {
      const int word = k / PACKED;
      for (int m = 0; m < 16; ++m)
        left[m][k] = lr_cpu_factor<Sum>((const A*)&lanes[m % 8 * 4 + word % 4]->a[word / 4 * 2 + m / 8] + k % PACKED);
      for (int n = 0; n < 8; ++n)
        right[n][k] = lr_cpu_factor<Sum>((const B*)&lanes[n * 4 + word % 4]->b[word / 4] + k % PACKED);
    }
    for (int m = 0; m < 16; ++m)
      for (int n = 0; n < 8; ++n)
        for (int k = 0; k < DEPTH; ++k) lanes[m % 8 * 4 + n / 2]->d[m / 8 * 2 + n % 2] += left[m][k] * right[n][k];
  });
}

#define LR_MMA(name, A, B) \
  template <class Sum> void name(Sum* d, const unsigned* a, const unsigned* b) { lr_cpu_mma<A, B>(d, a, b); }
LR_MMA(lr_mma_f16, half, half)
LR_MMA(lr_mma_bf16, __nv_bfloat16, __nv_bfloat16)
LR_MMA(lr_mma_tf32, float, float)
LR_MMA(lr_mma_s8, signed char, signed char)
LR_MMA(lr_mma_s8_u8, signed char, unsigned char)
LR_MMA(lr_mma_u8_s8, unsigned char, signed char)
LR_MMA(lr_mma_u8, unsigned char, unsigned char)
LR_MMA(lr_mma_e4m3, __nv_fp8_e4m3, __nv_fp8_e4m3)
LR_MMA(lr_mma_e4m3_e5m2, __nv_fp8_e4m3, __nv_fp8_e5m2)
LR_MMA(lr_mma_e5m2_e4m3, __nv_fp8_e5m2, __nv_fp8_e4m3)
LR_MMA(lr_mma_e5m2, __nv_fp8_e5m2, __nv_fp8_e5m2)
#undef LR_MMA
