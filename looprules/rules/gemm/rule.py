"""From a recognised product to a claim: the steps that the three rules share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from looprules.primitives.schedule import Schedule
from looprules.rules.engine.rule import Claim, Context, Declined
from looprules.rules.gemm.match import Product
from looprules.rules.gemm.plan import ProductPlan, Shape, why_unfit
from looprules.rules.gemm.planner import plan_product
from looprules.rules.gemm.schedule import schedule_product, suits_bulk_copies


def claim_product(
    sch: Schedule,
    shape: Shape,
    given: ProductPlan | None,
    context: Context,
    prepare: Callable[[Schedule, ProductPlan], Product],
) -> Claim | Declined:
    """`prepare` gives the product to schedule by a plan, and may change the schedule to make it."""
    plan = given or plan_product(shape, context.target)
    if why := why_unfit(plan, shape, context.target):
        return Declined(f"the plan does not fit: {why}")
    if plan.bulk and not suits_bulk_copies(trial := sch.copy(), prepare(trial, plan), plan):
        if given:
            return Declined("the plan does not fit: the operands' tiles are no aligned boxes of tensors")
        plan = plan_product(replace(shape, bulk=False), context.target)
    product = prepare(sch, plan)
    return Claim((product.stage.name, *schedule_product(sch, product, plan, context.target)), plan)
