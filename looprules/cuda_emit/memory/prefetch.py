"""Software prefetching: an iteration asks the L2 cache for what a later one will load.

It takes no registers and no shared memory, and keeps memory busy while the threads compute or wait at a barrier.
"""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.normal_form import is_index
from looprules.cuda_emit.kernel_ir import KernelIR, effect, read_from
from looprules.tir.annotations import PREFETCH
from looprules.tir.attrs import Attrs
from looprules.tir.build import index, within_shape
from looprules.tir.nodes import Binary, Body, Buffer, Expr, If, Let, Load, Loop, Stmt, Store, Var
from looprules.tir.visit import loads, rewrite_stmts, statements, substitute_body, variables


def insert_prefetches(kernel: KernelIR) -> KernelIR:
    def lower(stmt: Stmt) -> Body:
        if not isinstance(stmt, Loop) or type(distance := stmt.annotations.get(PREFETCH)) is not int:
            return (stmt,)
        requests = _Requests(stmt, kernel).in_body(stmt.body)
        ahead = If(
            stmt.var + distance < stmt.extent, substitute_body(requests, {stmt.var: stmt.var + distance})
        )
        return (replace(stmt, body=(ahead, *stmt.body)),) if requests else (stmt,)

    return replace(kernel, body=rewrite_stmts(kernel.body, lower))


class _Requests:
    """The loops and guards of a loop's body, with a prefetch in place of each load that moves on with the loop."""

    def __init__(self, loop: Loop, kernel: KernelIR) -> None:
        self.var, self.facts = loop.var, kernel.facts
        self.locals = {stmt.var for stmt in statements(loop.body) if isinstance(stmt, Let)}
        self.asked: set[Buffer] = set()

    def in_body(self, body: Body, lane: Var | None = None) -> Body:
        return tuple(request for stmt in body for request in self._in_stmt(stmt, lane))

    def _in_stmt(self, stmt: Stmt, lane: Var | None) -> Body:
        match stmt:
            case Loop(kind="vectorized"):  # A vector's first element brings the others.
                return substitute_body(self.in_body(stmt.body, stmt.var), {stmt.var: index(0)})
            case Loop() if self._is_known(stmt.extent) and (inner := self.in_body(stmt.body)):
                return (replace(stmt, body=inner, annotations=Attrs()),)
            case If() if self._is_known(stmt.condition) and (inner := self.in_body(stmt.then, lane)):
                return (If(stmt.condition, inner),)
            case Store() | Let():
                wanted = [load for load in dict.fromkeys(loads(stmt.value)) if self._is_wanted(load, lane)]
                self.asked.update(load.buffer for load in wanted)
                return tuple(
                    If(within_shape(load), (effect("lr_prefetch", read_from(load)),)) for load in wanted
                )
        return ()

    def _is_known(self, expr: Expr) -> bool:
        return not loads(expr) and self.locals.isdisjoint(variables(expr))

    def _is_wanted(self, load: Load, lane: Var | None) -> bool:
        """A scalar, such as a row's mean, is asked for where it is first used."""
        if load.buffer.scope != "global" or not all(is_index(i) and self._is_known(i) for i in load.indices):
            return False
        is_new = load.buffer not in self.asked or lane in variables(load)
        return is_new and any(self._moves(subscript) for subscript in load.indices)

    def _moves(self, subscript: Expr) -> bool:
        """Whether `subscript` goes on with the loop, and does not just come round again, as a remainder does."""
        terms = self.facts.terms(subscript)[0]
        return any(self.var in variables(term) and not _is_remainder(term) for term in terms)


def _is_remainder(term: Expr) -> bool:
    return isinstance(term, Binary) and term.op == "%"
