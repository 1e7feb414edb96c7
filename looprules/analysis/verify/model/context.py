"""A place in a function: the loops and conditions around it, in the two forms that proofs use."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index_or_condition
from looprules.analysis.index_maps.iter_map import covers
from looprules.tir.build import all_of, conjuncts
from looprules.tir.limits import MAX_LOCAL_SIZE
from looprules.tir.nodes import Binary, Expr, Loop, Var
from looprules.tir.visit import substitute, variables


@dataclass(frozen=True, eq=False)
class Place:
    """A statement here runs in the iterations of `ranges` where `guards` hold, if all `choices` fall its way.

    `ranges`, `guards` and `values` are over loop variables. The `local_` fields say the same over the
    iterators of the innermost block, `entry`: that hides how its loops were split, and makes proofs short.
    """

    base: Facts
    loops: tuple[Loop, ...] = ()
    ranges: Mapping[Var, Expr] = field(default_factory=dict)
    guards: tuple[Expr, ...] = ()
    values: Mapping[Var, Expr] = field(default_factory=dict)
    # The variables that hold data, and one token for each branch or loop on the way that data decides.
    opaque: frozenset[Var] = frozenset()
    choices: tuple[object, ...] = ()
    entry: Place | None = None
    local_ranges: Mapping[Var, Expr] = field(default_factory=dict)
    local_guards: tuple[Expr, ...] = ()
    local_values: Mapping[Var, Expr] = field(default_factory=dict)
    data_guards: tuple[Expr, ...] = ()

    def resolve(self, expr: Expr) -> Expr:
        """`expr` over loop variables."""
        return substitute(expr, self.values) if self.values else expr

    def localize(self, expr: Expr) -> Expr:
        """`expr` over the innermost block's iterators."""
        return substitute(expr, self.local_values) if self.local_values else expr

    def is_static(self, expr: Expr) -> bool:
        """Whether an index or a condition depends on loops and sizes alone."""
        return is_index_or_condition(expr, self.opaque)

    @cached_property
    def facts(self) -> Facts:
        return self.base.with_loops(self.ranges).assuming(all_of(self.guards))

    @cached_property
    def local_facts(self) -> Facts:
        if self.entry is None:
            return self.facts
        return self.entry.facts.with_loops(self.local_ranges).assuming(all_of(self.local_guards))

    def prove(self, condition: Expr) -> bool:
        """Whether a condition, as written here, is proved by the simplifier."""
        if self.local_facts.prove(self.localize(condition)):
            return True
        return self.entry is not None and self.facts.prove(self.resolve(condition))

    def prove_by_cases(self, condition: Expr) -> bool:
        """Like `prove`, but also under each side of a guard `a or b` in turn, which the simplifier cannot use."""
        choices = (guard for guard in self.local_guards if isinstance(guard, Binary) and guard.op == "or")
        return self.prove(condition) or any(
            all(self.under(side).prove(condition) for side in (choice.a, choice.b)) for choice in choices
        )

    def under(self, condition: Expr) -> Place:
        parts = conjuncts(condition)
        static = [part for part in parts if self.is_static(part)]
        data = [part for part in parts if not self.is_static(part)]
        if not parts:
            return self
        return replace(
            self,
            guards=(*self.guards, *map(self.resolve, static)),
            local_guards=(*self.local_guards, *map(self.localize, static)),
            data_guards=(*self.data_guards, *data),
            choices=(*self.choices, object()) if data else self.choices,
        )

    def undecided(self) -> Place:
        """Inside something that runs as often as the data says."""
        return replace(self, choices=(*self.choices, object()))

    def inside(self, loop: Loop) -> Place:
        place, extent = self, loop.extent
        if not self.is_static(extent):
            place, extent = self.undecided(), Var("trips", loop.var.dtype)
        return replace(
            place,
            loops=(*self.loops, loop),
            ranges={**self.ranges, loop.var: self.resolve(extent)},
            local_ranges={**self.local_ranges, loop.var: self.localize(extent)},
        )

    def naming(self, var: Var, value: Expr) -> Place:
        """After `var = value`."""
        resolved = self.resolve(value)
        if not self.is_static(value) or resolved.summary.size > MAX_LOCAL_SIZE:
            return replace(self, opaque=self.opaque | {var})
        local_values = {**self.local_values, var: self.localize(value)}
        return replace(self, values={**self.values, var: resolved}, local_values=local_values)

    def without(self, loops: Collection[Var]) -> Place:
        """As if `loops`, and the guards that mention them, were not there."""
        return replace(
            self,
            loops=tuple(loop for loop in self.loops if loop.var not in loops),
            ranges={var: extent for var, extent in self.ranges.items() if var not in loops},
            guards=tuple(guard for guard in self.guards if not mentions([guard], loops)),
        )

    def common_loops(self, other: Place) -> list[Var]:
        """The loops around both places, outermost first."""
        return [var for var in self.ranges if var in other.ranges]


def covers_once(
    place: Place, loops: Collection[Var], values: Sequence[Expr], extents: Sequence[Expr]
) -> bool:
    """Whether `values` hit each point of the box once as `loops` run, for any values of the other loops."""
    outer = place.without(loops)
    if mentions((*extents, *outer.ranges.values()), loops):
        return False
    ranges = {var: extent for var, extent in place.ranges.items() if var in loops}
    predicate = all_of(guard for guard in place.guards if guard not in outer.guards)
    return covers(values, ranges, extents, outer.facts, predicate)


def mentions(exprs: Iterable[Expr], wanted: Collection[Var]) -> bool:
    return any(var in wanted for expr in exprs for var in variables(expr))
