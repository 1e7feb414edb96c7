"""From a recognised product to a claim: the steps that the three rules share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names
from looprules.rules.engine.rule import Claim, Context, Declined, Rule, check_plan
from looprules.rules.gemm.groups import plan_groups, why_no_groups, with_groups
from looprules.rules.gemm.match import Product, as_decoding, product_again, shape_of
from looprules.rules.gemm.operand_loads import why_not_tma
from looprules.rules.gemm.plan import ProductPlan, Shape, why_unfit
from looprules.rules.gemm.planner import nearby_plans, plan_product
from looprules.rules.gemm.rewrites.narrowing import narrow_terms
from looprules.rules.gemm.rewrites.packing import pack_operands
from looprules.rules.gemm.rewrites.regroup import keep_groups_apart, split_phases
from looprules.rules.gemm.rewrites.results import absorb_masks, turn_sums
from looprules.rules.gemm.schedule import schedule_product
from looprules.target import Target
from looprules.tir.build import as_int
from looprules.tir.visit import variables

_ANY_BULK = ProductPlan("wgmma", 64, 64, 64, (4, 1), 2, bulk=True)


@dataclass(frozen=True, repr=False)
class ProductRule(Rule):
    """A rule that recognises a product, and leaves the rest to the shared recipe. `plan` overrides its planner."""

    plan: ProductPlan | None = None

    def __post_init__(self) -> None:
        check_plan(self, self.plan, ProductPlan)

    def candidates(self, plan: object, context: Context) -> list[Rule]:
        return [replace(self, plan=other) for other in nearby_plans(plan, context.target)]


def claim_product(
    sch: Schedule, product: Product, given: ProductPlan | None, context: Context
) -> Claim | Declined:
    before = block_names(sch.func)
    absorbed = absorb_masks(sch, product.stage.name)
    product, may_skip = narrow_terms(sch, product, context), context.fast_math is not False
    is_matrices = len(product.rows) == len(product.columns) == 1 and not (product.slides or product.phases)
    if is_matrices and turn_sums(sch, product.stage, product.rows[0]):
        product = product_again(sch.func, product.stage.name)
    product = keep_groups_apart(sch, split_phases(sch, product) if may_skip else product)
    product = pack_operands(sch, product, given, context)
    product = replace(product, skips=may_skip and bool(product.phases) and product.multiplies)
    product = _with_lone_row(product)
    if given is None or (given.bulk and given.engine == "wgmma"):
        decoding = as_decoding(product, context)
        if decoding.codes and not why_not_tma(decoding, given or _ANY_BULK):
            product = decoding
    shape = shape_of(sch.func, product, context)
    plan = choose_plan([product], shape, given, context.target)
    if isinstance(plan, Declined):
        return plan
    if given is None and plan.bulk:
        plan = plan_groups(product, shape, context.target) or plan
    fused = schedule_product(sch, product, with_groups(shape, plan.groups), plan, context.target)
    return Claim((product.stage.name, *(name for name in (*fused, *absorbed) if name in before)), plan)


def _with_lone_row(product: Product) -> Product:
    """A vector that is a matrix of one row stays that, so that TMA can load it as a tile with zeros below."""
    left, *others = sorted(product.operands, key=lambda operand: not operand.is_left)
    own = {*variables(left.value)}.difference(*(variables(other.value) for other in others))
    units = [var for var, extent in product.stage.spatial.items() if as_int(extent) == 1 and var in own]
    is_vector = product.suits_tensor_cores and not (product.rows or product.slides)
    return replace(product, rows=tuple(units[-1:])) if is_vector else product


def choose_plan(
    products: Sequence[Product], shape: Shape, given: ProductPlan | None, target: Target
) -> ProductPlan | Declined:
    """The `given` plan if it fits, or with none given the planner's, for `products` that share a kernel."""
    plan = given or plan_product(shape, target)
    if why := why_unfit(plan, shape, target):
        return Declined(f"the plan does not fit: {why}")
    if plan.groups > 1:
        why = next(filter(None, (why_no_groups(product, plan) for product in products)), None)
        return Declined(f"the plan does not fit: {why}") if why else plan
    for product in products if plan.bulk else ():
        if why := why_not_tma(product, plan):
            needs = "TMA needs each operand tile to be a 16-byte-aligned slice of a tensor"
            if given:
                return Declined(f"the plan does not fit: {needs} ({why}): use `bulk=False`")
            if shape.pixels and not shape.patched:
                return choose_plan(products, replace(shape, patched=True), None, target)
            return plan_product(replace(shape, bulk=False), target)
    return plan
