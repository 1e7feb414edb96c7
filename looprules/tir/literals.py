"""Which type a bare number takes. The parser applies these rules, and the printer relies on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from looprules.tir.build import cast, const
from looprules.tir.dtypes import DType, promote
from looprules.tir.nodes import Const, Expr

Number: TypeAlias = int | float


class NamedInt(int):
    """An integer that a prim func has assigned to a name. To TVM that is an int32 variable, and no bare number."""


def fits(number: Number, dtype: DType) -> bool:
    """Whether `number` becomes a `dtype` without wrapping or overflowing."""
    if not dtype.is_float:
        return dtype.lowest <= number <= dtype.highest
    if isinstance(number, float) and not math.isfinite(number):
        return True
    return abs(number) <= DType.FLOAT64.highest and math.isfinite(const(float(number), dtype).value)


def literal(number: Number, beside: DType | None = None, compared: bool = False) -> Const:
    """`number` as the operand of an operation whose other operands have the type `beside`."""
    if isinstance(number, bool):
        return const(number, DType.BOOL)
    if beside is not None and beside.is_float8:
        is_held = fits(number, beside) and beside.rounded(number) == number
        return const(number, beside) if is_held else literal(number, DType.FLOAT32)
    if isinstance(number, float):
        adopts = beside is not None and beside.is_float and (compared or beside is DType.FLOAT64)
        choices = [DType.FLOAT32]
    else:
        adopts = beside is not None and (beside.is_float or (compared and beside.is_integer))
        choices = [DType.INT32, DType.INT64, DType.UINT64]
    if beside is not None and adopts:
        choices = [beside, DType.FLOAT32] if beside.is_float else [beside, *choices]
    for dtype in choices:
        if fits(number, dtype):
            return const(number, dtype)
    raise OverflowError(f"the number {number} does not fit in {choices[-1]}")


def bit_operand(number: Expr | Number, other: Expr | Number, is_count: bool = False) -> Expr | Number:
    """A bare integer in a bit operation takes the other operand's type, unless that is too narrow for it."""
    if type(number) is not int or isinstance(other, Number) or not other.dtype.is_integer:
        return number
    is_held = 0 <= number < other.dtype.bits if is_count else fits(number, other.dtype)
    return const(number, other.dtype) if is_held else number


def unify(operands: Sequence[Expr | Number], compared: bool = False) -> tuple[Expr, ...]:
    """The operands of one operation, all brought to one type."""
    typed = [operand.dtype for operand in operands if not isinstance(operand, Number)]
    beside = reduce(promote, typed) if typed else None
    exprs = [literal(x, beside, compared) if isinstance(x, Number) else x for x in operands]
    dtype = reduce(promote, (expr.dtype for expr in exprs))
    return tuple(cast(dtype, expr) for expr in exprs)


def computable(operands: Sequence[Expr]) -> tuple[Expr, ...]:
    """Unified `operands` for anything but a choice between them: 8-bit floats become float32."""
    return tuple(cast(DType.FLOAT32, x) if x.dtype.is_float8 else x for x in operands)


def convert(dtype: DType, value: Expr | Number) -> Expr:
    """`value` as a store or a cast converts it. A bare number is rounded once, straight to `dtype`."""
    if not isinstance(value, Number):
        return cast(dtype, value)
    if isinstance(value, float) and dtype.is_integer and not fits(value, dtype):
        raise OverflowError(f"the number {value} does not fit in {dtype}")
    return const(value, dtype)
