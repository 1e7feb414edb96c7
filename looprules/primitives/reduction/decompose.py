"""decompose_reduction: moves a reduction's init into a block of its own."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.primitives.support.names import new_block_name
from looprules.primitives.support.reduction_nest import NOT_A_REDUCTION, ReductionNest
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.build import index
from looprules.tir.nodes import Block, Loop, PrimFunc, Var
from looprules.tir.visit import substitute_body


def decompose_reduction(func: PrimFunc, block: str, loop: Var) -> tuple[PrimFunc, str]:
    """Runs the init of `block` in a new block just before `loop`, and returns that block's name.

    Legal when `loop` holds all the reduce loops, and nothing else in it uses the targets.
    """
    site = find_block(func, block)
    with refusing("decompose", site):
        nest = _check(site, find_loop(func, loop))
    steps = [*(it.var for it in nest.iters(reduce=True)), *(inner.var for inner in nest.reduce_loops)]
    name = new_block_name(func, f"{block}_init")
    init = nest.for_each_point(name, substitute_body(site.stmt.init, dict.fromkeys(steps, index(0))))
    top = find_loop(site.replace(replace(site.stmt, init=())), loop)
    return top.replace(init, top.stmt), name


def _check(site: Site[Block], top: Site[Loop]) -> ReductionNest:
    func, loop = site.func, top.stmt.var
    if not site.stmt.init:
        raise Obstacle("It has no init.")
    if not top.holds(site):
        raise Obstacle(f"Loop `{loop.name}` is not around it.")
    reduction = match_reduction(site.stmt, site.facts)
    if reduction is None:
        raise Obstacle(NOT_A_REDUCTION)
    for outer in ReductionNest.around(site).reduce_loops:
        if not top.holds(find_loop(func, outer.var)) and not top.facts.equal(outer.extent, 1):
            raise Obstacle(
                f"Loop `{outer.var.name}`, outside `{loop.name}`, takes part in the reduction, so the init "
                f"would run more than once. Decompose at `{outer.var.name}` or further out."
            )
    nest = ReductionNest.under(top, site)
    nest.require_regular(reduction)
    return nest
