"""The values of shapes, assumptions and launch sizes, worked out on the host before a call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, assert_never, cast

import numpy as np

from looprules.errors import ArgumentError
from looprules.tir.build import INTEGER_OPS, const
from looprules.tir.literals import Number
from looprules.tir.nodes import Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var
from looprules.tir.semantics import BIT_OPS, operation
from looprules.tir.visit import operands, variables

Values: TypeAlias = Mapping[Var, Number]


def shape_of(buffer: Buffer, values: Values) -> tuple[int, ...]:
    return tuple(host_int(extent, values) for extent in buffer.shape)


def host_int(size: Expr | int, values: Values) -> int:
    return size if isinstance(size, int) else cast(int, host_value(size, values))


def _truncdiv(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


# On Python's integers, which never overflow.
_INTEGER_OPERATIONS: dict[str, Callable[..., Any]] = {
    **INTEGER_OPS,
    **BIT_OPS,
    "truncdiv": _truncdiv,
    "truncmod": lambda a, b: a - b * _truncdiv(a, b),
    "not": operator.not_,
    "abs": abs,
}


def host_value(expr: Expr, values: Values) -> Number:
    """The value of an expression of sizes and scalar parameters. Index arithmetic never overflows."""
    match expr:
        case Const():
            return expr.value
        case Var() if expr in values:
            return values[expr]
        case Select():
            return host_value(expr.then if host_value(expr.condition, values) else expr.otherwise, values)
        case Binary(op="and"):
            return host_value(expr.a, values) and host_value(expr.b, values)
        case Binary(op="or"):
            return host_value(expr.a, values) or host_value(expr.b, values)
        case Cast():
            compute: Callable[..., Any] = operator.pos
        case Binary() | Call() if expr.op in _INTEGER_OPERATIONS and not operands(expr)[0].dtype.is_float:
            compute = _INTEGER_OPERATIONS[expr.op]
        case Binary() | Call():
            compute = partial(_as_evaluated, expr)
        case Var() | Load():
            raise ArgumentError(f"{expr} cannot be computed from sizes and scalar parameters before a call")
        case _:
            assert_never(expr)
    try:
        result = compute(*[host_value(operand, values) for operand in operands(expr)])
        if expr.dtype.is_index:
            return int(result) if isinstance(result, float) else cast(int, result)
        return const(result, expr.dtype).value
    except (ArithmeticError, ValueError) as error:
        raise ArgumentError(f"{expr} has no value for {listing(variables(expr), values, {})}") from error


def _as_evaluated(expr: Binary | Call, *numbers: Number) -> Any:
    dtype = operands(expr)[0].dtype
    with np.errstate(all="ignore"):
        return operation(expr)(*[dtype.numpy.type(const(x, dtype).value) for x in numbers]).item()


def listing(names: Sequence[Var], values: Values, origins: Mapping[Var, str]) -> str:
    """Such as "n = 3 from `X`, m = 5", for a message."""
    return ", ".join(
        f"{var.name} = {values[var]}" + (f" from `{origins[var]}`" if var in origins else "")
        for var in dict.fromkeys(names)
    )
