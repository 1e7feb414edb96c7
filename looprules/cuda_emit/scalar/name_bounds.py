"""Names a loaded extent, and the parts of it that recur there or in the loop, so that each is computed once."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.cuda_emit.threads.accesses import buffers_changed
from looprules.tir.build import within_type
from looprules.tir.nodes import Body, Expr, Let, Load, Loop, Select, Stmt, Var
from looprules.tir.visit import (
    always_computed,
    buffers_read,
    loads,
    map_exprs,
    rewrite_stmts,
    statements,
    subexprs,
    swap,
    variables,
)


def name_loaded_bounds(kernel: KernelIR) -> KernelIR:
    if not any(isinstance(stmt, Loop) and loads(stmt.extent) for stmt in statements(kernel.body)):
        return kernel
    facts = kernel.facts

    def name(stmt: Stmt) -> Body:
        nonlocal facts
        if not isinstance(stmt, Loop) or not loads(stmt.extent):
            return (stmt,)
        if not buffers_changed(stmt.body).isdisjoint(buffers_read(stmt.extent)):
            return (stmt,)
        lets: list[Let] = []
        while (part := _next_repeat(stmt, {let.var for let in lets})) is not None:
            lets.append(Let(Var(_name(part), part.dtype), part))
            names: dict[Expr, Expr] = {part: lets[-1].var}
            body = map_exprs(stmt.body, partial(swap, replacements=names))
            stmt = replace(stmt, extent=swap(stmt.extent, names), body=body)
        lets.append(Let(Var(f"{stmt.var.name}_end", stmt.extent.dtype), stmt.extent))
        for let in lets:
            facts = facts.inside(let).assuming(within_type(let.var, let.var.dtype))
        return (*lets, replace(stmt, extent=lets[-1].var))

    body = rewrite_stmts(kernel.body, name)
    return replace(kernel, body=body, facts=facts)


def _next_repeat(loop: Loop, named: set[Var]) -> Expr | None:
    """The innermost integer from data that the extent is sure to compute, and that the loop holds again."""
    counts = Counter(subexprs(loop))
    for part in reversed(list(always_computed(loop.extent))):
        is_data = loads(part) or named.intersection(variables(part))
        if is_data and counts[part] > 1 and part.dtype.is_index and not isinstance(part, Var):
            return part
    return None


def _name(part: Expr) -> str:
    return (
        part.buffer.name.lower()
        if isinstance(part, Load)
        else "skipped"
        if isinstance(part, Select)
        else "length"
    )
