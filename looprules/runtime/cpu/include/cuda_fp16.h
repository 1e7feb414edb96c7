// Stands in for the toolkit's header of this name.
#pragma once
#include "lr_float16.h"

using half = lr_cpu_float16<10>;
