"""merge_batches: several small products become one, of whose result only the blocks on the diagonal are used."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.patterns.contraction.match_contraction import match_product, peel_zeros
from looprules.primitives.cache.cache import Cache
from looprules.primitives.support.build_nest import new_iterator, plain_nest
from looprules.primitives.support.cleanup import block_facts
from looprules.primitives.support.names import fresh_nest
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.primitives.support.stages import stage_at
from looprules.tir.build import all_of, binary, ceildiv, const, index, or_zero
from looprules.tir.nodes import TRUE, Block, Expr, PrimFunc, Store, Var
from looprules.tir.visit import divisors, substitute, swap, variables


def merge_batches(func: PrimFunc, block: str, axis: int, count: int) -> tuple[PrimFunc, str]:
    """Multiplies the first operand of each of `count` neighbouring batches by the second operand of each of them.

    `axis` is the position of the batches' iterator, which now counts such sets. Two new spatial iterators, the last,
    count through a set for the two operands. The sums go to a temporary. Returns the block that picks out those in
    which the two agree, so what the others come to does not matter.
    """
    site = find_block(func, block)
    with refusing("merge the batches of", site):
        stage, iters = stage_at(site), site.stmt.iters
        terms = match_product(site.stmt, stage.outside)
        if isinstance(terms, str) or len(terms) != 1 or not terms[0].is_plain or terms[0].mask != TRUE:
            raise Obstacle("It must be one sum of terms `a * b`, with no mask.")
        (term,), zero = terms, const(0, terms[0].target.dtype)
        if term.init != zero or any(variables(divisor) for divisor in divisors(term.value)):
            raise Obstacle("It must start from zero, and divide only by constants.")
        if type(axis) is not int or not 0 <= axis < len(iters) or iters[axis].kind != "spatial":
            raise Obstacle("The axis must be the position of a spatial iterator.")
        if type(count) is not int or count < 1:
            raise Obstacle("The count must be a positive integer.")
        batch = iters[axis]
        if term.a == term.b or not all(batch.var in variables(operand) for operand in (term.a, term.b)):
            raise Obstacle(f"It needs two operands that both depend on `{batch.var.name}`.")

        sets = replace(batch, extent=stage.outside.simplify_index(ceildiv(batch.extent, count)))
        pair = [new_iterator(len(iters) + n, "spatial", index(count), index(0)) for n in range(2)]
        spatial = [sets if it is batch else it for it in iters if it.kind == "spatial"]
        merged = replace(site.stmt, iters=(*spatial, *pair, *(it for it in iters if it.kind != "spatial")))
        func, sums = Cache.declare(func, term.target.buffer.name, "global", [*spatial, *pair], zero)

    def of_batch(operand: Expr, member: Var) -> Expr:
        """The last set may run past the last batch."""
        number = batch.var * count + member
        conditions, value = peel_zeros(substitute(operand, {batch.var: number}))
        return block_facts(merged, func).simplify(
            or_zero(all_of([number < batch.extent, *conditions]), value)
        )

    total = sums.at([it.var for it in sums.axes])
    value = swap(term.value, {x: of_batch(x, it.var) for x, it in zip((term.a, term.b), pair, strict=True)})
    merged = replace(
        merged,
        init=(Store(total.buffer, total.indices, zero),),
        body=(Store(total.buffer, total.indices, binary("+", total, value)),),
    )
    own = [batch.var // count if it is sets else it.var for it in spatial]
    diagonal = Store(term.target.buffer, term.target.indices, sums.at([*own, *[batch.var % count] * 2]))
    pick = fresh_nest(Block(sums.name, tuple(it for it in iters if it.kind == "spatial"), (diagonal,)))
    return replace(site.nest, func=func).replace(plain_nest(merged), pick), sums.name
