"""Loop unswitching for a select: `x if clear or visible else fill` tests `clear` once for a whole nest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.tir.annotations import UNSWITCH
from looprules.tir.build import all_of, conjuncts, negate
from looprules.tir.nests import loop_chain, wrap
from looprules.tir.nodes import Binary, Body, Expr, If, Loop, Select, Stmt, Store
from looprules.tir.visit import buffers_read, rewrite_stmts, variables


def unswitch_selects(kernel: KernelIR) -> KernelIR:
    return replace(kernel, body=rewrite_stmts(kernel.body, _unswitch))


def _unswitch(stmt: Stmt) -> Body:
    if not (isinstance(stmt, Loop) and UNSWITCH in stmt.annotations):
        return (stmt,)
    loops, body = loop_chain(stmt)
    match body:
        case (Store(value=Select(condition, then)) as store,):
            moving = {loop.var for loop in loops}
            enough = _invariant_part(condition, lambda part: moving.isdisjoint(variables(part)))
            if enough is not None and store.buffer not in buffers_read(enough):
                rest = replace(store, value=Facts().assuming(negate(enough)).simplify(store.value))
                return (If(enough, wrap(loops, (replace(store, value=then),)), wrap(loops, (rest,))),)
    return (stmt,)


def _invariant_part(condition: Expr, is_invariant: Callable[[Expr], bool]) -> Expr | None:
    """A condition that implies `condition`, made of what it tests first."""
    if is_invariant(condition):
        return condition
    if isinstance(condition, Binary) and condition.op == "or":
        return _invariant_part(condition.a, is_invariant)
    if len(parts := conjuncts(condition)) == 1:
        return None
    found = [_invariant_part(part, is_invariant) for part in parts]
    return None if None in found else all_of(part for part in found if part is not None)
