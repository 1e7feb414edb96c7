"""Finds the blocks that work on the same rows, and so can be fused into one kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from looprules.analysis.memory.read_write_sets import Footprint, footprint
from looprules.analysis.patterns.stage import Stage
from looprules.rules.engine.anchors import first_row_reduction, nest_name, stages_from
from looprules.rules.engine.loop_helpers import Tiling, stays_parallel
from looprules.rules.engine.rule import Declined
from looprules.rules.rows.align_iterators import Member, Pair, align, seed_of
from looprules.target import WARP
from looprules.tir.build import as_int, index, product
from looprules.tir.distinct import has_promise
from looprules.tir.nests import wrap
from looprules.tir.nodes import Binary, Expr, Loop, PrimFunc
from looprules.tir.visit import subexprs, variables

# More blocks than this in one kernel would not fit its registers, and would be slow to compile.
MAX_MEMBERS = 24
# A block with rows more than this many times as long as the reduction's would have too few threads.
MAX_STRETCH = 8


@dataclass(frozen=True)
class RowGroup:
    """`members` in program order. `seed` is the one whose iterators define the rows, which number `rows`.

    `left_out` has the reasons of the blocks nearby that did not join.
    """

    members: tuple[Member, ...]
    seed: Member
    rows: tuple[Expr, ...]
    left_out: tuple[str, ...] = ()

    @property
    def length(self) -> Expr:
        return index(1) if self.seed.length is None else self.seed.length

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(member.stage.name for member in self.members)

    @property
    def pairs(self) -> list[Pair]:
        return [pair for member in self.members for pair in member.pairs]

    @property
    def notes(self) -> tuple[str, ...]:
        """How the iterators lined up, for `explain`."""
        return (*(f"lines up {pair}" for pair in self.pairs), *(f"leaves out {why}" for why in self.left_out))


def reduction_group(func: PrimFunc, anchor: str, *, any_length: bool) -> RowGroup | Declined:
    """The chain of blocks from `anchor` on over the rows of the first reduction."""
    stage = first_row_reduction(func, anchor)
    if isinstance(stage, Declined):
        return stage
    return group_around(func, anchor, seed_of(stage), any_length=any_length)


def group_around(
    func: PrimFunc,
    anchor: str,
    seed: Member,
    *,
    any_length: bool = False,
    why_not: Callable[[Member], str | None] = lambda _: None,
) -> RowGroup | Declined:
    """`seed`, and all blocks from `anchor` on that can share its kernel.

    Unless `any_length`, a member's rows must not be much longer than the seed's, for which the kernel is planned.
    `why_not` has the rule's own reasons to leave one out.
    """
    stage = seed.stage
    if why := _why_not_parallel(seed):
        return Declined(f"block `{stage.name}` cannot be cut into rows: {why}")
    extents = (product(stage.ranges[v] for v in variables(row) if v in stage.ranges) for row in seed.row)
    rows = tuple(map(stage.outside.simplify_index, extents))
    nests = list(stages_from(func, anchor, scans=stage.scan is not None))
    at = next(
        i for i, (_, other) in enumerate(nests) if isinstance(other, Stage) and other.block is stage.block
    )
    members = {at: seed}
    passed = Footprint(frozenset(), frozenset())  # of the blocks that are left out
    reasons: list[str] = []
    # Leading blocks are placed backwards from the seed, since what they write is what ties them to it.
    for i in (*reversed(range(at)), *range(at + 1, len(nests))):
        nest, other = nests[i]
        if isinstance(other, str):
            member: Member | str = other
        elif footprint(nest).clashes(passed):
            member = "it cannot move past a block that is left out"
        elif len(members) == MAX_MEMBERS:
            member = f"a kernel holds at most {MAX_MEMBERS} blocks"
        elif isinstance(member := align(other, list(members.values()), rows), Member):
            member = why_not_join(member, seed, any_length) or why_not(member) or member
        if isinstance(member, Member):
            members[i] = member
            continue
        is_tied = any(footprint(nest).clashes(footprint(nests[j][0])) for j in members)
        if i < at and (i == 0 or is_tied):
            return Declined(f"{nest_name(nest)} does not work on the rows of `{stage.name}`: {member}")
        if is_tied or not reasons:
            reasons.append(f"{nest_name(nest)}: {member}")
        passed = Footprint(passed.reads | footprint(nest).reads, passed.writes | footprint(nest).writes)
    return RowGroup(tuple(members[i] for i in sorted(members)), seed, rows, tuple(reasons))


def why_not_join(member: Member, seed: Member, any_length: bool = False) -> str | None:
    """Why a block that lines up with the rows of `seed` still cannot share its kernel."""
    return _why_too_long(member, seed, any_length) or _why_not_parallel(member)


def _why_not_parallel(member: Member) -> str | None:
    """Why the points of a member would not be proved independent any more, once they are rows and columns."""
    stage = member.stage
    if all(as_int(extent) is not None for extent in stage.spatial.values()):
        return None
    moving = set(stage.moving(stage.spatial))
    written = {element.buffer for element in stage.writes}
    touched = {element for element in (*stage.writes, *stage.reads) if element.buffer in written}
    is_plain = len(touched) == len(written) and all(
        moving <= set(variables(e) if has_promise(e.indices) else e.indices) for e in touched
    )
    rotates = any(map(_wraps_at_a_symbol, member.coordinates))
    if is_plain and not rotates:
        return None
    groups = ({v: stage.spatial[v] for v in variables(value) if v in moving} for value in member.coordinates)
    fused = [ranges for ranges in groups if ranges]
    if sum(map(len, fused)) > len(moving) or all(len(ranges) == 1 for ranges in fused):
        return None  # A reshape shares an iterator between the two, and single iterators are not fused.
    if rotates:
        return "its symbolic loops, one of them rotated, would not be told apart once fused"
    body = wrap([Loop(var, extent, ()) for var, extent in stage.reduce.items()], stage.block.body)
    if stays_parallel(body, [Tiling.of(ranges, WARP, stage.outside) for ranges in fused], stage.outside):
        return None
    return "with its symbolic loops fused, it may have a loop-carried dependence"


def _wraps_at_a_symbol(value: Expr) -> bool:
    return any(isinstance(e, Binary) and e.op == "%" and as_int(e.b) is None for e in subexprs(value))


def _why_too_long(member: Member, seed: Member, any_length: bool) -> str | None:
    """Why a member that lines up has too much work for the threads that a row of the seed gets."""
    if member.length is None:
        return None
    if seed.length is None:
        return f"it has {member.length} elements for each one of `{seed.stage.name}`"
    facts = member.stage.outside
    if member.stage.is_product and not seed.stage.is_product:
        return "it is a product: it uses each element for many outputs"
    if any_length or facts.prove(member.length <= seed.length):
        return None
    planned_for = facts.bounds(seed.length)[1]
    if planned_for is None or facts.prove(member.length <= MAX_STRETCH * planned_for):
        return None
    return (
        f"its rows of {member.length} may be over {MAX_STRETCH} times as long as those of `{seed.stage.name}`"
    )
