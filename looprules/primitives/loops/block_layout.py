"""transform_block_layout: giving a block other iterators for the same instances."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TypeAlias

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.index_maps.iter_map import covers, extent_of
from looprules.primitives.support.build_nest import loops_below, new_iterator, plain_nest
from looprules.primitives.support.cleanup import tidy_block
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.reorder_checks import (
    require_any_order,
    require_self_contained,
    visits_domain,
)
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import as_int, flat_index, index
from looprules.tir.nodes import TRUE, Block, BlockIter, Expr, IterKind, PrimFunc, Var
from looprules.tir.operators import Operators
from looprules.tir.signature import symbols
from looprules.tir.visit import substitute, substitute_body, variables

IndexFunction: TypeAlias = Callable[..., Sequence[Expr | int] | Expr | int]


@dataclass(frozen=True, slots=True)
class IndexMap:
    """What an index function gives for `params`: unlike a lambda, a trace can print and store it."""

    params: tuple[Var, ...]
    indices: tuple[Expr, ...]

    def __call__(self, *values: Expr) -> list[Expr]:
        given = dict(zip(self.params, values, strict=True))
        return [substitute(value, given) for value in self.indices]


def index_map_of(func: PrimFunc, block: str, function: IndexFunction) -> IndexMap:
    """Calls `function` on the iterators of `block`."""
    site = find_block(func, block)
    params = tuple(it.var for it in site.stmt.iters)
    with refusing("transform the layout of", site):
        try:
            result = function(*params)
        except (TypeError, ValueError, IndexError) as error:
            raise Obstacle(f"The index map fails on the block's {len(params)} iterators: {error}") from None
        values = result if isinstance(result, Sequence) else [result]
        indices = tuple(index(int(value)) if isinstance(value, Integral | int) else value for value in values)
        known = {*params, *symbols(func)}
        for value in indices:
            if (
                not isinstance(value, Operators)
                or not is_index(value)
                or not known.issuperset(variables(value))
            ):
                raise Obstacle(
                    f"`{value}` is not an index expression of the block's iterators and the sizes."
                )
    return IndexMap(params, indices)


def transform_block_layout(func: PrimFunc, block: str, index_map: IndexFunction) -> PrimFunc:
    """Makes the results of `index_map` the block's iterators, and gives it a nest with one loop for each.

    Legal when the block's own loops visit its whole domain once, the map is a bijection from that domain onto
    a box, and the order of the instances does not matter or does not change.
    """
    site = find_block(func, block)
    old, nest = site.stmt, site.nest
    loops, facts = loops_below(site, nest), nest.facts
    indices = index_map_of(func, block, index_map).indices
    ranges = old.ranges
    with refusing("transform the layout of", site):
        require_self_contained(site, loops)
        if not visits_domain(old.iters, loops, old.predicate, facts):
            raise Obstacle(
                "The loops that hold only this block are not proved to visit its whole domain once."
            )
        iters = _iterators(old, indices, facts)
        inverse = inverse_of(indices, ranges, facts).at([it.var for it in iters])
        inverse.update({var: index(0) for var, extent in ranges.items() if as_int(extent) == 1})
        extents = [it.extent for it in iters]
        if len(inverse) < len(ranges) or not covers(indices, ranges, extents, facts):
            raise Obstacle(f"({', '.join(map(str, indices))}) is not proved to be a bijection onto a box.")
        _require_order(site, indices, iters)
    init, body = substitute_body(old.init, inverse), substitute_body(old.body, inverse)
    if all(it.kind != "reduce" for it in iters):
        init, body = (), init + body
    new = tidy_block(replace(old, iters=iters, init=init, body=body, predicate=TRUE), func)
    return nest.replace(plain_nest(new))


def _iterators(block: Block, indices: Sequence[Expr], facts: Facts) -> tuple[BlockIter, ...]:
    ranges = block.ranges
    iters = []
    for n, value in enumerate(indices):
        extent = index(1) if as_int(value) == 0 else ranges.get(value) if isinstance(value, Var) else None
        extent = extent_of(value, ranges, facts) if extent is None else extent
        if extent is None:
            raise Obstacle(f"`{value}` is not proved to take each value of a range that starts at 0.")
        iters.append(new_iterator(n, _kind(block, value), extent, value))
    return tuple(iters)


def _kind(block: Block, value: Expr) -> IterKind:
    used = [it for it in block.iters if it.var in variables(value)]
    kinds = {it.kind for it in used if as_int(it.extent) != 1} or {it.kind for it in used[-1:]}
    if "reduce" in kinds and len(kinds) > 1:
        raise Obstacle(f"`{value}` mixes spatial and reduce iterators.")
    return "reduce" if "reduce" in kinds else "opaque" if "opaque" in kinds else "spatial"


def _require_order(site: Site[Block], indices: Sequence[Expr], iters: Sequence[BlockIter]) -> None:
    block, nest = site.stmt, site.nest
    loops = loops_below(site, nest)
    old = flat_index([loop.var for loop in loops], [loop.extent for loop in loops])
    new = flat_index(indices, [it.extent for it in iters])
    reducing = [it for it in iters if it.kind == "reduce"]
    position = flat_index([it.value for it in reducing], [it.extent for it in reducing])
    start = {it.var: index(0) for it in block.iters if it.kind == "reduce"}
    if block.init and not site.facts.inside(block).equal(substitute(position, start), 0):
        raise Obstacle("Its init would run elsewhere: the reduce iterators must still be 0 together.")
    if not site.facts.equal(substitute(new, block.bindings), old):
        require_any_order(site, nest, position)
