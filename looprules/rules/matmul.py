"""Matmul: a batch of matrix products, in any layout, with the elementwise work before and after it."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.primitives.schedule import Schedule
from looprules.rules.engine.rule import Claim, Context, Declined, Poorly
from looprules.rules.gemm.match import Product, as_product, shape_of
from looprules.rules.gemm.rewrites.narrowing import has_codes, has_group_scales
from looprules.rules.gemm.rule import ProductRule, claim_product

# With no more rows or columns than these, a product is bound by memory and is left to GEMV. Tensor cores
# keep up with memory for longer.
MAX_VECTORS, MAX_VECTORS_BESIDE_TENSOR_CORES = 8, 2
# Threads convert 8-bit and 4-bit weights more slowly than memory delivers them, which shows from this many on.
MANY_WEIGHTS = 1 << 23


@dataclass(frozen=True, repr=False)
class Matmul(ProductRule):
    """Tensor cores for narrow types, and tiles in registers for everything else."""

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        product = as_matmul(sch, anchor, context)
        if isinstance(product, Declined):
            return product
        return claim_product(sch, product, self.plan, context)


def as_matmul(sch: Schedule, block: str, context: Context, alone: bool = True) -> Product | Declined:
    """A product that is not `alone` gains more from sharing a launch than a vector would from GEMV."""
    product = as_product(sch.func, block)
    if isinstance(product, str):
        return Declined(product)
    if product.slides:
        return Declined("it reads through a sliding window, as a convolution does")
    if not product.rows and not product.columns:
        return Declined("neither operand is used more than once")
    few, many = sorted(product.size(side) for side in (product.rows, product.columns))
    streams = product.suits_tensor_cores and context.target.has_async_copy and many >= 64
    limit, is_large = MAX_VECTORS, many * product.size(product.depth) >= MANY_WEIGHTS
    if has_codes(product, context):
        limit = (
            MAX_VECTORS_BESIDE_TENSOR_CORES
            if has_group_scales(product, context)
            else 1 - (is_large and streams)
        )
    elif streams and (shape := shape_of(sch.func, product, context)).bulk:
        is_narrow = shape.item_bytes == 1 and shape.tensor_cores and is_large and context.target.sm == 90
        limit = 0 if is_narrow or not alone else MAX_VECTORS_BESIDE_TENSOR_CORES
    if few <= limit and not context.last_resort:
        return Poorly(f"it has at most {limit} rows or columns")
    return product
