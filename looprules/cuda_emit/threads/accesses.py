"""The accesses of lowered code, and which iteration or thread makes each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import Inverse, inverse_of
from looprules.cuda_emit.kernel_ir import ATOMIC_PREFIX, facts_in
from looprules.tir.build import all_of, negate
from looprules.tir.nests import ranges_of
from looprules.tir.nodes import Body, Buffer, Effect, Expr, If, Load, Loop, Stmt, Store, Var
from looprules.tir.visit import Node, applications, bodies, buffers_written, loads, operands, own_exprs


@dataclass(slots=True, eq=False)
class LoweredAccess:
    """An access in lowered code, with the statement that makes it and those around that, outermost first."""

    element: Load
    writes: bool
    stmt: Stmt
    path: tuple[Stmt, ...]
    facts: Facts

    @property
    def loops(self) -> list[Loop]:
        return [stmt for stmt in self.path if isinstance(stmt, Loop)]

    @property
    def is_atomic(self) -> bool:
        return self.writes and isinstance(self.stmt, Effect) and self.stmt.call.op.startswith(ATOMIC_PREFIX)

    @property
    def guard(self) -> Expr:
        """The conditions under which it happens."""
        return all_of(
            stmt.condition if any(inner is child for inner in stmt.then) else negate(stmt.condition)
            for stmt, child in zip(self.path, (*self.path[1:], self.stmt), strict=False)
            if isinstance(stmt, If)
        )

    def inverse(self, loops: Sequence[Loop], facts: Facts) -> Inverse:
        """From an element to the iteration of `loops` that touches it, for the loops where only one does."""
        return inverse_of(self.element.indices, ranges_of(loops), facts, self.guard)

    def stays_in_own(self, var: Var, inverse: Inverse) -> bool:
        """Whether it touches only elements that `inverse` gives to its own iteration of `var`."""
        return var in inverse.values and self.facts.equal(inverse.at(self.element.indices)[var], var)


def own_touches(stmt: Stmt, path: tuple[Stmt, ...], facts: Facts) -> Iterator[LoweredAccess]:
    """The accesses of `stmt` itself, reads first."""
    for expr in own_exprs(stmt):
        if read := loads(expr):
            written = {id(operands(call)[0]) for call in applications(expr, ("write_to",))}
            for load in read:
                yield LoweredAccess(load, id(load) in written, stmt, path, facts)
    if isinstance(stmt, Store):
        yield LoweredAccess(stmt.target, True, stmt, path, facts)


def buffers_changed(body: Body) -> set[Buffer]:
    """Those that `body` stores to, or that it gives a helper to write."""
    given = (loads(call)[0].buffer for call in applications(body, ("write_to",)))
    return {*buffers_written(body), *given}


def buffers_loaded(node: Node) -> set[Buffer]:
    """Those that `node` reads. An address that it gives a helper to write is no read."""
    given = Counter(loads(call)[0].buffer for call in applications(node, ("write_to",)))
    return set(Counter(load.buffer for load in loads(node)) - given)


def touches(body: Body, facts: Facts, path: tuple[Stmt, ...] = ()) -> Iterator[LoweredAccess]:
    """Every access in `body`, in program order."""
    for stmt in body:
        yield from own_touches(stmt, path, facts)
        for inner, inner_facts in zip(bodies(stmt), facts_in(stmt, facts), strict=True):
            yield from touches(inner, inner_facts, (*path, stmt))
