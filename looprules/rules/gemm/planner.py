"""Chooses a product's plan, as a pure function of its shape and the target."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import TypeAlias

from looprules.analysis.patterns.contraction.operand_types import DEPTH_BYTES
from looprules.rules.gemm.cost import box_count, cycles, step_count, tile_count
from looprules.rules.gemm.plan import (
    Engine,
    ProductPlan,
    Shape,
    accumulators,
    shared_bytes,
    shared_room,
    step_bytes,
    why_unfit,
)
from looprules.target import QUARTER_REGISTERS, QUARTERS, Target

# Rows, columns, warps and teams.
Tile: TypeAlias = tuple[int, int, tuple[int, int], int]

# The tiles worth trying, by engine and by whether TMA loads the operands.
# fmt: off
_TILES: dict[tuple[Engine, bool], tuple[Tile, ...]] = {
    ("wgmma", True): (
        (128, 256, (8, 1), 1), (256, 128, (8, 1), 1), (128, 192, (8, 1), 1), (128, 160, (8, 1), 1),
        (128, 128, (8, 1), 1), (128, 96, (8, 1), 1), (64, 256, (4, 1), 1), (64, 128, (4, 1), 1),
        (128, 64, (8, 1), 1), (64, 64, (4, 1), 1), (64, 32, (4, 1), 1),
        (128, 128, (4, 1), 2), (128, 128, (8, 1), 2), (128, 96, (8, 1), 2), (256, 64, (8, 1), 2),
        (64, 128, (4, 1), 2), (128, 64, (8, 1), 2), (128, 32, (4, 1), 2),
    ),
    # For fewer rows than one wgmma has.
    ("mma", True): (
        (16, 128, (1, 4), 1), (16, 64, (1, 4), 1), (16, 32, (1, 4), 1),
        (32, 128, (1, 4), 1), (32, 64, (1, 4), 1), (32, 32, (1, 4), 1),
    ),
    ("wgmma", False): (
        (128, 256, (8, 1), 1), (128, 128, (8, 1), 1), (128, 64, (8, 1), 1), (64, 128, (4, 1), 1),
        (64, 64, (4, 1), 1), (64, 32, (4, 1), 1),
    ),
    ("mma", False): (
        (128, 256, (2, 4), 1), (128, 128, (2, 2), 1), (128, 64, (2, 2), 1), (64, 128, (2, 2), 1),
        (64, 64, (2, 2), 1), (32, 64, (2, 2), 1), (16, 128, (1, 4), 1), (16, 64, (1, 4), 1),
        (64, 32, (4, 1), 1), (64, 16, (4, 1), 1), (64, 8, (4, 1), 1),
    ),
    ("fma", False): (
        (128, 128, (4, 2), 1), (64, 128, (2, 2), 1), (64, 64, (2, 2), 1), (32, 64, (2, 2), 1),
        (32, 32, (2, 2), 1), (16, 64, (1, 4), 1), (8, 128, (1, 4), 1), (64, 8, (4, 1), 1),
    ),
}
# More for matrices of 16-bit floats. Most have 192 sums in a thread, which leaves the epilogue few registers.
# Only the first pays where that loads a residual.
_LARGE_TILES: tuple[Tile, ...] = (
    (128, 192, (4, 1), 2), (192, 128, (4, 1), 2), (128, 160, (4, 1), 2), (256, 192, (8, 1), 1), (192, 192, (12, 1), 1),
    (192, 128, (12, 1), 1), (128, 96, (4, 1), 2),
)
# More for operands of 1 and of 4 bytes.
_OTHER_TILES: dict[int, tuple[Tile, ...]] = {1: ((192, 128, (12, 1), 1),), 4: ((128, 192, (4, 1), 2),)}
# More for convolutions, which may have few filters and many pixels, or many taps.
_WINDOW_TILES: dict[Engine, tuple[Tile, ...]] = {
    "wgmma": (
        (64, 192, (4, 1), 1), (64, 224, (4, 1), 1), (192, 128, (12, 1), 1), (256, 32, (8, 1), 2), (256, 16, (8, 1), 2),
    ),
    "mma": ((16, 144, (1, 6), 1),),
}
# For weights that are decoded in registers, which are the rows. Small tiles get two blocks on a multiprocessor.
_DECODING_TILES: tuple[Tile, ...] = (
    (128, 256, (8, 1), 1), (128, 192, (8, 1), 1), (128, 128, (8, 1), 1), (192, 128, (12, 1), 1), (128, 64, (8, 1), 1),
    (128, 32, (8, 1), 1), (128, 16, (8, 1), 1), (64, 64, (4, 1), 1), (64, 32, (4, 1), 1), (64, 16, (4, 1), 1),
)
# fmt: on
# Pixels that are stored side by side, at least, where they are contiguous in the output.
_PLANAR_RUN = 8
_MAX_SPLITS, _MAX_BOX = 16, 256
_MAX_BULK_STAGES, _MAX_STAGES = 8, 4
# A smaller step of TMA loads spends more time starting than moving.
_MIN_STEP_BYTES = 20 * 1024
# Four larger steps leave no room for chunks of any width.
_MAX_STEP_BYTES = 54 * 1024
# Shared memory left to the L1 cache, in which a whole tile's residual waits while it is loaded.
_L1_BYTES = 32 * 1024
# Besides its sums, for a thread that carries operands through its registers.
_CARRYING_REGISTERS = 48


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
    shape = _likely_shape(plan, target)
    others = [replace(plan, splits=splits) for splits in (1, plan.splits // 2, plan.splits * 2) if splits]
    for rows, columns, warps, teams in (
        _TILES.get((plan.engine, plan.bulk), ()) + _LARGE_TILES * plan.bulk_stores
    ):
        patch = plan.patch and _resized(plan.patch, rows)
        other = replace(plan, rows=rows, columns=columns, warps=warps, teams=teams, patch=patch, resident=1)
        others.append(_filling_shared_memory(other, shape, target))
    if plan.bulk and plan.engine == "wgmma":
        others += [replace(plan, bulk_stores=not plan.bulk_stores), replace(plan, cluster=(2, 1))]
    return [other for other in dict.fromkeys(others) if other != plan]


def _likely_shape(plan: ProductPlan, target: Target) -> Shape:
    """Enough of one to size other rings. Its operands are the widest that `plan` could have been made for."""
    sizes = (4,) if plan.engine == "fma" else (4, 2, 1) if plan.bulk and plan.depth <= 32 else (2, 1)
    shapes = [
        Shape(1, plan.rows, plan.columns, 64 * plan.depth, size, 4, result_bytes=max(2, size))
        for size in sizes
    ]
    return next((x for x in shapes if plan.stages * step_bytes(plan, x) <= target.shared_bytes), shapes[-1])


def _resized(patch: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """`patch` with its longest side scaled, so that it has `rows` pixels."""
    longest = patch.index(max(patch))
    return (*patch[:longest], patch[longest] * rows // math.prod(patch), *patch[longest + 1 :])


def _plans(shape: Shape, target: Target) -> Iterator[ProductPlan]:
    engines: list[Engine] = ["mma" if shape.tensor_cores and target.has_async_copy else "fma"]
    if engines == ["mma"] and target.sm == 90:
        engines = ["wgmma", "mma"]
    bulk = shape.bulk and "wgmma" in engines
    if shape.code_bits:
        yield from _decoding_plans(shape, target)
        return
    for engine in engines:
        slides = bulk and (shape.pixels or any(shape.runs))
        is_plain = engine == "wgmma" and shape.is_plain
        usual = _window_tiles(engine, shape) if slides else _TILES[engine, bulk]
        is_other = engine == "wgmma" and bulk and shape.item_bytes != 2 and not slides
        more = _OTHER_TILES[shape.item_bytes] if is_other and not (shape.loaded_bytes or shape.widths) else ()
        for tile in _plain_tiles(shape) if is_plain else usual + more:
            rows, columns, warps, teams = tile
            if bulk and engine == "mma" and rows < shape.rows:
                continue
            patch = _patch(shape, rows) if bulk and shape.patched else None
            plan = ProductPlan(
                engine, rows, columns, 16, warps, 2, bulk, teams, patch, window=len(shape.window)
            )
            plan = replace(plan, depth=_depth(plan, shape, target))
            if shape.by_registers and engine != "fma":
                # Only other blocks can hide the latency of loads that pass through registers.
                needed = accumulators(plan, shape) + _CARRYING_REGISTERS
                fitting = (
                    QUARTERS * QUARTER_REGISTERS // (plan.warp_count * needed),
                    target.shared_bytes // (3 * step_bytes(plan, shape)),
                )
                plan = replace(plan, resident=max(1, min(4, *fitting)))
            if is_plain or is_other:
                yield from (_filling_shared_memory(each, shape, target) for each in _variants(plan, shape))
            for splits in (1, *(_splits(plan, shape, target) if shape.can_split and tile in usual else ())):
                yield _filling_shared_memory(replace(plan, splits=splits), shape, target)


def _plain_tiles(shape: Shape) -> list[Tile]:
    """Of two that tie the taller is faster."""
    large = () if shape.widths else _LARGE_TILES[:1] if shape.loaded_bytes else _LARGE_TILES
    tiles = _TILES["wgmma", True] + large
    return sorted(_uncrowded(tiles, min(128, shape.columns)), key=lambda tile: -tile[0])


def _window_tiles(engine: Engine, shape: Shape) -> tuple[Tile, ...]:
    """A convolution's sums are long, so sixteen warps pay only for few filters, or where they load a residual."""
    tiles = _TILES[engine, True] + _WINDOW_TILES[engine]
    is_long = shape.columns >= 128 and not shape.loaded_bytes
    return _uncrowded(tiles, math.inf if is_long else min(128, shape.columns))


def _uncrowded(tiles: tuple[Tile, ...], columns: float) -> tuple[Tile, ...]:
    """Sixteen warps with fewer `columns` are bound by shared memory."""
    return tuple(tile for tile in tiles if tile[2][0] * tile[3] < 16 or tile[1] >= columns)


def _variants(plan: ProductPlan, shape: Shape) -> Iterator[ProductPlan]:
    """`plan` with bulk stores, and with multicast, where those can pay."""
    # In the tensor cores' layout a lane would load a residual two elements at a time.
    if shape.boxed_results and shape.result_bytes and not shape.loaded_bytes:
        yield (plan := replace(plan, bulk_stores=True))
    if shape.straddles:
        yield replace(plan, cluster=(1, 2) if plan.rows >= plan.columns else (2, 1))


def _decoding_plans(shape: Shape, target: Target) -> Iterator[ProductPlan]:
    """A warpgroup decodes and multiplies by turns, so only others can keep the tensor cores busy meanwhile."""
    for (rows, columns, warps, _), row_bytes, resident in product(_DECODING_TILES, (128, 256), (1, 2)):
        depth = max(shape.least_depth, math.gcd(row_bytes // shape.item_bytes, shape.whole))
        plan = ProductPlan("wgmma", rows, columns, depth, warps, 2, bulk=True, resident=resident)
        for splits in (1, *(_splits(plan, shape, target) if shape.can_split else ())):
            yield _filling_shared_memory(replace(plan, splits=splits), shape, target)


def _splits(plan: ProductPlan, shape: Shape, target: Target) -> set[int]:
    """Into equal parts; and for a very long sum also into as many as fill the GPU, the last maybe short."""
    steps = step_count(plan, shape)
    found = {n for n in range(2, _MAX_SPLITS + 1) if steps % n == 0}
    filling = target.multiprocessors * plan.resident // tile_count(plan, shape)
    if filling > 1 and not shape.pixels and (filling > _MAX_SPLITS or any(shape.runs)):
        even = next(n for n in range(filling, 0, -1) if steps % n == 0)
        found.add(-(-steps // -(-steps // filling)) if shape.any_splits else even)
    return {n for n in found if 1 < n <= steps // 4}


def _depth(plan: ProductPlan, shape: Shape, target: Target) -> int:
    """A step is a row of 128 bytes where shared memory is plentiful, unless that wastes much of the last."""
    item = max(2, shape.item_bytes) if plan.engine == "fma" else shape.item_bytes
    row = (64 if plan.engine == "fma" or target.shared_bytes < 1 << 17 else 128) // item
    row, least = math.gcd(row, shape.whole), 16 if plan.engine == "fma" else DEPTH_BYTES // item
    run = shape.depth // math.prod(shape.window)
    depths = (depth for depth in (row, row // 2, least) if least <= depth <= row or depth == row)
    depth = min(depths, key=lambda depth: -(-run // depth) * (depth + least // 2))
    # With two groups in a step, the second's scales are loaded while the first is multiplied.
    small = _MIN_STEP_BYTES * (2 if shape.whole and shape.part == depth else 1)
    while plan.bulk and step_bytes(replace(plan, depth=depth), shape) < small:
        if (
            depth < row
            or depth >= min(4 * row, _MAX_BOX)
            or math.gcd(run, shape.whole) % (2 * depth)
            or shape.depth < 8 * depth
        ):
            break
        depth *= 2
    return depth


def _filling_shared_memory(plan: ProductPlan, shape: Shape, target: Target) -> ProductPlan:
    """With the widest chunk that leaves enough stages, and then as many stages as help."""
    room = shared_room(plan, target)
    if not plan.bulk and plan.warp_count <= 4:
        room = min(room, target.shared_bytes // 2 - 1024)  # Small blocks leave room for a second.
    most = _MAX_BULK_STAGES if plan.bulk else min(_MAX_STAGES, step_count(plan, shape) // plan.splits + 1)
    most = 2 if shape.by_registers and not plan.bulk else most
    share = plan.columns // plan.warps[1]
    for chunk in (64, 32, 16, 0) if shape.code_bits else (64, 32, 0):
        if chunk and (plan.engine == "fma" or share % chunk or plan.rows < 64):
            continue
        plan = replace(plan, chunk=chunk, stages=2)
        stages = 2 + (room - shared_bytes(plan, shape)) // step_bytes(plan, shape)
        if stages >= min(most, 4 if chunk == 64 and step_bytes(plan, shape) <= _MAX_STEP_BYTES else 3):
            break
    if shape.is_plain and shape.loaded_bytes and plan.teams > 1 and plan.warp_count <= 4:
        leaving_cache = 2 + (room - _L1_BYTES - shared_bytes(plan, shape)) // step_bytes(plan, shape)
        stages = leaving_cache if leaving_cache > 4 else stages
    return replace(plan, stages=max(2, min(stages, most)))


def _patch(shape: Shape, rows: int) -> tuple[int, ...]:
    """The box of `rows` pixels that wastes least at the edges, and then has the longest runs."""
    pixels, run = shape.pixels, min(_PLANAR_RUN, shape.pixels[-1]) if shape.planar else 1
    sides = product([1 << n for n in range(8)], repeat=len(pixels))
    boxes = (box for box in sides if math.prod(box) == rows and box[-1] >= run)
    return min(boxes, key=lambda box: (box_count(pixels, box), box), default=(*[1] * (len(pixels) - 1), rows))
