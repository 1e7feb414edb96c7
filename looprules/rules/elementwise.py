"""Blocks with no reduction."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.analysis.patterns.stage import Stage
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.anchors import spatial_stage
from looprules.rules.engine.rule import Claim, Context, Declined
from looprules.rules.rows.align_iterators import seed_by_rows, seed_of
from looprules.rules.rows.match import group_around
from looprules.rules.rows.planner import plan_elements, plan_padded_rows
from looprules.rules.rows.rule import RowRule
from looprules.rules.windows.schedule import claim_window
from looprules.target import VECTOR_BYTES, WARP, Target
from looprules.tir.build import as_int, product


@dataclass(frozen=True, repr=False)
class Elementwise(RowRule):
    """Maps, broadcasts, gathers and concatenations, in vectors. Blocks over the same elements share a kernel."""

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        stage = spatial_stage(sch.func, anchor)
        if isinstance(stage, Declined):
            return stage
        if answer := claim_window(sch, anchor, stage, self.plan, context):
            return answer
        by_rows = _writes_padded_rows(stage, context.target) and (self.plan is None or self.plan.threads > 1)
        group = group_around(sch.func, anchor, seed_by_rows(stage) if by_rows else seed_of(stage))
        if isinstance(group, Declined):
            return group
        planner = plan_padded_rows if by_rows else plan_elements
        return self._schedule(sch, group, context, planner, across=not by_rows)


def _writes_padded_rows(stage: Stage, target: Target) -> bool:
    """Whether it writes many long rows at an aligned pitch, such that vectors of its elements would straddle them."""
    written, facts = stage.writes[0], stage.outside
    strides, vector = written.buffer.strides, VECTOR_BYTES // written.dtype.bytes
    if len(strides) < 2 or as_int(strides[-1]) != 1 or set(written.indices) != set(stage.spatial):
        return False
    *rows, length = written.buffer.shape
    is_large = not (
        facts.prove(length < WARP * vector) or facts.prove(product(rows) < 2 * target.multiprocessors)
    )
    return is_large and facts.divides(vector, strides[-2]) and not facts.divides(vector, length)
