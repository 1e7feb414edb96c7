"""Packing: an operand that TMA cannot load is first copied, by a kernel of its own, to a layout that it can."""

from __future__ import annotations

from dataclasses import dataclass, replace

from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.contraction.match_contraction import peel_zeros
from looprules.analysis.patterns.stage import Stage, as_stage, is_bound
from looprules.primitives.checks import (
    why_not_cache_read,
    why_not_cache_write,
    why_not_reindex_cache_read,
    why_not_unfold,
)
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import find_block
from looprules.rules.engine.loop_helpers import lay_out
from looprules.rules.engine.rule import Context
from looprules.rules.gemm.epilogues import epilogues
from looprules.rules.gemm.match import (
    Operand,
    Product,
    as_product,
    has_aligned_rows,
    principal_load,
    product_again,
    shape_of,
    typical_size,
)
from looprules.rules.gemm.operand_loads import why_not_tma
from looprules.rules.gemm.plan import ProductPlan
from looprules.rules.gemm.planner import plan_product
from looprules.rules.gemm.rewrites.regroup import with_own_sums
from looprules.rules.gemm.rewrites.unfolding import short_run, unfold_run
from looprules.target import CACHE_LINE, VECTOR_BYTES
from looprules.tir.build import as_int
from looprules.tir.nodes import Expr, Load, Var
from looprules.tir.visit import blocks, variables

# A copy pays if each element then serves this many outputs, in a product that outlasts a launch.
MIN_USES, MIN_MULTIPLICATIONS = 64, 1 << 27
# A copy has the whole buffer's shape, so the product must read a good part of that.
MAX_UNREAD = 4


@dataclass(frozen=True)
class Layout:
    """The dimensions of the buffer that `load` reads, in a better `order`, with rows at a `multiple` of elements."""

    load: Load
    order: tuple[int, ...]
    multiple: int


def pack_operands(sch: Schedule, product: Product, given: ProductPlan | None, context: Context) -> Product:
    """Packs what it pays to, or what a `given` plan with TMA needs. Returns the product as it then is."""
    name, forced = product.stage.name, given is not None
    # The copies are left to later rules.
    if context.last_resort or (given and not given.bulk) or not product.suits_tensor_cores:
        return product
    if not context.target.has_async_copy or not all(operand.is_plain for operand in product.operands):
        return product
    if (short := short_run(product)) and (forced or _pays(product, short[0])):
        product = unfold_run(sch, product, short[1])
    for layout in _layouts(product, forced):
        _copy(sch, product, layout)
        product = product_again(sch.func, name)
    product = _with_channels_last(sch, product)
    shape = shape_of(sch.func, product, context)
    if (
        shape.bulk
        and not (product.slides or product.phases)
        and (plan := given or plan_product(shape, context.target)).bulk
    ):
        # Rows or terms that are no run in memory, as after a split into heads, are gathered into one.
        for number in range(len(product.operands)):
            operand = product.operands[number]
            load = peel_zeros(operand.value)[1]
            if (
                isinstance(load, Load)
                and (forced or _pays(product, operand))
                and why_not_tma(replace(product, operands=(operand,)), plan)
                and why_not_reindex_cache_read(sch, name, load, "global") is None
            ):
                sch.reindex_cache_read(name, load, "global")
                product = product_again(sch.func, name)
    return product


def _copy(sch: Schedule, product: Product, layout: Layout) -> None:
    name, load, sliding = product.stage.name, layout.load, product.sliding
    readers = [name, *_fellows(sch, name, layout)]
    if len(readers) > 1 and why_not_cache_read(sch, name, load.buffer, "global", readers):
        readers = [name]
    # A window of one pixel that moves in strides needs only the pixels that it reads.
    axes = [n for n, i in enumerate(load.indices) if sliding and sliding.moves(i) and len(variables(i)) == 1]
    axes = [n for n in axes if not isinstance(load.indices[n], Var)]
    if not sliding:
        axes = [n for n, i in enumerate(load.indices) if _is_strided(product, i)]
    if (sliding or axes) and len(readers) == 1 and why_not_unfold(sch, name, load.buffer, axes) is None:
        # That puts a dimension for each of their iterators last. Those of extent 1 move to the front.
        ranges, kept = product.stage.ranges, [n for n in range(len(load.indices)) if n not in axes]
        moved = {var: n for var in ranges for n in axes if var in variables(load.indices[n])}
        ranks = [layout.order.index(n) for n in kept]
        ranks += [-1 if as_int(ranges[var]) == 1 else layout.order.index(n) for var, n in moved.items()]
        order = sorted(range(len(ranks)), key=ranks.__getitem__)
        sch.set_layout(sch.unfold(name, load.buffer, axes), 0, order, layout.multiple)
    elif why_not_cache_read(sch, name, load.buffer, "global", readers) is None:
        sch.set_layout(sch.cache_read(name, load.buffer, "global", readers), 0, layout.order, layout.multiple)


def _is_strided(product: Product, subscript: Expr) -> bool:
    """As in the weight gradient of a window of one pixel, along which nothing slides."""
    terms = product.stage.facts.terms(subscript)[0]
    return len(terms) == 1 and all(term in product.depth and step > 1 for term, step in terms.items())


def _with_channels_last(sch: Schedule, product: Product) -> Product:
    """Where no side of a tile is a run in the result, the sums get a layout of their own, for a later transpose."""
    stage, name, sums_pixels = (
        product.stage,
        product.stage.name,
        product.sliding and product.sliding.sums_pixels,
    )
    ends = (*product.rows[-1:], *product.columns[-1:])
    is_scattered = len(ends) == 2 and all(stage.stride(product.terms[0].target, var) != 1 for var in ends)
    if not is_scattered or len(product.terms) > 1 or not (sums_pixels or product.phases):
        return product
    sides = sorted((product.rows, product.columns), key=len, reverse=not sums_pixels)
    lay_out(sch, stage, [*product.batch, *sides[0], *sides[1], *product.depth])
    product = with_own_sums(sch, product_again(sch.func, name))
    sums = product.terms[0].target.buffer
    # An epilogue that rounds them stays with the product, so that the transpose moves less.
    for block in epilogues(sch.func, name)[:1] if product.phases else ():
        after = as_stage(find_block(sch.func, block.name).ancestor(0).stmt, stage.outside)
        if isinstance(after, Stage) and [load.buffer for load in after.full_size_loads] == [sums]:
            result, read = after.writes[0], after.full_size_loads[0]
            last = [
                n for n, i in enumerate(result.indices) if isinstance(i, Var) and after.stride(read, i) == 1
            ]
            is_narrower = len(after.writes) == len(last) == 1 and result.dtype.bytes < sums.dtype.bytes
            if is_narrower and why_not_cache_write(sch, block.name, result.buffer, "global") is None:
                sch.cache_write(block.name, result.buffer, "global")
                sch.set_layout(block.name, 0, sorted(range(len(result.indices)), key=last.__contains__))
    return product


def _layouts(product: Product, forced: bool) -> list[Layout]:
    """One for each awkward operand, or none if one of them would stay awkward."""
    layouts = []
    for operand in product.operands:
        load = peel_zeros(operand.value)[1]
        if not isinstance(load, Load):
            return []
        moving = [n for n, extent in enumerate(load.buffer.shape) if as_int(extent) != 1]
        last = _channels(product, operand, load) if product.slides else max(moving, default=None)
        # A window of one pixel does not slide, but tiles of planar images would still span several.
        is_image = len(product.side(operand)) > 1 and (
            product.phases or not (operand.is_left or product.slides)
        )
        if is_image and (
            product.run_of(operand) != product.side(operand)
            or not has_aligned_rows(operand, product, VECTOR_BYTES)
        ):
            last = _channels(product, operand, load) or last
        if not product.can_transpose:
            last = max((n for n in moving if product.depth[-1] in variables(load.indices[n])), default=None)
        if last is None:
            return []
        if last == moving[-1] and has_aligned_rows(operand, product, VECTOR_BYTES):
            continue
        facts, used = product.stage.outside, [var for var in variables(load) if var in product.stage.ranges]
        is_read = typical_size(facts, load.buffer.shape) <= MAX_UNREAD * product.size(used)
        if not (all(map(is_index, load.indices)) and is_read and (forced or _pays(product, operand))):
            return []
        row = typical_size(facts, [load.buffer.shape[last]]) * load.dtype.bytes
        # Long rows start at cache lines, since TMA is twice as slow on rows that straddle them.
        multiple = (CACHE_LINE if row > 4 * CACHE_LINE else VECTOR_BYTES) // load.dtype.bytes
        order = (*(n for n in range(len(load.indices)) if n != last), last)
        multiple = 1 if facts.divides(multiple, load.buffer.shape[last]) else multiple
        layouts.append(Layout(load, order, multiple))
    return layouts if len({x.load.buffer for x in layouts}) == len(layouts) else []


def _channels(product: Product, operand: Operand, load: Load) -> int | None:
    """The dimension that should be contiguous, of those that are long and that no window slides along.

    It is the last of them, if that is contiguous already; or else that of the channels. Those are summed, but for
    a weight gradient's.
    """
    sliding = product.sliding
    own = [
        n
        for n, i in enumerate(load.indices)
        if not (sliding and sliding.moves(i))
        and product.size({*variables(i)} & product.stage.ranges.keys() - {*product.batch}) * load.dtype.bytes
        >= VECTOR_BYTES
    ]
    if own and sliding and all(as_int(extent) == 1 for extent in load.buffer.shape[own[-1] + 1 :]):
        return own[-1]
    side = product.side(operand)
    channels = {*(side if sliding and sliding.sums_pixels else product.depth)}
    return max((n for n in own if channels & {*variables(load.indices[n])}), default=None)


def _pays(product: Product, operand: Operand) -> bool:
    multiplications = product.size(product.stage.ranges)
    elements = typical_size(product.stage.outside, principal_load(operand.value).buffer.shape)
    uses = max(
        product.size(product.columns if operand.is_left else product.rows), multiplications // elements
    )
    return multiplications >= MIN_MULTIPLICATIONS and uses >= MIN_USES


def _fellows(sch: Schedule, block: str, layout: Layout) -> list[str]:
    """The other products that want the same copy, as the two gradients of a layer do."""
    source = layout.load.buffer
    free = (nest for nest in sch.func.body if source in footprint(nest).reads and not is_bound(nest))
    others = (as_product(sch.func, x.name) for nest in free for x in blocks(nest)[:1] if x.name != block)
    return [
        other.stage.name
        for other in others
        if isinstance(other, Product) and other.suits_tensor_cores
        for wanted in _layouts(other, forced=False)
        if wanted.load.buffer is source and replace(wanted, load=layout.load) == layout
    ]
