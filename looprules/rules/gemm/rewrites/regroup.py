"""Regroups the iterators that hide a batch of products in a convolution: those over groups, and over phases."""

from __future__ import annotations

from collections.abc import Mapping

from looprules.analysis.memory.read_write_sets import footprint
from looprules.primitives.checks import (
    why_not_compute_inline,
    why_not_merge_batches,
    why_not_pad_einsum,
    why_not_reindex_cache_write,
)
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.loop_helpers import lay_out
from looprules.rules.gemm.match import Product, product_again
from looprules.rules.gemm.sliding import strides_of_holes
from looprules.tir.build import as_int, flat_index
from looprules.tir.nodes import Binary, Expr, Var
from looprules.tir.visit import blocks, subexprs, variables


def split_groups(sch: Schedule, product: Product) -> Product:
    """A filter `f` reads the channels of group `f // n`. As `(f // n, f % n)`, each group is a product."""
    return _split(sch, product, group_widths(product))


def group_widths(product: Product) -> dict[Var, int]:
    """The iterators that run through groups, and how many of their values each group has."""
    stage, widths = product.stage, dict[Var, int]()
    for expr in (part for operand in product.operands for part in subexprs(operand.value)):
        match expr:
            case Binary("//", Var() as var, divisor) if var in product.batch and (width := as_int(divisor)):
                if stage.outside.divides(width, stage.ranges[var]):
                    widths[var] = width
    return widths


def merge_groups(sch: Schedule, product: Product, count: int) -> Product:
    """The weight gradient of `count` groups at a time, as if they were one. The sums across groups go unused."""
    name, axis = product.stage.name, list(product.stage.ranges).index(product.batch[-1])
    if why_not_merge_batches(sch, name, axis, count):
        return product
    pick = sch.merge_batches(name, axis, count)
    if why_not_compute_inline(sch, pick) is None:
        sch.compute_inline(pick)
    product = product_again(sch.func, name)
    stage, coordinates = product.stage, list[Expr]()
    members = list(stage.spatial)[-2:]
    taps = product.sliding.taps if product.sliding else frozenset()
    # The side with the taps comes last, so that its channels are the columns.
    for side in sorted((product.rows, product.columns), key=lambda side: not taps.isdisjoint(side)):
        channels = sorted((var for var in side if var not in taps), key=lambda var: var not in members)
        coordinates += [var for var in side if var in taps]
        coordinates.append(flat_index(channels, [stage.ranges[var] for var in channels]))
    others = (var for var in stage.spatial if var not in (*product.rows, *product.columns))
    lay_out(sch, stage, [*others, *coordinates, *stage.reduce])
    return with_own_sums(sch, product_again(sch.func, name))


def split_phases(sch: Schedule, product: Product) -> Product:
    """With a stride of 2, a transposed convolution gives even and odd pixels different taps, and zeros for the rest.

    As `(y // 2, y % 2)`, each phase is a product whose tiles can skip those zeros.
    """
    stage, name = product.stage, product.stage.name
    strides = {var: n for x in product.operands for var, n in strides_of_holes(stage, x.value).items()}
    strides = {var: n for var, n in strides.items() if not stage.outside.prove(stage.ranges[var] <= n)}
    if not strides or len(product.terms) > 1 or not strides.keys() <= {*product.rows, *product.columns}:
        return product
    if not all(stage.outside.divides(n, stage.ranges[var]) for var, n in strides.items()):
        if not product.is_constant(strides):  # The tiles of a padded symbolic side are too hard to prove.
            return product
        padding = [strides.get(var, 1) for var in stage.ranges]
        if why_not_pad_einsum(sch, name, padding):
            product = with_own_sums(sch, product)
        if why_not_pad_einsum(sch, name, padding):
            return product
        sch.pad_einsum(name, padding)
        product = product_again(sch.func, name)
    return _split(sch, product, strides)


def keep_groups_apart(sch: Schedule, product: Product) -> Product:
    """A tile may be wider than its group. In a dimension of their own, its sums do not run into the next group's."""
    subscripts = [{*variables(i)} for i in product.terms[0].target.indices]
    tiled, groups = {*product.rows, *product.columns}, {*product.batch} - {*product.phases}
    is_mixed = any(used & tiled and used & groups for used in subscripts)
    return with_own_sums(sch, product) if is_mixed and len(product.terms) == 1 else product


def with_own_sums(sch: Schedule, product: Product) -> Product:
    """Keeps the sums in a temporary with a dimension for each spatial iterator, where that is legal."""
    name, target = product.stage.name, product.terms[0].target.buffer
    nests = (nest for nest in sch.func.body if target in footprint(nest).reads)
    users = [block.name for nest in nests for block in blocks(nest)]
    for consumers in (users, []):
        if why_not_reindex_cache_write(sch, name, target, "global", consumers) is None:
            sch.reindex_cache_write(name, target, "global", consumers)
            break
    return product_again(sch.func, name)


def _split(sch: Schedule, product: Product, widths: Mapping[Var, int]) -> Product:
    if not widths:
        return product
    stage = product.stage
    order = (*stage.in_memory_order(stage.spatial, product.terms[0].target), *stage.reduce)
    parts = ((var // widths[var], var % widths[var]) if var in widths else (var,) for var in order)
    lay_out(sch, stage, [part for some in parts for part in some])
    return product_again(sch.func, stage.name)
