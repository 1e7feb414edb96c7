"""Describes a product to the planner, in numbers."""

from __future__ import annotations

from looprules.rules.engine.rule import Context
from looprules.rules.gemm.epilogues import epilogue_work
from looprules.rules.gemm.match import Operand, Product
from looprules.rules.gemm.plan import Shape
from looprules.target import CACHE_LINE, VECTOR_BYTES
from looprules.tir.build import const
from looprules.tir.build import product as product_of
from looprules.tir.nodes import PrimFunc, Select, Var
from looprules.tir.visit import loads

# With fewer channels than this, a step for each position of the window would be mostly zeros.
MIN_CHANNELS = 16
# A sum of symbolic length is split only if it is known to be longer than this.
LONG_SUM = 1024


def shape_of(func: PrimFunc, product: Product, context: Context) -> Shape:
    boxed = product.slides and len(product.rows) > 0 and len(product.depth) > 0
    plain = all(
        operand.is_plain and _has_aligned_rows(operand, product, VECTOR_BYTES) for operand in product.operands
    )
    bulk = plain and (not boxed or product.size(product.depth[-1:]) >= MIN_CHANNELS)
    by_registers = not all(x.is_plain and _has_aligned_rows(x, product, 4) for x in product.operands)
    is_bulk = bulk and product.suits_tensor_cores and context.target.sm == 90
    window = product.depth[:-1] if boxed and is_bulk else _window(product) if boxed and by_registers else ()
    is_long = not product.slides and product.stage.outside.prove(
        product_of(product.stage.reduce.values()) > LONG_SUM
    )
    return Shape(
        batch=product.size(product.batch),
        rows=product.size(product.rows),
        columns=product.size(product.columns),
        depth=product.size(product.depth),
        item_bytes=max(operand.value.dtype.bytes for operand in product.operands),
        sum_bytes=_sum_bytes(product),
        terms=len(product.terms),
        tensor_cores=product.suits_tensor_cores,
        bulk=bulk,
        # The second kernel of a split sum is left to a later rule.
        can_split=(product.is_constant(product.depth) or is_long)
        and (not product.slides or product.is_constant(product.stage.spatial.keys() - {*product.rows[:1]}))
        and len(product.terms) == 1
        and not _is_masked_half_sum(product)
        and not context.last_resort,
        pixels=tuple(_side(product, var) for var in product.rows) if boxed else (),
        by_registers=by_registers,
        work=epilogue_work(func, product.stage.name),
        straddles=not all(_has_aligned_rows(operand, product, CACHE_LINE) for operand in product.operands),
        window=tuple(product.size([var]) for var in window),
    )


def _sum_bytes(product: Product) -> int:
    """A 16-bit sum stays a float32 until what it starts from has been added."""
    dtype = product.terms[0].target.dtype
    is_wide = dtype.is_half and any(term.init != const(0, term.init.dtype) for term in product.terms)
    return 4 if is_wide else dtype.bytes


def _is_masked_half_sum(product: Product) -> bool:
    """Splitting one would put its mask under a cast to float32, where it hides the product."""
    values = product.stage.reduction.values if product.stage.reduction else ()
    return product.terms[0].target.dtype.is_half and any(isinstance(value, Select) for value in values)


def _window(product: Product) -> tuple[Var, ...]:
    """With few channels, a line of the window is a run worth loading in vectors. These iterators pick the line."""
    image = next(loads(operand.value)[0] for operand in product.operands if operand.is_left)
    if len(product.depth) < 3 or product.stage.stride(image, product.depth[-1]) != 1:
        return ()
    across, channel = product.depth[-2:]
    is_run = product.stage.stride(image, across) == product.size([channel])
    return product.depth[:-2] if is_run and product.size([across, channel]) >= MIN_CHANNELS else ()


def _side(product: Product, var: Var) -> int:
    """A side of the image. For one that varies, an odd multiple of 8 keeps the boxes small that way."""
    size = product.size([var])
    return size if product.is_constant([var]) or size < 16 else (size // 8 - 1 | 1) * 8


def _has_aligned_rows(operand: Operand, product: Product, size: int) -> bool:
    buffers = [load.buffer for load in loads(operand.value)]
    facts = product.stage.outside
    return all(
        b.align % VECTOR_BYTES == 0 and b.shape and facts.divides(size, b.shape[-1] * b.dtype.bytes)
        for b in buffers
    )
