"""The second kernel of split keys: a warp for each row combines the parts' results, and runs the epilogues."""

from __future__ import annotations

from collections.abc import Collection

from looprules.primitives import checks
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names
from looprules.rules.engine.loop_helpers import split
from looprules.target import WARP
from looprules.tir.annotations import UNROLL_FACTOR

# This many parts are loaded at once, since each load waits for the L2 cache.
PARTS_IN_FLIGHT = 16


def schedule_combination(sch: Schedule, names: Collection[str], count: int) -> str | None:
    """The blocks `names` start with `count` iterators for the batch and the row. Returns why it cannot, if so."""
    names = [name for name in block_names(sch.func) if name in names]
    rows = [sch.get_loops(name)[count - 1] for name in names]
    if why := checks.why_not_tile_rows(sch, rows, 1):
        return why
    sch.bind(sch.tile_rows(rows, 1), "blockIdx.x")
    for name in names:
        # The lanes share a row's features if it has any, and else its parts.
        for position, loop in enumerate(sch.get_loops(name)[2:]):
            if position:
                sch.annotate(loop, UNROLL_FACTOR, PARTS_IN_FLIGHT)
            else:
                turn, lane = split(sch, loop, turn=None, lane=WARP)
                sch.reorder(lane, turn)
                sch.bind(lane, "threadIdx.x")
                sch.unroll(turn)
    return None
