// Stands in for the toolkit's header of this name.
#pragma once
#include "cuda_fp16.h"

using __nv_bfloat16 = lr_cpu_float16<7>;
using __nv_bfloat162 = lr_cpu_pair<__nv_bfloat16>;
