"""Brings an operand's tile to shared memory: by TMA, by cp.async or through registers, whichever fits."""

from __future__ import annotations

import math

from looprules.analysis.patterns.match_contraction import peel_zeros
from looprules.analysis.patterns.match_intrinsic import ASYNC_COPY
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.hardware.tensorize import why_not_tensorize
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import find_block
from looprules.rules.engine.loop_helpers import bind_warps, extent, split
from looprules.target import VECTOR_BYTES, WARP, Target
from looprules.tir.build import flat_index
from looprules.tir.nodes import Load
from looprules.tir.visit import stores, substitute, variables


def box_loop(sch: Schedule, copy: BlockRef, patch: tuple[int, ...] | None) -> LoopRef:
    """The outermost of the loops that copy a tile, after giving each side of `patch` a loop of its own."""
    row = sch.get_loops(copy)[-2]
    return sch.split(row, patch)[0] if patch and extent(sch, row) == math.prod(patch) else row


def copy_by_threads(sch: Schedule, copy: BlockRef, step: LoopRef, warps: int, target: Target) -> None:
    """Asynchronously where the operand is stored as it is used, and else by way of registers."""
    item = stores(sch.get(copy))[0].buffer.dtype.bytes
    row, column = sch.get_loops(copy)[-2:]
    widest = math.gcd(VECTOR_BYTES // item, extent(sch, column) or 1)
    counts = [
        count for count in (widest, widest // 2, widest // 4) if count * item >= 4 and target.has_async_copy
    ]
    count = next((count for count in counts if _can_be_async(sch.copy(), column, count)), None)
    scattered = not count and _is_scattered(sch, copy, column)
    column, vector = split(sch, column, column=None, element=1 if scattered else count or widest)
    turn, warp, lane = split(sch, sch.fuse(row, column), turn=None, warp=warps, lane=WARP)
    sch.reorder(warp, lane, turn)
    bind_warps(sch, warp, lane)
    sch.unroll(turn)
    if count:
        sch.tensorize(vector, ASYNC_COPY)
    else:
        sch.vectorize(vector)
        sch.cache_loads(copy, step, "global", "local")


def _is_scattered(sch: Schedule, copy: BlockRef, column: LoopRef) -> bool:
    """Whether a plain copy jumps about along a row. A lane for each column then works out each jump once."""
    site = find_block(sch.func, copy.name)
    value = peel_zeros(stores(site.stmt)[0].value)[1]
    if not isinstance(value, Load):
        return False
    address = substitute(
        flat_index(value.indices, value.buffer.shape), {it.var: it.value for it in site.stmt.iters}
    )
    return any(
        term is not column.var and column.var in variables(term) for term in site.facts.terms(address)[0]
    )


def _can_be_async(trial: Schedule, column: LoopRef, count: int) -> bool:
    vector = trial.split(column, [None, count])[1]
    return why_not_tensorize(trial.func, vector.var, ASYNC_COPY) is None
