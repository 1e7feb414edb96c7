"""roll: fuses reductions that read one another's final results into one loop over tiles, as FlashAttention does.

A follower uses its leader's running value in place of the final one, and is repaired whenever that changes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.numerics.float_terms import implies, masked, unwiden, with_safe_loads
from looprules.analysis.numerics.repair import working_dtype
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.reducer import Reducer, Slot
from looprules.primitives.chain.alignment import loaded_edge
from looprules.primitives.chain.cut import Cut
from looprules.primitives.chain.new_nests import iterator
from looprules.primitives.chain.roll_match import Roll, Rolled, match_roll
from looprules.primitives.chain.shared_axis import Member, first_loop, members_of
from looprules.primitives.chain.stand_ins import StandIn, stand_in
from looprules.primitives.support.build_nest import new_loop
from looprules.primitives.support.reduction_nest import accumulate
from looprules.primitives.support.refusals import refusing, require_positive
from looprules.tir.build import all_of, binary, cast, ceildiv, const, fold, select
from looprules.tir.dtypes import DType
from looprules.tir.nodes import FALSE, BlockIter, Body, Const, Expr, IterKind, Load, PrimFunc, Stmt, Var
from looprules.tir.visit import variables


def roll(func: PrimFunc, loops: Sequence[Var], width: int, align: bool = False) -> tuple[PrimFunc, Var]:
    """Runs sibling blocks together, `width` iterations of each one's loop at a time. Returns the loop over steps.

    Blocks whose loop is spatial produce elements for the others, which reduce over theirs. Legal when each
    reduction reads at most one other's result, is then a sum from 0, and has a repair. It changes roundings,
    and a weight that a condition hides multiplies its value, as 0.

    With `align`, the last step ends at a loaded length, or the first starts at a loaded start. That is legal when
    the keys outside it have weights of 0, whatever their values.
    """
    with refusing("roll", first_loop(func, loops)):
        require_positive(width=width)
        members = members_of(func, loops)
        steps = _Steps(members, match_roll(members), width, align)
        stmts = (*steps.before, replace(steps.loop, body=tuple(steps.inside)), *steps.after)
        return steps.cut.finish(stmts), steps.loop.var


class _Steps:
    """Builds the nests before, inside and after the loop. Their statements are given over the old iterators."""

    def __init__(self, members: list[Member], found: Roll, width: int, align: bool) -> None:
        plain = [
            each for each in found.reductions if not (found.followers(each) or each.leader or each.features)
        ]
        count = ceildiv(members[0].axis.extent, width)
        # A block that keeps its init needs a step to run it in.
        count = function_facts(members[0].site.func).simplify_index(fold("max", count, 1) if plain else count)
        self.loop = new_loop("step", count)
        self.step = iterator("vstep", self.loop.extent, self.loop.var)
        column, edge = iterator("vj", width), loaded_edge(found) if align else None
        self.cut = cut = Cut(members, found.private, self.step, column, len(members[0].outer), edge)
        self.before: list[Stmt] = []
        self.inside: list[Stmt] = []
        self.after: list[Stmt] = []
        # For each follower: its leader's operand, the stand-in for its result, and the stored repair.
        self._leads: dict[Rolled, tuple[Expr, StandIn, list[list[Expr]]]] = {}
        self._has_terms: dict[tuple[Expr, ...], Expr] = {}

        for member in found.producers:
            self._emit(member.block.name, "spatial", *cut.padded(member))
        for each in found.reductions:
            block = each.member.block
            if followers := found.followers(each):
                self._lead(each, followers)
            elif each.leader:
                self._follow(each, *self._leads[each])
            elif each in plain or each.term is None:
                self._emit(
                    each.name, "reduce", (*each.spatial, cut.summed), cut.unpadded(block.body), block.init
                )
            else:
                self._start(each, each.spatial, [each.target], each.reduction.init or ())
                self._add_products(each, [each.target], [masked(self._guards(each), each.term.weight, 0)])

    # The parts that blocks play

    def _lead(self, each: Rolled, followers: list[Rolled]) -> None:
        """Reduces a step, works out the followers' repairs, and updates the result."""
        cut, leader, rows, reducer = self.cut, each.as_leader, each.spatial, each.reduction.reducer
        operand = leader.only_where(cut.inside)
        if not isinstance(unwiden(operand), Load):
            operand = self._compute(each, "operand", (*rows, cut.column), operand)
        (part,) = self._reduce_step(each, each.name, reducer, rows, [operand])

        counts = fold("min", (self.step.var + 1) * cut.column.extent, cut.key.extent), cut.key.extent
        factors: dict[Expr, Load] = {}
        shifts: dict[Expr, Load] = {}

        def carry(new: Expr) -> Load:
            if new not in shifts:
                shifts[new] = self._temporary(each, "shift", rows, new.dtype)
            return shifts[new]

        def stored(entry: Expr, changed: Expr, is_diagonal: bool) -> Expr:
            if isinstance(entry, Const):
                return entry
            if (entry := select(changed, entry, const(is_diagonal, entry.dtype))) not in factors:
                factors[entry] = self._temporary(each, "repair", (self.step, *rows), entry.dtype)
            return factors[entry]

        for other in followers:
            assert other.follower is not None and other.repair is not None
            standing, dtype = (
                stand_in(leader, other.follower, part, counts, carry),
                working_dtype(other.target.dtype),
            )
            matrix = other.repair.at(cast(dtype, standing.old), cast(dtype, standing.new))
            entries = [
                [stored(x, standing.changed, i == j) for j, x in enumerate(row)]
                for i, row in enumerate(matrix)
            ]
            self._leads[other] = operand, standing, entries
        starts = [*(const(0, new.dtype) for new in shifts), leader.start]
        self._start(each, rows, [*shifts.values(), each.target], starts)
        targets = [*factors.values(), *shifts.values(), each.target]
        body = assign_together(targets, [*factors, *shifts, *reducer.combine([each.target], [part])])
        self._emit(cut.name(f"{each.name}_repair"), "spatial", rows, body)

    def _follow(self, each: Rolled, operand: Expr, standing: StandIn, matrix: list[list[Expr]]) -> None:
        assert each.follower is not None and each.repair is not None and each.leader is not None
        cut, follower, target, spatial = self.cut, each.follower, each.target, each.spatial
        sums = [target, *(self._temporary(each, "basis", spatial, target.dtype) for _ in matrix[1:])]
        self._start(each, spatial, sums, [const(0, target.dtype)] * len(sums))
        guards = self._guards(each)
        if follower.is_weight:  # It is 0 already where the operand is -inf, as it is past the end.
            mask = each.leader.as_leader.mask
            # Only the last ones can go, since a guard keeps the loads of those after it in bounds.
            while guards and (len(guards) == 1 or implies(mask, guards[-1], each.member.facts)):
                guards.pop()
        terms = [masked(guards, follower.fill(t, operand, standing.current), 0) for t in each.repair.basis]
        repaired = [_dot(row, sums) for row in matrix]
        if each.features:
            self._add_products(each, sums, terms, assign_together(sums, repaired))
        else:
            reducer = Reducer((Slot("sum", target.dtype),) * len(sums))
            parts = self._reduce_step(
                each, each.name, reducer, spatial, [cast(target.dtype, t) for t in terms]
            )
            body = assign_together(sums, reducer.combine(repaired, parts))
            self._emit(cut.name(f"{each.name}_carry"), "reduce", spatial, body)
        if standing.undefined != FALSE:
            is_nan = all_of([standing.undefined, self._any_term(each, follower.guards)])
            body = assign_together([target], [select(is_nan, const(math.nan, target.dtype), target)])
            self.after.append(cut.nest(cut.name(f"{each.name}_finish"), cut.outer, spatial, body))

    def _add_products(self, each: Rolled, sums: list[Load], terms: list[Expr], repair: Body = ()) -> None:
        """Computes the weights once for all features, repairs the sums, and adds to them as a plain product."""
        assert each.term is not None
        cut = self.cut
        if each.term.value is not None:
            value, rows = each.term.value, {it.var for it in each.rows}
            # What no row counts may be anything, even outside its buffer, so the value is hidden too.
            hidden = [guard for guard in each.term.guards if rows.isdisjoint(variables(guard))]
            if len(hidden) < len(each.term.guards):
                value = with_safe_loads(value, each.member.facts.assuming(all_of(hidden)))
            weights = [self._compute(each, "weight", (*each.rows, cut.column), term) for term in terms]
            terms = [each.term.of(weight, masked([cut.inside, *hidden], value, 0)) for weight in weights]
        if repair:
            self._emit(cut.name(f"{each.name}_rescale"), "reduce", each.spatial, repair)
        added = [binary("+", total, cast(total.dtype, term)) for total, term in zip(sums, terms, strict=True)]
        self._emit(each.name, "reduce", (*each.spatial, cut.summed), assign_together(sums, added))

    def _any_term(self, each: Rolled, guards: tuple[Expr, ...]) -> Expr:
        """Whether the row has a term that no guard hides: in closed form, or else by one more reduction."""
        if guards not in self._has_terms:
            found = self.cut.has_terms(each)
            if found is None:
                spatial, name = each.guarded_iterators, self.cut.name(f"{each.name}_any")
                found, reducer = (
                    self._temporary(each, "any", spatial, DType.BOOL),
                    Reducer((Slot("or", DType.BOOL),)),
                )
                self._start(each, spatial, [found], reducer.identity)
                parts = self._reduce_step(each, name, reducer, spatial, [all_of(self._guards(each))])
                self._emit(
                    self.cut.name(f"{name}_carry"), "reduce", spatial, accumulate(reducer, [found], parts)
                )
            self._has_terms[guards] = found
        return self._has_terms[guards]

    def _guards(self, each: Rolled) -> list[Expr]:
        assert each.term is not None
        return [self.cut.inside, *each.term.guards, *each.term.own]

    # Buffers and nests

    def _temporary(self, each: Rolled, suffix: str, own: Sequence[BlockIter], dtype: DType) -> Load:
        return self.cut.temporary(
            each.target, suffix, (*self.cut.outer, *own), dtype, each.target.buffer.scope
        )

    def _compute(self, each: Rolled, suffix: str, own: Sequence[BlockIter], value: Expr) -> Load:
        element = self._temporary(each, suffix, (self.step, *own), value.dtype)
        self._emit(
            self.cut.name(f"{each.name}_{suffix}"), "spatial", own, assign_together([element], [value])
        )
        return element

    def _reduce_step(
        self, each: Rolled, name: str, reducer: Reducer, own: Sequence[BlockIter], values: Sequence[Expr]
    ) -> list[Load]:
        parts = [self._temporary(each, "step", (self.step, *own), slot.dtype) for slot in reducer.slots]
        body, init = accumulate(reducer, parts, values), assign_together(parts, reducer.identity)
        self._emit(name, "spatial", (*own, self.cut.summed), body, init)
        return parts

    def _start(
        self, each: Rolled, own: Sequence[BlockIter], targets: Sequence[Load], values: Sequence[Expr]
    ) -> None:
        name = self.cut.name(f"{each.name}_init")
        self.before.append(self.cut.nest(name, self.cut.outer, own, assign_together(targets, values)))

    def _emit(self, name: str, step: IterKind, own: Sequence[BlockIter], body: Body, init: Body = ()) -> None:
        self.inside.append(
            self.cut.nest(name, (*self.cut.outer, replace(self.step, kind=step)), own, body, init)
        )


def _dot(row: Sequence[Expr], sums: Sequence[Load]) -> Expr:
    pairs = [(total, cast(total.dtype, entry)) for total, entry in zip(sums, row, strict=True)]
    terms = [a if b == const(1, b.dtype) else binary("*", a, b) for a, b in pairs if b != const(0, b.dtype)]
    return sum(terms[1:], terms[0])
