"""Hoists the digits of a thread's index into locals, which would otherwise be spelled out in every subscript."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from looprules.analysis.arith.normal_form import is_index
from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.tir.build import as_int
from looprules.tir.dtypes import DType
from looprules.tir.nodes import DIVISIONS, Binary, Cast, Expr, Let, Var
from looprules.tir.visit import applications, divisors, map_exprs, map_operands, subexprs, variables

# One that is used less often reads better in place.
MIN_NAMED_USES = 3


def name_positions(kernel: KernelIR) -> KernelIR:
    """Names the quotients and remainders of sizes and thread axes alone that appear again and again."""
    fixed = {*kernel.scalars.values(), *(axis.var for axis in kernel.axes.values())}

    def is_position(expr: Expr) -> bool:
        inner = expr.value if isinstance(expr, Cast) and expr.dtype is DType.INT32 else expr
        if not (isinstance(inner, Binary) and inner.op in DIVISIONS and is_index(inner)):
            return False
        by_constants = all(map(as_int, divisors(inner)))
        return by_constants and not isinstance(inner.a, Var) and set(variables(inner)) <= fixed

    if not applications(kernel.body, DIVISIONS):
        return kernel
    counts = Counter[Expr](e for e in subexprs(kernel.body) if isinstance(e, Binary | Cast))
    names: dict[Expr, Var] = {}

    def name(expr: Expr) -> Expr:
        if expr.summary.ops.isdisjoint(DIVISIONS):
            return expr
        if counts[expr] < MIN_NAMED_USES or not is_position(expr):
            return map_operands(expr, name)
        is_rest = next(e.op for e in subexprs(expr) if isinstance(e, Binary)) in ("%", "truncmod")
        return names.setdefault(expr, Var("remainder" if is_rest else "quotient", expr.dtype))

    body = map_exprs(kernel.body, name)
    return replace(kernel, body=(*(Let(var, value) for value, var in names.items()), *body))
