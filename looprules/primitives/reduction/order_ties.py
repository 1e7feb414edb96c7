"""order_ties: makes an arg-reduction break its ties by comparing indices, not by order of arrival."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.patterns.assignments import net_updates
from looprules.analysis.patterns.match_argmax import Choice, match_choice
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.analysis.patterns.reducer import Reducer
from looprules.primitives.support.reduction_nest import NOT_A_REDUCTION, ReductionNest, accumulate
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import select
from looprules.tir.nodes import Block, Expr, PrimFunc, Var
from looprules.tir.visit import substitute


def order_ties(func: PrimFunc, block: str) -> PrimFunc:
    """Rewrites `if x > best: best, at = x, k` so that its steps may run in any order.

    Legal when the index only rises, or only falls, from the init through all the steps: "the first to come"
    is then "the lowest index", or the highest. A reduction that does not depend on order is left as it is.
    """
    site = find_block(func, block)
    with refusing("order the ties of", site):
        rewritten = _with_explicit_ties(site)
    return func if rewritten is site.stmt else site.replace(rewritten)


def _with_explicit_ties(site: Site[Block]) -> Block:
    reduction, updates = match_reduction(site.stmt, site.facts), net_updates(site.stmt.body)
    if reduction is None or updates is None:
        raise Obstacle(NOT_A_REDUCTION)
    if not reduction.ordered:
        return site.stmt
    if reduction.init is None:
        raise Obstacle("It has no init, so nothing is known of the index that it starts from.")
    nest = ReductionNest.around(site)
    nest.require_regular(reduction)

    targets, slots, values = reduction.targets, list(reduction.reducer.slots), list(reduction.values)
    for at, slot in enumerate(reduction.reducer.slots):
        choice: Choice | None = None
        if slot.kind == "arg_index":
            choice = match_choice(updates, targets[slot.partner], targets[at])
        if choice is None or choice.index is None or not choice.ordered:
            continue
        rising = _is_monotonic(nest, reduction.init[at], choice.index, 1)
        if not rising and not _is_monotonic(nest, reduction.init[at], choice.index, -1):
            raise Obstacle(
                f"The index `{choice.index}` is not proved to only rise, or only fall, from its init "
                f"`{reduction.init[at]}` on. Start from -1 and store the reduce iterator."
            )
        slots[at] = replace(slot, largest=choice.last == rising)
        values[at] = select(choice.guard, choice.index, slots[at].identity)
    return replace(site.stmt, body=accumulate(Reducer(tuple(slots), reduction.reducer.exp), targets, values))


def _is_monotonic(nest: ReductionNest, start: Expr, position: Expr, sign: int) -> bool:
    """Whether `sign * position` never falls from one step to a later one, nor below `sign * start`."""
    facts = nest.site.facts.assuming(nest.block.predicate)
    if not (facts.is_index(start) and facts.is_index(position)):
        return False
    if not facts.inside(nest.block).prove((position - start) * sign >= 0):
        return False
    position = facts.simplify_index(substitute(position, nest.bindings))
    loops = nest.reduce_loops
    for depth, loop in enumerate(loops):
        # A later step agrees on the outer loops, is further along this one, and is anywhere in the inner ones.
        later = {inner.var: Var(inner.var.name, inner.var.dtype) for inner in loops[depth:]}
        known = facts
        for inner in loops[depth:]:
            known = known.with_loop(later[inner.var], substitute(inner.extent, later))
        known = known.assuming(later[loop.var] > loop.var)
        advance = (substitute(position, later) - position) * sign
        if not facts.equal(loop.extent, 1) and not known.prove(advance >= 0):
            return False
    return True
