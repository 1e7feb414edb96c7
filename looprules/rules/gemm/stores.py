"""The way from the tensor cores' registers to global memory, through the epilogue.

A lane has two neighbouring sums, and memory wants runs of 16 bytes or more, so each warp passes chunks of 16 rows
through shared memory. Either the sums pass, and the epilogue loads and stores vectors after that; or the
epilogue comes first, and TMA stores its results.
"""

from __future__ import annotations

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.intrinsics.match_copy import PANEL_WIDTHS
from looprules.analysis.patterns.intrinsics.match_intrinsic import BULK_STORE
from looprules.primitives.checks import why_not_cache_stores, why_not_tensorize
from looprules.primitives.handles import BlockRef
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.loop_helpers import split, unroll
from looprules.rules.gemm.epilogues import Runs, fuse_epilogues
from looprules.rules.gemm.plan import ProductPlan, Shape
from looprules.rules.gemm.warp_tiles import by_each_thread
from looprules.target import WARP


def store_results(
    sch: Schedule, store: BlockRef, plan: ProductPlan, shape: Shape, runs: Runs
) -> tuple[list[BlockRef], list[str]]:
    """Schedules the block that stores the sums. Returns the blocks that hold the epilogues, and their names."""
    if not plan.chunk:
        by_each_thread(sch, store, vectorized=True)
        return fuse_epilogues(sch, store, runs.step)
    _cut_into_chunks(sch, store, plan.chunk)
    if not plan.bulk_stores:
        _stage_sums(sch, store, plan.chunk, runs)
        return fuse_epilogues(sch, store, runs.step)
    holders, fused = fuse_epilogues(sch, store, runs.step)
    # The plan has room for the results that it expected, but an epilogue may have been left out.
    written = [buffer.dtype.bytes for holder in holders for buffer in footprint(sch.get(holder)).writes]
    expected = 4 if plan.splits > 1 else shape.result_bytes
    if sum(written) > expected and len(holders) == 1 and shape.sum_bytes * shape.terms <= 2 * expected:
        _stage_sums(sch, holders[0], plan.chunk, runs)
        return holders, fused
    fits = sum(written) <= expected and min(written) * plan.chunk >= min(PANEL_WIDTHS)
    for holder in holders:
        _stage_results(sch, holder, plan.chunk if fits else 0, runs)
    return holders, fused


def _cut_into_chunks(sch: Schedule, store: BlockRef, chunk: int) -> None:
    """Leaves loops over the warps, the chunks across and down, and a chunk's rows and columns."""
    lane, i, j, half, pair = sch.get_loops(store)[-5:]
    lane_row, lane_column = sch.split(lane, [8, 4])
    part, j = split(sch, j, chunk=None, j=chunk // 8)
    sch.reorder(part, i, half, lane_row, j, lane_column, pair)
    sch.fuse(half, lane_row, name="row")
    sch.fuse(j, lane_column, pair, name="column")


def _stage_sums(sch: Schedule, store: BlockRef, chunk: int, runs: Runs) -> None:
    warp, part, i = sch.get_loops(store)[-5:-2]
    for copy in sch.cache_loads(store, i, "local", "shared"):
        _in_fragments(sch, copy)
    _in_runs(sch, store, chunk, runs)
    sch.bind(warp, "threadIdx.y")
    unroll(sch, part, i)
    sch.swizzle(i)


def _stage_results(sch: Schedule, holder: BlockRef, chunk: int, runs: Runs) -> None:
    """With no `chunk`, they are stored straight from the registers."""
    warp, part, i = sch.get_loops(holder)[-5:-2]
    can_stage = chunk and why_not_cache_stores(sch, holder, i, "shared") is None
    drains = sch.cache_stores(holder, i, "shared") if can_stage else []
    _in_fragments(sch, holder)
    sch.bind(warp, "threadIdx.y")
    unroll(sch, part, i)
    if drains:
        # The arithmetic runs while TMA still reads the last chunk.
        sch.cache_stores(holder, i, "local")
        sch.swizzle(i)
    for drain in drains:
        box = sch.get_loops(drain)[-2]
        if why_not_tensorize(sch, box, BULK_STORE) is None:
            sch.tensorize(box, BULK_STORE)
        else:
            _in_runs(sch, drain, chunk, runs)


def _in_fragments(sch: Schedule, block: BlockRef) -> None:
    """Gives each element of a chunk to the lane that has its sum."""
    row, column = sch.get_loops(block)[-2:]
    half, lane_row = split(sch, row, h=2, lane_row=8)
    j, lane_column, pair = split(sch, column, j=None, lane_column=4, e=2)
    sch.reorder(lane_row, lane_column, j, half, pair)
    sch.bind(sch.fuse(lane_row, lane_column, name="lane"), "threadIdx.x")
    unroll(sch, j, half)
    sch.vectorize(pair)


def _in_runs(sch: Schedule, block: BlockRef, chunk: int, runs: Runs) -> None:
    """Gives neighbouring runs of a chunk to neighbouring lanes."""
    row, column = sch.get_loops(block)[-2:]
    if runs.down:
        sch.reorder(column, row)
    if not runs.down and chunk > WARP * runs.length:
        turn, lane, element = split(sch, column, turn=None, lane=WARP, element=runs.length)
        sch.reorder(lane, row, turn)
        sch.unroll(row)
    else:
        both = sch.fuse(column, row) if runs.down else sch.fuse(row, column)
        turn, lane, element = split(sch, both, turn=None, lane=WARP, element=runs.length)
        sch.reorder(lane, turn)
    sch.bind(lane, "threadIdx.x")
    sch.unroll(turn)
    sch.vectorize(element)
