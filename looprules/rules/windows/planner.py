"""Chooses a thread's tile of outputs: the one that loads least for each output, and still fits its registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from looprules.analysis.patterns.stage import Stage
from looprules.rules.rows.plan import RowPlan, ceil_div
from looprules.rules.windows.match import MAX_BOX, Window
from looprules.target import VECTOR_BYTES, Target

BLOCK = 128
SIDES = (1, 2, 4, 7, 8)
# What a thread's inputs, and its outputs, may take of its registers. More would leave too few threads resident.
MAX_HELD_BYTES, MAX_OUTPUTS = 384, 32
# A thread's own cost, of working out its place and its guards, in loads.
OVERHEAD = 2
# A tile is written out in full, and so are its terms.
MAX_WRITTEN_OUT = 8192


def plan_tile(stage: Stage, windows: Sequence[Window], target: Target) -> RowPlan:
    axes, facts = windows[0].axes, stage.outside
    vector = VECTOR_BYTES // max(
        buffer.dtype.bytes
        for buffer in (windows[0].source, stage.writes[0].buffer)
        if buffer is windows[0].source or not stage.reduce
    )
    while len(axes) > 1 and not facts.divides(vector, stage.ranges[axes[-1]]):
        vector //= 2
    extents = [facts.bounds(stage.ranges[var])[1] or 1 << 20 for var in axes]
    enough = target.multiprocessors * target.resident_threads // 4

    def cost(plan: RowPlan) -> float:
        sides = sides_of(plan, len(axes))
        threads = math.prod(map(ceil_div, extents, sides))
        return (OVERHEAD + sum(_vectors(window, sides) for window in windows)) * max(threads, enough)

    def fits(plan: RowPlan) -> bool:
        sides = sides_of(plan, len(axes))
        held = sum(_vectors(window, sides) * vector * window.source.dtype.bytes for window in windows)
        return held <= MAX_HELD_BYTES and math.prod(sides) <= MAX_OUTPUTS and not why_not_fit(plan, windows)

    outer = min(len(axes) - 1, 2)
    plans = [
        RowPlan(rows=BLOCK, vector=vector, tile=tile or (1,))
        for tile in itertools.product(SIDES, repeat=outer)
    ]
    return min(filter(fits, plans), key=cost, default=plans[0])


def sides_of(plan: RowPlan, rank: int) -> list[int]:
    """A thread's outputs along each axis."""
    return [*([1] * rank), *plan.tile, plan.vector][-rank:]


def why_not_fit(plan: RowPlan, windows: Sequence[Window]) -> str | None:
    if plan != RowPlan(rows=plan.rows, vector=plan.vector, resident=plan.resident, tile=plan.tile):
        return f"{plan} has a tile, and beside that can set only rows, vector and resident"
    sides = sides_of(plan, len(windows[0].axes))
    for window in windows:
        box = (
            (side - 1) * stride + span
            for side, stride, span in zip(sides, window.strides, window.spans, strict=True)
        )
        if math.prod(box) > 2 * MAX_BOX or math.prod(sides) * len(window.offsets) > MAX_WRITTEN_OUT:
            return f"{plan} would hold too much of `{window.source.name}` in registers"
    return None


def _vectors(window: Window, sides: Sequence[int]) -> int:
    """How many vectors of its source a tile reads."""
    points = list(
        itertools.product(
            *(range(0, n * stride, stride) for n, stride in zip(sides, window.strides, strict=True))
        )
    )
    read = {tuple(map(sum, zip(point, offset, strict=True))) for point in points for offset in window.offsets}
    return len({(*element[:-1], element[-1] // sides[-1]) for element in read})
