"""Constructors that keep expressions well typed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeVar

from looprules.tir.dtypes import DType, promote
from looprules.tir.nodes import (
    COMPARISONS,
    FALSE,
    TRUE,
    Binary,
    BinaryOp,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Select,
)

INTEGER_OPS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}

Maker = TypeVar("Maker", bound=Callable[..., Expr])


def _shared(make: Maker) -> Maker:
    """Passes build the same few expressions again and again, and tables find a repeat by identity."""
    remembering: Any = lru_cache(maxsize=1 << 14, typed=True)(make)
    shared: Maker = remembering
    return shared


def const(value: int | float, dtype: DType) -> Const:
    """`value` rounded, or for an integer type wrapped, to `dtype`."""
    if dtype.is_float:
        return Const(dtype.rounded(value if isinstance(value, int) else float(value)), dtype)
    if dtype is DType.BOOL:
        return TRUE if value else FALSE
    lowest = int(dtype.lowest)
    return Const((int(value) - lowest) % (1 << dtype.bits) + lowest, dtype)


def index(value: Expr | int) -> Expr:
    """A Python integer as an int32 literal, or int64 if it does not fit. Expressions pass through."""
    return _index_literal(value) if isinstance(value, int) else value


@_shared
def _index_literal(value: int) -> Const:
    return Const(int(value), DType.INT32 if -(2**31) <= value < 2**31 else DType.INT64)


def as_int(expr: Expr | int) -> int | None:
    """The value of an integer literal."""
    if type(expr) is Const:
        return int(expr.value) if expr.dtype.is_integer else None
    return expr if isinstance(expr, int) else None


def cast(dtype: DType, value: Expr) -> Expr:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const) and (dtype.is_float or not value.dtype.is_float):
        return const(value.value, dtype)
    return Cast(dtype, value)


@_shared
def operation(op: BinaryOp, a: Expr, b: Expr) -> Binary:
    """`a op b`, of operands that have one type already."""
    return Binary(op, a, b)


def binary(op: BinaryOp, a: Expr | int, b: Expr | int) -> Binary:
    """`a op b` with both operands promoted to one type, and nothing folded."""
    a, b = _index_literal(a) if isinstance(a, int) else a, _index_literal(b) if isinstance(b, int) else b
    if a.dtype is b.dtype:
        return operation(op, a, b)
    dtype = promote(a.dtype, b.dtype)
    return operation(op, cast(dtype, a), cast(dtype, b))


@_shared
def fold(op: BinaryOp, a: Expr | int, b: Expr | int) -> Expr:
    """Like `binary`, but index arithmetic on literals is done, and `+ 0` and `* 1` are left out."""
    node = binary(op, a, b)
    dtype = node.a.dtype
    if not dtype.is_index or op not in INTEGER_OPS:
        return node
    if type(node.a) is not Const and type(node.b) is not Const:
        return node
    x, y = as_int(node.a), as_int(node.b)
    if x is not None and y is not None and not (y == 0 and op in ("//", "%")):
        result = INTEGER_OPS[op](x, y)
        if op in COMPARISONS:
            return const(result, DType.BOOL)
        return const(result, promote(dtype, index(result).dtype))
    if (op, y) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
        return node.a
    if (op, x) in (("+", 0), ("*", 1)):
        return node.b
    if (op == "*" and 0 in (x, y)) or (op, y) == ("%", 1):
        return Const(0, dtype)
    return node


def eq(a: Expr | int, b: Expr | int) -> Expr:
    return fold("==", a, b)


def ceildiv(a: Expr | int, b: Expr | int) -> Expr:
    return (index(a) + (index(b) - 1)) // b


def product(factors: Iterable[Expr | int]) -> Expr:
    return reduce(operator.mul, factors, index(1))


def flat_index(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The row-major position of `indices` in an array of `shape`."""
    position = index(0)
    for value, extent in zip(indices, shape, strict=True):
        position = position * extent + value
    return position


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    dtype = promote(then.dtype, otherwise.dtype)
    if isinstance(condition, Const):
        return cast(dtype, then if condition.value else otherwise)
    return Select(condition, cast(dtype, then), cast(dtype, otherwise))


def negate(condition: Expr) -> Expr:
    if isinstance(condition, Const):
        return FALSE if condition.value else TRUE
    if isinstance(condition, Call) and condition.op == "not":
        return condition.args[0]
    return Call("not", (condition,), DType.BOOL)


def conjuncts(condition: Expr) -> list[Expr]:
    """The parts of `a and b and ...`; none for a true literal."""
    parts, stack = [], [] if condition is TRUE else [condition]
    while stack:  # A function's assumptions can outnumber Python's frames.
        part = stack.pop()
        if isinstance(part, Binary) and part.op == "and":
            stack += (part.b, part.a)
        elif not isinstance(part, Const) or part != TRUE:
            parts.append(part)
    return parts


def summands(value: Expr) -> list[Expr]:
    """The terms of a sum as it is written, without casts that only widen them."""
    if isinstance(value, Cast) and value.dtype is DType.INT64 and value.value.dtype is DType.INT32:
        return summands(value.value)
    if isinstance(value, Binary) and value.op == "+":
        return summands(value.a) + summands(value.b)
    return [value]


def all_of(conditions: Iterable[Expr]) -> Expr:
    parts = list(dict.fromkeys(part for condition in conditions for part in conjuncts(condition)))
    if len(parts) == 1:
        return parts[0]
    if FALSE in parts:
        return FALSE
    return reduce(lambda a, b: operation("and", a, b), parts) if parts else TRUE


def any_of(conditions: Iterable[Expr]) -> Expr:
    parts = list(conditions)
    return TRUE if TRUE in parts else reduce(lambda a, b: binary("or", a, b), parts) if parts else FALSE


def in_range(value: Expr, extent: Expr) -> Expr:
    return all_of((value >= 0, value < extent))


def within_type(value: Expr, dtype: DType) -> Expr:
    """The condition that the integer type `dtype` holds `value`."""
    return all_of((value >= int(dtype.lowest), value <= int(dtype.highest)))


def within_shape(element: Load) -> Expr:
    """The condition that the indices of `element` are in bounds."""
    return all_of(map(in_range, element.indices, element.buffer.shape))


def widened(term: Expr, dtype: DType) -> Expr:
    """`term` for a sum in `dtype`. A product is contracted with the addition, so it is not rounded first."""
    if isinstance(term, Binary) and term.op == "*":
        return binary("*", cast(dtype, term.a), cast(dtype, term.b))
    return cast(dtype, term)


def or_zero(condition: Expr, value: Expr) -> Expr:
    return select(condition, value, const(0, value.dtype))
