"""Loop-invariant code motion for divisions by sizes, which the compiler leaves in place since they could trap."""

from __future__ import annotations

from dataclasses import replace

from looprules.tir.build import as_int
from looprules.tir.nodes import DIVISIONS, Binary, Body, Effect, Expr, If, Let, Loop, Select, Stmt, Var
from looprules.tir.visit import declared_variables, loads, map_exprs, operands, swap, variables


def with_quotients_first(loop: Loop) -> Body:
    """Names before `loop` the quotients that each of its iterations would give to its helpers."""
    inside, found = set(declared_variables((loop,))), dict[Expr, Var]()

    def search(expr: Expr) -> None:
        is_quotient = isinstance(expr, Binary) and expr.op in DIVISIONS and as_int(expr.b) is None
        if is_quotient and inside.isdisjoint(variables(expr)) and not loads(expr):
            found.setdefault(expr, Var("quotient", expr.dtype))
        elif not (isinstance(expr, Select) or (isinstance(expr, Binary) and expr.op in ("and", "or"))):
            for operand in operands(expr):
                search(operand)

    def visit(stmt: Stmt) -> None:
        if isinstance(stmt, Effect):
            search(stmt.call)
        for inner in stmt.body if isinstance(stmt, Loop) and as_int(stmt.extent) else ():
            visit(inner)

    for stmt in loop.body:
        visit(stmt)
    if not found:
        return (loop,)
    body = map_exprs(loop.body, lambda expr: swap(expr, found))
    return (
        If(loop.extent > 0, (*(Let(var, expr) for expr, var in found.items()), replace(loop, body=body))),
    )
