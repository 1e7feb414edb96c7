"""Blocks with no reduction."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.primitives.schedule import Schedule
from looprules.rules.engine.anchors import spatial_stage
from looprules.rules.engine.rule import Claim, Context, Declined
from looprules.rules.rows.align_iterators import seed_of
from looprules.rules.rows.match import group_around
from looprules.rules.rows.planner import plan_elements
from looprules.rules.rows.rule import RowRule
from looprules.rules.windows.schedule import claim_window


@dataclass(frozen=True, repr=False)
class Elementwise(RowRule):
    """Maps, broadcasts, gathers and concatenations, in vectors. Blocks over the same elements share a kernel."""

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        stage = spatial_stage(sch.func, anchor)
        if isinstance(stage, Declined):
            return stage
        if answer := claim_window(sch, anchor, stage, self.plan, context):
            return answer
        group = group_around(sch.func, anchor, seed_of(stage))
        return (
            group
            if isinstance(group, Declined)
            else self._schedule(sch, group, context, plan_elements, across=True)
        )
