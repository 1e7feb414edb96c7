"""Turns a product into a kernel, as a plan says: split-K, block tiles, warp tiles, then the epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from looprules.analysis.patterns.intrinsics.match_intrinsic import BULK_COPY
from looprules.primitives.checks import why_not_skip_zero_steps
from looprules.primitives.handles import LoopRef
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.loop_helpers import extent, fuse, loops_of, split
from looprules.rules.gemm.decoding import decode_in_registers
from looprules.rules.gemm.epilogues import clear_the_way, store_runs
from looprules.rules.gemm.groups import within_group
from looprules.rules.gemm.match import Product
from looprules.rules.gemm.operand_loads import box_loop, copy_by_threads
from looprules.rules.gemm.plan import (
    ProductPlan,
    Shape,
    shared_bytes,
    shared_room,
    spare_registers,
)
from looprules.rules.gemm.prefetch import prefetch
from looprules.rules.gemm.stores import store_results
from looprules.rules.gemm.warp_tiles import Tiles, share_among_lanes, share_among_tensor_cores
from looprules.target import Target
from looprules.tir.annotations import MIN_BLOCKS

# Tiles that run together should share operands in the L2 cache, so they go in bands this many outputs wide.
BAND = 2048


def schedule_product(
    sch: Schedule, product: Product, shape: Shape, plan: ProductPlan, target: Target
) -> list[str]:
    """Returns the epilogues that it fused."""
    stage, row = product.stage, product.rows[-1] if product.rows and plan.chunk else None
    clear_the_way(sch, stage.name)
    runs = store_runs(sch.func, stage, row, with_epilogues=plan.splits == 1)
    if runs.down and plan.patch:
        runs = replace(runs, length=min(runs.length, plan.patch[-1]))
    tiles = _cut_into_tiles(sch, product.tiled_by(plan), plan)
    boxes = []
    for copy, operand in zip(tiles.copies, product.operands, strict=True):
        if product.codes and operand.is_left:
            decode_in_registers(sch, copy, tiles.step, product.codes, plan)
        elif plan.bulk:
            boxes.append(box_loop(sch, copy, plan.patch if operand.is_left else None))
        else:
            copy_by_threads(sch, copy, tiles.step, plan.warp_count, target)
    if plan.engine == "fma":
        store = share_among_lanes(sch, tiles, product, plan)
    else:
        store = share_among_tensor_cores(sch, tiles, plan, shape)
    if product.skips and why_not_skip_zero_steps(sch, tiles.block, tiles.step) is None:
        sch.skip_zero_steps(tiles.block, tiles.step)
    # TMA comes after that, since it cannot supply the zeros of a step that is to be skipped.
    for box in boxes:
        sch.tensorize(box, BULK_COPY)
    holders, fused = store_results(sch, store, plan, shape, runs)
    sch.swizzle(tiles.step)
    sch.pipeline(tiles.step, plan.stages)
    if plan.engine == "wgmma" or plan.bulk:
        spare = spare_registers(plan, shape)
        room = shared_room(plan, target) - shared_bytes(plan, shape) if plan.bulk else 0
        prefetch(sch, holders, tiles.tile, plan, spare, room)
    outermost = sch.get_loops(tiles.block)[0]
    if plan.bulk:
        most = max(1, target.multiprocessors * plan.resident // plan.cluster_size)
        # Phases differ in work, so each block must meet them all in turn.
        sch.persist(
            outermost, next(n for n in range(most, 0, -1) if math.gcd(n, shape.phases) == 1), plan.teams
        )
    if plan.resident > 1:
        sch.annotate(outermost, MIN_BLOCKS, plan.resident)
    return fused


def _cut_into_tiles(sch: Schedule, product: Product, plan: ProductPlan) -> Tiles:
    block = sch.get_block(product.stage.name)
    batch, rows, columns, depth = loops_of(
        sch, block, product.batch, product.rows, product.columns, product.depth
    )

    # A step stays within one run of memory, at the price of zeros after the run's end.
    fixed = plan.fixed(len(depth))
    window, run = depth[:fixed], depth[fixed:]
    step, inner = split(sch, fuse(sch, run), step=None, k=plan.depth // plan.groups)
    step = fuse(sch, [*window, step], "step")
    if plan.splits > 1:
        part, step = split(sch, step, part=plan.splits, step=None)
        block, batch = sch.rfactor(part, 0), [part, *batch]

    own_groups = []
    if plan.groups > 1:
        batch[-1], *own_groups = split(sch, batch[-1], groups=None, group=plan.groups)

    tall, wide = plan.cluster
    down, box = _tile(
        sch, rows if plan.patch else [fuse(sch, rows)], plan.patch or (plan.rows * tall,), "row"
    )
    across, (column,) = _tile(sch, [fuse(sch, columns)], (plan.columns // plan.groups * wide,), "column")
    tiles = _in_bands(sch, down, across, plan, product.size(product.rows) < product.size(product.columns))
    tiles = [*tiles, *batch] if product.interleaves_batches and plan.splits == 1 else [*batch, *tiles]
    sch.reorder(*tiles, step, *own_groups, *box, column, inner)
    tile, row = fuse(sch, tiles, "tile"), fuse(sch, box, "row")
    sch.bind(tile, "blockIdx.x")
    if plan.cluster_size > 1:
        tile, own = sch.split(
            row if tall > 1 else column,
            [plan.cluster_size, None],
            names=["rank", "row" if tall > 1 else "column"],
        )
        row, column = (own, column) if tall > 1 else (row, own)
        sch.reorder(tile, step, row, column)
        sch.bind(tile, "clusterRank")

    turns = plan.engine != "fma" and not product.can_transpose
    sides = [(row if operand.is_left else column, operand.along_sum or turns) for operand in product.operands]
    places = [step] * len(sides)
    if product.codes:  # They are decoded after the step's loads, in a loop that runs once.
        once, inner = split(sch, inner, once=1, k=None)
        sch.reorder(once, row, column)
        places = [once if operand.is_left else step for operand in product.operands]
    layouts: list[list[LoopRef | list[LoopRef]]] = [
        [side, inner] if along else [inner, side] for side, along in sides
    ]
    for layout, operand in zip(layouts, product.operands if own_groups else (), strict=False):
        within = inner if within_group(product, operand) is product.depth[-1] else column
        layout[layout.index(within)] = [*own_groups, within]
    copies = sch.cache_operands(block, places if product.codes else step, layouts)
    return Tiles(block, tile, step, (row, column, inner), copies, tuple(own_groups))


def _tile(
    sch: Schedule, loops: list[LoopRef], sides: Sequence[int], name: str
) -> tuple[list[LoopRef], list[LoopRef]]:
    pairs = [
        sch.split(loop, [None, side], names=[f"tile_{name}", name])
        for loop, side in zip(loops, sides, strict=True)
    ]
    return [outer for outer, _ in pairs], [inner for _, inner in pairs]


def _in_bands(
    sch: Schedule, down: list[LoopRef], across: list[LoopRef], plan: ProductPlan, is_wide: bool
) -> list[LoopRef]:
    """The loops over tiles, in the order in which tiles should start."""
    orders = [(down, across, plan.columns * plan.cluster[1]), (across, down, plan.rows * plan.cluster[0])]
    # Neighbouring blocks fetch what they share faster, so that had better be the larger operand.
    if plan.bulk_stores and plan.columns > plan.rows and math.prod(extent(sch, x) or 1 for x in across) > 8:
        orders.reverse()
    for outer, cut, side in orders:
        count = extent(sch, cut[0]) if len(cut) == 1 else None
        if count is not None and count * side <= BAND:
            return [*outer, *cut]
        band = next((n for n in range(BAND // side, BAND // side // 3, -1) if count and count % n == 0), 1)
        if band > 1:
            bands, within = sch.split(cut[0], [None, band])
            return [bands, *outer, within]
    return [*across, *down] if is_wide else [*down, *across]
