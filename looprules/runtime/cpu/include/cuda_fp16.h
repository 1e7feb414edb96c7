// Stands in for the toolkit's header of this name.
#pragma once
#include "lr_float16.h"

using half = lr_cpu_float16<10>;
using half2 = lr_cpu_pair<half>;
