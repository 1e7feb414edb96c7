"""What the rules over rows have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from looprules.primitives.schedule import Schedule
from looprules.rules.engine.rule import Claim, Context, Declined, Rule, check_plan
from looprules.rules.rows.aligned_group import AlignedGroup
from looprules.rules.rows.match import RowGroup
from looprules.rules.rows.plan import RowPlan, RowShape, why_not_fit
from looprules.rules.rows.planner import nearby_plans
from looprules.rules.rows.schedule import schedule_rows, split_reductions
from looprules.rules.rows.thread_layout import thread_layout
from looprules.target import Target


@dataclass(frozen=True, repr=False)
class RowRule(Rule):
    """A rule that recognises a group, and leaves the rest to the shared recipe. `plan` overrides its planner."""

    plan: RowPlan | None = None

    def __post_init__(self) -> None:
        check_plan(self, self.plan, RowPlan)

    def candidates(self, plan: object, context: Context) -> list[Rule]:
        plans = [plan, *nearby_plans(plan, context.target)] if isinstance(plan, RowPlan) else []
        return [replace(self, plan=other) for other in plans]

    def _schedule(
        self,
        sch: Schedule,
        group: RowGroup,
        context: Context,
        planner: Callable[[RowShape, Target], RowPlan],
        *,
        across: bool,
    ) -> Claim | Declined:
        rows = AlignedGroup(sch, group, across=across)
        merges = [] if context.fast_math is False else rows.merges()
        shape = rows.shape(merges)
        plan = self.plan or planner(shape, context.target)
        if plan.chunk and context.last_resort and not self.plan and rows.traffic()[0] and not rows.scans:
            # Splitting would leave the blocks that store whole rows to another rule, and there is none.
            plan = replace(plan, chunk=0, cluster=context.target.max_cluster)
        if obstacle := why_not_fit(plan, shape, context.target, across=across):
            return Declined(obstacle)
        is_split = plan.splits(shape.length)
        if is_split and (shape.length is None or plan.chunk == 1):
            return Declined(
                f"in {plan}, `chunk` must be at least 2, and the row length needs an upper bound: "
                "add `T.assume(m <= ...)`"
            )

        for first, second, primitive in merges:
            if is_split or _merge_pays(plan, is_softmax=primitive is Schedule.merge_max_sum, across=across):
                primitive(sch, first, second)
        if is_split and group.seed.stage.reduce:
            split_reductions(rows, plan.chunk)
        else:
            schedule_rows(thread_layout(rows, plan, shape))
        return Claim(group.names, plan, group.notes)


def _merge_pays(plan: RowPlan, *, is_softmax: bool, across: bool) -> bool:
    """One pass for two saves a trip to memory, or else a pass over shared memory or an exchange in a cluster."""
    if plan.hold == "stream":
        return True
    savings = (plan.hold == "shared", plan.cluster > 1)
    # A variance's merges cost more than either saving alone, and side by side more than both.
    return any(savings) if is_softmax else all(savings) and not across
