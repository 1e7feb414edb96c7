"""roll: fuses reductions that read one another's final results into one loop over tiles, as FlashAttention does.

A follower uses its leader's running value in place of the final one, and is repaired whenever that changes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.arith.projection import exists
from looprules.analysis.numerics.float_terms import implies, masked, peel_mask, unwiden, with_safe_loads
from looprules.analysis.numerics.repair import working_dtype
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.match_follower import MAXIMA, Follower
from looprules.analysis.patterns.reducer import Reducer, Slot
from looprules.primitives.reduction.roll_match import Roll, Rolled, match_roll
from looprules.primitives.reduction.stand_ins import StandIn, stand_in
from looprules.primitives.support.build_nest import new_loop
from looprules.primitives.support.cleanup import tidy_block
from looprules.primitives.support.names import unique_name
from looprules.primitives.support.reduction_nest import accumulate
from looprules.primitives.support.refusals import refusing
from looprules.primitives.support.shared_axis import (
    Member,
    first_loop,
    gather,
    guard_loads,
    iterator,
    members_of,
    new_nest,
    require_positive,
    reshaped,
    stem_of,
    with_buffers,
)
from looprules.primitives.support.sites import handle_keys
from looprules.tir.build import all_of, binary, cast, ceildiv, const, fold, select
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    FALSE,
    TRUE,
    Block,
    BlockIter,
    Body,
    Buffer,
    Const,
    Expr,
    If,
    IterKind,
    Load,
    PrimFunc,
    Stmt,
    Var,
)
from looprules.tir.visit import map_accesses, map_exprs, substitute_body, variables


def roll(func: PrimFunc, loops: Sequence[Var], width: int) -> tuple[PrimFunc, Var]:
    """Runs sibling blocks together, `width` iterations of each one's loop at a time. Returns the loop over steps.

    Blocks whose loop is spatial produce elements for the others, which reduce over theirs. Legal when each
    reduction reads at most one other's result, is then a sum from 0, and has a repair. It changes roundings,
    and a weight that a condition hides multiplies its value, as 0.
    """
    with refusing("roll", first_loop(func, loops)):
        return _rolled(func, loops, width)


def _rolled(func: PrimFunc, loops: Sequence[Var], width: int) -> tuple[PrimFunc, Var]:
    require_positive(width=width)
    members = members_of(func, loops)
    steps = _Steps(func, members[0], match_roll(members), width)
    stmts = (*steps.before, replace(steps.loop, body=tuple(steps.inside)), *steps.after)
    return with_buffers(gather(members, stmts), steps.moved, steps.temps), steps.loop.var


class _Steps:
    """Builds the nests before, inside and after the loop. Their statements are given over the old iterators."""

    def __init__(self, func: PrimFunc, first: Member, found: Roll, width: int) -> None:
        self.func, self.private, self.outer, self.key = func, found.private, first.outer, first.axis
        facts, length = function_facts(func), first.axis.extent
        leaders = [
            each for each in found.reductions if any(other.leader is each for other in found.reductions)
        ]
        plain = [each for each in found.reductions if not (each in leaders or each.leader or each.features)]
        # A block that keeps its init needs a step to run it in.
        count = fold("max", ceildiv(length, width), 1) if plain else ceildiv(length, width)
        self.loop = new_loop("step", facts.simplify_index(count))
        self.step, self.column = iterator("vstep", self.loop.extent, self.loop.var), iterator("vj", width)
        is_whole = facts.equal(self.step.extent * width, length)
        self.inside_axis = TRUE if is_whole else self.key.var < length
        self.moved = {
            buffer: reshaped(buffer, at, 1, [self.column.extent]) for buffer, at in self.private.items()
        }
        self.moved = {
            old: reshaped(new, self._step_dimension(old), 0, [self.step.extent])
            for old, new in self.moved.items()
        }
        self.before: list[Stmt] = []
        self.inside: list[Stmt] = []
        self.after: list[Stmt] = []
        self.temps: list[Buffer] = []
        self._names = {*handle_keys(func), *(each.name for each in (*func.params, *func.temps))}
        self._has_terms: dict[tuple[Expr, ...], Expr] = {}

        for member in found.producers:
            self._produce(member)
        operands: dict[Rolled, Expr] = {}
        stand_ins: dict[Rolled, tuple[StandIn, list[list[Expr]]]] = {}
        for each in found.reductions:
            if each in leaders:
                followers = [other for other in found.reductions if other.leader is each]
                operands[each] = self._lead(each, followers, stand_ins)
            elif each.leader:
                self._follow(each, operands[each.leader], *stand_ins[each])
            elif each in plain or each.term is None:
                self._reduce(each)
            else:
                self._start(each, [each.target], each.reduction.init or ())
                self._add_products(each, [each.target], [masked(self._guards(each), each.term.weight, 0)])

    # The parts that blocks play

    def _produce(self, member: Member) -> None:
        def guarded(body: Body) -> Body:
            return map_exprs(body, lambda expr: guard_loads(expr, member, self.inside_axis, self.private))

        own = [self.column if it is member.axis else it for it in member.own]
        self._emit(member.block.name, "spatial", own, guarded(member.block.body), guarded(member.block.init))

    def _reduce(self, each: Rolled) -> None:
        block = each.member.block
        body = block.body if self.inside_axis == TRUE else (If(self.inside_axis, block.body),)
        self._emit(block.name, "reduce", (*each.rows, *each.features, self._summed), body, block.init)

    def _lead(
        self, each: Rolled, followers: list[Rolled], stand_ins: dict[Rolled, tuple[StandIn, list[list[Expr]]]]
    ) -> Expr:
        """Reduces a step, works out the followers' repairs, and updates the result. Returns the operand."""
        leader, rows = each.as_leader, (*each.rows, *each.features)
        reducer, fill = each.reduction.reducer, -math.inf if leader.kind in MAXIMA else 0
        conditions, value = peel_mask(leader.operand, fill)
        operand = masked([self.inside_axis, *conditions], value, fill)
        if not (isinstance(unwiden(operand), Load) and self.inside_axis == TRUE):
            operand = self._compute(each, "operand", (*rows, self.column), operand)
        part = self._temporary(each, "step", (self.step, *rows), each.target.dtype)
        body, init = accumulate(reducer, [part], [operand]), assign_together([part], reducer.identity)
        self._emit(each.name, "spatial", (*rows, self._summed), body, init)

        (total,) = reducer.combine([each.target], [part])
        seen = fold("min", (self.step.var + 1) * self.column.extent, self.key.extent)
        carried, starts, updates = [each.target], [leader.start], [total]
        factors: dict[Expr, Load] = {}
        shifts: dict[Expr, Load] = {}

        def stored(entry: Expr) -> Expr:
            if not isinstance(entry, Const) and entry not in factors:
                factors[entry] = self._temporary(each, "repair", (self.step, *rows), entry.dtype)
            return factors.get(entry, entry)

        def carry(new: Expr) -> Load:
            if new not in shifts:
                shifts[new] = self._temporary(each, "shift", rows, new.dtype)
                carried.append(shifts[new])
                starts.append(const(0, new.dtype))
                updates.append(new)
            return shifts[new]

        for other in followers:
            assert other.follower is not None and other.repair is not None
            standing = stand_in(leader, other.follower, part, (seen, self.key.extent), carry)
            dtype = working_dtype(other.target.dtype)
            matrix = other.repair.at(cast(dtype, standing.old), cast(dtype, standing.new))
            entries = [
                [
                    stored(
                        entry
                        if isinstance(entry, Const)
                        else select(standing.changed, entry, const(i == j, dtype))
                    )
                    for j, entry in enumerate(row)
                ]
                for i, row in enumerate(matrix)
            ]
            stand_ins[other] = standing, entries
        self._start(each, carried, starts)
        body = (
            *assign_together(list(factors.values()), list(factors)),
            *assign_together(carried[::-1], updates[::-1]),
        )
        self._emit(self._name(f"{each.name}_repair"), "spatial", rows, body)
        return operand

    def _follow(self, each: Rolled, operand: Expr, standing: StandIn, matrix: list[list[Expr]]) -> None:
        assert each.follower is not None and each.repair is not None and each.leader is not None
        follower, target, spatial = each.follower, each.target, (*each.rows, *each.features)
        sums = [target, *(self._temporary(each, "basis", spatial, target.dtype) for _ in matrix[1:])]
        self._start(each, sums, [const(0, target.dtype)] * len(sums))
        guards = self._guards(each)
        if follower.is_weight:  # It is 0 already where the operand is -inf, as it is past the end.
            mask = each.leader.as_leader.mask
            guards = [guard for guard in guards[1:] if not implies(mask, guard, each.member.facts)]
            guards = [self.inside_axis, *guards] if guards else []
        terms = [masked(guards, follower.fill(t, operand, standing.current), 0) for t in each.repair.basis]
        repaired = [_dot(row, sums) for row in matrix]
        if each.features:
            self._add_products(each, sums, terms, assign_together(sums, repaired))
        else:
            parts = [self._temporary(each, "step", (self.step, *spatial), target.dtype) for _ in sums]
            reducer = Reducer((Slot("sum", target.dtype),) * len(sums))
            body = accumulate(reducer, parts, [cast(target.dtype, term) for term in terms])
            self._emit(
                each.name, "spatial", (*spatial, self._summed), body, assign_together(parts, reducer.identity)
            )
            body = assign_together(sums, reducer.combine(repaired, parts))
            self._emit(self._name(f"{each.name}_carry"), "reduce", spatial, body)
        if standing.undefined != FALSE:
            is_nan = all_of([standing.undefined, self._any_term(each, follower)])
            body = assign_together([target], [select(is_nan, const(math.nan, target.dtype), target)])
            self.after.append(self._nest(self._name(f"{each.name}_finish"), self.outer, spatial, body))

    def _add_products(self, each: Rolled, sums: list[Load], terms: list[Expr], repair: Body = ()) -> None:
        """Computes the weights once for all features, repairs the sums, and adds to them as a plain product."""
        assert each.term is not None
        if each.term.value is not None:
            value, rows = each.term.value, {it.var for it in each.rows}
            # What no row counts may be anything, even outside its buffer, so the value is hidden too.
            hidden = [guard for guard in each.term.guards if rows.isdisjoint(variables(guard))]
            if len(hidden) < len(each.term.guards):
                value = with_safe_loads(value, each.member.facts.assuming(all_of(hidden)))
            value = masked([self.inside_axis, *hidden], value, 0)
            weights = [self._compute(each, "weight", (*each.rows, self.column), term) for term in terms]
            terms = [each.term.of(weight, value) for weight in weights]
        spatial = (*each.rows, *each.features)
        if repair:
            self._emit(self._name(f"{each.name}_rescale"), "reduce", spatial, repair)
        added = [binary("+", total, cast(total.dtype, term)) for total, term in zip(sums, terms, strict=True)]
        self._emit(each.name, "reduce", (*spatial, self._summed), assign_together(sums, added))

    def _any_term(self, each: Rolled, follower: Follower) -> Expr:
        """Whether the row has a term that no guard hides: in closed form, or else by one more reduction."""
        if follower.guards not in self._has_terms:
            facts = function_facts(self.func).with_loops(
                {it.var: it.extent for it in (*self.outer, *each.rows)}
            )
            found = exists(all_of(follower.guards), {self.key.var: self.key.extent}, facts)
            if found is None:
                used = {*variables(all_of(follower.guards))}
                spatial = (*each.rows, *(it for it in each.features if it.var in used))
                found, reducer = (
                    self._temporary(each, "any", spatial, DType.BOOL),
                    Reducer((Slot("or", DType.BOOL),)),
                )
                part = self._temporary(each, "any_step", (self.step, *spatial), DType.BOOL)
                self._start(each, [found], reducer.identity, spatial)
                body = accumulate(reducer, [part], [all_of(self._guards(each))])
                name = self._name(f"{each.name}_any")
                self._emit(
                    name, "spatial", (*spatial, self._summed), body, assign_together([part], reducer.identity)
                )
                self._emit(
                    self._name(f"{name}_carry"), "reduce", spatial, accumulate(reducer, [found], [part])
                )
            self._has_terms[follower.guards] = found
        return self._has_terms[follower.guards]

    def _guards(self, each: Rolled) -> list[Expr]:
        assert each.term is not None
        return [self.inside_axis, *each.term.guards, *each.term.own]

    # Buffers and nests

    @property
    def _summed(self) -> BlockIter:
        return replace(self.column, kind="reduce")

    def _step_dimension(self, buffer: Buffer) -> int:
        return min(len(self.outer), self.private[buffer])

    def _name(self, name: str) -> str:
        self._names.add(name := unique_name(name, self._names))
        return name

    def _temporary(self, each: Rolled, suffix: str, own: Sequence[BlockIter], dtype: DType) -> Load:
        iters, like = (*self.outer, *own), each.target.buffer
        stem = stem_of(like)
        self.temps.append(
            Buffer(self._name(f"{stem}_{suffix}"), tuple(it.extent for it in iters), dtype, like.scope)
        )
        return Load(self.temps[-1], tuple(it.var for it in iters))

    def _compute(self, each: Rolled, suffix: str, own: Sequence[BlockIter], value: Expr) -> Load:
        element = self._temporary(each, suffix, (self.step, *own), value.dtype)
        self._emit(self._name(f"{each.name}_{suffix}"), "spatial", own, assign_together([element], [value]))
        return element

    def _start(
        self,
        each: Rolled,
        targets: Sequence[Load],
        values: Sequence[Expr],
        own: Sequence[BlockIter] | None = None,
    ) -> None:
        own = (*each.rows, *each.features) if own is None else own
        self.before.append(
            self._nest(self._name(f"{each.name}_init"), self.outer, own, assign_together(targets, values))
        )

    def _emit(self, name: str, step: IterKind, own: Sequence[BlockIter], body: Body, init: Body = ()) -> None:
        self.inside.append(self._nest(name, (*self.outer, replace(self.step, kind=step)), own, body, init))

    def _nest(
        self, name: str, outer: Sequence[BlockIter], own: Sequence[BlockIter], body: Body, init: Body = ()
    ) -> Stmt:
        def place(element: Load) -> Load:
            if element.buffer not in self.private:
                return element
            indices = list(element.indices)
            indices[self.private[element.buffer]] = self.column.var
            indices.insert(self._step_dimension(element.buffer), self.step.var)
            return Load(self.moved[element.buffer], tuple(indices))

        key = {self.key.var: self.step.var * self.column.extent + self.column.var}
        body, init = (substitute_body(map_accesses(part, place), key) for part in (body, init))
        block = tidy_block(Block(name, (*outer, *own), body, init), self.func)
        return new_nest(name, outer, own, block.body, block.init)


def _dot(row: Sequence[Expr], sums: Sequence[Load]) -> Expr:
    pairs = [(total, cast(total.dtype, entry)) for total, entry in zip(sums, row, strict=True)]
    terms = [a if b == const(1, b.dtype) else binary("*", a, b) for a, b in pairs if b != const(0, b.dtype)]
    return sum(terms[1:], terms[0])
