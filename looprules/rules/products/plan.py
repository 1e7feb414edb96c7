"""How a product is cut into tiles, as a pure function of its shape and the target."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from looprules.analysis.intrinsics import WARPGROUP
from looprules.target import MAX_THREADS, WARP, Target

Engine = Literal["wgmma", "mma", "fma"]


@dataclass(frozen=True)
class ProductPlan:
    """A thread block computes `rows` x `columns` outputs, and takes `depth` terms of their sums at a step."""

    engine: Engine
    rows: int
    columns: int
    depth: int
    warps: tuple[int, int]  # down the rows, and across the columns
    stages: int  # steps whose operands are in shared memory at once
    bulk: bool = False  # the copy engine fetches the operands, for blocks that stay for many tiles
    teams: int = 1  # sets of `warps` that take tiles in turn, so that epilogues overlap products
    patch: tuple[int, ...] | None = None  # the rows as a box of pixels, where they are no run in memory
    splits: int = 1  # parts of each sum, which a second kernel adds up
    chunk: int = 32  # columns that a warp passes through shared memory at a time; 0 stores from registers
    resident: int = 1  # blocks on one multiprocessor

    @property
    def warp_count(self) -> int:
        return self.warps[0] * self.warps[1]

    @property
    def sums_per_thread(self) -> int:
        return self.rows * self.columns // (self.warp_count * WARP)


@dataclass(frozen=True)
class Shape:
    """What a plan depends on. `pixels` and `window` are the extents that a sliding window's boxes cut."""

    batch: int
    rows: int
    columns: int
    depth: int
    item_bytes: int  # of an operand
    sum_bytes: int  # of a finished sum
    terms: int = 1  # sums that share their left operand, and are made side by side
    tensor_cores: bool = False
    bulk: bool = False  # the operands are boxes of tensors
    can_split: bool = False
    pixels: tuple[int, ...] = ()
    window: int = 1
    widths: tuple[int, ...] = ()  # of products that are to be concatenated, each padded to whole tiles


def shared_bytes(plan: ProductPlan, shape: Shape) -> int:
    ring = plan.stages * _step_bytes(plan, shape)
    sum_bytes = 4 if plan.splits > 1 else shape.sum_bytes
    return ring + plan.teams * plan.warp_count * 16 * plan.chunk * sum_bytes * shape.terms + _BARRIER_BYTES


def why_unfit(plan: ProductPlan, shape: Shape, target: Target) -> str | None:
    """Why `plan`, which may be a user's, cannot run."""
    numbers = (
        plan.rows,
        plan.columns,
        plan.depth,
        *plan.warps,
        plan.stages - 1,
        plan.teams,
        plan.splits,
        plan.resident,
    )
    if (
        plan.engine not in _GRAINS
        or len(plan.warps) != 2
        or not all(type(n) is int and n > 0 for n in numbers)
    ):
        return (
            f"its engine must be one of {', '.join(_GRAINS)}, its numbers positive, and its stages 2 or more"
        )
    if plan.engine != "fma" and not (shape.tensor_cores and target.has_async_copy):
        return "tensor cores take float16 or bfloat16 operands, from sm_80 on"
    if (plan.engine == "wgmma" and (target.sm != 90 or plan.warps[0] % WARPGROUP)) or (
        plan.bulk and target.sm < 90
    ):
        return f"wgmma needs sm_90 and warps in groups of {WARPGROUP} down the rows; bulk copies need sm_90 or later"
    rows, columns, depth = _GRAINS[plan.engine]
    if plan.rows % (rows * plan.warps[0]) or plan.columns % (columns * plan.warps[1]) or plan.depth % depth:
        return f"each warp needs a multiple of {rows} rows and {columns} columns, and a depth of {depth}"
    if plan.chunk and (plan.engine == "fma" or plan.chunk % 16 or plan.columns // plan.warps[1] % plan.chunk):
        return "its chunk must be 0, or on tensor cores a multiple of 16 that divides a warp's columns"
    if plan.patch is not None and (
        len(plan.patch) != len(shape.pixels) or math.prod(plan.patch) != plan.rows
    ):
        return f"its patch must have {len(shape.pixels)} extents, whose product is its rows"
    if (plan.teams > 1 and not plan.bulk) or (plan.warp_count * plan.teams + WARPGROUP) * WARP > MAX_THREADS:
        return "its warps must fit a block, and teams need bulk copies"
    if plan.sums_per_thread * shape.terms > MAX_SUMS or shared_bytes(plan, shape) > target.shared_bytes:
        return "its tiles do not fit in registers and shared memory"
    if plan.splits > 1 and not shape.can_split:
        return "this sum cannot be split"
    return None


# What a warp's share of a tile must be a multiple of: rows, columns, depth.
_GRAINS = {"wgmma": (16, 16, 16), "mma": (16, 8, 16), "fma": (4, 8, 4)}
_BARRIER_BYTES = 256
MAX_SUMS = 128

# Tiles worth trying: rows, columns, warps, teams.
# fmt: off
_TILES: dict[Engine, tuple[tuple[int, int, tuple[int, int], int], ...]] = {
    "wgmma": (
        (128, 256, (8, 1), 1), (128, 192, (8, 1), 1), (128, 160, (8, 1), 1), (128, 128, (8, 1), 1),
        (128, 96, (8, 1), 1), (128, 64, (8, 1), 1), (64, 128, (4, 1), 1), (64, 64, (4, 1), 1),
        (64, 32, (4, 1), 1), (128, 128, (4, 1), 2), (256, 64, (4, 1), 2), (128, 64, (4, 1), 2),
        (128, 32, (4, 1), 2),
    ),
    "mma": (
        (128, 256, (2, 4), 1), (128, 128, (2, 2), 1), (128, 64, (2, 2), 1), (64, 128, (2, 2), 1),
        (64, 64, (2, 2), 1), (32, 64, (2, 2), 1), (16, 64, (1, 4), 1), (64, 32, (4, 1), 1),
        (64, 16, (4, 1), 1), (64, 8, (4, 1), 1),
    ),
    "fma": (
        (128, 128, (4, 2), 1), (64, 128, (2, 2), 1), (64, 64, (2, 2), 1), (32, 64, (2, 2), 1),
        (32, 32, (2, 2), 1), (16, 64, (1, 4), 1), (8, 128, (1, 4), 1), (64, 8, (4, 1), 1),
    ),
}
# fmt: on

# The model counts cycles of one multiprocessor. Its products in a cycle:
_RATES = {"wgmma": 2048, "mma": 1200, "fma": 100}
_FETCH_BYTES = 56  # that one multiprocessor gets from the L2 cache in a cycle
_STEP_CYCLES = 40  # to start a step, however small
_EPILOGUE_CYCLES = 0.15  # for each output
_LAUNCH_CYCLES = 3500  # of the kernel that adds up a split sum
_MAX_STAGES = 8


def plan_product(shape: Shape, target: Target) -> ProductPlan:
    return candidate_plans(shape, target)[0]


def candidate_plans(shape: Shape, target: Target) -> list[ProductPlan]:
    """The plans that fit, the likeliest first."""
    plans = (plan for plan in _plans(shape, target) if why_unfit(plan, shape, target) is None)
    return sorted(plans, key=lambda plan: cycles(plan, shape, target))


def nearby_plans(plan: object, target: Target) -> list[ProductPlan]:
    """Other tiles for the same engine and the same copies. A rule declines those that do not fit."""
    if not isinstance(plan, ProductPlan):
        return []
    shape = Shape(1, plan.rows, plan.columns, 64 * plan.depth, 4 if plan.engine == "fma" else 2, 4)
    others = [replace(plan, splits=splits) for splits in {1, plan.splits // 2, plan.splits * 2} if splits]
    for rows, columns, warps, teams in _TILES[plan.engine]:
        patch = plan.patch and _resized(plan.patch, rows)
        chunk = _chunk(plan.engine, columns // warps[1])
        other = replace(plan, rows=rows, columns=columns, warps=warps, teams=teams, patch=patch, chunk=chunk)
        others += [_with_stages(replace(other, stages=2), shape, target)] if plan.bulk or teams == 1 else []
    return [other for other in dict.fromkeys(others) if other != plan]


def _resized(patch: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """`patch` with its longest side scaled, so that it has `rows` pixels."""
    longest = patch.index(max(patch))
    return (*patch[:longest], patch[longest] * rows // math.prod(patch), *patch[longest + 1 :])


def _chunk(engine: Engine, columns: int) -> int:
    return 32 if engine != "fma" and columns % 32 == 0 else 0


def _plans(shape: Shape, target: Target) -> Iterator[ProductPlan]:
    engines: list[Engine] = ["mma" if shape.tensor_cores and target.has_async_copy else "fma"]
    if engines == ["mma"] and target.sm == 90:
        engines = ["wgmma"] if shape.bulk else ["wgmma", "mma"]
    for engine in engines:
        bulk = engine == "wgmma" and shape.bulk
        # A step is a row of 128 bytes where shared memory is plentiful, unless the sum is shorter.
        row = (64 if engine == "fma" or target.shared_bytes < 1 << 17 else 128) // max(2, shape.item_bytes)
        run = shape.depth // shape.window if bulk else shape.depth
        depth = min(
            (d for d in (row, row // 2, 16) if d >= 16 or d == row), key=lambda d: -(-run // d) * (d + 8)
        )
        for rows, columns, warps, teams in _TILES[engine]:
            chunk = _chunk(engine, columns // warps[1])
            patch = _patch(shape.pixels, rows) if bulk and shape.pixels else None
            plan = ProductPlan(engine, rows, columns, depth, warps, 2, bulk, teams, patch, chunk=chunk)
            steps = _steps(plan, shape)
            for splits in range(1, 17 if shape.can_split else 2):
                if splits == 1 or (steps % splits == 0 and steps >= 4 * splits):
                    yield _with_stages(replace(plan, splits=splits), shape, target)


def _with_stages(plan: ProductPlan, shape: Shape, target: Target) -> ProductPlan:
    """A block with a warp for its copies has the multiprocessor to itself. Others leave room for a second."""
    room = target.shared_bytes if plan.bulk or plan.warp_count > 4 else target.shared_bytes // 2 - 1024
    spare = (room - shared_bytes(plan, shape)) // _step_bytes(plan, shape)
    most = _MAX_STAGES if plan.bulk else min(4, _steps(plan, shape) // plan.splits + 1)
    return replace(plan, stages=max(2, min(2 + spare, most)))


def _patch(pixels: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """The box of `rows` pixels that wastes least at the edges, and then has the longest runs."""
    boxes = (box for box in product([1 << n for n in range(8)], repeat=len(pixels)) if math.prod(box) == rows)
    return min(boxes, key=lambda box: (_count(pixels, box), box), default=(rows,))


def _count(extents: tuple[int, ...], box: tuple[int, ...]) -> int:
    return math.prod(-(-extent // side) for extent, side in zip(extents, box, strict=True))


def _step_bytes(plan: ProductPlan, shape: Shape) -> int:
    return (plan.rows + plan.columns * shape.terms) * plan.depth * shape.item_bytes


def _steps(plan: ProductPlan, shape: Shape) -> int:
    window = shape.window if plan.patch else 1
    return window * -(-shape.depth // window // plan.depth)


def cycles(plan: ProductPlan, shape: Shape, target: Target) -> float:
    """A rough time, good enough to rank plans: the busiest multiprocessor's tiles, one after another."""
    down = _count(shape.pixels, plan.patch) if plan.patch else -(-shape.rows // plan.rows)
    across = sum(-(-width // plan.columns) for width in shape.widths or (shape.columns,))
    rounds = -(-shape.batch * down * across * plan.splits // target.multiprocessors)
    outputs = plan.rows * plan.columns * shape.terms
    rate = _RATES[plan.engine] * min(1.0, (plan.sums_per_thread * shape.terms / 64) ** 0.3)
    fetched = (min(plan.rows, shape.rows) + plan.columns * shape.terms) * plan.depth * shape.item_bytes
    step = max(outputs * plan.depth / rate, fetched / _FETCH_BYTES) + _STEP_CYCLES
    summing, finishing = _steps(plan, shape) // plan.splits * step, outputs * _EPILOGUE_CYCLES
    if plan.teams > 1:
        total = summing + 1.5 * finishing + (rounds - 1) * max(summing, finishing)
    else:
        total = rounds * (summing + finishing)
    if plan.splits > 1:
        partials = shape.batch * shape.rows * shape.columns * plan.splits * 4
        total += _LAUNCH_CYCLES + partials / (_FETCH_BYTES / 2 * target.multiprocessors)
    return total
