"""Finds the blocks that work on the same rows, and lines their iterators up by what they index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.arith.sympy_bridge import same_extent
from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.index_maps.iter_map import complete, covers
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage
from looprules.rules.engine.anchors import first_row_reduction, nest_name, stages_from
from looprules.rules.engine.rule import Declined
from looprules.tir.build import as_int, flat_index, index, product
from looprules.tir.nodes import Binary, Buffer, Expr, Load, PrimFunc, Stmt, Var
from looprules.tir.visit import subexprs, substitute, variables

# More blocks than this in one kernel would not fit its registers, and would be slow to compile.
MAX_MEMBERS = 24
# A block with rows more than this many times as long as the reduction's would have too few threads.
MAX_STRETCH = 8


@dataclass(frozen=True)
class Member:
    """A stage, with the row and the column of each of its instances. One that runs once a row has no column."""

    stage: Stage
    row: tuple[Expr, ...]
    column: Expr | None = None
    length: Expr | None = None

    @property
    def coordinates(self) -> tuple[Expr, ...]:
        return self.row if self.column is None else (*self.row, self.column)

    def locate(self, ours: Load, theirs: Load) -> list[Expr | None]:
        """Our coordinates where `ours` is the element `theirs`, as far as that element tells."""
        found = inverse_of(ours.indices, self.stage.ranges, self.stage.outside).at(theirs.indices)
        found |= {var: index(0) for var, extent in self.stage.ranges.items() if as_int(extent) == 1}
        return [
            substitute(value, found)
            if all(v in found for v in variables(value) if v in self.stage.ranges)
            else None
            for value in self.coordinates
        ]


@dataclass(frozen=True)
class RowGroup:
    """`members` in program order. `seed` is the one whose iterators define the rows, which number `rows`."""

    members: tuple[Member, ...]
    seed: Member
    rows: tuple[Expr, ...]

    @property
    def length(self) -> Expr:
        return index(1) if self.seed.length is None else self.seed.length

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(member.stage.name for member in self.members)


def reduction_group(func: PrimFunc, anchor: str, *, any_length: bool) -> RowGroup | Declined:
    """The chain of blocks from `anchor` on over the rows of the first reduction."""
    stage = first_row_reduction(func, anchor)
    if isinstance(stage, Declined):
        return stage
    return group_around(func, anchor, seed_of(stage), any_length=any_length)


def seed_of(stage: Stage, main: Load | None = None, batch: Sequence[Var] = ()) -> Member:
    """Numbers rows and columns in the memory order of `main`. Iterators in `batch` form a second row number."""
    if main is None:
        main = stage.full_size_loads[0] if stage.reduction and stage.full_size_loads else stage.writes[0]
    rows = stage.in_memory_order((var for var in stage.spatial if var not in batch), main)
    row = [_flat(group, stage)[0] for group in ((rows, batch) if batch else (rows,))]
    if not stage.reduction:
        return Member(stage, tuple(row))
    return Member(stage, tuple(row), *_flat(stage.in_memory_order(stage.reduce, main), stage))


def _flat(iterators: Sequence[Var], stage: Stage) -> tuple[Expr, Expr]:
    extents = [stage.ranges[var] for var in iterators]
    return flat_index(iterators, extents), stage.outside.simplify_index(product(extents))


def group_around(
    func: PrimFunc, anchor: str, seed: Member, *, any_length: bool = False
) -> RowGroup | Declined:
    """`seed`, and all blocks from `anchor` on that can share its kernel.

    Unless `any_length`, a member's rows must not be much longer than the seed's, for which the kernel is planned.
    """
    stage = seed.stage
    extents = (product(stage.ranges[v] for v in variables(row) if v in stage.ranges) for row in seed.row)
    rows = tuple(map(stage.outside.simplify_index, extents))
    nests = list(stages_from(func, anchor))
    at = next(
        i for i, (_, other) in enumerate(nests) if isinstance(other, Stage) and other.block is stage.block
    )
    members = {at: seed}
    left_out: list[Stmt] = []
    # Leading blocks are placed backwards from the seed, since what they write is what ties them to it.
    for i in (*reversed(range(at)), *range(at + 1, len(nests))):
        nest, other = nests[i]
        movable = not any(footprint(nest).clashes(footprint(skipped)) for skipped in left_out)
        member = None
        if isinstance(other, Stage) and movable and len(members) < MAX_MEMBERS:
            member = _place(other, list(members.values()), rows)
        if member and _fits(member, seed, any_length):
            members[i] = member
        elif i < at and (i == 0 or any(footprint(nest).clashes(footprint(nests[j][0])) for j in members)):
            return Declined(f"{nest_name(nest)} does not work on the rows of `{stage.name}`")
        else:
            left_out.append(nest)
    return RowGroup(tuple(members[i] for i in sorted(members)), seed, rows)


def _fits(member: Member, seed: Member, any_length: bool) -> bool:
    if member.length is None or seed.length is None:
        return member.length is None
    stage = member.stage
    if stage.is_product and not seed.stage.is_product:
        return False
    if stage.outside.prove(member.length <= seed.length):
        return True
    planned_for = stage.outside.bounds(seed.length)[1]
    is_near = planned_for is None or stage.outside.prove(member.length <= MAX_STRETCH * planned_for)
    return any_length or is_near


def _place(stage: Stage, members: list[Member], rows: tuple[Expr, ...]) -> Member | None:
    """`stage` as a member, if each of its instances belongs to one row and meets the others only there."""
    pairs = [
        (member, ours, theirs)
        for member in members
        for ours in (*member.stage.writes, *member.stage.reads)
        for theirs in (*stage.writes, *stage.reads)
        if ours.buffer is theirs.buffer
    ]
    written: set[Buffer] = {
        e.buffer for s in (stage, *(member.stage for member in members)) for e in s.writes
    }
    links = [(member, member.locate(ours, theirs), ours.buffer) for member, ours, theirs in pairs]
    binding = [(member, place) for member, place, buffer in links if buffer in written]
    count = len(rows)
    if any(value is None for _, place in binding for value in place[:count]):
        return None

    hints = (
        [place for _, place in binding] or [place for _, place, _ in links] or [_by_domain(stage, members[0])]
    )
    for hint in hints:
        row = tuple(stage.facts.simplify_index(value) for value in hint[:count] if value is not None)
        agreed = (
            stage.facts.equal(a, b)
            for _, place in binding
            for a, b in zip(row, place, strict=False)
            if b is not None
        )
        if len(row) == count and all(map(_is_followable, row)) and all(agreed):
            columns = [(p[count], m.length) for m, p in binding if len(p) > count]
            if member := _with_columns(stage, row, rows, columns):
                return member
    return None


def _is_followable(row: Expr) -> bool:
    """Whether dependence analysis can tell rows apart by this number. One rolled by a size defeats it."""
    remainders = (e for e in subexprs(row) if isinstance(e, Binary) and e.op == "%")
    return is_index(row) and all(as_int(remainder.b) is not None for remainder in remainders)


def _by_domain(stage: Stage, seed: Member) -> list[Expr | None]:
    """For a block that shares no buffer with the group: pairs its leading iterators with the seed's, in order."""
    ours, theirs = ([v for v, n in s.spatial.items() if as_int(n) != 1] for s in (seed.stage, stage))
    pairs = dict(zip(ours, theirs, strict=False))
    if len(pairs) < len(ours) or not all(
        same_extent(seed.stage.ranges[a], stage.ranges[b], stage.outside) for a, b in pairs.items()
    ):
        return []
    return [substitute(value, dict.fromkeys(seed.stage.spatial, index(0)) | pairs) for value in seed.row]


def _with_columns(
    stage: Stage,
    row: tuple[Expr, ...],
    rows: tuple[Expr, ...],
    columns: list[tuple[Expr | None, Expr | None]],
) -> Member | None:
    """Numbers what `row` leaves free in `stage`, by one of the others' `columns` if that covers it."""
    facts: Facts = stage.outside
    once = covers(row, stage.spatial, rows, facts)
    if stage.reduction:
        own = seed_of(stage)
        if not once:
            return None
        # The init runs at column 0, so a numbering that starts elsewhere, as a reversed one does, will not do.
        start = dict.fromkeys(stage.reduce, index(0))
        columns = [
            (c, n)
            for c, n in columns
            if c is not None
            and set(variables(c)) & set(stage.ranges) == set(stage.reduce)
            and stage.facts.equal(substitute(c, start), 0)
        ]
        columns.append((own.column, own.length))
    elif once:
        return Member(stage, row)
    else:
        order = stage.in_memory_order(stage.ranges, (stage.full_size_loads or stage.writes)[0])
        if digits := complete(row, {var: stage.ranges[var] for var in order}, facts):
            values, extents = zip(*digits, strict=True)
            columns.append((flat_index(values, extents), facts.simplify_index(product(extents))))
    for column, length in columns:
        if column is None or length is None or not is_index(column):
            continue
        if covers((*row, column), stage.ranges, (*rows, length), facts):
            return Member(stage, row, column, length)
    return None
