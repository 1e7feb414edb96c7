"""The second kernel of split keys: a block for each row combines the parts' results, and runs the epilogues."""

from __future__ import annotations

import math
from collections.abc import Collection

from looprules.primitives import checks
from looprules.primitives.handles import LoopRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names
from looprules.rules.engine.loop_helpers import extent, split, unroll
from looprules.target import WARP
from looprules.tir.nodes import BLOCK_AXES

# Each load of a part waits for the L2 cache, so warps share the parts until each has about this many.
PARTS_IN_FLIGHT, MAX_WARPS = 8, 16


def schedule_combination(sch: Schedule, names: Collection[str], count: int) -> str | None:
    """The blocks `names` start with `count` iterators for the batch and the row. Returns why it cannot, if so."""
    names = [name for name in block_names(sch.func) if name in names]
    rows = [sch.get_loops(name)[count - 1] for name in names]
    if why := checks.why_not_tile_rows(sch, rows, 1):
        return why
    sch.bind(sch.tile_rows(rows, 1), "blockIdx.x")
    for name in names:
        if loops := sch.get_loops(name)[2:]:
            _share(sch, *loops, has_features=len(loops) > 1 or not sch.get(name).init)
    return None


def _share(sch: Schedule, first: LoopRef, *parts: LoopRef, has_features: bool) -> None:
    """The lanes share a row's features, in vectors, and the warps their parts. With no features, lanes take parts."""
    count = extent(sch, first) or 1
    width = math.gcd(4, -(-count // WARP), count) if has_features else 1
    turn, lane, element = split(sch, first, turn=None, lane=WARP, element=width)
    threads, own = [lane], [turn]
    for part in parts:
        warps = min(MAX_WARPS, -(-(extent(sch, part) or 1) // PARTS_IN_FLIGHT))
        share, warp = split(sch, part, share=None, warp=warps)
        threads, own = [lane, warp], [share, turn]
    sch.reorder(*reversed(threads), *own, element)
    for loop, axis in zip(threads, BLOCK_AXES, strict=False):
        sch.bind(loop, axis)
    unroll(sch, *own)
    sch.vectorize(element)
