// What tensor cores make of an element of an operand.
#pragma once
#include "cuda_bf16.h"
#include "cuda_fp8.h"

template <class Sum, class T>
Sum lr_cpu_factor(const T* element) { return Sum(*element); }

// They ignore the 13 lowest bits of a float32.
template <>
inline float lr_cpu_factor(const float* element) { return __uint_as_float(*(const unsigned*)element & ~0x1fffu); }
