"""Any chain of reductions and elementwise blocks over the same rows, as one kernel."""

from __future__ import annotations

from dataclasses import dataclass, field

from looprules.primitives.schedule import Schedule
from looprules.rules.dlight_classic import schedule_classic
from looprules.rules.engine.rule import Claim, Context, Declined, Poorly
from looprules.rules.rows.column_planner import plan_in_turn
from looprules.rules.rows.column_sums import rows_and_columns
from looprules.rules.rows.match import reduction_group
from looprules.rules.rows.plan import RowPlan
from looprules.rules.rows.planner import plan_rows
from looprules.rules.rows.rule import RowRule
from looprules.tir.nodes import PrimFunc


@dataclass(frozen=True, repr=False)
class GeneralReduction(RowRule):
    """Softmax, norms, argmax, a lone sum: reads each row once in 16-byte vectors, and holds it on chip.

    `classic=True` gives the schedule of TVM's dlight instead: 256 threads a row, results in shared memory.
    """

    classic: bool = field(default=False, kw_only=True)

    @property
    def approximates_unasked(self) -> bool:
        return not self.classic

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        if self.classic:
            return schedule_classic(sch, anchor)
        if (self.plan is None or self.plan.blocks) and (
            both := rows_and_columns(sch.func, anchor, any_size=self.plan is not None)
        ):
            return self._schedule(sch, both, context, plan_in_turn, across=False)
        group = reduction_group(sch.func, anchor, any_length=context.last_resort)
        return (
            group
            if isinstance(group, Declined)
            else self._schedule(sch, group, context, plan_rows, across=False)
        )


def leave_to_one_pass(func: PrimFunc, anchor: str, plan: RowPlan | None, context: Context) -> Poorly | None:
    """The answer of a rule that would sum either the rows or the columns, where `GeneralReduction` sums both."""
    if plan or context.last_resort or not rows_and_columns(func, anchor):
        return None
    return Poorly("rows and columns of the same data are summed, which one pass can do", (GeneralReduction,))
