"""Turns an aligned group and a plan into one kernel.

Every block's row loop is split the same way, and the outermost parts merge into the grid. Every block's column
loop is split the same way too, so a thread meets the same elements in each, and can keep them in registers.
"""

from __future__ import annotations

from looprules.analysis.memory.read_write_sets import footprint
from looprules.primitives.handles import LoopRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names
from looprules.rules.engine.loop_helpers import extent, split_named
from looprules.rules.rows.aligned_group import AlignedGroup
from looprules.rules.rows.caches import Caches, Part
from looprules.rules.rows.plan import RowPlan
from looprules.rules.rows.shared_values import hold_shared_values
from looprules.rules.rows.thread_layout import AlongRows, Factors, Loops
from looprules.tir.annotations import (
    ASYNC_VECTORS,
    CLEAR_REGISTERS,
    MIN_BLOCKS,
    PEEL_LAST,
    SPLIT_INTERIOR,
    UNROLL_FACTOR,
)
from looprules.tir.build import ceildiv
from looprules.tir.visit import stores

# A short serial loop over a window is unrolled, so that its subscripts become constants.
MAX_UNROLLED_CHUNKS = 49


def schedule_rows(layout: AlongRows) -> None:
    group, plan, sch = layout.group, layout.plan, layout.group.sch

    # Keep each row where the plan wants it: in registers, or in shared memory.
    hold_shared_values(group, plan)
    gathered = {step.name for step in group.steps if layout.gathers(step.name)}
    cached = Caches(group, plan, gathered).parts
    parts = {name: cached[name] for name in block_names(sch.func) if name in cached}

    # Cut the rows into tiles, and fuse the blocks over those. Each tile has column sums of its own.
    loops = {name: _split_rows(layout, name, part) for name, part in parts.items()}
    blocks = {
        name: sch.rfactor(loops[name]["tile"], 0).name if name in group.column_sums else name
        for name in parts
    }
    grid = _merge(sch, [own.pop("tile") for own in loops.values()])

    # Deal each block's share of a tile to the threads.
    gathers: list[Loops] = []
    for name, part in parts.items():
        if "column" in part.roles:
            loops[name] |= layout.split_columns(blocks[name], part, loops[name])
        _order_loops(layout, blocks[name], loops[name])
        if name in gathered:
            gathers.append(_gather(layout, blocks[name], loops[name], grid))
    for name, part in parts.items():
        _bind_threads(layout, loops[name])
        _load_asynchronously(sch, blocks[name], part)
    for own in gathers:
        _bind_threads(layout, own)
    if laps := _with_role("lap", list(loops.values())):
        sch.annotate(lap := _merge(sch, laps), UNROLL_FACTOR, 1)
        # Under guards, the compiler takes each register that a lap fills to be live in the next one.
        if not group.outside.divides(plan.blocks * plan.repeats * plan.rows, group.rows[0]):
            sch.annotate(lap, PEEL_LAST, 1)
        if layout.has_spare_threads:
            sch.annotate(lap, CLEAR_REGISTERS, 1)

    # Fuse the blocks of one pass over the row, so that a chunk is read once for all of them.
    for run in sorted({part.run for part in parts.values() if part.run is not None}):
        if chunks := _with_role("chunk", [loops[name] for name, part in parts.items() if part.run == run]):
            _unroll_chunks(group, plan, _merge(sch, chunks))
    layout.finish(_with_role("repeat", list(loops.values())))

    # Give each tile a thread block.
    grid = _in_cache_order(group, plan, grid)
    sch.bind(grid, "blockIdx.x")
    if plan.resident:
        sch.annotate(grid, MIN_BLOCKS, plan.resident)


def split_reductions(rows: AlignedGroup, chunk: int) -> None:
    """Makes each reduction or scan two: one over each piece of a row, and one over the pieces."""
    sch = rows.sch
    for step in rows.steps:
        if step.name in rows.scans and rows.is_full(step):
            sch.split_scan(step.name, chunk)
        elif step.reduces and rows.is_full(step):
            pieces, _ = sch.split(sch.get_loops(step.name)[0 if rows.across else -1], [None, chunk])
            sch.rfactor(pieces, 0 if rows.across else -1)


def _merge(sch: Schedule, loops: list[LoopRef]) -> LoopRef:
    return sch.merge(*loops) if len(loops) > 1 else loops[0]


def _with_role(role: str, blocks: list[Loops]) -> list[LoopRef]:
    return [loops[role] for loops in blocks if role in loops]


def _split_rows(layout: AlongRows, name: str, part: Part) -> Loops:
    """Splits off the block's tile of rows, and moves the loop over tiles outermost."""
    sch = layout.group.sch
    loops: Loops = dict(zip(part.roles, sch.get_loops(name), strict=True))
    row = loops.pop("row") if "row" in loops else sch.add_unit_loop(sch.get_loops(name)[0])
    loops |= split_named(sch, row, layout.row_factors(part))
    if "batch" in loops and extent(sch, loops["batch"]) is None:
        # Each thread keeps a result for every member of the batch, in registers, so their number must be constant.
        most = layout.group.outside.bounds(sch.get(loops["batch"]).extent)[1]
        loops |= split_named(sch, loops["batch"], {"batch": most})
    if sch.get_loops(name)[0] != loops["tile"]:
        sch.reorder(loops["tile"], *(loop for loop in sch.get_loops(name) if loop != loops["tile"]))
    return loops


def _order_loops(layout: AlongRows, name: str, loops: Loops) -> None:
    sch, order = layout.group.sch, [loops[role] for role in layout.order if role in loops]
    if name in layout.group.scans:  # Its steps stay in the order in which they were split.
        steps = [loop for role, loop in loops.items() if role in ("step", "rank", "thread")]
        in_turn = iter(steps)
        order = [next(in_turn) if loop in steps else loop for loop in order]
    if order != [loop for loop in sch.get_loops(name) if loop in order]:
        sch.reorder(*order)


def _gather(layout: AlongRows, name: str, loops: Loops, grid: LoopRef) -> Loops:
    """Has one thread combine the partial results of each output, through shared memory.

    By shuffles, every thread would combine those of all its outputs. `loops` pass to the block that makes them.
    """
    sch, plan = layout.group.sch, layout.plan
    role = {axis: role for role, axis in layout.axes.items()}
    partial = sch.rfactor(loops[role["threadIdx.y"]], 0)
    for buffer in dict.fromkeys(store.buffer for store in stores(sch.get(partial).body)):
        sch.reindex_cache_write(partial, buffer, "shared", [name])
    for buffer in dict.fromkeys(store.buffer for store in stores(sch.get(partial).body)):
        # With the outputs last, neighbouring threads use neighbouring banks.
        last = len(buffer.shape) - 1
        sch.set_layout(partial, buffer, [last, *range(last)])
    if (first := sch.get_loops(name)[0]) != grid:  # The block was alone, so rfactor has split the whole nest.
        sch.merge(grid, first)
    _, *outputs, turn = sch.get_loops(name)
    sides = {"team": plan.rows, "thread": plan.threads}
    factors: Factors = {
        "step": None,
        **{role[axis]: sides[role[axis]] for axis in ("threadIdx.y", "threadIdx.x")},
    }
    sch.unroll(turn)
    return split_named(sch, sch.fuse(*outputs) if outputs else sch.add_unit_loop(turn), factors)


def _bind_threads(layout: AlongRows, loops: Loops) -> None:
    """Binds, unrolls or vectorizes each of a block's loops."""
    sch = layout.group.sch
    for role, loop in loops.items():
        if role in layout.axes:
            sch.bind(loop, layout.axes[role])
        elif role in layout.unrolled:
            sch.unroll(loop)
        elif role == "element":
            sch.vectorize(loop)


def _load_asynchronously(sch: Schedule, name: str, part: Part) -> None:
    """A copy to shared memory can use cp.async."""
    if part.copies and part.copies not in footprint(sch.get(name)).writes:
        sch.annotate(sch.get_loops(name)[1], ASYNC_VECTORS, 1)


def _unroll_chunks(group: AlignedGroup, plan: RowPlan, chunk: LoopRef) -> None:
    sch, count = group.sch, extent(group.sch, chunk)
    if count and plan.threads == 1 and count * plan.steps * plan.vector <= MAX_UNROLLED_CHUNKS:
        sch.unroll(chunk)
        return
    sch.annotate(chunk, UNROLL_FACTOR, 1 if plan.steps > 1 else 4)
    # With no bound on the length, short code matters more: `build` will make the fast variant.
    if plan.steps > 1 and group.outside.bounds(sch.get(chunk).extent)[1] is not None:
        sch.annotate(chunk, SPLIT_INTERIOR, 1)


def _in_cache_order(group: AlignedGroup, plan: RowPlan, grid: LoopRef) -> LoopRef:
    """Tiles that use the same part of a large broadcast operand run together, while it is still in the L2 cache."""
    if (period := group.broadcast_period()) is None:
        return grid
    lap, part_of_lap = group.sch.split(grid, [None, ceildiv(period, plan.repeats * plan.rows * plan.vector)])
    group.sch.reorder(part_of_lap, lap)
    return group.sch.fuse(part_of_lap, lap, name="tile")
