"""Simplifies indices and conditions, and eliminates the dead code that they reveal."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.cuda_emit.kernel_ir import KernelIR, map_bodies_with_facts
from looprules.tir.build import as_int, index
from looprules.tir.nodes import FALSE, TRUE, Body, If, Loop, Stmt, Store
from looprules.tir.visit import map_own_exprs, substitute_body


def simplify(kernel: KernelIR) -> KernelIR:
    return replace(kernel, body=simplify_body(kernel.body, kernel.facts))


def simplify_body(body: Body, facts: Facts) -> Body:
    return tuple(new for stmt in body for new in _simplify(stmt, facts))


def _simplify(stmt: Stmt, facts: Facts) -> Body:
    if isinstance(stmt, Store):
        indices = tuple(map(facts.simplify_index, stmt.indices))
        return (Store(stmt.buffer, indices, facts.simplify(stmt.value)),)
    if not (isinstance(stmt, Loop) and stmt.thread):
        stmt = map_own_exprs(stmt, facts.simplify)
    match stmt:
        case If(condition=condition) if condition in (TRUE, FALSE):
            return simplify_body(stmt.then if condition == TRUE else stmt.otherwise, facts)
        case Loop(thread=None) if as_int(stmt.extent) == 1 and not stmt.annotations:
            return simplify_body(substitute_body(stmt.body, {stmt.var: index(0)}), facts)
        case Loop(thread=None) if as_int(stmt.extent) == 0:
            return ()
    match stmt := map_bodies_with_facts(stmt, facts, simplify_body):
        case Loop(body=()) | If(then=(), otherwise=()):
            return ()
    return (stmt,)
