// The CUDA language, as far as emitted kernels use it, for a host C++ compiler.
#pragma once
#include "lr_hooks.h"
#include "lr_math.h"

// Hidden, a kernel cannot be mistaken for a function of the same name in the C library.
#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __forceinline__ inline
#define __restrict__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) alignas(bytes)

using size_t = decltype(sizeof 0);
constexpr int warpSize = 32;

extern "C" {
void* memcpy(void*, const void*, size_t) noexcept;
void* memset(void*, int, size_t) noexcept;
}

#define LR_VECTORS(name, T)                                                    \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                           \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
LR_VECTORS(uint, unsigned)
LR_VECTORS(float, float)
#undef LR_VECTORS

[[noreturn]] inline void __trap() { lr_cpu_fail("the kernel trapped: an assertion in it is false"); }
inline void __syncthreads(int line = __builtin_LINE()) { lr_cpu_sync_block(line); }
inline void __syncwarp(unsigned mask = ~0u) { lr_cpu_meet_warp(mask, "__syncwarp", nullptr, nullptr); }

// Every lane of `mask` gets the value of its lane `source`, or poison if that lane takes no part.
template <class T>
T lr_cpu_shuffle(unsigned mask, T value, int source) {
  struct Record { T value, result; int source; } mine{value, value, source};
  lr_cpu_meet_warp(mask, "a shuffle", &mine, [](void* const* records) {
    auto lanes = (Record* const*)records;
    for (int lane = 0; lane < warpSize; ++lane) {
      if (!lanes[lane]) continue;
      if (Record* from = lanes[lanes[lane]->source]) lanes[lane]->result = from->value;
      else memset(&lanes[lane]->result, lr_cpu_poison, sizeof(T));
    }
  });
  return mine.result;
}

inline int lr_cpu_lane() { return lr_cpu_here.thread % warpSize; }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return lr_cpu_shuffle(mask, value, (lr_cpu_lane() & -width) | (source & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
  int lane = lr_cpu_lane(), source = lane ^ (flip % warpSize);
  return lr_cpu_shuffle(mask, value, source > (lane | (width - 1)) ? lane : source);
}

// Threads take turns only where they wait, so any update is atomic.
#define LR_ATOMIC(name, update)             \
  template <class T, class... Others>       \
  T name(T* at, T x, Others... others) {    \
    const T old = *at;                      \
    return *at = update, old;               \
  }
LR_ATOMIC(atomicAdd, old + x)
LR_ATOMIC(atomicAnd, old & x)
LR_ATOMIC(atomicOr, old | x)
LR_ATOMIC(atomicXor, old ^ x)
LR_ATOMIC(atomicMax, old < x ? x : old)
LR_ATOMIC(atomicMin, old < x ? old : x)
LR_ATOMIC(atomicCAS, old == x ? T(others...) : old)
#undef LR_ATOMIC

// Calls a kernel with arguments that come as bytes. The back end appends one use of this for each kernel.
template <int... I, class... Params>
void lr_cpu_call(void (*kernel)(Params...), void* const* args, const long* sizes) {
  static_assert(sizeof...(I) == sizeof...(Params), "the launch has too many or too few arguments");
  if (((sizes[I] != sizeof(Params)) || ...)) lr_cpu_fail("an argument differs in size from its parameter");
  kernel(*(Params*)args[I]...);
}
