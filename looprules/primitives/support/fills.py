"""Nests that only set a whole buffer to one value."""

from __future__ import annotations

from collections.abc import Sequence

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.tir.nodes import Buffer, Expr, Stmt, Store
from looprules.tir.visit import loads, variables


def last_fill(buffer: Buffer, earlier: Sequence[Stmt], facts: Facts) -> tuple[int, Expr] | None:
    """The position of the last of `earlier` to touch `buffer`, and its value, if it is such a nest."""
    position = next((i for i in reversed(range(len(earlier))) if footprint(earlier[i]).touches(buffer)), None)
    fill = None if position is None else as_stage(earlier[position], facts)
    if position is None or not isinstance(fill, Stage) or fill.reduction:
        return None
    match fill.block.body:
        case (Store(indices=indices, value=value) as only,) if only.buffer is buffer and not loads(value):
            is_uniform = fill.ranges.keys().isdisjoint(variables(value))
            if is_uniform and covers(indices, fill.spatial, buffer.shape, facts):
                return position, value
    return None
