"""Whether a nest selects the top k of each row."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.dependence import Independent, dependence_between
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.top_k.match_insertion import match_insertion
from looprules.analysis.top_k.match_rounds import match_rounds
from looprules.analysis.top_k.top_k import TopK
from looprules.tir.nests import loop_chain
from looprules.tir.nodes import TRUE, Block, Body, Stmt, Var
from looprules.tir.visit import loads, variables


def match_top_k(nest: Stmt, earlier: Body, facts: Facts) -> TopK | None:
    """The selection that the top-level `nest` makes. `earlier` are the nests before it, which may start its state."""
    loops, body = loop_chain(nest)
    if not loops or len(body) != 1 or not isinstance(block := body[0], Block) or block.predicate != TRUE:
        return None
    iters, own = {it.value: it for it in block.iters}, {loop.var for loop in loops}
    if (
        len(iters) != len(block.iters)
        or own.intersection(variables(block.init + block.body))
        or iters.keys() != own
    ):
        return None
    for loop in loops:
        is_box = not loads(loop.extent) and own.isdisjoint(variables(loop.extent))
        if (
            loop.thread
            or not is_box
            or iters[loop.var].extent != loop.extent
            or not facts.prove(loop.extent >= 0)
        ):
            return None
    if not footprint(nest).reads & footprint(nest).writes:
        return None
    if any(buffer.dtype.is_float8 for buffer in footprint(nest).writes):  # No reduction is made of them.
        return None
    block = replace(block, iters=tuple(iters[loop.var] for loop in loops))
    top_k = match_rounds(block, earlier, facts) or match_insertion(block, earlier, facts)
    if top_k is None or not all(facts.prove(extent >= 0) for extent in top_k.steps.values()):
        return None
    if any(facts.prove(extent <= 0) for extent in (*top_k.rows.values(), *top_k.steps.values())):
        return None
    rows = [it.value for it in block.iters if it.var in top_k.rows and isinstance(it.value, Var)]
    found = accesses(nest)
    return top_k if isinstance(dependence_between(found, found, rows, facts), Independent) else None
