"""The loops and conditions around a statement, and the box that holds its iterations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from looprules.analysis.arith.facts import Facts
from looprules.primitives.normalize.storage import largest
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.speculation import certain_subscripts
from looprules.tir.build import all_of, conjuncts, index, or_zero, summands
from looprules.tir.nodes import TRUE, Expr, Loop, Var
from looprules.tir.visit import declared_variables, loads, variables


@dataclass(frozen=True)
class Scope:
    """`loops` have their own extents, and `bounds` ones that never change, where there are such.

    A point of that box runs where `guard` holds. `facts` hold in all of it.
    """

    facts: Facts
    loops: Mapping[Var, Expr] = field(default_factory=dict)
    bounds: Mapping[Var, Expr] = field(default_factory=dict)
    guard: Expr = TRUE

    @property
    def extents(self) -> list[Expr]:
        return [self.bounds.get(var, extent) for var, extent in self.loops.items()]

    @property
    def is_tight(self) -> bool:
        """Whether the box is not much larger than the iterations. With a loaded extent it may be."""
        return len(self.bounds) == len(self.loops) and not any(map(loads, self.loops.values()))

    @property
    def unguarded(self) -> Scope:
        return replace(self, guard=TRUE)

    def box(self) -> list[Expr]:
        for var in self.loops:
            if var not in self.bounds:
                raise Obstacle(
                    f"each step of loop `{var.name}` must be kept, and nothing bounds their number"
                )
        return self.extents

    def is_uniform(self, expr: Expr) -> bool:
        return self.loops.keys().isdisjoint(variables(expr))

    def where(self, condition: Expr) -> Scope:
        return replace(self, guard=all_of([self.guard, condition]))

    def inside(self, loop: Loop, extent: Expr) -> Scope:
        bound = self._bound(loop, extent)
        guard = self.guard if bound is extent else all_of([self.guard, loop.var < extent])
        bounds = self.bounds if bound is None else {**self.bounds, loop.var: bound}
        facts = self.facts.with_loop(loop.var, extent if bound is None else bound)
        return Scope(facts, {**self.loops, loop.var: extent}, bounds, guard)

    def below(self, depth: int) -> tuple[dict[Var, Expr], Expr]:
        """The loops from `depth` down, and the guard of their iterations. Only loaded extents stay uneven."""
        loops, parts = {}, conjuncts(self.guard)
        for var, extent in list(self.loops.items())[depth:]:
            loops[var] = self.bounds.get(var, extent)
            if (loads(extent) or var not in self.bounds) and (mask := var < extent) in parts:
                earlier = parts[: parts.index(mask)]
                loops[var] = or_zero(all_of(earlier), extent)
                parts.remove(mask)
        return loops, all_of(parts)

    def _bound(self, loop: Loop, extent: Expr) -> Expr | None:
        if not loads(extent):
            if self.is_uniform(extent):
                return extent
            box = [Loop(var, bound, ()) for var, bound in self.bounds.items()]
            if self.is_uniform(bound := largest(extent, box, self.facts)):
                return bound
        if (highest := self.facts.bounds(extent)[1]) is not None and highest < 1 << 16:
            return index(highest)
        return self._room(loop)

    def _room(self, loop: Loop) -> Expr | None:
        """The length of an axis along which every iteration takes one step. A longer loop would leave it."""
        inner = set(declared_variables((loop,)))
        for subscript, length, _ in certain_subscripts(loop.body, self.facts):
            if [term for term in summands(subscript) if inner.intersection(variables(term))] == [loop.var]:
                return length
        return None
