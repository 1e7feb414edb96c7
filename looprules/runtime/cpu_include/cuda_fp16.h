// Stands in for the toolkit's header of this name.
#pragma once
#include "lr_float16.h"

using __half = lr_cpu_float16<10>;
using __half2 = lr_cpu_pair<__half>;
using half = __half;
using half2 = __half2;
LR_CONVERSIONS(half, half2, half)
