"""The schedule that TVM's dlight gives a chain of reductions, loop for loop, so that its golden files hold."""

from __future__ import annotations

from collections import Counter

from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.primitives.handles import LoopRef
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.anchors import first_row_reduction
from looprules.rules.engine.loop_helpers import lay_out
from looprules.rules.engine.rule import Claim, Declined
from looprules.rules.rows.align_iterators import Member, seed_of
from looprules.rules.rows.aligned_group import tell_equalities
from looprules.rules.rows.match import group_around
from looprules.tir.annotations import MAX_UNROLL_STEP
from looprules.tir.build import as_int, index
from looprules.tir.nodes import Expr, Var
from looprules.tir.visit import blocks

THREADS = 256
MAX_UNROLL = 256


def schedule_classic(sch: Schedule, anchor: str) -> Claim | Declined:
    stage = first_row_reduction(sch.func, anchor)
    if isinstance(stage, Declined):
        return stage
    fused = seed_of(stage)
    row = tuple(_moving(stage.spatial)) or (index(0),)
    group = group_around(sch.func, anchor, Member(stage, row, fused.column, fused.length), any_length=True)
    if isinstance(group, Declined):
        return group
    *producers, last = group.members
    others = joint_footprint(block for block in blocks(sch.func.body) if block.name not in group.names)
    for member in producers:
        for element in member.stage.writes:
            if element.buffer in sch.func.params or others.touches(element.buffer):
                return Declined(
                    f"the classic schedule stores only its last block's results, but `{element.buffer.name}` "
                    "is needed outside the kernel"
                )

    writers = Counter(buffer for member in group.members for buffer in footprint(member.stage.block).writes)
    if twice := [buffer.name for buffer, count in writers.items() if count > 1]:
        return Declined(f"the classic schedule moves each producer alone, but two blocks write `{twice[0]}`")

    read = joint_footprint(member.stage.block for member in producers).reads
    if overwritten := sorted(buffer.name for buffer in read & footprint(last.stage.block).writes):
        return Declined(
            f"the classic schedule cannot move its producers past a store to their input `{overwritten[0]}`"
        )
    tell_equalities(sch, group)
    for member in producers:
        lay_out(sch, member.stage, _rows_first(member))
    loops = _last_loops(sch, last, rank=len(_rows_first(group.seed)))
    grid = sch.fuse(*loops[: len(row)])
    sch.bind(grid, "blockIdx.x")
    _over_threads(sch, sch.fuse(*loops[len(row) :]) if last.stage.reduction else loops[-1])
    for member in reversed(producers):
        name = member.stage.name
        for element in member.stage.writes:
            sch.set_scope(name, element.buffer, "shared")
        sch.compute_at(name, grid, preserve_unit_loops=True)
        _over_threads(sch, sch.fuse(*sch.get_loops(name)[len(row) + 1 :]))
    return Claim(group.names, "classic", group.notes)


def _moving(ranges: dict[Var, Expr]) -> list[Var]:
    return [var for var, extent in ranges.items() if as_int(extent) != 1]


def _has_plain_rows(member: Member) -> bool:
    """Whether the block counts rows with iterators of its own. After a reshape it does not."""
    return all(isinstance(value, Var) or as_int(value) == 0 for value in member.row)


def _rows_first(member: Member) -> list[Expr]:
    """The row iterators, then the block's other iterators; a unit iterator if it has none."""
    stage = member.stage
    if stage.reduction:
        return [*member.row, *(_moving(stage.reduce) or stage.reduce)]
    if member.column is None:
        return [*member.row, index(0)]
    if _has_plain_rows(member):
        return [*member.row, *(var for var in _moving(stage.ranges) if var not in member.row)]
    return [*member.row, member.column]


def _last_loops(sch: Schedule, last: Member, rank: int) -> list[LoopRef]:
    """The loops of the last block, with those that make the grid first. The reductions have `rank` loops."""
    wanted, own = _rows_first(last), _moving(last.stage.ranges)
    if last.stage.reduction or last.column is None:
        return lay_out(sch, last.stage, wanted)
    if not _has_plain_rows(last):
        # Unit loops in front make up the rank. Each thread block then reduces all the rows that it reads.
        return lay_out(sch, last.stage, [index(0)] * (rank - len(own)) + own)
    # The block keeps the order of its iterators, and only its loops change places.
    units = [value for value in wanted if not isinstance(value, Var)]
    loops = lay_out(sch, last.stage, units + own)
    spare, of_iterator = iter(loops), dict(zip(own, loops[len(units) :], strict=True))
    loops = [of_iterator[value] if isinstance(value, Var) else next(spare) for value in wanted]
    sch.reorder(*loops)
    return loops


def _over_threads(sch: Schedule, loop: LoopRef) -> None:
    step, thread = sch.split(loop, [None, THREADS])
    sch.reorder(thread, step)
    sch.bind(thread, "threadIdx.x")
    sch.annotate(step, MAX_UNROLL_STEP, MAX_UNROLL)
    sch.annotate(step, "pragma_unroll_explicit", 1)
