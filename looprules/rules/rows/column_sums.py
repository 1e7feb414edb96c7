"""Finds the sums down columns that can share the pass of a chain over rows, as those of a norm's backward can."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from looprules.analysis.memo import by_identity
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage
from looprules.rules.engine.anchors import nest_name, stages_from
from looprules.rules.engine.rule import Declined
from looprules.rules.rows.align_iterators import Member, align, align_column_sum, seed_of
from looprules.rules.rows.column_planner import MAX_COLUMNS
from looprules.rules.rows.match import MAX_MEMBERS, RowGroup, group_around, why_not_join
from looprules.rules.rows.plan import REGISTER_BYTES
from looprules.rules.rows.planner import MAX_BLOCK
from looprules.target import VECTOR_BYTES
from looprules.tir.build import index, product
from looprules.tir.nodes import PrimFunc, Stmt

# The sums of all columns stay in one block's registers, beside a row. This is half of a multiprocessor's.
MAX_BYTES_OF_ALL_SUMS = 128 * 1024
# With fewer rows, writing each block's partial sums costs more than a second read, which the L2 cache serves.
MIN_ROWS = 1024
# Fewer elements than this, with no reduction along the rows, are better off in the one kernel of `Reduction`.
MIN_ELEMENTS = 4 << 20

Nests = Sequence[tuple[Stmt, Stage | str]]


def rows_and_columns(func: PrimFunc, anchor: str, *, any_size: bool = False) -> RowGroup | None:
    """A chain over rows and the column sums of its data, if there are any and `anchor` is one of those blocks.

    Unless `any_size`, one pass must also be the faster way.
    """
    known = _answers(func)
    if (anchor, any_size) not in known:
        known[anchor, any_size] = _rows_and_columns(func, anchor, any_size)
    return known[anchor, any_size]


@by_identity
def _answers(func: PrimFunc) -> dict[tuple[str, bool], RowGroup | None]:
    """Each rule that would take a part of the group asks in its turn."""
    return {}


@by_identity
def _runs_down(stage: Stage) -> bool:
    return stage.runs_across_rows(stage.full_size_loads[0])


def _rows_and_columns(func: PrimFunc, anchor: str, any_size: bool) -> RowGroup | None:
    nests = list(stages_from(func, anchor))
    sums = [s for _, s in nests if isinstance(s, Stage) and s.reduction and s.full_size_loads]
    down = list(filter(_runs_down, sums))
    if not down:
        return None
    along = next((s for s in sums if s not in down), None)
    found = _with_column_sums(func, nests, down, along.name, seed_of(along), any_size) if along else None
    if found or down[0].name == anchor:
        return found
    # With no reduction along the rows, there may still be a block that stores what the columns sum.
    columns = seed_of(down[0])
    assert columns.column is not None
    length = down[0].outside.simplify_index(product(down[0].spatial.values()))
    turned = Member(down[0], (columns.column,), columns.row[0], length)
    return _with_column_sums(func, nests, down, anchor, turned, any_size) if turned.is_column_sum else None


def _with_column_sums(
    func: PrimFunc, nests: Nests, down: Sequence[Stage], start: str, seed: Member, any_size: bool
) -> RowGroup | None:
    """The group around `seed` from the block `start` on, and those of `down` that can join it."""
    longest = None if seed.length is None else seed.stage.outside.bounds(seed.length)[1]
    if (
        longest is None
        or longest * REGISTER_BYTES * len(seed.stage.writes) > MAX_BYTES_OF_ALL_SUMS
        or not (any_size or _pays(seed))
    ):
        return None
    group = group_around(func, start, seed)
    if isinstance(group, Declined):
        return None
    places = {stage.name: at for at, (_, stage) in enumerate(nests) if isinstance(stage, Stage)}
    if not all(name in places for name in group.names):
        return None
    members = {places[member.stage.name]: member for member in group.members}
    room = (
        MAX_BYTES_OF_ALL_SUMS // max(longest * REGISTER_BYTES, 1)
        - len(seed.stage.writes) * seed.is_column_sum
    )
    # Blocks before the chain are placed backwards, since what they write is what ties them to it.
    for at in (*reversed(range(min(members))), *range(min(members), len(nests))):
        stage = nests[at][1]
        if at in members or isinstance(stage, str) or len(members) == MAX_MEMBERS:
            continue
        member: Member | str | None = None
        others = list(members.values())
        if stage in down and len(stage.writes) <= room:
            member = align_column_sum(stage, others, group.rows[0], group.length)
        elif at < min(places[name] for name in group.names):
            member = align(stage, others, group.rows)
        if not isinstance(member, Member) or why_not_join(member, group.seed):
            continue
        if _can_merge([nest for nest, _ in nests], {**members, at: member}):
            members[at] = member
            room -= len(stage.writes) * member.is_column_sum
    kinds = {member.is_column_sum for member in members.values() if member.column is not None}
    if 0 not in members or kinds != {True, False}:
        return None
    joined = tuple(f"{nest_name(nests[at][0])}:" for at in members)
    left_out = tuple(why for why in group.left_out if not why.startswith(joined))
    return replace(group, members=tuple(members[at] for at in sorted(members)), left_out=left_out)


def _pays(seed: Member) -> bool:
    """Rows that are not whole vectors would be read an element at a time, since a thread must keep its columns."""
    stage, facts = seed.stage, seed.stage.outside
    rows = facts.bounds(product((stage.reduce if seed.is_column_sum else stage.spatial).values()))[1]
    elements = facts.bounds(product(stage.ranges.values()))[1] if seed.is_column_sum else None
    is_large = (rows is None or rows >= MIN_ROWS) and (elements is None or elements >= MIN_ELEMENTS)
    fits = seed.is_column_sum or facts.prove(product(stage.reduce.values()) <= MAX_COLUMNS * MAX_BLOCK)
    return (
        is_large
        and fits
        and facts.divides(
            VECTOR_BYTES // stage.full_size_loads[0].dtype.bytes,
            index(1) if seed.length is None else seed.length,
        )
    )


def _can_merge(nests: Sequence[Stmt], members: dict[int, Member]) -> bool:
    """Whether the nests between the members can make way, and no member needs a column sum before it is whole."""
    sums = {e.buffer for member in members.values() if member.is_column_sum for e in member.stage.writes}
    if any(sum(footprint(nests[at]).touches(buffer) for at in members) > 1 for buffer in sums):
        return False
    merging: list[Stmt] = []
    after: list[Stmt] = []
    for at in range(min(members), max(members) + 1):
        if at in members and _clashes(nests[at], after):
            return False
        if at in members or _clashes(nests[at], (*merging, *after)):
            (merging if at in members else after).append(nests[at])
    return True


def _clashes(nest: Stmt, others: Collection[Stmt]) -> bool:
    return any(footprint(nest).clashes(footprint(other)) for other in others)
