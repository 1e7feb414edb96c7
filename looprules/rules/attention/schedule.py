"""Turns a rolled chain into a kernel, as a plan says: operand tiles, fragments, then the pipeline."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.intrinsics.match_intrinsic import BULK_COPY, DEPTH
from looprules.primitives import checks
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.rules.attention.derive import Rolled
from looprules.rules.attention.fragments import (
    bind_lanes,
    multiply_in_lanes,
    multiply_on_tensor_cores,
    operands_in,
    share_blocks,
)
from looprules.rules.attention.plan import (
    AttentionPlan,
    ChainShape,
    mixes_on_tensor_cores,
    padded,
    query_bytes,
    shared_bytes,
    spare_registers,
)
from looprules.rules.attention.score_arrays import key_arrays, prefetch, stage_arrays
from looprules.rules.engine.loop_helpers import split
from looprules.rules.gemm.operand_loads import copy_by_threads
from looprules.target import Target
from looprules.tir.nodes import Buffer


def schedule_chain(
    sch: Schedule,
    rolled: Rolled,
    plan: AttentionPlan,
    shape: ChainShape,
    target: Target,
    arrays: Collection[Buffer],
) -> AttentionPlan:
    """Returns the plan that it followed, which does without TMA where the operands' tiles are no boxes.

    `arrays` are the biases and masks to load as the keys are.
    """
    products = [block for block in (rolled.scores, rolled.mix) if block]
    others = {b: rolled.axes(b) for b in (*rolled.before, *rolled.inside, *rolled.after) if b not in products}
    if rolled.mix:
        _share_weights(sch, rolled.mix, rolled.inside)
    _free_scores_early(sch, rolled)
    sch.bind(rolled.tile, "blockIdx.x")

    copies = _cache_operands(sch, rolled.mix, rolled.step, rolled.step) if rolled.mix else {}
    copies |= stage_arrays(sch, rolled, arrays)
    row, key, depth = sch.get_loops(rolled.scores)[-3:]
    others[sch.decompose_reduction(rolled.scores, row)] = "ij"
    if plan.depth:
        streamed, depth = split(sch, depth, part=None, k=plan.depth)
        sch.reorder(streamed, row, key)
    else:
        streamed = rolled.step
        split(sch, depth, k=padded(shape.depth, 4 if plan.engine == "fma" and not plan.bulk else DEPTH))
    copies |= _cache_operands(sch, rolled.scores, streamed if plan.depth else rolled.tile, streamed)

    boxes = [sch.get_loops(copy)[-2] for copy in copies]
    if plan.bulk and any(checks.why_not_tensorize(sch, box, BULK_COPY) for box in boxes):
        plan = replace(plan, bulk=False, turns=False, staged=False)
    for (copy, loop), box in zip(copies.items(), boxes, strict=True):
        if plan.bulk:
            sch.tensorize(box, BULK_COPY)
        else:
            copy_by_threads(sch, copy, loop if loop == streamed else None, plan.warps, target, bind_lanes)
        if loop != streamed:
            sch.swizzle(box if plan.bulk else sch.get_loops(copy)[-1])

    early = (
        key_arrays(sch, rolled, spare_registers(plan, shape))
        if plan.engine == "wgmma" and not plan.depth
        else []
    )
    share_blocks(sch, others, plan.warps, plan.chunk)
    prefetch(sch, rolled, early, [copy for copy in reversed(copies) if copies[copy] == rolled.step])
    for block in products:
        if not (plan.engine != "fma" if block == rolled.scores else mixes_on_tensor_cores(plan, shape)):
            multiply_in_lanes(sch, block, plan.warps)
            continue
        instruction = multiply_on_tensor_cores(sch, block, plan)
        if block == rolled.mix:
            sch.operand_from_registers(instruction)

    sch.swizzle(streamed)
    # Threads that copy need no pipeline to be right, as TMA does.
    if plan.bulk or checks.why_not_pipeline(sch, streamed, plan.stages) is None:
        sch.pipeline(streamed, plan.stages, plan.turns)
    if plan.bulk:
        tiles = shape.tiles(plan)
        mirrored = shape.uneven and tiles > target.multiprocessors
        sch.persist(rolled.tile, target.multiprocessors, mirrored=mirrored)
        spare = target.shared_bytes - shared_bytes(plan, shape)
        if tiles > target.multiprocessors and 0 < query_bytes(plan, shape) <= spare:
            sch.pipeline(rolled.tile, 2)
    return plan


def _free_scores_early(sch: Schedule, rolled: Rolled) -> None:
    """Reductions of the bare scores go first, so that the masked scores can take over their registers."""
    scores = footprint(sch.get(rolled.scores)).writes
    readers = [b for b in rolled.inside if b != rolled.scores and footprint(sch.get(b)).reads & scores]
    for block in readers[1:]:
        if sch.get(block).init and checks.why_not_move_before(sch, block, readers[0]) is None:
            sch.move_before(block, readers[0])


def _share_weights(sch: Schedule, mix: BlockRef, blocks: list[BlockRef]) -> None:
    """The weights are read by a lane's neighbours. All else that a tile computes stays with its thread."""
    used = footprint(sch.get(mix))
    for block in blocks:
        for buffer in footprint(sch.get(block)).writes & (used.reads - used.writes):
            sch.set_scope(block, buffer, "shared")


def _cache_operands(sch: Schedule, block: BlockRef, left: LoopRef, right: LoopRef) -> dict[BlockRef, LoopRef]:
    """Brings the operands to shared memory in these loops, as they lie in memory. Gives each copy's loop."""
    row, column, depth = sch.get_loops(block)[-3:]
    loops, layouts = list[LoopRef](), list[list[LoopRef] | None]()
    for load, is_left, along_sum in operands_in(sch, block):
        side = row if is_left else column
        loops.append(left if is_left else right)
        layouts.append(
            None if load.buffer.scope != "global" else [side, depth] if along_sum else [depth, side]
        )
    filled = [loop for loop, layout in zip(loops, layouts, strict=True) if layout]
    return dict(zip(sch.cache_operands(block, loops, layouts), filled, strict=True))
