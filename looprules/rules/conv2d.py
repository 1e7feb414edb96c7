"""Conv2d: a convolution as an implicit GEMM, in which one operand is read through a sliding window."""

from __future__ import annotations

from dataclasses import dataclass, replace

from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names
from looprules.rules.direct.plan import DirectPlan, can_split, outputs_of, why_unfit
from looprules.rules.direct.planner import plan_direct
from looprules.rules.direct.schedule import schedule_direct
from looprules.rules.direct.tables import line_up_tables
from looprules.rules.engine.loop_helpers import lay_out
from looprules.rules.engine.rule import Claim, Context, Declined, Poorly, Rule, check_plan
from looprules.rules.gemm.match import Product, as_product, product_again
from looprules.rules.gemm.plan import ProductPlan
from looprules.rules.gemm.planner import nearby_plans
from looprules.rules.gemm.rewrites.regroup import group_widths, merge_groups, split_groups, with_own_sums
from looprules.rules.gemm.rule import claim_product
from looprules.rules.gemm.sliding import Sliding, strides_of_holes
from looprules.rules.gemv import GEMV
from looprules.target import CACHE_LINE
from looprules.tir.visit import loads

# Groups with up to this many filters, and as many channels, are too narrow for the tiles of a product.
MAX_NARROW = 8


@dataclass(frozen=True, repr=False)
class Conv2d(Rule):
    """An implicit GEMM on Matmul's machinery. Depthwise ones and narrow groups get a tile for each thread."""

    plan: ProductPlan | DirectPlan | None = None

    def __post_init__(self) -> None:
        check_plan(self, self.plan, ProductPlan, DirectPlan)

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        product = as_product(sch.func, anchor)
        if isinstance(product, str):
            return Declined(product)
        # A window of one pixel does not slide, and leaves only the ranks to go by.
        ranks = (len(load.indices) for operand in product.operands for load in loads(operand.value))
        if not product.slides and not len(product.terms[0].target.indices) == max(ranks) == 4:
            return Declined("it reads no image through a window")
        if isinstance(self.plan, DirectPlan):
            return _claim_directly(sch, product, self.plan, context)
        if (self.plan is None or self.plan.bulk) and (count := _groups_to_merge(product, context)) > 1:
            return claim_product(
                sch, merge_groups(sch, split_groups(sch, product), count), self.plan, context
            )
        if self.plan is None and _is_narrow(product):
            return _claim_directly(sch, product, None, context)
        product = split_groups(sch, product)
        if not (product.rows and product.columns) and self.plan is None:
            return _claim_directly(sch, product, None, context)
        if not product.rows and not product.columns:
            return Declined("neither operand is used more than once")
        return claim_product(sch, product, self.plan, context)

    def candidates(self, plan: object, context: Context) -> list[Rule]:
        if isinstance(plan, DirectPlan):
            return [
                Conv2d(replace(plan, resident=n)) for n in (plan.resident - 1, plan.resident + 1) if n >= 0
            ]
        return [Conv2d(other) for other in nearby_plans(plan, context.target)]


def _widths(product: Product, sliding: Sliding) -> tuple[int, int]:
    """The channels of the image and those of the other operand, in one group."""
    image = next(operand for operand in product.operands if operand.value == sliding.image)
    other = product.columns if image.is_left else product.rows
    own = product.side(image) if sliding.sums_pixels else product.depth
    width = max(group_widths(product).values(), default=1)
    return product.size({*own} - sliding.taps), product.size(other) * width


def _groups_to_merge(product: Product, context: Context) -> int:
    """For a weight gradient, as many as fill a cache line: TMA sets its pace, so the unused sums cost nothing."""
    sliding, grouped = product.sliding, group_widths(product)
    if not (sliding and sliding.sums_pixels and len(grouped) == 1 and product.suits_tensor_cores):
        return 1
    has_tma = context.target.sm == 90 and all(x.is_plain and x.value.dtype.is_half for x in product.operands)
    # So few tiles fill the GPU only by split-K.
    is_split = product.is_constant(product.depth[1:]) and product.stage.outside.prove(
        product.stage.ranges[product.depth[0]] > 0
    )
    widths, line = _widths(product, sliding), CACHE_LINE // 2
    if context.last_resort or not (has_tma and is_split) or any(n < MAX_NARROW or line % n for n in widths):
        return 1
    return line // max(widths) if product.size(grouped) > widths[1] else 1


def _is_narrow(product: Product) -> bool:
    """Whether tiles in registers beat those of a product."""
    is_dense, sliding = bool(product.rows and product.columns), product.sliding
    if not is_dense and max(group_widths(product).values(), default=1) < MAX_NARROW:
        return True
    if sliding is None:
        return not is_dense and max(group_widths(product).values()) == MAX_NARROW
    channels, filters = _widths(product, sliding)
    # TMA cannot load the gradient of so few filters.
    return max(channels, filters) <= MAX_NARROW or (sliding.sums_pixels and filters <= MAX_NARROW // 2)


def _claim_directly(
    sch: Schedule, product: Product, given: DirectPlan | None, context: Context
) -> Claim | Declined:
    name, sliding, before = product.stage.name, product.sliding, block_names(sch.func)
    if not (product.rows or product.columns or group_widths(product)):
        return Declined("neither operand is used more than once")
    if not (sliding or given or context.last_resort or group_widths(product)):
        return Poorly("it has no window and no groups, but is a batch of matrix-vector products", (GEMV,))
    is_long = product.size(outputs_of(product)) < product.size(product.depth)
    may_split = (
        (sliding.sums_pixels if sliding else is_long) and can_split(product) and not context.last_resort
    )
    if is_long and not (given or context.last_resort or may_split):
        return Poorly("it has few outputs, whose long sums should be shared among threads")
    if line_up_tables(sch, product.stage, context):
        product = product_again(sch.func, name)
    product = split_groups(sch, product)
    if may_split:
        product = _with_taps_first(sch, product)
    has_holes = any(strides_of_holes(product.stage, operand.value) for operand in product.operands)
    product = replace(product, skips=has_holes and product.multiplies and context.fast_math is not False)
    plan = given or plan_direct(product, context.target, may_split)
    if why := why_unfit(plan, product, context.target):
        return Declined(f"the plan does not fit: {why}")
    fused = schedule_direct(sch, product, plan)
    return Claim((name, *(each for each in fused if each in before)), plan)


def _with_taps_first(sch: Schedule, product: Product) -> Product:
    """A weight gradient's sums get a layout of their own, in which neighbouring threads have neighbouring channels."""
    taps = product.sliding.taps if product.sliding else frozenset()
    order = [*sorted(outputs_of(product), key=lambda var: var not in taps), *product.depth]
    lay_out(sch, product.stage, [*(var for var in product.stage.ranges if var not in order), *order])
    return with_own_sums(sch, product_again(sch.func, product.stage.name))
