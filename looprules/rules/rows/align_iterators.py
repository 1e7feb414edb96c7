"""Lines up the iterators of a block with those of a group that works on rows.

Take `S[i] += X[i, k]`, and then `Y[b, a] = X[a, b] - S[a]`. Their iterators line up in three steps:

1. **Pair.** Both blocks touch `S`. Inverting `S[i]` at the element `S[a]` gives `i = a`, so those two are a pair,
   whatever their names and order. Blocks that share no buffer pair their leading iterators in order.
2. **Compare.** The extents of a pair that counts rows must be equal. Where they are written differently, sympy decides.
3. **Number.** What the row leaves free, here `b`, becomes the column. Row and column must cover the block exactly
   once. That also settles a reshape, where an iterator meets an expression such as `c // 3` and has no pair.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.arith.sympy_bridge import Comparison, compare_extents
from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.index_maps.iter_map import complete, covers
from looprules.analysis.patterns.stage import Stage
from looprules.tir.build import all_of, as_int, eq, flat_index, index, product
from looprules.tir.nodes import Binary, Buffer, Expr, Load, Var
from looprules.tir.visit import subexprs, substitute, variables


@dataclass(frozen=True)
class Pair:
    """The iterator `ours` of one block moves with `theirs` of another. `extents` compares their domains."""

    block: str
    ours: Var
    partner: str
    theirs: Var
    extents: Comparison

    def __str__(self) -> str:
        return f"{self.block}.{self.ours.name} with {self.partner}.{self.theirs.name}: {self.extents}"


@dataclass(frozen=True)
class Member:
    """A stage, with the row and the column of each of its instances. One that runs once a row has no column."""

    stage: Stage
    row: tuple[Expr, ...]
    column: Expr | None = None
    length: Expr | None = None
    pairs: tuple[Pair, ...] = ()

    @property
    def coordinates(self) -> tuple[Expr, ...]:
        return self.row if self.column is None else (*self.row, self.column)

    @property
    def is_column_sum(self) -> bool:
        """Whether it reduces over the rows, and so has a result for each column. Any reducer counts as a sum."""
        return any(var in variables(self.row[0]) for var in self.stage.moving(self.stage.reduce))


@dataclass(frozen=True)
class _Link:
    """The iterators of `member` in terms of those of a new block, as far as an element of `buffer` tells."""

    member: Member
    values: dict[Var, Expr]
    buffer: Buffer | None = None

    def at(self, coordinate: Expr | None) -> Expr | None:
        """One of the member's coordinates in the new block's terms, or None if the link does not tell it."""
        if coordinate is None or any(
            v in self.member.stage.ranges and v not in self.values for v in variables(coordinate)
        ):
            return None
        return substitute(coordinate, self.values)

    @property
    def row(self) -> tuple[Expr, ...] | None:
        row = tuple(value for value in map(self.at, self.member.row) if value is not None)
        return row if len(row) == len(self.member.row) else None


def align(stage: Stage, members: Sequence[Member], rows: tuple[Expr, ...]) -> Member | str:
    """`stage` as a member, if each of its instances belongs to one row and meets the others only there, or why not."""
    links = [
        link_through(member, theirs, ours)
        for member in members
        for theirs in (*member.stage.writes, *member.stage.reads)
        for ours in (*stage.writes, *stage.reads)
        if ours.buffer is theirs.buffer
    ]
    # Data flows through a buffer that is written, so that link must hold. One that is only read is a hint.
    written = {e.buffer for each in (stage, *(member.stage for member in members)) for e in each.writes}
    flows = [link for link in links if link.buffer in written]
    for link in flows:
        if link.row is None and link.buffer:
            return (
                f"an element of `{link.buffer.name}` does not belong to one row of `{link.member.stage.name}`"
            )

    reasons = []
    for link in flows or links or [_in_order(members[0], stage)]:
        if link.row is None:
            continue
        row = tuple(map(stage.facts.simplify_index, link.row))
        pairs = _pairs(stage, [link], of_rows=True)
        if unequal := [pair for pair in pairs if not pair.extents.equal]:
            reasons.append(f"the rows differ, {unequal[0]}")
        elif not all(map(_is_followable, row)):
            reasons.append(f"dependence analysis cannot tell rows apart by `{row[0]}`")
        elif not all(all(map(stage.facts.equal, row, flow.row or ())) for flow in flows):
            reasons.append("one of its instances meets the group in more than one row")
        else:
            taken = {var for value in row for var in variables(value)}
            pairs += _pairs(stage, [*flows, *links], of_rows=False, taken=taken)
            known = equalities(
                [*pairs, *(pair for member in members for pair in member.pairs)], stage.outside
            )
            facts = stage.outside.assuming(all_of(known)) if known else stage.outside
            if member := _numbered(stage, row, rows, flows, facts):
                return replace(member, pairs=tuple(pairs))
            reasons.append(f"its instances are not proved to fill the rows once, as `{row[0]}` counts them")
    return reasons[0] if reasons else "nothing tells which row each of its instances belongs to"


def align_column_sum(stage: Stage, members: Sequence[Member], rows: Expr, length: Expr) -> Member | None:
    """`stage` as a member, if it reduces over all the rows, column by column, what the others touch too."""
    theirs = {e.buffer for member in members for e in (*member.stage.reads, *member.stage.writes)}
    if not stage.reduction or theirs.isdisjoint(e.buffer for e in stage.full_size_loads):
        return None
    # Its terms line up as an elementwise block's points do.
    iters = tuple(replace(it, kind="spatial") for it in stage.block.iters)
    terms = align(Stage(replace(stage.block, iters=iters, init=()), None, stage.outside), members, (rows,))
    if isinstance(terms, str) or terms.column is None or terms.length is None:
        return None
    member, start = replace(terms, stage=stage), dict.fromkeys(stage.reduce, index(0))
    fits = (
        stage.spatial.keys().isdisjoint(variables(terms.row[0]))
        and stage.reduce.keys().isdisjoint(variables(terms.column))
        and stage.facts.equal(substitute(terms.row[0], start), 0)
        and stage.outside.equal(terms.length, length)
    )
    return member if fits and member.is_column_sum else None


def link_through(member: Member, theirs: Load, ours: Load) -> _Link:
    """Inverts the member's access at our element."""
    stage = member.stage
    values = inverse_of(theirs.indices, stage.ranges, stage.outside).at(ours.indices)
    return _Link(member, values | _units(stage), ours.buffer)


def _in_order(member: Member, stage: Stage) -> _Link:
    """For a block that shares no buffer with the group."""
    theirs, ours = (
        [var for var, n in each.spatial.items() if as_int(n) != 1] for each in (member.stage, stage)
    )
    return _Link(member, dict(zip(theirs, ours, strict=False)) | _units(member.stage))


def _units(stage: Stage) -> dict[Var, Expr]:
    return {var: index(0) for var, extent in stage.ranges.items() if as_int(extent) == 1}


def _pairs(stage: Stage, links: Iterable[_Link], *, of_rows: bool, taken: Iterable[Var] = ()) -> list[Pair]:
    """A pair for each iterator of `stage`, but those `taken`, that a link equates with a row's or else a column's."""
    pairs, free = [], set(stage.ranges).difference(taken)
    for link in links:
        other, in_row = link.member.stage, {var for value in link.member.row for var in variables(value)}
        for theirs, ours in link.values.items():
            if isinstance(ours, Var) and ours in free and (theirs in in_row) == of_rows:
                free.remove(ours)
                extents = compare_extents(stage.ranges[ours], other.ranges[theirs], stage.outside)
                pairs.append(Pair(stage.name, ours, other.name, theirs, extents))
    return pairs


def equalities(pairs: Iterable[Pair], facts: Facts) -> list[Expr]:
    """What sympy proved of the pairs, and the primitives' own prover must be told, since it cannot."""
    proved = (pair.extents for pair in pairs if pair.extents.equal and pair.extents.by == "sympy")
    return list(dict.fromkeys(eq(each.a, each.b) for each in proved if not facts.equal(each.a, each.b)))


def _is_followable(row: Expr) -> bool:
    """Whether dependence analysis can tell rows apart by this number.

    One rolled by a size defeats it, and so does any roll in a number that multiplies by a size.
    """
    parts = [e for e in subexprs(row) if isinstance(e, Binary)]
    is_affine = not any(e.op == "*" and as_int(e.a) is None and as_int(e.b) is None for e in parts)
    return is_index(row) and all(
        as_int(e.b) is not None and (is_affine or not _is_shifted(e.a)) for e in parts if e.op == "%"
    )


def _is_shifted(value: Expr) -> bool:
    return isinstance(value, Binary) and value.op in ("+", "-") and as_int(value.b) is not None


def _numbered(
    stage: Stage, row: tuple[Expr, ...], rows: tuple[Expr, ...], flows: Sequence[_Link], facts: Facts
) -> Member | None:
    """Numbers what `row` leaves free in `stage`: like a column that data flows through, or else in memory order."""
    linked = ((link.at(link.member.column), link.member.length) for link in flows)
    columns = [(column, length) for column, length in linked if column is not None and length is not None]
    once = covers(row, stage.spatial, rows, facts)
    if stage.reduce and not once:
        return None
    if stage.scan:
        columns = [_own_columns(stage, _main_access(stage))]
    elif stage.reduction:
        # The init runs at column 0, so a numbering that starts elsewhere, as a reversed one does, will not do.
        start = dict.fromkeys(stage.reduce, index(0))
        columns = [
            (column, length)
            for column, length in columns
            if set(variables(column)) & set(stage.ranges) == set(stage.reduce)
            and stage.facts.equal(substitute(column, start), 0)
        ]
        columns.append(_own_columns(stage, _main_access(stage)))
    elif once:
        return Member(stage, row)
    else:
        order = stage.in_memory_order(stage.ranges, (stage.full_size_loads or stage.writes)[0])
        if digits := complete(row, {var: stage.ranges[var] for var in order}, facts):
            values, extents = zip(*digits, strict=True)
            columns.append((flat_index(values, extents), facts.simplify_index(product(extents))))
    for column, length in columns:
        if is_index(column) and covers((*row, column), stage.ranges, (*rows, length), facts):
            return Member(stage, row, column, length)
    return None


def seed_of(stage: Stage, main: Load | None = None, batch: Sequence[Var] = ()) -> Member:
    """The member that the others line up with, its rows and columns numbered in the memory order of `main`.

    Iterators in `batch` form a second row number.
    """
    main = _main_access(stage) if main is None else main
    rows = stage.in_memory_order((var for var in stage.spatial if var not in batch), main)
    row = [_flat(group, stage)[0] for group in ((rows, batch) if batch else (rows,))]
    return (
        Member(stage, tuple(row), *_own_columns(stage, main)) if stage.reduce else Member(stage, tuple(row))
    )


def seed_by_rows(stage: Stage) -> Member:
    """The same for a stage with no reduction, whose rows are then those of what it writes."""
    *rows, last = stage.in_memory_order(stage.spatial, stage.writes[0])
    return Member(stage, (_flat(rows, stage)[0],), *_flat([last], stage))


def _own_columns(stage: Stage, main: Load) -> tuple[Expr, Expr]:
    """A scan's steps keep their order, wherever they lie in memory."""
    return _flat(list(stage.reduce) if stage.scan else stage.in_memory_order(stage.reduce, main), stage)


def _flat(iterators: Sequence[Var], stage: Stage) -> tuple[Expr, Expr]:
    extents = [stage.ranges[var] for var in iterators]
    return flat_index(iterators, extents), stage.outside.simplify_index(product(extents))


def _main_access(stage: Stage) -> Load:
    return stage.full_size_loads[0] if stage.reduce and stage.full_size_loads else stage.writes[0]
