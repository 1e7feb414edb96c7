"""skip_zero_steps: a product leaves out the steps in which an operand's whole tile is zeros."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.numerics.float_terms import uncast
from looprules.analysis.patterns.contraction.match_contraction import match_product, peel_zeros
from looprules.analysis.patterns.intrinsics.match_pipeline import is_fresh
from looprules.primitives.support.def_use import readers, writers
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.build import all_of
from looprules.tir.nodes import Block, Buffer, Expr, If, Load, Loop, PrimFunc, Stmt, Store, Var
from looprules.tir.visit import declared_variables, divisors, loads, substitute, substitute_body, variables


def skip_zero_steps(func: PrimFunc, block: str, loop: Var) -> PrimFunc:
    """Runs an iteration of `loop` only if the tiles that it fills for `block` may hold something but zeros.

    Legal when `block` adds up products `a * b` and has no init, and the rest of the loop only fills caches for
    the same iteration. An infinity or a NaN in the other operand is then no longer multiplied by those zeros.
    Of a tile that is filled before `loop`, only the zeros that all threads have alike count.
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
        operands = (substitute(operand, site.stmt.bindings) for operand in (term.a, term.b))
        conditions = [part for x in operands for part in (*_needed(x, step), *_needed_of_earlier(x, step))]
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
    found = _fill_of(operand, step.func)
    if found is None or found[0].buffer in seen or not step.holds(found[2]):
        return []
    load, store, fill = found
    bindings = {it.var: it.value for x in fill.parents if isinstance(x, Block) for it in x.iters}
    parts = (substitute(part, bindings) for part in peel_zeros(store.value)[0])
    return _on_outer_loops(parts, step) + _needed(store.value, step, (*seen, load.buffer))


def _needed_of_earlier(operand: Expr, step: Site[Loop]) -> list[Expr]:
    """The same for a cache that is filled outside `step`, whose subscripts say which element's conditions count."""
    found = _fill_of(operand, step.func)
    if found is None or step.holds(found[2]) or found[0].buffer not in step.func.temps:
        return []
    load, store, _ = found
    places = {i: at for i, at in zip(store.indices, load.indices, strict=True) if isinstance(i, Var)}
    parts = (substitute(x, places) for x in peel_zeros(store.value)[0] if places.keys() >= {*variables(x)})
    threads = {each.var for each in step.loops if each.thread}
    return [part for part in _on_outer_loops(parts, step) if threads.isdisjoint(variables(part))]


def _fill_of(operand: Expr, func: PrimFunc) -> tuple[Load, Store, Site[Stmt]] | None:
    """The element that `operand` loads, and the only store to its buffer."""
    load = uncast(peel_zeros(uncast(operand))[1])
    found = writers(func, load.buffer) if isinstance(load, Load) else []
    if isinstance(load, Load) and len(found) == 1 and isinstance(found[0].stmt, Store):
        return load, found[0].stmt, found[0]
    return None


def _on_outer_loops(conditions: Iterable[Expr], step: Site[Loop]) -> list[Expr]:
    """Those that can be tested at the top of `step`."""
    inner = set(declared_variables(step.stmt.body))
    return [
        x
        for x in conditions
        if inner.isdisjoint(variables(x))
        and not loads(x)
        and all(step.facts.prove(n > 0) for n in divisors(x))
    ]
