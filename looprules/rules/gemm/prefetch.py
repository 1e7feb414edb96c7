"""Starts an epilogue's loads early, as far as registers and shared memory allow."""

from __future__ import annotations

import math

from looprules.primitives.cache.at_loop import AtLoop
from looprules.primitives.cache.invariants import invariants
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import find_block
from looprules.rules.engine.loop_helpers import bind_warps, split
from looprules.rules.gemm.epilogues import work_of
from looprules.rules.gemm.plan import ProductPlan
from looprules.target import VECTOR_BYTES, WARP
from looprules.tir.annotations import IN_ORDER, SWIZZLE
from looprules.tir.build import as_int

# What a lane needs for one chunk's bias, and can always spare.
BIAS_REGISTERS = 8


def prefetch(
    sch: Schedule, holders: list[BlockRef], tile: LoopRef, plan: ProductPlan, spare: int, room: int
) -> None:
    """Starts an epilogue's loads before the products, and computes once what a tile's rows or columns share.

    It may use `spare` registers, and `room` bytes of shared memory.
    """

    def seen(block: BlockRef, loop: LoopRef) -> AtLoop:
        return AtLoop(find_block(sch.func, block.name), loop.var)

    def registers(blocks: list[BlockRef], loop: LoopRef) -> int:
        return sum(
            -(-math.prod(as_int(x.extent) or 1 for x in loops if not x.thread) * cached.dtype.bytes // 4)
            for block in blocks
            for cached, _, loops in seen(block, loop).early_loads("global")
        )

    shared = [found for holder in holders for found in invariants(seen(holder, tile))]
    size = sum(-(-x.count * x.value.dtype.bytes // VECTOR_BYTES) * VECTOR_BYTES for x in shared)
    is_computed = any(work_of(found.value) > 1 for found in shared)
    if 0 < size * plan.teams <= room and (is_computed or registers(holders, tile) > spare):
        for fill in [fill for holder in holders for fill in sch.cache_invariants(holder, tile)]:
            turn, warp, lane = split(sch, sch.get_loops(fill)[-1], turn=None, warp=plan.warp_count, lane=WARP)
            sch.reorder(warp, lane, turn)
            bind_warps(sch, warp, lane)
            sch.unroll(turn)
            sch.cache_loads(fill, tile, "global", "local")
    fits = registers(holders, tile) <= spare
    for holder in holders:
        # Failing that, the loads of a column of chunks start together, or those of one chunk.
        around = sch.get_loops(holder)
        chunks = next(
            (around[n - 1 : n + 1] for n, x in enumerate(around) if SWIZZLE in sch.get(x).annotations), []
        )
        fitting = [loop for loop in chunks if registers([holder], loop) <= max(spare, BIAS_REGISTERS)]
        for loop in [tile] if fits else fitting[:1] or chunks[1:]:
            if registers([holder], loop):
                sch.cache_loads(holder, loop, "global", "local")
        if chunks and plan.bulk and (fits or plan.bulk_stores):
            sch.annotate(chunks[1], IN_ORDER, 1)
