"""Turns a product into a kernel, as a plan says: tiles for blocks, shares for threads, then the stores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from looprules.analysis.intrinsics import BULK_COPY, DEPTH, MMA, WARPGROUP, WGMMA
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.tensorize import why_not_tensorize
from looprules.rules.products.copies import box_loop, copy_by_threads
from looprules.rules.products.loops import bind_warps, extent, loops_of, split, unroll
from looprules.rules.products.plan import ProductPlan
from looprules.rules.products.shape import Product
from looprules.rules.products.stores import fuse_epilogues, prefetch, store_through_shared
from looprules.target import VECTOR_BYTES, Target

# Tiles that run together should share operands in the L2 cache, so they go in bands this many outputs wide.
BAND = 2048
# The loop annotation that makes the compiler leave room for that many blocks on a multiprocessor.
MIN_BLOCKS = "min_blocks_per_multiprocessor"
# Registers that a thread needs besides its sums: many, unless both copies and operands bypass it.
WORKING_REGISTERS = (72, 20)
# The lanes of a warp as rows and columns, without tensor cores.
LANES = (4, 8)


@dataclass(frozen=True)
class _Tiles:
    """`block` runs under `tile` and `step`, in loops over a tile's rows, columns and depth, after `copies`."""

    block: BlockRef
    tile: LoopRef
    step: LoopRef
    inner: tuple[LoopRef, LoopRef, LoopRef]
    copies: list[BlockRef]


def schedule_product(sch: Schedule, product: Product, plan: ProductPlan, target: Target) -> list[str]:
    """Returns the epilogues that it fused."""
    tiles = _cut_into_tiles(sch, product, plan)
    for copy, operand in zip(tiles.copies, product.operands, strict=True):
        if plan.bulk:
            sch.tensorize(box_loop(sch, copy, plan.patch if operand.is_left else None), BULK_COPY)
        else:
            copy_by_threads(sch, copy, tiles.step, plan.warp_count, target)
    share = _share_among_lanes if plan.engine == "fma" else _share_among_tensor_cores
    store = share(sch, tiles.block, product, plan, tiles.step, tiles.inner)
    sch.swizzle(tiles.step)
    sch.pipeline(tiles.step, plan.stages)
    holders, fused = fuse_epilogues(sch, store)
    if plan.engine == "wgmma" or plan.bulk:
        working = WORKING_REGISTERS[plan.bulk and plan.engine == "wgmma"]
        prefetch(
            sch, holders, tiles.tile, plan.registers - plan.sums_per_thread * len(product.terms) - working
        )
    if plan.bulk:
        sch.persist(tiles.tile, target.multiprocessors * plan.resident, plan.teams)
    if plan.resident > 1:
        sch.annotate(tiles.tile, MIN_BLOCKS, plan.resident)
    return fused


def suits_bulk_copies(trial: Schedule, product: Product, plan: ProductPlan) -> bool:
    """Finds out by cutting the tiles in `trial`, which is of no further use."""
    pairs = zip(_cut_into_tiles(trial, product, plan).copies, product.operands, strict=True)
    boxes = [box_loop(trial, copy, plan.patch if operand.is_left else None) for copy, operand in pairs]
    return not any(why_not_tensorize(trial.func, box.var, BULK_COPY) for box in boxes)


def _cut_into_tiles(sch: Schedule, product: Product, plan: ProductPlan) -> _Tiles:
    block = sch.get_block(product.stage.name)
    batch, rows, columns, depth = loops_of(
        sch, block, product.batch, product.rows, product.columns, product.depth
    )

    # A step stays within one run of memory, at the price of zeros after the run's end.
    fixed = len(depth) - 1 if plan.patch else min(plan.window, len(depth) - 1)
    window, run = depth[:fixed], depth[fixed:]
    step, inner = split(sch, _fuse(sch, run), step=None, k=plan.depth)
    step = _fuse(sch, [*window, step], "step")
    if plan.splits > 1:
        part, step = split(sch, step, part=plan.splits, step=None)
        block, batch = sch.rfactor(part, 0), [part, *batch]

    down, box = _tile(sch, rows if plan.patch else [_fuse(sch, rows)], plan.patch or (plan.rows,), "row")
    across, (column,) = _tile(sch, [_fuse(sch, columns)], (plan.columns,), "column")
    tiles = _in_bands(sch, down, across, plan, product.size(product.rows) < product.size(product.columns))
    sch.reorder(*batch, *tiles, step, *box, column, inner)
    tile, row = _fuse(sch, [*batch, *tiles], "tile"), _fuse(sch, box, "row")
    sch.bind(tile, "blockIdx.x")

    sides = [(row if operand.is_left else column, operand.along_sum) for operand in product.operands]
    copies = sch.cache_operands(
        block, step, [[side, inner] if along else [inner, side] for side, along in sides]
    )
    return _Tiles(block, tile, step, (row, column, inner), copies)


def _fuse(sch: Schedule, loops: Sequence[LoopRef], name: str | None = None) -> LoopRef:
    return sch.fuse(*loops, name=name) if len(loops) > 1 else loops[0]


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
    for outer, cut, side in ((down, across, plan.columns), (across, down, plan.rows)):
        count = extent(sch, cut[0]) if len(cut) == 1 else None
        if count is not None and count * side <= BAND:
            return [*outer, *cut]
        band = next((n for n in range(BAND // side, BAND // side // 3, -1) if count and count % n == 0), 1)
        if band > 1:
            bands, within = sch.split(cut[0], [None, band])
            return [bands, *outer, within]
    return [*across, *down] if is_wide else [*down, *across]


def _share_among_tensor_cores(
    sch: Schedule,
    block: BlockRef,
    product: Product,
    plan: ProductPlan,
    step: LoopRef,
    tile: Sequence[LoopRef],
) -> BlockRef:
    """Lays the sums out as the instructions have them. Returns the block that stores them."""
    group = WARPGROUP if plan.engine == "wgmma" else 1
    warp_row, i, member, half, lane_row = split(
        sch, tile[0], warp_row=plan.warps[0] // group, i=None, member=group, h=2, lane_row=8
    )
    warp_column, j, lane_column, pair = split(
        sch, tile[1], warp_column=plan.warps[1], j=None, lane_column=4, e=2
    )
    slab, k = split(sch, tile[2], slab=None, k=DEPTH)
    sch.reorder(warp_row, warp_column, member, lane_row, lane_column, slab, i, j, half, pair, k)
    warp, lane = (
        sch.fuse(warp_row, warp_column, member, name="warp"),
        sch.fuse(lane_row, lane_column, name="lane"),
    )
    clear, store = sch.cache_accumulator(block, step)
    bind_warps(sch, warp, lane)
    unroll(sch, slab, i, j)
    sch.tensorize(*((j, WGMMA) if plan.engine == "wgmma" else (half, MMA)))
    _by_each_thread(sch, clear)
    if plan.chunk:
        store_through_shared(sch, store, plan.chunk)
    else:
        _by_each_thread(sch, store, vectorized=True)
    return store


def _share_among_lanes(
    sch: Schedule,
    block: BlockRef,
    product: Product,
    plan: ProductPlan,
    step: LoopRef,
    tile: Sequence[LoopRef],
) -> BlockRef:
    """Gives each thread a small tile of sums, and reads the operands in vectors. Returns the storing block."""
    width = min(4, VECTOR_BYTES // max(operand.value.dtype.bytes for operand in product.operands))
    shares = []
    for loop, is_left, warps, lanes in zip(tile[:2], (True, False), plan.warps, LANES, strict=True):
        names = ("warp_row", "i", "lane_row", "u") if is_left else ("warp_column", "j", "lane_column", "v")
        strided = any(operand.along_sum for operand in product.operands if operand.is_left == is_left)
        vector = 1 if strided else math.gcd(width, (extent(sch, loop) or 1) // (warps * lanes))
        shares.append(sch.split(loop, [warps, None, lanes, vector], names=names))
    (warp_row, i, lane_row, rows), (warp_column, j, lane_column, columns) = shares
    slab, k = split(sch, tile[2], slab=None, k=width if any(x.along_sum for x in product.operands) else 1)
    sch.reorder(warp_row, warp_column, lane_row, lane_column, slab, k, i, rows, j, columns)
    warp, lane = sch.fuse(warp_row, warp_column, name="warp"), sch.fuse(lane_row, lane_column, name="lane")
    clear, store = sch.cache_accumulator(block, step)
    sides = [([i, rows] if x.is_left else [j, columns], x.along_sum) for x in product.operands]
    copies = sch.cache_operands(
        block, slab, [[*side, k] if along else [k, *side] for side, along in sides], "local"
    )
    bind_warps(sch, warp, lane)
    unroll(sch, slab, k, i, rows, j, columns)
    for copy in copies:
        *outer, last = sch.get_loops(copy)[-3:]
        unroll(sch, *outer)
        sch.vectorize(last)
    _by_each_thread(sch, clear)
    _by_each_thread(sch, store, vectorized=True)
    return store


def _by_each_thread(sch: Schedule, block: BlockRef, vectorized: bool = False) -> None:
    _, warp, lane, *own, last = sch.get_loops(block)
    bind_warps(sch, warp, lane)
    unroll(sch, *own)
    (sch.vectorize if vectorized else sch.unroll)(last)
