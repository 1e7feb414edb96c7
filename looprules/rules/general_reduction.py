"""Any chain of reductions and elementwise blocks over the same rows, as one kernel."""

from __future__ import annotations

from dataclasses import dataclass, field

from looprules.primitives.schedule import Schedule
from looprules.rules.dlight_classic import schedule_classic
from looprules.rules.engine.rule import Claim, Context, Declined
from looprules.rules.rows.match import reduction_group
from looprules.rules.rows.planner import plan_rows
from looprules.rules.rows.rule import RowRule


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
        group = reduction_group(sch.func, anchor, any_length=context.last_resort)
        return (
            group
            if isinstance(group, Declined)
            else self._schedule(sch, group, context, plan_rows, across=False)
        )
