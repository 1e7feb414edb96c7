"""If-conversion: tests on values in registers are joined by `&` and `|`, which the compiler does not branch on.

It would branch at each `&&` and `||` of an argmax's update, and the lanes of a warp would part ways there.
"""

from __future__ import annotations

from dataclasses import replace

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.tir.nodes import COMPARISONS, DIVISIONS, Binary, Call, Expr, Load
from looprules.tir.visit import applications, loads, map_exprs, rewrite, subexprs


def join_tests(kernel: KernelIR) -> KernelIR:
    if not applications(kernel.body, ("and", "or")):
        return kernel
    return replace(kernel, body=map_exprs(kernel.body, lambda expr: rewrite(expr, _eager)))


def _eager(expr: Expr) -> Expr:
    if isinstance(expr, Binary) and expr.op in ("and", "or") and _tests_data(expr.a) and _is_safe(expr.b):
        return Binary("&" if expr.op == "and" else "|", expr.a, expr.b)
    return expr


def _tests_data(condition: Expr) -> bool:
    """Whether `condition` compares only data, and so cannot be what keeps a register's index in bounds."""
    match condition:
        case Binary("&" | "|", a, b):
            return _tests_data(a) and _tests_data(b)
        case Binary(op, a, b) if op in COMPARISONS and not a.dtype.is_float:
            in_registers = {load.buffer.scope for load in loads(condition)} == {"local"}
            return in_registers and not (isinstance(a, Binary) or isinstance(b, Binary))
        case Binary(op):
            return op in COMPARISONS
    return isinstance(condition, Load) and condition.buffer.scope == "local"


def _is_safe(expr: Expr) -> bool:
    """Whether `expr` is cheap, and can be computed where the program would not."""
    return not any(
        isinstance(part, Call)
        or (isinstance(part, Binary) and part.op in (*DIVISIONS, "/"))
        or (isinstance(part, Load) and (part.buffer.scope != "local" or len(loads(part)) > 1))
        for part in subexprs(expr)
    )
