"""Loops between loaded bounds: segment sums, sparse rows, bags of embeddings."""

from __future__ import annotations

from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.patterns.indexed.match_segments import as_segments
from looprules.primitives.checks import why_not_split_segments
from looprules.primitives.indexed.segments import segments_at
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import find_block
from looprules.rules.engine.rule import Claim, Context, Declined, Poorly, Rule, check_plan
from looprules.rules.indexed.grouped import Grouped, sums_on_tensor_cores
from looprules.rules.indexed.match import past_fill
from looprules.rules.indexed.planner import SegmentShape, plan_pieces, plan_segments, segment_shape
from looprules.rules.indexed.schedule import schedule_segments, thread_each
from looprules.rules.rows.plan import RowPlan
from looprules.target import MAX_THREADS


@dataclass(frozen=True, repr=False)
class Segmented(Rule):
    """A team of threads for each segment. Whole pieces of long ones are reduced first, all over the GPU."""

    plan: RowPlan | None = None

    def __post_init__(self) -> None:
        check_plan(self, self.plan, RowPlan)

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        segments = as_segments(past_fill(sch.func, anchor), function_facts(sch.func))
        if isinstance(segments, str):
            return Declined(segments)
        if not context.last_resort and sums_on_tensor_cores(past_fill(sch.func, anchor), segments.outside):
            return Poorly("its sums are matrix products", (Grouped,))
        shape, block = segment_shape(segments), sch.get_block(segments.block.name)
        plan = self.plan or plan_segments(shape, context.target)
        if why := _why_unfit(plan, shape) or (plan.chunk and why_not_split_segments(sch, block, plan.chunk)):
            return Declined(f"{plan} does not fit: {why}")
        kernels = {block: plan}
        if plan.chunk:
            fan, plans = plan_pieces(plan, shape, context.target)
            search, *pieces = sch.split_segments(block, plan.chunk, fan)
            thread_each(sch, search)
            kernels = dict(zip(pieces, plans, strict=True)) | kernels
        for each, own in kernels.items():
            schedule_segments(sch, segments_at(find_block(sch.func, each.name)), own, across=shape.across)
        return Claim((block.name,), plan)

    def candidates(self, plan: object, context: Context) -> list[Rule]:
        if not isinstance(plan, RowPlan):
            return []
        teams = (n for n in (plan.threads // 2, plan.threads * 2) if n)
        plans = [replace(plan, threads=n, rows=max(plan.threads * plan.rows // n, 1)) for n in teams]
        plans += [replace(plan, chunk=n) for n in (0, plan.chunk // 2, plan.chunk * 2)]
        return [Segmented(other) for other in dict.fromkeys((plan, *plans, replace(plan, steps=4)))]


def _why_unfit(plan: RowPlan, shape: SegmentShape) -> str | None:
    if plan.cluster > 1 or plan.repeats > 1 or plan.staged or plan.threads * plan.rows > MAX_THREADS:
        return f"segments take no cluster, repeats or staging, and at most {MAX_THREADS} threads a block"
    if shape.multiple % plan.vector:
        return f"its columns are not vectors of {plan.vector}"
    if plan.threads > 1 and not shape.is_shared:
        return "the order of its steps matters"
    return None
