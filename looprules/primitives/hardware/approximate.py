"""approximate: lets a block use the hardware's fast exponential, reciprocal and tanh."""

from __future__ import annotations

from dataclasses import replace

from looprules.primitives.support.sites import find_block
from looprules.tir.build import binary, cast, const
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Call, Const, Expr, PrimFunc, Var
from looprules.tir.signature import sizes
from looprules.tir.visit import loads, map_exprs, rewrite, variables

F32 = DType.FLOAT32
# Between these, a float32 has a reciprocal of full precision.
SMALLEST_DIVISOR, LARGEST_DIVISOR = 2.0**-126, 2.0**126


def approximate(func: PrimFunc, block: str, tanh: bool = False) -> PrimFunc:
    """Rewrites `exp`, `/` and `sigmoid` in the body of `block`, and with `tanh` that function too.

    Always legal, but it changes the last bits of float32 results, and `tanh` half of them. Float64 is left
    alone, and so is a division by sizes, so that the mean of equal numbers stays that number.
    """
    site, exact = find_block(func, block), set(sizes(func))

    def change(expr: Expr) -> Expr:
        if not (expr.dtype is F32 or expr.dtype.is_half):
            return expr
        match expr:
            case Call(op="exp"):
                return replace(expr, op="fast_exp")
            case Call(op="tanh") if tanh:
                return replace(expr, op="fast_tanh")
            case Call(op="sigmoid"):
                return cast(expr.dtype, _sigmoid(cast(F32, expr.args[0]), tanh))
            case Binary(op="/") if (reciprocal := _reciprocal(expr.b, exact)) is not None:
                is_one = expr.a == const(1, expr.dtype)
                return cast(expr.dtype, reciprocal if is_one else binary("*", cast(F32, expr.a), reciprocal))
        return expr

    body = map_exprs(site.stmt.body, lambda expr: rewrite(expr, change))
    return func if body == site.stmt.body else site.replace(replace(site.stmt, body=body))


def _reciprocal(divisor: Expr, exact: set[Var]) -> Expr | None:
    if isinstance(divisor, Const):
        return (
            const(1 / divisor.value, F32)
            if SMALLEST_DIVISOR <= abs(divisor.value) <= LARGEST_DIVISOR
            else None
        )
    if not loads(divisor) and exact.issuperset(variables(divisor)):
        return None
    return Call("fast_reciprocal", (cast(F32, divisor),), F32)


def _sigmoid(x: Expr, tanh: bool) -> Expr:
    if tanh:
        half = const(0.5, F32)
        return binary("+", binary("*", Call("fast_tanh", (binary("*", x, half),), F32), half), half)
    falling = Call("fast_exp", (binary("*", x, const(-1, F32)),), F32)
    return Call("fast_reciprocal", (binary("+", const(1, F32), falling),), F32)
