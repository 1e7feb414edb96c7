"""Warp tiling: shares a block's tile of accumulators among its warps and lanes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from looprules.analysis.patterns.contraction.operand_types import DEPTH_BYTES
from looprules.analysis.patterns.intrinsics.match_intrinsic import MMA, WARPGROUP, WGMMA
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.loop_helpers import bind_warps, extent, split, unroll
from looprules.rules.gemm.match import Product
from looprules.rules.gemm.plan import ProductPlan, Shape
from looprules.target import VECTOR_BYTES
from looprules.tir.annotations import UNROLL_FACTOR
from looprules.tir.nodes import Select

# The lanes of a warp as rows and columns, without tensor cores.
LANES = (4, 8)


@dataclass(frozen=True)
class Tiles:
    """`block` runs under `tile` and `step`, in loops over a tile's rows, columns and depth, after `copies`."""

    block: BlockRef
    tile: LoopRef
    step: LoopRef
    inner: tuple[LoopRef, LoopRef, LoopRef]
    copies: list[BlockRef]
    groups: tuple[LoopRef, ...] = ()  # the loop around those three, if a tile has several groups


def share_among_tensor_cores(sch: Schedule, tiles: Tiles, plan: ProductPlan, shape: Shape) -> BlockRef:
    """Lays the sums out as the instructions have them. Returns the block that stores them."""
    group = WARPGROUP if plan.engine == "wgmma" else 1
    warp_row, i, member, half, lane_row = split(
        sch, tiles.inner[0], warp_row=plan.warps[0] // group, i=None, member=group, h=2, lane_row=8
    )
    warp_column, j, lane_column, pair = split(
        sch, tiles.inner[1], warp_column=plan.warps[1], j=None, lane_column=4, e=2
    )
    slab, k = split(sch, tiles.inner[2], slab=None, k=DEPTH_BYTES // shape.item_bytes)
    outer = [slab, i, *tiles.groups]
    if shape.part:
        part, slab = split(sch, slab, part=plan.depth // math.gcd(shape.part, plan.depth), slab=None)
        outer, whole = [part, i, slab] if plan.engine == "wgmma" else [part, slab, i], slab
        if extent(sch, slab) == 1:
            outer, whole = [slab, part, i], j if plan.engine == "wgmma" else i
    sch.reorder(warp_row, warp_column, member, lane_row, lane_column, *outer, j, half, pair, k)
    warp, lane = (
        sch.fuse(warp_row, warp_column, member, name="warp"),
        sch.fuse(lane_row, lane_column, name="lane"),
    )
    clear, store = sch.cache_accumulator(tiles.block, tiles.step)
    for block in (clear, store):
        if tiles.groups:  # From here on they are so many more columns.
            sch.fuse(*sch.get_loops(block)[-4:-2], name="j")
        _without_unit_loops(sch, block, sch.get_loops(tiles.block).index(tiles.step), bool(shape.code_bits))
    bind_warps(sch, warp, lane)
    unroll(sch, *outer, j)
    if shape.part:
        start, add = sch.sum_in_parts(tiles.block, whole)
        for block in (start, add):
            unroll(sch, *sch.get_loops(block)[-2:])
        if shape.code_bits:  # A load after the wait for products would be waited for in turn.
            sch.cache_loads(add, lane, "global", "local")
    sch.tensorize(*((j, WGMMA) if plan.engine == "wgmma" else (half, MMA)))
    if shape.code_bits:
        sch.operand_from_registers(j)
    by_each_thread(sch, clear)
    return store


def _without_unit_loops(sch: Schedule, block: BlockRef, depth: int, decodes: bool) -> None:
    """Loops over a step's terms that run once are copied to the blocks around the sum, which have no use for them."""
    if decodes:
        sch.fuse(*sch.get_loops(block)[depth : depth + 2], name="warp")
    if len(down := sch.get_loops(block)[depth + 2 : -3]) > 1:
        sch.fuse(*down, name="i")


def share_among_lanes(sch: Schedule, tiles: Tiles, product: Product, plan: ProductPlan) -> BlockRef:
    """Gives each thread a small tile of sums, and reads the operands in vectors. Returns the storing block."""
    width = min(4, VECTOR_BYTES // max(operand.value.dtype.bytes for operand in product.operands))
    shares = []
    for loop, is_left, warps, lanes in zip(tiles.inner[:2], (True, False), plan.warps, LANES, strict=True):
        names = ("warp_row", "i", "lane_row", "u") if is_left else ("warp_column", "j", "lane_column", "v")
        strided = any(operand.along_sum for operand in product.operands if operand.is_left == is_left)
        vector = 1 if strided else math.gcd(width, (extent(sch, loop) or 1) // (warps * lanes))
        shares.append(sch.split(loop, [warps, None, lanes, vector], names=names))
    (warp_row, i, lane_row, rows), (warp_column, j, lane_column, columns) = shares
    slab, k = split(
        sch, tiles.inner[2], slab=None, k=width if any(x.along_sum for x in product.operands) else 1
    )
    sch.reorder(warp_row, warp_column, lane_row, lane_column, slab, k, i, rows, j, columns)
    warp, lane = sch.fuse(warp_row, warp_column, name="warp"), sch.fuse(lane_row, lane_column, name="lane")
    clear, store = sch.cache_accumulator(tiles.block, tiles.step)
    sides = [([i, rows] if x.is_left else [j, columns], x.along_sum) for x in product.operands]
    copies = sch.cache_operands(
        tiles.block, slab, [[*side, k] if along else [k, *side] for side, along in sides], "local"
    )
    bind_warps(sch, warp, lane)
    if any(isinstance(term.value, Select) or not term.vanishes for term in product.terms):
        # A whole step of terms that each have a test takes the compiler minutes.
        sch.annotate(slab, UNROLL_FACTOR, 1)
        sch.unroll(k)
    else:
        unroll(sch, slab, k)
    unroll(sch, i, rows, j, columns)
    for copy in copies:
        *outer, last = sch.get_loops(copy)[-3:]
        unroll(sch, *outer)
        sch.vectorize(last)
    by_each_thread(sch, clear)
    return store


def by_each_thread(sch: Schedule, block: BlockRef, vectorized: bool = False) -> None:
    warp, lane, *own, last = (
        loop for loop in sch.get_loops(block) if sch.get(loop).thread not in ("blockIdx.x", "clusterRank")
    )
    bind_warps(sch, warp, lane)
    unroll(sch, *own)
    (sch.vectorize if vectorized else sch.unroll)(last)
