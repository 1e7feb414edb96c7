"""Legality of reordering: what must hold of a block's instances for them to run in another order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.accesses import Access, accesses
from looprules.analysis.memory.dependence import Independent, dependence_between, init_comes_first
from looprules.analysis.memory.ownership import as_number
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.analysis.patterns.reduction_loops import reduce_loops
from looprules.primitives.support.build_nest import loops_below
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.sites import Site, find_loop
from looprules.tir.build import all_of, as_int, conjuncts, flat_index, index
from looprules.tir.nests import ranges_of, wrap
from looprules.tir.nodes import Block, BlockIter, Expr, Loop, Stmt, Var
from looprules.tir.visit import loads, substitute, variables


def accesses_over_iterators(block: Block) -> list[Access]:
    """The accesses of `block` as if its iterators were the loops around it."""
    loops = [Loop(it.var, it.extent, ()) for it in block.iters]
    return list(accesses(wrap(loops, (Block(block.name, (), block.init + block.body),))[0]))


def visits_domain(iters: Sequence[BlockIter], loops: Sequence[Loop], predicate: Expr, facts: Facts) -> bool:
    """Whether `loops` take `iters` to each point of their domain exactly once."""
    ranges = ranges_of(loops)
    if any(loads(extent) for extent in ranges.values()):
        return False
    values, extents = [it.value for it in iters], [it.extent for it in iters]
    if not conjuncts(predicate) and list(ranges.items()) == list(zip(values, extents, strict=True)):
        return ranges.keys().isdisjoint(var for extent in extents for var in variables(extent))
    return covers(values, ranges, extents, facts, predicate)


def require_self_contained(site: Site[Block], loops: Iterable[Loop]) -> None:
    """Raises an obstacle if the block's statements or extents use `loops` other than through its iterators."""
    block = site.stmt
    used = {*variables(block.init + block.body), *(var for it in block.iters for var in variables(it.extent))}
    for loop in loops:
        if loop.var in used:
            raise Obstacle(
                f"It uses the loop variable `{loop.var.name}` directly. Bind an iterator to that loop."
            )


def require_any_order(site: Site[Block], outer: Site[Stmt], reduce_position: Expr) -> None:
    """Raises an obstacle unless the block may run its spatial points in any order.

    The instances of one point are to run in the order of `reduce_position`, which is over reduce iterators.
    """
    block, facts = site.stmt, outer.facts
    reducing = [it for it in block.iters if it.kind == "reduce"]
    found = accesses_over_iterators(block)
    verdict = dependence_between(found, found, [it.var for it in block.iters if it.kind != "reduce"], facts)
    if not isinstance(verdict, Independent):
        raise Obstacle(f"The order of its instances matters. {verdict.describe()}")
    if all(as_int(it.extent) == 1 for it in reducing):
        return
    bindings = block.bindings
    moving = {var for it in reducing for var in variables(it.value)}
    loops = [loop for loop in site.loops if loop.var in moving]
    old_position = flat_index([loop.var for loop in loops], [loop.extent for loop in loops])
    if site.facts.equal(substitute(reduce_position, bindings), old_position):
        return
    require_unordered_reduction(site, outer)


def has_init_first(site: Site[Block]) -> bool:
    """Whether the loops of a recognised reduction run its init at most once, and before any update."""
    moving = {var for it in site.stmt.iters if it.kind == "reduce" for var in variables(it.value)}
    reducing = reduce_loops(site.stmt, (loop.var for loop in site.loops))
    reducing = reducing or [loop.var for loop in site.loops if loop.var in moving]
    if not (reducing and site.stmt.init):
        return True
    outer = find_loop(site.func, reducing[0])
    facts = outer.facts
    is_plain = _starts_at_zero(site.stmt, ranges_of(loops_below(site, outer)), facts)
    return is_plain or init_comes_first(outer.stmt, site.stmt, facts)


def _starts_at_zero(block: Block, ranges: dict[Var, Expr], facts: Facts) -> bool:
    """The quick proof, for bindings as splits leave them: one-to-one, and each reduce iterator first at 0."""
    unbound = [var for var, extent in ranges.items() if as_int(extent) != 1]
    order = list(unbound)
    for it in block.iters:
        number = as_number(it.value, ranges, facts)
        if number is None or not set(number.digits) <= set(unbound):
            return False
        unbound = [var for var in unbound if var not in number.digits]
        if it.kind == "reduce" and as_int(number.offset) != 0:
            # After a shift the iterations before the init are skipped, if they differ only in the last digits,
            # and those count upwards as their loops run.
            span = index(1)
            for var in sorted(number.digits, key=order.index, reverse=True):
                if number.digits[var] != as_int(span):
                    break
                span = facts.simplify_index(span * ranges[var])
            if as_int(span) == 1 or not facts.prove(all_of((number.offset <= 0, number.offset + span > 0))):
                return False
    return not unbound


def require_unordered_reduction(site: Site[Block], outer: Site[Stmt]) -> None:
    """Raises an obstacle unless the updates that the block makes in `outer` may come in any order."""
    block = site.stmt
    reduction = match_reduction(block, outer.facts)
    if reduction is None:
        raise Obstacle(f"Block `{block.name}` is not a reduction whose order is known not to matter.")
    if reduction.ordered:
        raise Obstacle(f"Block `{block.name}` breaks ties by order of arrival. Use order_ties first.")
    if not has_init_first(site):
        raise Obstacle(f"The init of block `{block.name}` is not proved to run once, before its updates.")
