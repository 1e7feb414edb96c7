"""Decodes quantised weights in the registers from which wgmma reads its left operand. TMA loads only their codes."""

from __future__ import annotations

import math

from looprules.analysis.patterns.intrinsics.match_fragments import own_columns
from looprules.analysis.patterns.intrinsics.match_intrinsic import BULK_COPY, WARPGROUP
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.loop_helpers import bind_warps, extent, split, unroll
from looprules.rules.gemm.packed_codes import Codes
from looprules.rules.gemm.plan import ProductPlan
from looprules.target import VECTOR_BYTES
from looprules.tir.annotations import UNSWITCH
from looprules.tir.nodes import Select
from looprules.tir.visit import stores


def decode_in_registers(
    sch: Schedule, copy: BlockRef, step: LoopRef, codes: Codes, plan: ProductPlan
) -> None:
    """`copy` computes a tile of the operand. Each lane is to compute the part that it gives the instructions."""
    (row, k), dtype = sch.get_loops(copy)[-2:], stores(sch.get(copy))[0].buffer.dtype
    (word_row, row), (word, k) = (
        split(sch, loop, word=None, code=count) for loop, count in zip((row, k), codes.per_word, strict=True)
    )
    if not codes.along_sum:
        sch.reorder(word, k, word_row, row)
    (box,) = sch.cache_loads(copy, step, "global", "shared", only=codes.load.buffer.name)
    sch.tensorize(sch.get_loops(box)[-2], BULK_COPY)
    if not codes.along_sum:
        sch.reorder(word_row, row, word, k)
    warp_row, i, member, half, lane_row = split(
        sch,
        sch.fuse(word_row, row),
        warp_row=plan.warps[0] // WARPGROUP,
        i=None,
        member=WARPGROUP,
        h=2,
        lane_row=8,
    )
    j, lane_column, pair = split(sch, sch.fuse(word, k), j=None, lane_column=4, e=own_columns(dtype))
    sch.reorder(warp_row, member, lane_row, lane_column, i, half, j, pair)
    warp, lane = sch.fuse(warp_row, member, name="warp"), sch.fuse(lane_row, lane_column, name="lane")
    bind_warps(sch, warp, lane)
    if codes.along_sum:
        for words in sch.cache_loads(copy, lane, "shared", "local"):
            *own, last = sch.get_loops(words)[len(sch.get_loops(copy)) - 4 :]
            most = VECTOR_BYTES // codes.load.dtype.bytes
            outer, vector = split(sch, last, j=None, element=math.gcd(most, extent(sch, last) or 1))
            unroll(sch, *own, outer)
            sch.vectorize(vector)
    unroll(sch, i, half, j, pair)
    if isinstance(stores(sch.get(copy))[0].value, Select):
        # A test for the last tile's edge would otherwise be a branch around each pair of weights.
        sch.annotate(j, UNSWITCH, 1)
