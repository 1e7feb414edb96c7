"""Whether a nest selects the top k of each row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.top_k.match_insertion import match_insertion
from looprules.analysis.patterns.top_k.match_rounds import match_rounds
from looprules.analysis.patterns.top_k.top_k import MAX_K, TopK
from looprules.tir.build import as_int
from looprules.tir.nests import loop_chain
from looprules.tir.nodes import TRUE, Alloc, Block, BlockIter, Body, Let, Loop, Stmt
from looprules.tir.visit import loads, variables


def match_top_k(nest: Stmt, earlier: Body, facts: Facts) -> TopK | None:
    """The selection that the top-level `nest` makes. `earlier` are the nests before it, which may start its state."""
    loops, body = loop_chain(nest)
    if not loops or len(body) != 1 or not isinstance(block := body[0], Block) or block.predicate != TRUE:
        return None
    if not block.iters:  # as one around other blocks has none
        block = replace(block, iters=tuple(BlockIter(x.var, "opaque", x.extent, x.var) for x in loops))
    iters, own = {it.value: it for it in block.iters}, {loop.var for loop in loops}
    stray = own - {it.var for it in block.iters}
    if (
        len(iters) != len(block.iters)
        or stray.intersection(variables(block.init + block.body))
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
    insertions = (match_insertion(each, earlier, facts) for each in _readings(block, facts))
    top_k = match_rounds(block, earlier, facts) or next(filter(None, insertions), None)
    if top_k is None or not all(facts.prove(extent >= 0) for extent in top_k.steps.values()):
        return None
    if any(facts.prove(extent <= 0) for extent in (*top_k.rows.values(), *top_k.steps.values())):
        return None
    if not top_k.rows.keys() <= {it.var for it in block.iters}:
        return None
    return replace(top_k, numbers_only=top_k.numbers_only and top_k.value.dtype.is_float)


def _readings(block: Block, facts: Facts) -> Iterator[Block]:
    """The ways to tell the loops of a step from those over the steps."""
    yield block
    *outer, last = block.iters
    if block.init:
        return
    if outer and 1 < (as_int(last.extent) or 0) <= MAX_K:
        yield replace(block, iters=tuple(outer), body=(Loop(last.var, last.extent, block.body),))
    match block.body:
        case (_, *_, Loop(var, extent, body)) if facts.prove(extent >= 1) and not loads(extent):
            if {it.var for it in block.iters}.isdisjoint(variables(extent)) and not any(
                isinstance(stmt, Let | Alloc) for stmt in block.body
            ):
                steps = BlockIter(var, "reduce", extent, var)
                yield replace(block, iters=(*block.iters, steps), init=block.body[:-1], body=body)
