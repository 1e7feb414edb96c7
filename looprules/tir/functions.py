"""The functions that a `Call` may name, each with its number of operands."""

# A float32 with its 13 lowest bits cleared, which is what tensor cores make of one.
TF32 = "tf32"

# fmt: off
# From floats to the same float type. 16-bit operands are computed in float32 and rounded once.
FLOAT_FUNCTIONS = dict.fromkeys((
    "exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "tanh", "sigmoid",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
    "floor", "ceil", "trunc",
    "round",      # ties away from zero
    "nearbyint",  # ties to even
    TF32,
    # The hardware's approximations. They evaluate as the exact functions do.
    "fast_exp", "fast_exp2", "fast_reciprocal", "fast_reciprocal_ftz", "fast_tanh", "fast_erfc",
), 1) | {"pow": 2, "fmod": 2, "atan2": 2, "copysign": 2, "hypot": 2, "fma": 3}
# fmt: on

# From a float to a bool.
FLOAT_TESTS = {"isnan": 1, "isinf": 1, "isfinite": 1}

# An index, unchanged, with the promise that a store through it never writes one element twice in a call.
DISTINCT = "distinct"

# From an integer to the same integer type.
INTEGER_FUNCTIONS = {"bitwise_not": 1, "popcount": 1, "clz": 1, DISTINCT: 1}

# `abs` keeps any numeric type, `not` takes a bool, and `reinterpret` gives the same bits the call's type.
FUNCTIONS = FLOAT_FUNCTIONS | FLOAT_TESTS | INTEGER_FUNCTIONS | {"abs": 1, "not": 1, "reinterpret": 1}
