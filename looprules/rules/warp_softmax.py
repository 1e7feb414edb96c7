"""Short rows on a warp, or on part of one."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.primitives.schedule import Schedule
from looprules.rules.engine.rule import Claim, Context, Declined, Poorly
from looprules.rules.general_reduction import GeneralReduction, leave_to_one_pass
from looprules.rules.rows.match import reduction_group
from looprules.rules.rows.planner import is_worth_staging, plan_warp_rows
from looprules.rules.rows.rule import RowRule
from looprules.target import VECTOR_BYTES, WARP
from looprules.tir.build import as_int

# Longer rows fill too many of a warp's registers.
MAX_LENGTH = 1024


@dataclass(frozen=True, repr=False)
class WarpSoftmax(RowRule):
    """Takes the chains that `GeneralReduction` takes, with shuffles only: no shared memory and no barrier."""

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        group = reduction_group(sch.func, anchor, any_length=context.last_resort)
        if isinstance(group, Declined):
            return group
        if self.plan and (
            WARP % self.plan.threads
            or self.plan.hold == "shared"
            or self.plan.cluster > 1
            or self.plan.staged
        ):
            return Declined(f"{self.plan} does not keep a row within a warp")
        if poorly := leave_to_one_pass(sch.func, anchor, self.plan, context):
            return poorly
        stage, length = group.seed.stage, group.length
        longest, most_rows = stage.outside.bounds(length)[1], stage.outside.bounds(group.rows[0])[1]
        if longest is None or longest > MAX_LENGTH:
            reason = f"rows of {length} elements may be longer than the {MAX_LENGTH} that a warp holds"
            if as_int(length) is not None:
                return Declined(reason)
            if not context.last_resort:  # A symbolic row may well be short, and a warp can stream it.
                return Poorly(reason, better=(GeneralReduction,))
        is_odd = any(
            not stage.outside.divides(VECTOR_BYTES // e.dtype.bytes, length) for e in stage.full_size_loads
        )
        if (
            is_odd
            and not (context.last_resort or self.plan)
            and is_worth_staging(most_rows, longest or 0, context.target)
        ):
            reason = "many short rows that are not whole vectors are faster through shared memory"
            return Poorly(reason, better=(GeneralReduction,))
        return self._schedule(sch, group, context, plan_warp_rows, across=False)
