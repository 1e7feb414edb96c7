// The hardware's approximations: exact here, except that ex2 and rcp_ftz flush subnormals to zero.
#pragma once

inline float lr_cpu_flush(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

inline float lr_ex2(float x) { return lr_cpu_flush(exp2f(x)); }
inline float lr_rcp(float x) { return 1 / x; }
inline float lr_rcp_ftz(float x) { return lr_cpu_flush(1 / lr_cpu_flush(x)); }
inline float lr_tanh(float x) { return tanhf(x); }
inline unsigned lr_and_or(unsigned a, unsigned b, unsigned c) { return (a & b) | c; }
