"""Whole top-level nests: the stage that holds a block, and the one that last set a buffer to one value."""

from __future__ import annotations

from collections.abc import Sequence

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.sites import Site
from looprules.tir.nodes import Block, Buffer, Expr, Stmt, Store
from looprules.tir.visit import loads, variables


def stage_at(site: Site[Block], *, scans: bool = False) -> Stage:
    """Raises an obstacle unless the nest that holds the block is a stage."""
    stage = as_stage(site.ancestor(0).stmt, function_facts(site.func), scans=scans)
    if isinstance(stage, str):
        raise Obstacle(f"It is not a plain stage: {stage}.")
    return stage


def last_fill(buffer: Buffer, earlier: Sequence[Stmt], facts: Facts) -> tuple[int, Expr] | None:
    """The position of the last of `earlier` to touch `buffer`, and its value, if it sets all of it to one."""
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
