"""skip_zero_steps: a product leaves out the steps in which an operand's whole tile is zeros."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.numerics.float_terms import uncast
from looprules.analysis.patterns.contraction.match_contraction import match_product, peel_zeros
from looprules.analysis.patterns.intrinsics.match_pipeline import is_fresh
from looprules.primitives.support.def_use import readers, writers
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.build import all_of
from looprules.tir.nodes import Block, Buffer, Expr, If, Load, Loop, PrimFunc, Store, Var
from looprules.tir.visit import declared_variables, divisors, loads, substitute, substitute_body, variables


def skip_zero_steps(func: PrimFunc, block: str, loop: Var) -> PrimFunc:
    """Runs an iteration of `loop` only if the tiles that it fills for `block` may hold something but zeros.

    Legal when `block` adds up products `a * b` and has no init, and the rest of the loop only fills caches for
    the same iteration. An infinity or a NaN in the other operand is then no longer multiplied by those zeros.
    """
    site, step = find_block(func, block), find_loop(func, loop)
    with refusing("skip the steps of", site):
        terms = match_product(site.stmt, site.facts)
        if isinstance(terms, str) or len(terms) != 1 or site.stmt.init or not step.holds(site):
            raise Obstacle(f"It must be one sum of products in `{loop.name}`. Use cache_accumulator first.")
        (term,) = terms
        if not term.is_plain:
            raise Obstacle("Its terms must be `a * b`, but for casts.")
        launch = (step.ancestor(0).stmt,)
        for buffer in footprint(step.stmt).writes:
            stores = [store for store in writers(func, buffer) if step.holds(store)]
            if buffer is term.target.buffer and all(map(site.holds, stores)):
                continue
            is_inside = all(map(step.holds, (*readers(func, buffer), *writers(func, buffer))))
            if buffer not in func.temps or not is_inside or not is_fresh(buffer, step.stmt, launch):
                raise Obstacle(f"`{loop.name}` also writes `{buffer.name}`, for more than one iteration.")
        conditions = [part for operand in (term.a, term.b) for part in _needed(operand, step)]
        if not conditions:
            raise Obstacle(f"No operand is a tile that a condition on `{loop.name}` fills with zeros.")
    guard = step.facts.inside(step.stmt).simplify(all_of(conditions))
    # A block must visit its whole domain, so that is now one step.
    outer, old = {loop, *(each.var for each in step.loops)}, site.stmt
    fixed = {it.var: it.value for it in old.iters if outer.issuperset(variables(it.value))}
    iters = tuple(it for it in old.iters if it.var not in fixed)
    step = find_loop(site.replace(replace(old, iters=iters, body=substitute_body(old.body, fixed))), loop)
    return step.replace(replace(step.stmt, body=(If(guard, step.stmt.body),)))


def _needed(operand: Expr, step: Site[Loop], seen: tuple[Buffer, ...] = ()) -> list[Expr]:
    """Conditions on the loops down to `step`. Where one fails, all that `operand` can load is zeros."""
    load = uncast(peel_zeros(uncast(operand))[1])
    if not isinstance(load, Load) or load.buffer in seen:
        return []
    found = writers(step.func, load.buffer)
    if len(found) != 1 or not step.holds(found[0]) or not isinstance(store := found[0].stmt, Store):
        return []
    bindings = {it.var: it.value for x in found[0].parents if isinstance(x, Block) for it in x.iters}
    inner = set(declared_variables(step.stmt.body))
    parts = (substitute(part, bindings) for part in peel_zeros(store.value)[0])
    own = [
        x
        for x in parts
        if inner.isdisjoint(variables(x))
        and not loads(x)
        and all(step.facts.prove(n > 0) for n in divisors(x))
    ]
    return own + _needed(store.value, step, (*seen, load.buffer))
