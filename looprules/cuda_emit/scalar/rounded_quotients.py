"""Strength reduction for quantisation, `round(x / scale)` to an integer, where a vector's elements share `scale`.

One reciprocal and a correction give each quotient exactly, without the branch that a division has for its special
cases. Those concern only the sign of a zero and quotients far below 1, which the integer does not show.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Body, Call, Cast, Const, Expr, Let, Loop, Stmt
from looprules.tir.visit import (
    buffers_read,
    buffers_written,
    map_exprs,
    rewrite,
    rewrite_stmts,
    statements,
    variables,
)

_TO_NEAREST = ("nearbyint", "round")


def share_reciprocals(kernel: KernelIR) -> KernelIR:
    return replace(kernel, body=rewrite_stmts(kernel.body, _in_vector_loop))


def _in_vector_loop(loop: Stmt) -> Body:
    if not (isinstance(loop, Loop) and loop.kind == "vectorized"):
        return (loop,)
    varying = {loop.var, *(stmt.var for stmt in statements(loop.body) if isinstance(stmt, Let | Loop))}
    changing = set(buffers_written(loop.body))

    def reduced(value: Expr, is_rounded: bool) -> Expr:
        """`value`, on its way through clamps and a rounding."""
        match value:
            case Call(op, (x,)) if op in _TO_NEAREST:
                return replace(value, args=(reduced(x, True),))
            case Binary("min" | "max", a, b):
                return replace(value, a=reduced(a, is_rounded), b=reduced(b, is_rounded))
            case Binary("/", a, b) if (
                is_rounded and value.dtype is DType.FLOAT32 and not isinstance(b, Const)
            ):
                is_shared = varying.isdisjoint(variables(b)) and changing.isdisjoint(buffers_read(b))
                return Call("lr_divide_by_shared", (a, b), value.dtype) if is_shared else value
        return value

    def to_integer(expr: Expr) -> Expr:
        return (
            replace(expr, value=reduced(expr.value, False))
            if isinstance(expr, Cast) and expr.dtype.is_integer
            else expr
        )

    return (replace(loop, body=map_exprs(loop.body, partial(rewrite, change=to_integer))),)
