"""A matrix times one vector, or a few."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.patterns.stage import Stage
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.anchors import first_reduction
from looprules.rules.engine.rule import Claim, Context, Declined
from looprules.rules.general_reduction import leave_to_one_pass
from looprules.rules.rows.align_iterators import seed_of
from looprules.rules.rows.column_planner import plan_columns
from looprules.rules.rows.match import group_around
from looprules.rules.rows.planner import plan_unstaged_rows
from looprules.rules.rows.rule import RowRule
from looprules.tir.build import product
from looprules.tir.nodes import Load
from looprules.tir.visit import variables

# Each thread keeps a sum for every vector. With more of them, the product is no longer bound by memory.
MAX_BATCH = 8


@dataclass(frozen=True, repr=False)
class GEMV(RowRule):
    """Reads the matrix once, in either layout, for up to 8 vectors. Dequantisation and epilogues are fused."""

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        stage = first_reduction(sch.func, anchor)
        if isinstance(stage, Declined):
            return stage
        facts = stage.outside
        spatial, reduce = stage.moving(stage.spatial), set(stage.moving(stage.reduce))
        operands = [load for load in stage.reads if reduce & set(variables(load))]

        def reuse(load: Load) -> float:
            """How many outputs use each element of `load`."""
            bound = facts.bounds(product(stage.ranges[v] for v in spatial if v not in variables(load)))[1]
            return float("inf") if bound is None else bound

        matrix = min((load for load in operands if reduce <= set(variables(load))), key=reuse, default=None)
        whole = [reuse(load) for load in operands if reduce <= set(variables(load))]
        if matrix is None or len(stage.writes) > 1 or not (stage.is_product or min(whole) < max(whole)):
            return Declined(f"`{stage.name}` does not multiply a matrix by a vector")
        if reuse(matrix) > MAX_BATCH:
            return Declined(f"`{stage.name}` may have more than {MAX_BATCH} vectors")
        if any(_slides(load, stage) for load in operands):
            return Declined(f"`{stage.name}` slides a window over its input")
        batch = [var for var in spatial if var not in variables(matrix)]
        group = group_around(sch.func, anchor, seed_of(stage, matrix, batch))
        if isinstance(group, Declined):
            return group
        if any(member.column is not None and not member.stage.reduction for member in group.members):
            return Declined(f"`{stage.name}` is part of a chain over whole rows")
        if poorly := leave_to_one_pass(sch.func, anchor, self.plan, context):
            return poorly
        across = stage.runs_across_rows(matrix)
        return self._schedule(
            sch, group, context, plan_columns if across else plan_unstaged_rows, across=across
        )


def _slides(load: Load, stage: Stage) -> bool:
    """Whether a subscript mixes outputs with terms, and not just as the digits of a flat index."""
    spatial, reduce = set(stage.moving(stage.spatial)), set(stage.moving(stage.reduce))
    mixed = [used for i in load.indices if (used := set(variables(i))) & spatial and used & reduce]
    told = inverse_of(load.indices, stage.ranges, stage.outside).values if mixed else {}
    return any(not used & (spatial | reduce) <= told.keys() for used in mixed)
