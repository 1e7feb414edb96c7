"""cache_invariants: values that a tile's rows or columns share, computed once for each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.contraction.match_contraction import as_stored
from looprules.primitives.cache.at_loop import AtLoop, block_on_loops, exists, nest_like
from looprules.primitives.cache.cache import read_through
from looprules.primitives.support.build_nest import new_loop
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.tir.build import all_of, as_int, index, or_zero
from looprules.tir.nodes import Expr, Let, Load, PrimFunc, Store, Var
from looprules.tir.visit import (
    always_computed,
    divisors,
    loads,
    map_exprs,
    operands,
    rewrite,
    swap,
    variables,
)


@dataclass(frozen=True)
class Invariant:
    """The inner loops change `written` only through `position`, which is below `count`. `value` is it at `PLACE`."""

    written: Expr
    value: Expr
    position: Expr
    count: int


PLACE = Var("place")


def cache_invariants(func: PrimFunc, block: str, loop: Var) -> tuple[PrimFunc, tuple[str, ...]]:
    """Loop-invariant code motion into shared memory, in each iteration of `loop`. Returns the blocks that fill it.

    It takes the largest values of a spatial block that read unchanging global memory at one position, such as
    a tile's column, which several iterations of the inner loops share. Always legal.
    """
    site = find_block(func, block)
    with refusing("cache the invariants of", site):
        at, old = AtLoop(site, loop), site.stmt
        if any(it.kind != "spatial" for it in old.iters) or old.init:
            raise Obstacle("It must be spatial.")
        outer, fills, names = at.loops[: at.depth + 1], [], []
        for found in invariants(at):
            place = new_loop("place", index(found.count))
            value = _guarded(swap(found.value, {PLACE: place.var}), at.facts_at(at.depth).inside(place))
            cache = at.declare(loads(value)[0].buffer.name, "shared", [*outer, place], value)
            fills.append(nest_like([place], cache.fill()))
            names.append(cache.name)
            at.elements[found.written] = cache.at([*(each.var for each in outer), found.position])
        if not fills:
            return func, ()
        body = map_exprs(old.body, lambda expr: at.resolve(swap(expr, at.elements)))
        served = replace(block_on_loops(block, at.loops, body, old.predicate), annotations=old.annotations)
        nest = find_block(at.func, block).ancestor(at.depth + 1)
        return read_through(at.func, nest, fills, [served]), tuple(names)


def _guarded(value: Expr, facts: Facts) -> Expr:
    """0 at the places that no instance has. One that lacks only an element under a condition is still needed."""
    certain = dict.fromkeys(x for x in always_computed(value) if isinstance(x, Load))
    hidden = {x: or_zero(exists(x, facts), x) for x in loads(value) if x not in certain}
    return or_zero(all_of(exists(x, facts) for x in certain), swap(value, dict[Expr, Expr](hidden.items())))


def invariants(at: AtLoop) -> list[Invariant]:
    """What `cache_invariants` caches."""
    block = at.site.stmt
    changing = footprint(at.site.ancestor(0).stmt).writes
    named = {stmt.var for stmt in block.body if isinstance(stmt, Let)}
    points = 1
    for each in at.inner:
        points *= as_int(each.extent) or 1

    def search(expr: Expr) -> Iterator[Invariant]:
        found = loads(expr)
        is_fixed = all(
            x.buffer.scope == "global" and x.buffer not in changing and all(map(is_index, x.indices))
            for x in found
        )
        is_safe = named.isdisjoint(variables(expr)) and all(
            d.dtype.is_float or as_int(d) for d in divisors(expr)
        )
        if found and is_fixed and is_safe and expr.dtype.is_float:
            invariant = _at_one_position(as_stored(expr), at)
            if invariant and invariant.count < points:
                yield invariant
                return
        for operand in operands(expr) if found and not isinstance(expr, Load) else ():
            yield from search(operand)

    values = (stmt.value for stmt in block.body if isinstance(stmt, Store | Let))
    return list(dict.fromkeys(found for value in values for found in search(value)))


def _at_one_position(written: Expr, at: AtLoop) -> Invariant | None:
    facts, positions = at.facts_at(at.depth), set[Expr]()

    def placed(subscript: Expr) -> Expr:
        terms = facts.terms(subscript)[0].items()
        inner = sum((t * n for t, n in terms if at.inner_variables(t) == set(variables(t))), index(0))
        if as_int(inner) == 0:
            return subscript
        positions.add(facts.simplify_index(inner))
        return facts.simplify_index(subscript - inner) + PLACE

    value = rewrite(
        at.resolve(written, facts),
        lambda x: Load(x.buffer, tuple(map(placed, x.indices))) if isinstance(x, Load) else x,
    )
    if len(positions) != 1 or at.inner_variables(value) or not loads(value):
        return None
    (position,) = positions
    low, high = facts.bounds(position)
    return Invariant(written, value, position, high + 1) if low == 0 and high else None
