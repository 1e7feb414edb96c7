"""Chooses a thread's tile of outputs: the one that loads least for each output, and still fits its registers."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

from looprules.analysis.patterns.match_windows import MAX_BOX, Window
from looprules.analysis.patterns.stage import Stage
from looprules.rules.rows.plan import RowPlan, ceil_div
from looprules.target import VECTOR_BYTES, Target

BLOCK = 256
SIDES = (1, 2, 4, 7, 8)
# How many inputs a thread may hold, and how many outputs. More would leave too few threads resident.
MAX_HELD, MAX_OUTPUTS = 96, 32
# A thread's own cost, of working out its place and its guards, in loads.
OVERHEAD = 2
# A tile is written out in full, and so are its terms.
MAX_WRITTEN_OUT = 8192


def plan_tile(stage: Stage, windows: Sequence[Window], target: Target) -> RowPlan:
    axes, facts = windows[0].axes, stage.outside
    # A reduction's result is most often a wide accumulator, which a later block narrows.
    stored = () if stage.reduce else stage.writes
    vector = VECTOR_BYTES // max(moved.dtype.bytes for moved in (windows[0].source, *stored))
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
        # Each term of a reduction has a guard besides, which takes registers too.
        if math.prod(sides) > (MAX_OUTPUTS // 2 if stage.reduce else MAX_OUTPUTS):
            return False
        held = sum(len(_read(window, sides)) for window in windows)
        return held <= MAX_HELD and not why_not_fit(plan, windows)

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


def _read(window: Window, sides: Sequence[int]) -> set[tuple[int, ...]]:
    """The elements of its source that a tile reads."""
    along = (range(0, n * stride, stride) for n, stride in zip(sides, window.strides, strict=True))
    pairs = itertools.product(itertools.product(*along), window.offsets)
    return {tuple(map(operator.add, point, offset)) for point, offset in pairs}


def _vectors(window: Window, sides: Sequence[int]) -> int:
    return len({(*element[:-1], element[-1] // sides[-1]) for element in _read(window, sides)})
