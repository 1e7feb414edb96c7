"""Reductions over outer and middle axes, and over small windows."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.analysis.patterns.match_windows import MAX_WINDOW
from looprules.analysis.patterns.stage import Stage
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.anchors import first_reduction
from looprules.rules.engine.rule import Claim, Context, Declined
from looprules.rules.general_reduction import leave_to_one_pass
from looprules.rules.rows.align_iterators import seed_of
from looprules.rules.rows.column_planner import plan_columns
from looprules.rules.rows.match import group_around
from looprules.rules.rows.planner import plan_windows
from looprules.rules.rows.rule import RowRule
from looprules.rules.windows.schedule import claim_window
from looprules.tir.build import as_int, product
from looprules.tir.nodes import Expr
from looprules.tir.visit import variables


@dataclass(frozen=True, repr=False)
class Reduction(RowRule):
    """Column sums, softmax over a middle axis, pooling: neighbouring threads take neighbouring outputs."""

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        stage = first_reduction(sch.func, anchor)
        if isinstance(stage, Declined):
            return stage
        if answer := claim_window(sch, anchor, stage, self.plan, context):
            return answer
        window = _is_window(stage)
        # The product rules have not been offered one that only follows the anchor.
        if stage.is_product and not (window and (stage.name == anchor or _slides(stage))):
            return Declined(f"`{stage.name}` is a product: it uses each element for many outputs")
        if (
            not window
            and not any(map(stage.runs_across_rows, stage.full_size_loads[:1]))
            and not stage.outside.prove(product(stage.reduce.values()) <= 1)
        ):
            return Declined(f"`{stage.name}` reduces along the contiguous axis")
        if poorly := leave_to_one_pass(sch.func, anchor, self.plan, context):
            return poorly
        group = group_around(sch.func, anchor, seed_of(stage))
        if isinstance(group, Declined):
            return group
        return self._schedule(sch, group, context, plan_windows if window else plan_columns, across=True)


def _slides(stage: Stage) -> bool:
    subscripts = ({*variables(subscript)} for load in stage.reads for subscript in load.indices)
    return any(used & stage.spatial.keys() and used & stage.reduce.keys() for used in subscripts)


def _is_window(stage: Stage) -> bool:
    """Whether each output has a small patch of its input, rather than a row or a column."""
    if not stage.outside.prove(product(stage.reduce.values()) <= MAX_WINDOW):
        return False
    if not stage.full_size_loads:
        return stage.is_product
    spatial = set(stage.moving(stage.spatial))
    subscripts = [set(variables(subscript)) for subscript in stage.full_size_loads[0].indices]
    slides = any(used & spatial and used & set(stage.reduce) for used in subscripts)
    return slides and len(stage.reduce) > 1 and not any(map(_is_symbolic, stage.reduce.values()))


def _is_symbolic(extent: Expr) -> bool:
    return as_int(extent) is None
