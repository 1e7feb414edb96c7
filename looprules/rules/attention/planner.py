"""Chooses a chain's plan, as a pure function of its shape and the target."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from looprules.rules.attention.plan import (
    FRAGMENT_ROWS,
    AttentionPlan,
    ChainShape,
    mixes_on_tensor_cores,
    padded,
    shared_bytes,
    why_unfit,
)
from looprules.rules.gemm.plan import Engine
from looprules.target import QUARTERS, Target

# Rows, keys and warps, the fastest first. Those that do not fit are passed over.
_TILES: dict[Engine, tuple[tuple[int, int, int], ...]] = {
    "wgmma": ((192, 128, 12), (128, 128, 8), (128, 64, 8), (64, 128, 4), (64, 64, 4), (64, 32, 4)),
    "mma": ((128, 64, 4), (128, 64, 8), (64, 64, 4), (64, 32, 4), (64, 16, 4), (32, 16, 2)),
    "fma": ((128, 32, 4), (128, 32, 8), (64, 32, 4), (64, 16, 4), (32, 16, 2), (16, 16, 1)),
}
# Without a producer warp, only other blocks can keep the tensor cores busy while one does its exponentials.
_SMALL_TILES = ((64, 64, 4), (64, 32, 4))
# With long scores the product is all that counts, so its tile is that of a plain one.
_DEEP_TILES: dict[Engine, tuple[tuple[int, int, int], ...]] = {
    "wgmma": ((128, 256, 8), (128, 128, 8), (64, 128, 4), (64, 64, 4)),
    "mma": ((128, 128, 8), (64, 64, 4)),
    "fma": ((256, 64, 8), (128, 64, 4), (64, 64, 4)),
}
# Up to this many terms, the queries of a tile stay in shared memory.
_MAX_WHOLE_DEPTH = 256
# Up to this many rows, reading the keys and values takes longer than all the arithmetic.
_FEW_ROWS = 48
# A part of the keys with fewer steps than this would spend its time filling the pipeline.
_MIN_STEPS = 4
# A smaller tile is worth it if the larger one would leave this much of the card's time unused.
_WASTE = 1.12


def plan_attention(shape: ChainShape, target: Target) -> AttentionPlan | None:
    """None if no tile fits."""
    plans = candidate_plans(shape, target)[: 1 if _has_few_rows(shape) else None]
    return min(plans, key=lambda plan: _work(plan, shape, target) * _WASTE ** plans.index(plan), default=None)


def candidate_plans(shape: ChainShape, target: Target) -> list[AttentionPlan]:
    """The plans that fit, in the order of their speed on whole tiles."""
    plans = (plan for plan in _plans(shape, target) if why_unfit(plan, shape, target) is None)
    return [_with_splits(plan, shape, target) for plan in dict.fromkeys(plans)]


def _has_few_rows(shape: ChainShape) -> bool:
    return shape.rows * shape.group <= _FEW_ROWS


def shares_rows(shape: ChainShape) -> bool:
    """Heads with the same keys share a tile only where each alone would leave most of it empty."""
    return shape.group > 1 and shape.rows <= _FEW_ROWS


def _plans(shape: ChainShape, target: Target) -> Iterator[AttentionPlan]:
    engine: Engine = "mma" if shape.tensor_cores and target.has_async_copy else "fma"
    is_deep, grouped = shape.depth > _MAX_WHOLE_DEPTH, shares_rows(shape)
    depth = 128 // max(2, shape.item_bytes) // (2 if engine == "fma" else 1) * is_deep
    if _has_few_rows(shape):
        warps = -(-shape.rows * shape.group // FRAGMENT_ROWS)
        for keys in (32, 16):
            yield AttentionPlan(engine, FRAGMENT_ROWS * warps, keys, warps, 3, depth=depth, grouped=grouped)
        return
    engine = "wgmma" if engine == "mma" and target.sm == 90 else engine
    bulk = engine == "wgmma" and shape.bulk
    is_small = engine == "wgmma" and shape.features > 0 and (grouped or not bulk)
    for rows, keys, warps in _SMALL_TILES if is_small else (_DEEP_TILES if is_deep else _TILES)[engine]:
        staged = bulk and shape.score_bytes > 0 and not (grouped or is_deep)
        if not shape.uneven or shape.keys < keys:  # As many steps, with less padding.
            keys = padded(-(-shape.keys // -(-shape.keys // keys)), 32 if staged else 16)
        plan = AttentionPlan(engine, rows, keys, warps, 2, bulk and not grouped, depth=depth, grouped=grouped)
        plan = replace(
            plan, staged=staged, turns=plan.bulk and warps > 4 and mixes_on_tensor_cores(plan, shape)
        )
        for stages in (4, 3) if not shape.features else ():
            if shared_bytes(deeper := replace(plan, stages=stages), shape) <= target.shared_bytes:
                plan = deeper
                break
        chunked = replace(plan, chunk=math.gcd(64, padded(shape.features)))
        if plan.bulk and shape.features and shared_bytes(chunked, shape) <= target.shared_bytes:
            plan = chunked
        yield plan


def resident_blocks(plan: AttentionPlan, shape: ChainShape, target: Target) -> int:
    """About how many blocks a multiprocessor runs at once. The driver keeps a kilobyte for each."""
    if plan.bulk:
        return 1
    return max(1, min((target.shared_bytes + 1024) // (shared_bytes(plan, shape) + 1024), 8 // plan.warps))


def _with_splits(plan: AttentionPlan, shape: ChainShape, target: Target) -> AttentionPlan:
    """As many parts as fill the card."""
    places, steps = target.multiprocessors * resident_blocks(plan, shape, target), -(-shape.keys // plan.keys)
    # A lone warp waits for each load, so it gains from the shortest parts, once they pay for the second kernel.
    most = steps if _has_few_rows(shape) and steps > _MIN_STEPS else steps // _MIN_STEPS
    splits = min(places // shape.tiles(plan), most)
    # Parts of whole steps may cover the keys in fewer.
    return replace(plan, splits=-(-steps // -(-steps // splits))) if splits > 1 else plan


def _work(plan: AttentionPlan, shape: ChainShape, target: Target) -> float:
    """The scores that the busiest multiprocessor computes, padding included."""
    keys = -(-shape.keys // plan.keys // plan.splits) * plan.keys
    if shape.uneven:  # About half are hidden, but not those in the tiles on the edge.
        keys = min(keys, (keys + max(plan.rows, plan.keys)) // 2)
    rounds = -(-shape.tiles(plan) // target.multiprocessors)
    # It takes a warp in each quarter to keep a multiprocessor busy.
    return max(rounds * plan.warps, QUARTERS) * plan.rows // plan.warps * keys


def nearby_plans(plan: AttentionPlan) -> list[AttentionPlan]:
    """Other tiles for the same engine and the same copies. The rule declines those that do not fit."""
    tiles = (_DEEP_TILES if plan.depth else _TILES)[plan.engine] if plan.rows > _FEW_ROWS else ()
    others = [replace(plan, rows=r, keys=k, warps=w, turns=plan.turns and w > 4) for r, k, w in tiles]
    others += [
        replace(plan, stages=plan.stages + 1),
        replace(plan, keys=2 * plan.keys),
        replace(plan, turns=False),
    ]
    others += [
        replace(plan, splits=splits) for splits in (plan.splits // 2, plan.splits * 2) if plan.splits > 1
    ]
    return [other for other in dict.fromkeys(others) if other != plan]
