"""What each operator, cast and function computes, on NumPy arrays and scalars alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from looprules.errors import EvaluationError
from looprules.tir.build import INTEGER_OPS
from looprules.tir.dtypes import DType
from looprules.tir.functions import DISTINCT, FLOAT_FUNCTIONS, TF32
from looprules.tir.nodes import DIVISIONS, Binary, Call, Cast, Expr, Load

Array: TypeAlias = NDArray[Any]
# An array with one element for each instance, or a NumPy scalar that all instances share.
Value: TypeAlias = Any
Operation: TypeAlias = Callable[..., Value]


def operation(expr: Binary | Cast | Call) -> Operation:
    """The function from the values of `expr`'s operands to its own."""
    return _operation("cast" if isinstance(expr, Cast) else expr.op, expr.dtype)


def as_fold(target: Load, value: Expr) -> tuple[np.ufunc, Expr] | None:
    """The operation and operand of an update such as `target + operand`, which NumPy can repeat in order."""
    if not isinstance(value, Binary) or value.op not in _FOLDS or value.dtype is DType.BOOL:
        return None
    if target not in (value.a, value.b):
        return None
    return _FOLDS[value.op], value.b if value.a == target else value.a


@cache
def _operation(op: str, dtype: DType) -> Operation:
    if op == "cast" and dtype.is_float and dtype.bits < 32:
        return lambda x: _rounded_to_odd(x).astype(dtype.numpy)
    if op == "cast":
        return lambda x: x.astype(dtype.numpy)
    if op == "reinterpret":
        return lambda x: np.asarray(x).view(dtype.numpy)[()]
    if op in FLOAT_FUNCTIONS:
        return _rounded(_FLOAT_FUNCTIONS.get(op) or getattr(np, op), dtype)
    if op in DIVISIONS and not dtype.is_float:
        return _dividing(_OPERATIONS[op])
    if dtype is DType.BOOL and op in ("+", "-"):
        return operator.xor
    if op not in _OPERATIONS:
        raise EvaluationError(f"`{op}` is a device helper: evaluate the function as it was before lowering")
    return _OPERATIONS[op]


def _rounded(function: Operation, dtype: DType) -> Operation:
    """Computes in float64, so that results do not depend on how NumPy approximates float32 functions."""
    computed = np.float32 if dtype.is_half else dtype.numpy
    return lambda *xs: function(*[x.astype(np.float64) for x in xs]).astype(computed).astype(dtype.numpy)


def _rounded_to_odd(x: Value) -> Value:
    """A float32 that a narrower type rounds as it would `x`. Some releases of ml_dtypes round twice from `x` itself."""
    near = np.asarray(x.astype(np.float32))
    if x.itemsize < 4 or x.dtype == np.float32:
        return near[()]
    exact, got = np.abs(x.astype(np.longdouble)), np.abs(near)
    return np.asarray((near.view(np.uint32) - (got > exact)) | (got != exact)).view(np.float32)[()]


def _dividing(divide: Operation) -> Operation:
    def checked(a: Value, b: Value) -> Value:
        if not b.all():
            raise EvaluationError("integer division by zero")
        return divide(a, b)

    return checked


def _floormod(a: Value, b: Value) -> Value:
    return a - a // b * b  # NumPy divides by a scalar many times faster than it takes a remainder.


def _round(x: Value) -> Value:
    whole = np.trunc(x)
    return whole + np.copysign(np.abs(x - whole) >= 0.5, x)


def _popcount(x: Value) -> Value:
    return np.bitwise_count(x.astype(f"u{x.itemsize}")).astype(x.dtype)


def _clz(x: Value) -> Value:
    for distance in (1, 2, 4, 8, 16, 32):
        x = x | (x >> distance)
    return _popcount(~x)


# The rest go by their NumPy names.
_FLOAT_FUNCTIONS: dict[str, Operation] = {
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)[()],
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "round": _round,
    "nearbyint": np.rint,
    TF32: lambda x: (x.astype(np.float32).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32),
    "fma": lambda a, b, c: a.astype(np.longdouble) * b + c,
    "fast_exp": np.exp,
    "fast_exp2": np.exp2,
    "fast_reciprocal": np.reciprocal,
    "fast_reciprocal_ftz": np.reciprocal,
    "fast_tanh": np.tanh,
    "fast_erfc": lambda x: np.asarray(np.frompyfunc(math.erfc, 1, 1)(x), np.float64)[()],
}

BIT_OPS: dict[str, Operation] = {
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "bitwise_not": operator.invert,
}

_OPERATIONS: dict[str, Operation] = {
    **INTEGER_OPS,
    **BIT_OPS,
    "/": operator.truediv,
    "%": _floormod,
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "truncmod": np.fmod,
    "min": np.fmin,
    "max": np.fmax,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "abs": np.abs,
    "popcount": _popcount,
    "clz": _clz,
    DISTINCT: lambda x: x,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isfinite": np.isfinite,
}

_FOLDS: dict[str, np.ufunc] = {"+": np.add, "*": np.multiply, "min": np.fmin, "max": np.fmax}
