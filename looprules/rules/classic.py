"""The schedule that TVM's dlight gives a chain of reductions, loop for loop, so that its golden files hold."""

from __future__ import annotations

from looprules.primitives.handles import LoopRef
from looprules.primitives.schedule import Schedule
from looprules.rules.base import Claim, Declined
from looprules.rules.rows.group import Member, first_reduction, group_around, seed_of
from looprules.rules.rows.lined_up import index_map
from looprules.tir.build import as_int, index
from looprules.tir.nodes import Expr, Var

THREADS = 256
MAX_UNROLL = 256


def schedule_classic(sch: Schedule, anchor: str) -> Claim | Declined:
    stage = first_reduction(sch.func, anchor)
    if isinstance(stage, Declined):
        return stage
    if stage.is_product:
        return Declined(f"`{stage.name}` is a product: it uses each element for many outputs")
    fused = seed_of(stage)
    row = tuple(_moving(stage.spatial)) or (index(0),)
    group = group_around(sch.func, anchor, Member(stage, row, fused.column, fused.length), any_length=True)
    if isinstance(group, Declined):
        return group
    *producers, last = group.members
    for member in producers:
        if any(element.buffer in sch.func.params for element in member.stage.writes):
            return Declined(
                f"the classic schedule stores one block's results, but `{member.stage.name}` has an output"
            )

    for member in group.members:
        sch.transform_block_layout(member.stage.name, index_map(list(member.stage.ranges), _layout(member)))
    loops = sch.get_loops(last.stage.name)
    grid = sch.fuse(*loops[: len(row)])
    sch.bind(grid, "blockIdx.x")
    _over_threads(sch, sch.fuse(*loops[len(row) :]) if last.stage.reduction else loops[-1])
    for member in reversed(producers):
        name = member.stage.name
        for element in member.stage.writes:
            sch.set_scope(name, element.buffer, "shared")
        sch.compute_at(name, grid, preserve_unit_loops=True)
        _over_threads(sch, sch.fuse(*sch.get_loops(name)[len(row) + 1 :]))
    return Claim(group.names, "classic")


def _moving(ranges: dict[Var, Expr]) -> list[Var]:
    return [var for var, extent in ranges.items() if as_int(extent) != 1]


def _layout(member: Member) -> list[Expr]:
    """The row iterators, then the block's other iterators; a unit iterator if it has none."""
    stage = member.stage
    if stage.reduction:
        return [*member.row, *(_moving(stage.reduce) or stage.reduce)]
    if member.column is None:
        return [*member.row, index(0)]
    if all(isinstance(value, Var) or as_int(value) == 0 for value in member.row):
        return [*member.row, *(var for var in _moving(stage.ranges) if var not in member.row)]
    return [*member.row, member.column]


def _over_threads(sch: Schedule, loop: LoopRef) -> None:
    step, thread = sch.split(loop, [None, THREADS])
    sch.reorder(thread, step)
    sch.bind(thread, "threadIdx.x")
    sch.annotate(step, "pragma_auto_unroll_max_step", MAX_UNROLL)
    sch.annotate(step, "pragma_unroll_explicit", 1)
