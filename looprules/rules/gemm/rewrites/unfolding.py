"""Unfolding: an image with few channels has runs too short for TMA, so a kernel of its own lays longer ones out.

It joins the channels to the taps along a line of the window, or to all the taps if those are few.
"""

from __future__ import annotations

from looprules.analysis.patterns.contraction.match_contraction import peel_zeros
from looprules.primitives.checks import why_not_pad_einsum, why_not_unfold
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.loop_helpers import lay_out
from looprules.rules.gemm.match import (
    MIN_CHANNELS,
    Operand,
    Product,
    has_aligned_rows,
    principal_load,
    product_again,
)
from looprules.rules.gemm.rewrites.regroup import with_own_sums
from looprules.target import VECTOR_BYTES
from looprules.tir.build import flat_index
from looprules.tir.nodes import Load, Var
from looprules.tir.visit import variables

# A window of up to this many elements is unfolded whole.
MAX_WHOLE = 48
# Runs are padded to whole panels of this many bytes. TMA is three times slower on rows that end within one.
PANEL = 64


def short_run(product: Product) -> tuple[Operand, tuple[Var, ...]] | None:
    """The operand whose runs are too short, and the iterators that would make a long one."""
    stage, sliding = product.stage, product.sliding
    if len(product.terms) > 1 or product.phases or not (product.rows and product.columns):
        return None
    if not all(isinstance(peel_zeros(operand.value)[1], Load) for operand in product.operands):
        return None
    if sliding is None:
        # Patches that do not overlap, or small planes.
        for operand in (
            product.operands if len(product.depth) > 1 and product.is_constant(product.depth) else ()
        ):
            is_long = product.size(product.run_of(operand)) >= MIN_CHANNELS
            if operand.along_sum and not (is_long and has_aligned_rows(operand, product, VECTOR_BYTES)):
                return operand, product.depth
        return None
    image = next(operand for operand in product.operands if operand.value == sliding.image)
    side = product.side(image)
    window = stage.in_memory_order(
        side if sliding.sums_pixels else product.depth, principal_load(image.value)
    )
    taps = [var for var in window if var in sliding.taps]
    line = tuple(var for var in window if var not in taps[:-1])
    channels = product.size({*window} - {*taps})
    # Whole vectors of channels suit cp.async.
    is_long = channels >= MIN_CHANNELS or channels * image.value.dtype.bytes % VECTOR_BYTES == 0
    if is_long or not taps or not product.is_constant(window):
        return None
    is_whole = product.size(window) <= MAX_WHOLE or product.size(line) < MIN_CHANNELS
    return image, tuple(window) if is_whole else line


def unfold_run(sch: Schedule, product: Product, run: tuple[Var, ...]) -> Product:
    """Makes one iterator of `run`, in whole panels, and unfolds along it each operand that has it."""
    stage, name = product.stage, product.stage.name
    spatial = stage.in_memory_order(stage.spatial, product.terms[0].target)
    others = [var for var in (*spatial, *product.depth) if var not in run]
    lay_out(sch, stage, [*others, flat_index(run, [stage.ranges[var] for var in run])])
    item = product.terms[0].a.dtype.bytes
    multiple = (PANEL if product.size(run) * item > PANEL // 2 else PANEL // 2) // item
    if run[0] in stage.spatial:
        with_own_sums(sch, product_again(sch.func, name))
    if why_not_pad_einsum(sch, name, padding := [1] * len(others) + [multiple]) is None:
        sch.pad_einsum(name, padding)
    for number in range(len(product.operands)):
        load = principal_load(product_again(sch.func, name).operands[number].value)
        axes = [n for n, i in enumerate(load.indices) if sch.get(name).iters[-1].var in variables(i)]
        if axes and why_not_unfold(sch, name, load.buffer, axes) is None:
            sch.unfold(name, load.buffer, axes)
    return product_again(sch.func, name)
