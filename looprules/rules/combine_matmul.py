"""CombineParallelBatchMatmul: products that share their left operand, in one kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import is_bound
from looprules.primitives.checks import why_not_concatenate_products, why_not_pair_products
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names
from looprules.rules.engine.rule import Claim, Context, Declined
from looprules.rules.gemm.match import Product, as_product, product_again, shape_of
from looprules.rules.gemm.rewrites.narrowing import has_codes, narrow_terms
from looprules.rules.gemm.rule import ProductRule, choose_plan, claim_product
from looprules.rules.gemm.schedule import schedule_product
from looprules.rules.matmul import as_matmul
from looprules.tir.nodes import Buffer, PrimFunc
from looprules.tir.visit import blocks, buffers_read

# Each branch adds its own copies and its own epilogue to the code of one kernel.
MAX_BRANCHES = 8


@dataclass(frozen=True, repr=False)
class CombineParallelBatchMatmul(ProductRule):
    """Their output features are concatenated, with no copy of weights or results.

    Two products that meet in one epilogue, as gate and up do, are made side by side in each tile instead.
    """

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        first = as_matmul(sch, anchor, context, alone=False)
        if isinstance(first, Declined):
            return first
        if has_codes(first, context) and not context.last_resort:
            return Declined("its weights are decoded in registers, which one kernel does for one matrix")
        partners = _partners(sch.func, first)
        pairs = ([anchor, other.stage.name] for other in partners if _meet(sch.func, first, other))
        if pair := next((pair for pair in pairs if why_not_pair_products(sch, pair) is None), None):
            sch.pair_products(pair)
            return _with_blocks(claim_product(sch, product_again(sch.func, anchor), self.plan, context), pair)

        branches, why = [first], "no other product shares its left operand"
        for other in partners[: MAX_BRANCHES - 1]:
            obstacle = why_not_concatenate_products(sch, [b.stage.name for b in (*branches, other)])
            obstacle = obstacle or _why_too_vague([*branches, other])
            branches, why = (branches, obstacle) if obstacle else ([*branches, other], why)
        if len(branches) == 1:
            return Declined(why)
        known = set(block_names(sch.func))
        branches = [narrow_terms(sch, product_again(sch.func, b.stage.name), context) for b in branches]
        names, shapes = [b.stage.name for b in branches], [shape_of(sch.func, b, context) for b in branches]
        widths = tuple(shape.columns for shape in shapes)
        shape = replace(shapes[0], columns=sum(widths), widths=widths, bulk=all(s.bulk for s in shapes))
        # The branches share one chunk of sums in shared memory. For bulk stores each would need its own.
        shape = replace(shape, result_bytes=0, loaded_bytes=max(s.loaded_bytes for s in shapes))
        # Split-K would send all branches through one workspace, and then each through a kernel of its own.
        plan = choose_plan(branches, replace(shape, can_split=False), self.plan, context.target)
        if isinstance(plan, Declined):
            return plan
        combined = sch.concatenate_products(names, plan.columns)
        fused = schedule_product(sch, product_again(sch.func, combined.name), shape, plan, context.target)
        return Claim(tuple(dict.fromkeys([*names, *(name for name in fused if name in known)])), plan)


def _partners(func: PrimFunc, first: Product) -> list[Product]:
    """The other products that read the same buffers on the left, and lay out their right side alike."""

    def outline(product: Product) -> object:
        sides = sorted(product.operands, key=lambda operand: not operand.is_left)
        return buffers_read(sides[0].value), [operand.along_sum for operand in sides]

    read = footprint(first.stage.block).reads
    free = (nest for nest in func.body if not is_bound(nest) and footprint(nest).reads & read)
    found = (as_product(func, block.name) for nest in free for block in blocks(nest)[:1])
    others = (other for other in found if isinstance(other, Product) and other.stage.name != first.stage.name)
    return [other for other in others if not other.slides and outline(other) == outline(first)]


def _why_too_vague(branches: list[Product]) -> str | None:
    """Tiles cannot be proved apart once their count is a sum of several sizes without bounds."""
    widths = {b.stage.ranges[var] for b in branches for var in b.columns}
    unbounded = [width for width in widths if branches[0].stage.outside.bounds(width)[1] is None]
    return "the products have different widths that nothing bounds" if len(unbounded) > 1 else None


def _meet(func: PrimFunc, first: Product, second: Product) -> bool:
    """Whether an elementwise block reads what comes of both."""
    reached: list[set[Buffer]] = [set(footprint(product.stage.block).writes) for product in (first, second)]
    for block in blocks(func.body):
        if all(it.kind == "spatial" for it in block.iters):
            fed = [buffers for buffers in reached if footprint(block).reads & buffers]
            if len(fed) == 2:
                return True
            for buffers in fed:
                buffers |= footprint(block).writes
    return False


def _with_blocks(claim: Claim | Declined, names: list[str]) -> Claim | Declined:
    if isinstance(claim, Declined):
        return claim
    return replace(claim, blocks=tuple(dict.fromkeys([*names, *claim.blocks[1:]])))
