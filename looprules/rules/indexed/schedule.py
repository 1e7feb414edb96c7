"""Gives threads to the blocks that the primitives for scatters and segments make."""

from __future__ import annotations

from looprules.analysis.patterns.indexed.match_scatter import Scatter
from looprules.analysis.patterns.indexed.match_segments import Segments
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.loop_helpers import split, split_named
from looprules.rules.gemm.epilogues import fuse_epilogues
from looprules.rules.indexed.planner import BLOCK, typical
from looprules.rules.rows.plan import RowPlan
from looprules.target import MAX_THREADS, VECTOR_BYTES, Target
from looprules.tir.annotations import UNROLL_FACTOR
from looprules.tir.nodes import ThreadAxis
from looprules.tir.visit import buffers_written, loads, stores, variables

# Threads that compare one item with all others, and how many items share their loads in a sort.
COMPARERS, RANKED_TOGETHER = 128, 8
# Threads that rank a tile by a digit, and the words of marks that each clears at once.
SORTERS, MARKS_VECTOR = 256, 4


def thread_each(sch: Schedule, block: BlockRef, threads: int = BLOCK) -> None:
    tile, thread = split(sch, _fused(sch, block, sch.get_loops(block)), tile=None, thread=threads)
    sch.bind(thread, "threadIdx.x")
    sch.bind(tile, "blockIdx.x")


def schedule_atomics(sch: Schedule, scatter: Scatter, copies: int, target: Target) -> None:
    """With `copies`, that many blocks stride over the items, and each updates its own copy of the target."""
    block = sch.get_block(scatter.block.name)
    sch.make_atomic(block)
    # Neighbouring columns go to neighbouring threads, whose atomics then share a line of the cache.
    is_large = typical(scatter.count, scatter.outside) >= target.multiprocessors * target.resident_threads
    count = _vector_length(sch, block) if is_large and not scatter.columns else 1
    factors: dict[str, int | None] = {"tile": None, "thread": BLOCK}
    if copies:
        factors = {"turn": None, "tile": copies, "thread": MAX_THREADS}
    *outer, thread, element = split(sch, _fused(sch, block, sch.get_loops(block)), **factors, element=count)
    sch.vectorize(element)
    sch.bind(thread, "threadIdx.x")
    if copies:
        sch.reorder(*reversed(outer))
        for each in sch.cache_atomics(block, outer[-1]):
            sch.bind(split(sch, sch.get_loops(each)[-1], step=None, thread=MAX_THREADS)[1], "threadIdx.x")
    sch.bind(outer[-1], "blockIdx.x")


def schedule_pairwise(sch: Schedule, compare: BlockRef, user: BlockRef, together: int) -> None:
    """One kernel, in which a block compares `together` items with all others, and then does what `user` does."""
    tiles = []
    for block in (compare, user):
        item, *rest = sch.get_loops(block)
        tile, own = split(sch, item, tile=None, item=together)
        tiles.append(tile)
        if rest:
            count = 1 if block == compare else _vector_length(sch, block)
            turn, thread, element = split(sch, sch.fuse(*rest), turn=None, thread=COMPARERS, element=count)
            sch.reorder(turn, thread, own, element)
            sch.bind(thread, "threadIdx.x")
            sch.vectorize(element)
            sch.annotate(turn, UNROLL_FACTOR, 4)
        sch.unroll(own)
    sch.bind(sch.merge(*tiles), "blockIdx.x")
    sch.set_scope(compare, 0, "local")


def schedule_digit(sch: Schedule, clear: BlockRef, mark: BlockRef, count: BlockRef, rank: BlockRef) -> None:
    """One kernel, in which a block ranks a tile of items by a digit, with its marks in shared memory."""
    sch.make_atomic(mark)
    blocks = (clear, mark, count, rank)
    grid = sch.merge(*(sch.get_loops(block)[0] for block in blocks))
    sch.set_scope(clear, 0, "shared")
    sch.set_scope(count, 0, "shared")
    for block in blocks:
        flat, elements = sch.fuse(*sch.get_loops(block)[1:]), MARKS_VECTOR if block == clear else 1
        turn, thread, element = split(sch, flat, turn=None, thread=SORTERS, element=elements)
        sch.unroll(turn)
        sch.vectorize(element)
        sch.bind(thread, "threadIdx.x")
    sch.bind(grid, "blockIdx.x")


def schedule_segments(sch: Schedule, segments: Segments, plan: RowPlan, *, across: bool) -> list[str]:
    """A team of `plan.threads` for each vector of results, with the sums in registers. Returns the epilogues."""
    rows, columns = len(segments.rows), len(segments.columns)
    *partial, result = blocks = sch.rfactor_segments(segments.block.name, plan.threads)
    # Whichever way the loads run, the threads that are neighbours in memory are neighbours in a warp.
    axes: list[ThreadAxis] = ["threadIdx.x", "threadIdx.y"]
    team_axis, way_axis = axes if across or plan.threads == 1 else axes[::-1]
    tiles = []
    for block in blocks:
        loops = sch.get_loops(block)
        points, inner = loops[: rows + columns], loops[rows + columns :]
        if plan.vector > 1:
            points[-1], element = split(sch, points[-1], column=None, element=plan.vector)
            sch.reorder(*inner, element)
            sch.vectorize(element)
        point = sch.fuse(*points) if points else sch.add_unit_loop(loops[0] if loops else block)
        named = split_named(sch, point, {"tile": None, "team": plan.rows})
        tiles.append(named["tile"])
        if "team" in named:
            sch.bind(named["team"], team_axis)
        if plan.threads > 1 and inner:
            sch.bind(inner.pop(0), way_axis)
        if inner:
            sch.annotate(inner[0], UNROLL_FACTOR, plan.steps)
    grid = sch.merge(*tiles)
    for block in partial:
        for position, buffer in enumerate(buffers_written(sch.get(block))):
            if buffer.scope != "local":
                sch.set_scope(block, position, "local")
    sch.bind(grid, "blockIdx.x")
    return fuse_epilogues(sch, result)[1]


def _fused(sch: Schedule, block: BlockRef, loops: list[LoopRef]) -> LoopRef:
    return sch.fuse(*loops) if loops else sch.add_unit_loop(block)


def _vector_length(sch: Schedule, block: BlockRef) -> int:
    """How many elements of the widest buffer that the innermost loop of `block` walks along make a vector."""
    stmt, last = sch.get(block), sch.get_loops(block)[-1:]
    moving = {it.var for it in stmt.iters if any(loop.var in variables(it.value) for loop in last)}
    walked = [
        e for e in loads(stmt) if e.indices and len(loads(e)) == 1 and moving & set(variables(e.indices[-1]))
    ]
    return VECTOR_BYTES // max(e.dtype.bytes for e in walked or [s.target for s in stores(stmt)])
