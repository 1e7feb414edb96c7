"""Brings the terms of quantised products, and with `tf32` those of float32 ones, to a form for tensor cores."""

from __future__ import annotations

from looprules.analysis.approximation.sensitivity import is_rounded_away
from looprules.analysis.patterns.contraction.match_quantized import Quantized, match_quantized
from looprules.primitives import checks
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.rule import Context
from looprules.rules.gemm.arithmetic import multiplies_float8, scale_group
from looprules.rules.gemm.match import Product, product_again
from looprules.rules.gemm.packed_codes import codes_of
from looprules.tir.build import widened
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Expr, PrimFunc
from looprules.tir.visit import buffers_read, variables

# Scaling each group's sums takes as long as making them, which shows once a weight serves more outputs than this.
MOST_USES_UNROUNDED = 128


def narrow_terms(sch: Schedule, product: Product, context: Context) -> Product:
    """Returns the product as it then is. The blocks that this adds are epilogues."""
    name, widens = product.stage.name, not multiplies_float8(context)
    if not context.target.has_async_copy:
        return product
    if found := _quantized(product, context):
        rounds = _should_round_weights(sch.func, product, context)
        if any(term.target.dtype.is_half for term in product.terms):
            if checks.why_not_widen_accumulator(sch, name):
                return product
            sch.widen_accumulator(name)
        scales = [scale for each in found for scale in each.scales]
        steady = [
            buffer for scale in scales if not _is_summed(scale, product) for buffer in buffers_read(scale)
        ]
        for buffer in dict.fromkeys(steady):
            if checks.why_not_hoist_factor(sch, name, buffer) is None:
                sch.hoist_factor(name, buffer)
        if rounds and checks.why_not_narrow_factors(sch, name, widens, round_weights=True) is None:
            sch.narrow_factors(name, widens, round_weights=True)
        elif checks.why_not_narrow_factors(sch, name, widens) is None:
            sch.narrow_factors(name, widens)
    elif context.tf32 and _multiplies_float32(product) and checks.why_not_round_to_tf32(sch, name) is None:
        sch.round_to_tf32(name)
    else:
        return product
    return product_again(sch.func, name)


def _should_round_weights(func: PrimFunc, product: Product, context: Context) -> bool:
    uses = min(product.size(product.rows), product.size(product.columns))
    return (
        uses > MOST_USES_UNROUNDED
        and has_group_scales(product, context)
        and (context.fast_math or all(is_rounded_away(func, term.target.buffer) for term in product.terms))
    )


def has_codes(product: Product, context: Context) -> bool:
    """Whether wgmma is likely to take an operand that is decoded in registers, once the terms are narrowed."""
    if context.target.sm != 90 or len(product.depth) != 1:
        return False
    sides = (
        (x.value, product.rows if x.is_left else product.columns) for x in product.operands if not x.is_plain
    )
    is_coded = any(codes_of(x, product.stage, side[-1], product.depth[0]) for x, side in sides if side)
    return is_coded and (product.suits_tensor_cores or bool(_quantized(product, context)))


def has_group_scales(product: Product, context: Context) -> bool:
    return any(_is_summed(scale, product) for term in _quantized(product, context) for scale in term.scales)


def _quantized(product: Product, context: Context) -> list[Quantized]:
    """The terms, if they are quantised, and their scales may and can leave the tensor cores' sums."""
    stage, found = product.stage, []
    for value in stage.reduction.values if stage.reduction else ():
        value = widened(value, DType.FLOAT32) if value.dtype.is_half else value
        term = match_quantized(value, stage.reduce, stage.facts, multiplies_float8(context))
        if term is None or (term.scales and context.fast_math is False):
            return []
        sides = [{*variables(x)} & {*product.rows, *product.columns} for x in (term.a, term.b)]
        summed = [scale for scale in term.scales if _is_summed(scale, product)]
        if sides[0] & sides[1] or (summed and not scale_group(product.stage, product.depth, summed)):
            return []
        found.append(term)
    return found


def _is_summed(scale: Expr, product: Product) -> bool:
    return not product.stage.reduce.keys().isdisjoint(variables(scale))


def _multiplies_float32(product: Product) -> bool:
    return all(
        term.a.dtype is term.b.dtype is DType.FLOAT32 and term.value == Binary("*", term.a, term.b)
        for term in product.terms
    )
