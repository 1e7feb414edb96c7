"""Turns the updates of atomic blocks into atomic instructions, and drops the promises of `T.distinct`."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.indexed.match_atomic import atomic_updates
from looprules.cuda_emit.kernel_ir import ATOMIC_PREFIX, KernelIR, effect, write_to
from looprules.errors import EmitError
from looprules.tir.annotations import ATOMIC
from looprules.tir.distinct import has_promise, without_promise
from looprules.tir.nodes import TRUE, Block, Body, Expr, If, Let, Load, Stmt, Var
from looprules.tir.visit import always_computed, loads, map_exprs, own_exprs, rewrite_stmts, statements, swap


def drop_promises(kernel: KernelIR) -> KernelIR:
    if not any(has_promise(own_exprs(stmt)) for stmt in statements(kernel.body)):
        return kernel
    return replace(kernel, body=map_exprs(kernel.body, without_promise))


def lower_atomics(kernel: KernelIR) -> KernelIR:
    lets: list[Let] = []

    def lower(stmt: Stmt) -> Body:
        if not isinstance(stmt, Block) or not stmt.annotations.get(ATOMIC):
            return (stmt,)
        if isinstance(found := atomic_updates(stmt), str):
            raise EmitError(f"block `{stmt.name}` is marked as atomic, but {found}")
        guard, atomics = found
        # Loads that a local names can be made in vectors.
        sure = [e for a in atomics for e in (*a.target.indices, a.value)] if guard == TRUE else [guard]
        first = (
            e for expr in sure for e in always_computed(expr) if isinstance(e, Load) and len(loads(e)) == 1
        )
        names: dict[Expr, Var] = {load: Var(load.buffer.name.lower(), load.dtype) for load in first}
        named = [Let(var, load) for load, var in names.items()]
        lets.extend(named)
        calls = tuple(
            effect(ATOMIC_PREFIX + (a.kind or "store"), write_to(a.target), a.value) for a in atomics
        )
        body = map_exprs((If(guard, calls),), lambda expr: swap(expr, names))
        # Its instances reduce nothing any more, whatever its iterators were called.
        iters = tuple(replace(it, kind="opaque") for it in stmt.iters)
        return (replace(stmt, iters=iters, body=(*named, *body)),)

    if not any(isinstance(stmt, Block) and stmt.annotations.get(ATOMIC) for stmt in statements(kernel.body)):
        return kernel
    body = rewrite_stmts(kernel.body, lower)
    return replace(kernel, body=body, facts=reduce(Facts.inside, lets, kernel.facts))
