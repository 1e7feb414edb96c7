"""sum_in_parts: a second level of accumulators, for scales that change along a sum and for sums of few bits."""

from __future__ import annotations

import math

from looprules.analysis.patterns.contraction.match_contraction import match_product, peel_zeros
from looprules.analysis.patterns.contraction.match_quantized import EXACT_TERMS, split_scale
from looprules.primitives.cache.at_loop import AtLoop, block_on_loops, nest_like
from looprules.primitives.support.names import new_block_name
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.tir.build import as_int, binary, cast, const
from looprules.tir.nodes import TRUE, Load, PrimFunc, Store, Var
from looprules.tir.visit import variables


def sum_in_parts(func: PrimFunc, block: str, loop: Var) -> tuple[PrimFunc, tuple[str, str]]:
    """Sums the products of each run of `loop` from zero, and then adds that part, times its scale, to the total.

    Returns the block before `loop` that clears the parts, and the block after it that adds them. Legal for what
    `cache_accumulator` leaves of terms `a * b` or `a * b * scale`, if no reduce loop from `loop` inward changes
    the scale. Taking that out changes roundings. Parts of 8-bit integers are exact int32s.
    """
    site = find_block(func, block)
    with refusing("sum in parts", site):
        at, terms = AtLoop(site, loop), match_product(site.stmt, site.facts)
        if isinstance(terms, str):
            raise Obstacle(f"It must be a sum of products, but {terms}.")
        if site.stmt.init or site.stmt.predicate != TRUE or [it.value for it in site.stmt.iters] != at.vars:
            raise Obstacle(
                "It must have an iterator for each loop, and no init or predicate: see cache_accumulator."
            )
        if any(term.target.dtype.is_half for term in terms):
            raise Obstacle("A 16-bit sum rounds only once: see cache_accumulator.")
        if any(len(each.body) > 1 for each in at.loops[at.depth :]):
            raise Obstacle(f"It must be alone in `{loop.name}`.")
        summed = [it.value for it in site.stmt.iters if it.kind == "reduce"]
        within = {each.var: as_int(each.extent) or 0 for each in at.loops[at.depth :] if each.var in summed}
        if not within or not all(within.values()):
            raise Obstacle(f"From `{loop.name}` inward it must have reduce loops, of constant extents.")
        kept = [each for each in at.loops if each.var not in within]
        clears, updates, additions = [], [], []
        for term in terms:
            product, scale = split_scale(term.value)
            scale = None if scale is None else at.resolve(scale)
            if peel_zeros(term.masked)[0] or (scale is not None and within.keys() & variables(scale)):
                raise Obstacle(
                    f"Its terms must have no mask, and no scale that changes within `{loop.name}`."
                )
            if product.dtype is not term.value.dtype and math.prod(within.values()) > EXACT_TERMS:
                raise Obstacle("A part has more terms than an int32 is sure to hold.")
            zero = const(0, product.dtype)
            stem = term.target.buffer.name.removesuffix("_local")
            part = at.declare(f"{stem}_part", "local", kept, zero).at([each.var for each in kept])
            total = Load(term.target.buffer, tuple(map(at.resolve, term.target.indices)))
            gain = cast(total.dtype, part) if scale is None else binary("*", cast(total.dtype, part), scale)
            clears.append(Store(part.buffer, part.indices, zero))
            updates.append(Store(part.buffer, part.indices, binary("+", part, at.resolve(product))))
            additions.append(Store(total.buffer, total.indices, binary("+", total, gain)))

    names = new_block_name(func, f"{block}_part_init"), new_block_name(func, f"{block}_part_add")
    func, _ = at.finish(block_on_loops(block, at.loops, tuple(updates), summed=list(within)))
    place, inner = find_block(func, block).ancestor(at.depth), kept[at.depth :]
    outer = [each.var for each in kept if each.var in summed]
    before = nest_like(inner, block_on_loops(names[0], kept, tuple(clears)))
    after = nest_like(inner, block_on_loops(names[1], kept, tuple(additions), summed=outer))
    return place.replace(before, place.stmt, after), names
