"""decompose_reduction: moves a reduction's init into a block of its own."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.primitives.support.names import new_block_name
from looprules.primitives.support.reduction_nest import NOT_A_REDUCTION, ReductionNest
from looprules.primitives.support.refusals import refusal
from looprules.primitives.support.sites import find_block, find_loop
from looprules.tir.build import index
from looprules.tir.nodes import PrimFunc, Var
from looprules.tir.visit import substitute_body


def why_not_decompose_reduction(func: PrimFunc, block: str, loop: Var) -> str | None:
    site, top = find_block(func, block), find_loop(func, loop)
    if not site.stmt.init:
        return "It has no init."
    if not top.holds(site):
        return f"Loop `{loop.name}` is not around it."
    reduction = match_reduction(site.stmt, site.facts)
    if reduction is None:
        return NOT_A_REDUCTION
    for outer in ReductionNest.around(site).reduce_loops:
        if not top.holds(find_loop(func, outer.var)) and not top.facts.equal(outer.extent, 1):
            return (
                f"Loop `{outer.var.name}`, outside `{loop.name}`, takes part in the reduction, so the init "
                f"would run more than once. Decompose at `{outer.var.name}` or further out."
            )
    return ReductionNest.under(top, site).why_irregular(reduction)


def decompose_reduction(func: PrimFunc, block: str, loop: Var) -> tuple[PrimFunc, str]:
    """Runs the init of `block` in a new block just before `loop`, and returns that block's name.

    Legal when `loop` holds all the reduce loops, and nothing else in it uses the targets.
    """
    site = find_block(func, block)
    if why := why_not_decompose_reduction(func, block, loop):
        raise refusal("decompose", site, why)
    nest = ReductionNest.under(find_loop(func, loop), site)
    steps = [*(it.var for it in nest.iters(reduce=True)), *(inner.var for inner in nest.reduce_loops)]
    name = new_block_name(func, f"{block}_init")
    init = nest.for_each_point(name, substitute_body(site.stmt.init, dict.fromkeys(steps, index(0))))
    top = find_loop(site.replace(replace(site.stmt, init=())), loop)
    return top.replace(init, top.stmt), name
