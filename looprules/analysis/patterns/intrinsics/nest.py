"""The loops that one instruction is to replace, as a single store at each point of a box."""

from __future__ import annotations

import copy

from looprules.analysis.arith.facts import Facts
from looprules.tir.build import all_of, as_int, conjuncts, flat_index, index, negate
from looprules.tir.nodes import (
    Block,
    Expr,
    If,
    Load,
    Loop,
    Stmt,
    Store,
    Var,
)
from looprules.tir.strides import offset_of
from looprules.tir.visit import (
    substitute,
    substitute_body,
    variables,
)


class Mismatch(Exception):
    """Why the loops do not mean what the intrinsic means."""


class Nest:
    """Loops of constant extents around one store. If it is `ragged`, it skips the points that fail its `edges`."""

    def __init__(self, loop: Stmt, facts: Facts, ragged: bool = False) -> None:
        self.outside, self.extents, guards = facts, dict[Var, int](), list[Expr]()
        body: tuple[Stmt, ...] = (loop,)
        while not (len(body) == 1 and isinstance(store := body[0], Store)):
            match body:
                case (Loop(thread=None) as inner,) if count := as_int(inner.extent):
                    self.extents[inner.var], body = count, inner.body
                    facts = facts.with_loop(inner.var, inner.extent)
                case (If(otherwise=()) as branch,):
                    guards, body = [*guards, branch.condition], branch.then
                case (Block(init=()) as block,):
                    guards.append(block.predicate)
                    body = substitute_body(block.body, block.bindings)
                case _:
                    raise Mismatch("it must be unbound loops of constant extents around a single store")
        self.guard = facts.simplify(all_of(guards))
        self.edges = list(filter(self.varies, conjuncts(self.guard)))
        if ragged:
            self.guard = all_of(part for part in conjuncts(self.guard) if not self.varies(part))
        elif self.edges:
            raise Mismatch(f"`{self.guard}` may hold in only some of its iterations")
        self.facts = facts.assuming(self.guard)
        self.target = Load(store.buffer, tuple(map(self.facts.simplify_index, store.indices)))
        self.value = self.facts.simplify(store.value)
        self.extents = {var: count for var, count in self.extents.items() if count > 1}

    def narrowed(self, extents: dict[Var, int], outer: dict[Var, Expr]) -> Nest:
        """The same store under other loops, for a matcher that has split off the `outer` ones."""
        part = copy.copy(self)
        part.extents, part.outside = extents, self.outside.with_loops(outer)
        part.facts = self.facts.with_loops(outer | {var: index(count) for var, count in extents.items()})
        return part

    def varies(self, expr: Expr) -> bool:
        return any(var in self.extents for var in variables(expr))

    def at_start(self, expr: Expr) -> Expr:
        return self.outside.simplify(substitute(expr, dict.fromkeys(self.extents, index(0))))

    def first(self, element: Load) -> Load:
        return Load(element.buffer, tuple(map(self.at_start, element.indices)))

    def position(self, loops: list[Var]) -> Expr:
        return flat_index(loops, [index(self.extents[var]) for var in loops])

    def is_dense(self, element: Load, position: Expr) -> bool:
        """Whether `element` lies `position` elements past the first."""
        return self.facts.equal(offset_of(element), offset_of(self.first(element)) + position)

    def uniform(self, condition: Expr) -> Expr | None:
        """`condition` without the loops, if it is the same in all their iterations."""
        start = self.at_start(condition)
        if not self.varies(condition) or (
            self.facts.assuming(start).prove(condition)
            and self.facts.assuming(negate(start)).prove(negate(condition))
        ):
            return start
        return None
