"""The legality of `roll`: which of the blocks produce, lead and follow, and the repair of each follower."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.numerics.float_terms import canonical, is_literal
from looprules.analysis.numerics.repair import Repair, repair_of, working_dtype
from looprules.analysis.patterns.chain.match_follower import (
    Follower,
    Leader,
    Weighted,
    match_follower,
    split_weight,
)
from looprules.analysis.patterns.match_reduction import Reduction, match_reduction
from looprules.primitives.chain.shared_axis import Member, private_buffers, require_paddable
from looprules.primitives.support.reduction_nest import NOT_A_REDUCTION
from looprules.primitives.support.refusals import Obstacle
from looprules.tir.nodes import TRUE, BlockIter, Buffer, Load
from looprules.tir.visit import buffers_read, replace_variables, variables


@dataclass(frozen=True, eq=False)
class Rolled:
    """A reduction over the rolled axis. A lone sum of floats has a `term`; if it follows a leader, a `repair` too.

    Its spatial iterators are `rows`, then `features`, on which the term's weight does not depend.
    """

    member: Member
    reduction: Reduction
    rows: tuple[BlockIter, ...]
    features: tuple[BlockIter, ...] = ()
    term: Weighted | None = None
    leader: Rolled | None = None
    follower: Follower | None = None
    repair: Repair | None = None

    @property
    def name(self) -> str:
        return self.member.block.name

    @property
    def spatial(self) -> tuple[BlockIter, ...]:
        return (*self.rows, *self.features)

    @property
    def guarded_iterators(self) -> tuple[BlockIter, ...]:
        """The rows, and the features too if a guard of a follower's terms depends on one."""
        used = {var for guard in (self.follower.guards if self.follower else ()) for var in variables(guard)}
        return self.spatial if any(it.var in used for it in self.features) else self.rows

    @property
    def target(self) -> Load:
        return self.reduction.targets[0]

    @property
    def as_leader(self) -> Leader:
        leader = Leader.of(self.reduction, self.member.facts)
        if leader is None:
            raise Obstacle(
                f"Other blocks read the result of `{self.name}`, which is no maximum or sum of floats."
            )
        return leader


@dataclass(frozen=True)
class Roll:
    """`producers` fill `private` buffers, which have the axis in the given dimension, for `reductions`.

    All share the variables of their outer iterators and of the axis; a follower also those of its leader's rows.
    """

    producers: list[Member]
    reductions: list[Rolled]
    private: dict[Buffer, int]

    def followers(self, leader: Rolled) -> list[Rolled]:
        return [each for each in self.reductions if each.leader is leader]


def match_roll(members: Sequence[Member]) -> Roll:
    first = members[0]
    members = [
        _renamed(member, (*member.outer, member.axis), (*first.outer, first.axis)) for member in members
    ]
    producers = [member for member in members if member.axis.kind == "spatial"]
    reducing = [member for member in members if member.axis.kind != "spatial"]
    results = joint_footprint(member.block for member in reducing).writes
    private = private_buffers(members, lambda member: [member.axis], but=results)
    for n, member in enumerate(members):
        name, touched = member.block.name, footprint(member.block)
        later = joint_footprint(other.block for other in members[n + 1 :]).writes
        if member.block.predicate != TRUE:
            raise Obstacle(f"Block `{name}` has a predicate.")
        if clash := next((buffer for buffer in later if touched.touches(buffer)), None):
            raise Obstacle(f"Block `{name}` uses `{clash.name}`, which a later block overwrites.")
        if member.axis.kind == "spatial":
            require_paddable(member)
            if touched.reads & results:
                raise Obstacle(f"Block `{name}` needs the final result of a reduction. Inline it.")
            if not touched.writes <= private.keys():
                raise Obstacle(f"Block `{name}` stores what none of the others reads.")
    reductions: list[Rolled] = []
    for member in reducing:
        reductions.append(_classify(member, reductions, private))
    return Roll(producers, reductions, private)


def _renamed(member: Member, ours: Sequence[BlockIter], theirs: Sequence[BlockIter]) -> Member:
    """`member` with the variables of `theirs` for those of `ours`."""
    new = {a.var: b.var for a, b in zip(ours, theirs, strict=True)}
    if any(a.dtype is not b.dtype for a, b in new.items()):
        raise Obstacle(
            f"The iterators of block `{member.block.name}` differ in type from those of the others."
        )
    (block,) = replace_variables((member.block,), new)
    assert isinstance(block, type(member.block))
    outer, own = block.iters[: len(member.outer)], block.iters[len(member.outer) :]
    return Member(replace(member.site, stmt=block), outer, own, own[member.own.index(member.axis)])


def _classify(member: Member, earlier: list[Rolled], private: dict[Buffer, int]) -> Rolled:
    name = member.block.name
    leaders = [
        other for other in earlier if footprint(other.member.block).writes & footprint(member.block).reads
    ]
    if len(leaders) > 1 or (leaders and leaders[0].leader):
        raise Obstacle(
            f"Block `{name}` reads the result of `{leaders[-1].name}`, and that of another reduction directly "
            "or through it. Use hoist_factor first."
        )
    leader = leaders[0] if leaders else None
    if leader:
        member = _renamed(member, _leading(member, leader.rows, leader.name), leader.rows)
    reduction, spatial = _reduction(member, private), tuple(it for it in member.own if it.kind == "spatial")
    is_sum = reduction.reducer.kinds == ("sum",) and reduction.targets[0].dtype.is_float
    if not is_sum:
        if leader:
            raise Obstacle(
                f"Block `{name}` reads the result of `{leader.name}`, and only a sum can be repaired."
            )
        return Rolled(member, reduction, spatial)

    value = canonical(reduction.values[0], member.facts)
    count = len(leader.rows) if leader else _count_rows(member, spatial, private)
    term = split_weight(value, [it.var for it in spatial[count:]])
    if term.value is not None and {*buffers_read(term.value)} & {
        *private,
        *([leader.target.buffer] if leader else []),
    }:
        term = split_weight(value, [])
    rolled = Rolled(member, reduction, spatial[:count], spatial[count:], term)
    if leader is None:
        return rolled
    if reduction.init is None or not is_literal(reduction.init[0], 0):
        raise Obstacle(f"Block `{name}` does not start from 0, and a repair would change any other init.")
    follower = match_follower(leader.as_leader, (*term.guards, *term.own), term.weight, member.facts)
    if isinstance(follower, str):
        raise Obstacle(f"Block `{name}` cannot follow `{leader.name}`. {follower}")
    repair = repair_of(follower.term, follower.r, working_dtype(rolled.target.dtype))
    if repair is None:
        raise Obstacle(
            f"Block `{name}` has no repair: no matrix that is free of the data carries its terms from one value "
            f"of `{leader.target.buffer.name}` to another."
        )
    if follower.use == "polynomial" and len(repair.basis) == 1:
        raise Obstacle(
            f"Block `{name}` is no polynomial in a sum, whose running value may take it out of range."
        )
    return replace(rolled, leader=leader, follower=follower, repair=repair)


def _leading(member: Member, rows: Sequence[BlockIter], leader: str) -> list[BlockIter]:
    ours = [it for it in member.own if it.kind == "spatial"][: len(rows)]
    facts: Facts = member.facts
    if len(ours) < len(rows) or not all(
        facts.equal(a.extent, b.extent) for a, b in zip(ours, rows, strict=True)
    ):
        raise Obstacle(
            f"The spatial iterators of block `{member.block.name}` do not start with those of `{leader}`. "
            "Use transform_block_layout to line them up."
        )
    return ours


def _reduction(member: Member, private: dict[Buffer, int]) -> Reduction:
    block = member.block
    reduction = match_reduction(block, member.facts)
    if reduction is None or reduction.ordered or reduction.init is None:
        raise Obstacle(f"Block `{block.name}` cannot be rolled. {NOT_A_REDUCTION} It also needs an init.")
    if sum(it.kind == "reduce" for it in block.iters) > 1:
        raise Obstacle(
            f"Block `{block.name}` has other reduce iterators. Fuse them with transform_block_layout."
        )
    if any(slot.is_half_sum for slot in reduction.reducer.slots):
        raise Obstacle(f"Block `{block.name}` is a 16-bit sum. Use widen_accumulator first.")
    if not private.keys().isdisjoint(buffers_read(block.init)) or member.axis.var in variables(block.init):
        raise Obstacle(f"Block `{block.name}` starts from one of its terms.")
    return reduction


def _count_rows(member: Member, spatial: Sequence[BlockIter], private: dict[Buffer, int]) -> int:
    """How many of the spatial iterators come before those that no produced element depends on."""
    used = {var for element in member.accesses if element.buffer in private for var in variables(element)}
    moving = [n for n, it in enumerate(spatial) if it.var in used or member.facts.prove(it.extent <= 1)]
    return moving[-1] + 1 if moving and used else len(spatial)
