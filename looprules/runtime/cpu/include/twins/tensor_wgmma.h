// wgmma. A product reads its tiles only when it is waited for, so that a tile refilled too early shows.
#pragma once
#include "lr_operands.h"
#include "lr_swizzle.h"

inline char lr_cpu_products;

template <int WIDTH, int PANEL, class T>
unsigned long long lr_describe_tile(const T* tile, unsigned offset) {
  const void* first = tile + offset;
  lr_check_aligned(first, 16);
  unsigned long long mode = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : 3, eight_rows = 8 * WIDTH;
  return mode << 62 | eight_rows / 16 << 32 | PANEL / 16 << 16 | lr_cpu_shared_offset(first, 16, "a tile") / 16;
}

// The 32 bytes along k of row or column `at` of the tile that `descriptor` describes.
template <class T, bool TRANSPOSED, class Sum>
void lr_cpu_read_tile(Sum* values, unsigned long long descriptor, int at) {
  auto field = [&](int bit) { return long(descriptor >> bit & 0x3fff) * 16; };
  const long start = field(0), leading = field(16), stride = field(32), width = 256 >> (descriptor >> 62);
  static_assert(sizeof(T) == 2 || !TRANSPOSED);
  for (int k = 0; k < 32 / sizeof(T); ++k) {
    long offset = TRANSPOSED ? 2 * at / width * leading + k / 8 * stride + k % 8 * width + 2 * at % width
                             : at / 8 * stride + at % 8 * width + sizeof(T) * k;
    const unsigned char* address = lr_cpu_here.shared + lr_cpu_swizzle(start + offset, width);
    lr_cpu_shared_offset(address, sizeof(T), "an operand of wgmma");
    values[k] = lr_cpu_factor<Sum>((const T*)address);
  }
}

// `read_left(values, h)` gives the lower or upper one of this thread's two rows of the left operand.
template <class T, int N, bool TRANSPOSE_B, class Sum, class ReadLeft>
void lr_cpu_wgmma(Sum* d, unsigned long long a, unsigned long long b, ReadLeft read_left) {
  struct Record { unsigned long long a, b; } mine{a, b};
  lr_cpu_meet_threads(128, "wgmma", &mine, [](void* const* records) {
    for (int thread = 1; thread < 128; ++thread)
      if (__builtin_memcmp(records[thread], records[0], sizeof(Record)))
        lr_cpu_fail("the threads of a warpgroup give wgmma different descriptors");
  });
  const int column = lr_cpu_lane() % 4 * 2;
  lr_cpu_defer(&lr_cpu_products, [=] {
    constexpr int DEPTH = 32 / sizeof(T);
    Sum left[2][DEPTH], right[DEPTH];
    for (int h = 0; h < 2; ++h) read_left(left[h], h);
    for (int j = 0; j < N / 8; ++j)
      for (int e = 0; e < 2; ++e) {
        lr_cpu_read_tile<T, TRANSPOSE_B>(right, b, 8 * j + column + e);
        for (int h = 0; h < 2; ++h)
          for (int k = 0; k < DEPTH; ++k) d[4 * j + 2 * h + e] += left[h][k] * right[k];
      }
  });
}

template <class A, int N, bool TRANSPOSE_A, bool TRANSPOSE_B, class B = A, class Sum>
void lr_wgmma(Sum* d, unsigned long long a, unsigned long long b) {
  const int row = lr_cpu_here.thread % 128 / 32 * 16 + lr_cpu_lane() / 4;
  lr_cpu_wgmma<B, N, TRANSPOSE_B>(
      d, a, b, [=](Sum* values, int h) { lr_cpu_read_tile<A, TRANSPOSE_A>(values, a, row + 8 * h); });
}

template <class A, int N, bool TRANSPOSE_A, bool TRANSPOSE_B, class B = A, class Sum>
void lr_wgmma_set(Sum* d, unsigned long long a, unsigned long long b) {
  memset(d, 0, N / 2 * sizeof(Sum));
  lr_wgmma<A, N, TRANSPOSE_A, TRANSPOSE_B, B>(d, a, b);
}

template <class A, int N, bool TRANSPOSE_A, bool TRANSPOSE_B, class B = A, class Sum>
void lr_wgmma_registers(Sum* d, const unsigned* a, unsigned long long b) {
  struct Rows { unsigned pairs[2][8]; } rows;
  struct Record { const unsigned* a; Rows* rows; } mine{a, &rows};
  lr_cpu_meet_warp(~0u, "wgmma", &mine, [](void* const* records) {
    auto lanes = (Record* const*)records;
    for (int lane = 0; lane < warpSize; ++lane)
      for (int h = 0; h < 2; ++h)
        for (int pair = 0; pair < 8; ++pair)
          lanes[lane]->rows->pairs[h][pair] = lanes[lane / 4 * 4 + pair % 4]->a[pair / 4 * 2 + h];
  });
  lr_cpu_wgmma<B, N, TRANSPOSE_B>(d, 0, b, [=](Sum* values, int h) {
    for (int k = 0; k < 32 / sizeof(A); ++k) values[k] = lr_cpu_factor<Sum>((const A*)rows.pairs[h] + k);
  });
}

template <class A, int N, bool TRANSPOSE_A, bool TRANSPOSE_B, class B = A, class Sum>
void lr_wgmma_registers_set(Sum* d, const unsigned* a, unsigned long long b) {
  memset(d, 0, N / 2 * sizeof(Sum));
  lr_wgmma_registers<A, N, TRANSPOSE_A, TRANSPOSE_B, B>(d, a, b);
}

inline void lr_wgmma_begin() {}
inline void lr_wgmma_commit() { lr_cpu_commit(&lr_cpu_products); }

template <int PENDING_GROUPS>
void lr_wgmma_wait() {
  lr_cpu_complete(&lr_cpu_products, PENDING_GROUPS);
  lr_cpu_meet_warp(~0u, "wgmma.wait_group", nullptr, nullptr);
}

template <int COUNT>
void lr_pin(void*) {}

inline void lr_fence_async_proxy() {}

template <int REGISTERS, bool MORE>
void lr_set_registers() {
  static_assert(REGISTERS % 8 == 0 && 24 <= REGISTERS && REGISTERS <= 256);
  lr_cpu_meet_threads(128, "setmaxnreg", nullptr, nullptr);
}
