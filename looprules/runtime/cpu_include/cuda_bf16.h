// Stands in for the toolkit's header of this name.
#pragma once
#include "cuda_fp16.h"

using __nv_bfloat16 = lr_cpu_float16<7>;
using __nv_bfloat162 = lr_cpu_pair<__nv_bfloat16>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
LR_CONVERSIONS(__nv_bfloat16, __nv_bfloat162, bfloat16)
