// ldmatrix and mma.sync, with the fragment layouts of the PTX manual.
#pragma once
#include "cuda_bf16.h"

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

template <class T>
void lr_cpu_mma(float* d, const unsigned* a, const unsigned* b) {
  struct Record { float* d; const unsigned *a, *b; } mine{d, a, b};
  lr_cpu_meet_warp(~0u, "mma.sync", &mine, [](void* const* records) {
    auto lanes = (Record* const*)records;
    auto half_of = [](unsigned pair, int k) -> float {
      return lr_cpu_bits<T>((unsigned short)(pair >> k % 2 * 16));
    };
    float left[16][16], right[8][16];
    for (int k = 0; k < 16; ++k) {
      for (int m = 0; m < 16; ++m) left[m][k] = half_of(lanes[m % 8 * 4 + k % 8 / 2]->a[k / 8 * 2 + m / 8], k);
      for (int n = 0; n < 8; ++n) right[n][k] = half_of(lanes[n * 4 + k % 8 / 2]->b[k / 8], k);
    }
    for (int m = 0; m < 16; ++m)
      for (int n = 0; n < 8; ++n)
        for (int k = 0; k < 16; ++k) lanes[m % 8 * 4 + n / 2]->d[m / 8 * 2 + n % 2] += left[m][k] * right[n][k];
  });
}

inline void lr_mma_f16(float* d, const unsigned* a, const unsigned* b) { lr_cpu_mma<half>(d, a, b); }
inline void lr_mma_bf16(float* d, const unsigned* a, const unsigned* b) { lr_cpu_mma<__nv_bfloat16>(d, a, b); }
