"""Gives a nest one block, whose iterators are simply its loops."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.support.build_nest import plain_nest
from looprules.primitives.support.names import unique_name
from looprules.primitives.support.reorder_checks import visits_domain
from looprules.tir.build import as_int, index
from looprules.tir.nests import loop_chain, ranges_of, wrap
from looprules.tir.nodes import TRUE, Block, BlockIter, Const, If, Loop, Stmt, Var
from looprules.tir.visit import blocks, buffers_written, loads, stores, substitute, substitute_body, variables

# The reductions that only choose among their terms, and so never round.
_EXACT = ("min", "max", "nan_min", "nan_max", "arg_value")


def with_block(nest: Stmt, names: set[str], facts: Facts) -> Stmt:
    loops, body = loop_chain(nest)
    if len(body) == 1 and isinstance(body[0], Block):
        block = body[0]
        if unsplit := _unsplit(block, loops, facts):
            return unsplit
    else:
        written = buffers_written(body)
        block = Block(unique_name(written[-1].name if written else "body", names), (), body)
        names.add(block.name)
    return wrap(loops, (_with_iterators(_with_mask_inside(block, loops, facts), loops, facts),))[0]


def _unsplit(block: Block, loops: list[Loop], facts: Facts) -> Stmt | None:
    """The block with a loop for each iterator, if its loops were split or fused and their order does not matter."""
    if all(isinstance(it.value, Var | Const) for it in block.iters):
        return None
    used = {
        var
        for part in (block.init, block.body, *(it.extent for it in block.iters))
        for var in variables(part)
    }
    if used & {loop.var for loop in loops} or (block.init and not match_reduction(block, facts)):
        return None
    if not visits_domain(block.iters, loops, block.predicate, facts):
        return None
    nest = plain_nest(replace(block, predicate=TRUE))
    return nest if isinstance(as_stage(nest, facts), Stage) else None


def _with_mask_inside(block: Block, loops: list[Loop], facts: Facts) -> Block:
    """Turns a predicate that masks points of the block's domain into an `if`, unless it may mask the init."""
    extents = ranges_of(loops)
    if block.predicate == TRUE or loads(block.predicate):
        return block
    if not all(isinstance(it.value, Var) and extents.get(it.value) == it.extent for it in block.iters):
        return block
    start = {var: index(0) for it in block.iters if it.kind == "reduce" for var in variables(it.value)}
    for loop in loops:
        facts = facts if loop.var in start else facts.inside(loop)
    if block.init and not facts.prove(substitute(block.predicate, start)):
        return block
    return replace(block, predicate=TRUE, body=(If(block.predicate, block.body),))


def _with_iterators(block: Block, loops: list[Loop], facts: Facts) -> Block:
    used = set(variables(block.init + block.body))
    if all(it.kind != "reduce" for it in block.iters):
        # A loop that only repeats the block gets one too: a block is taken to run once at each point.
        bound = {var for it in block.iters for var in variables(it.value)}
        used |= {loop.var for loop in loops if loop.var not in bound and as_int(loop.extent) != 1}
    direct = [loop for loop in loops if loop.var in used]
    if not direct or blocks(block.body):
        return block
    subscripts = [{var for i in store.indices for var in variables(i)} for store in stores(block.body)]
    iters = {it.value: it for it in block.iters}
    added = []
    for loop in direct:
        if loop.var not in iters:
            spatial = all(loop.var in moving for moving in subscripts)
            var = Var(f"v{loop.var.name}", loop.var.dtype)
            iters[loop.var] = BlockIter(var, "spatial" if spatial else "opaque", loop.extent, loop.var)
            added.append(iters[loop.var])
    values = {loop.var: iters[loop.var].var for loop in direct}
    init, body = substitute_body(block.init, values), substitute_body(block.body, values)
    block = replace(block, iters=(*block.iters, *added), init=init, body=body)

    kinds = tuple(
        replace(it, kind="reduce") if it in added and it.kind == "opaque" else it for it in block.iters
    )
    reduction = replace(block, iters=kinds)
    # Calling a loop a reduction would change when an init runs, and how a 16-bit sum rounds.
    found = None if init else match_reduction(reduction, facts)
    if not found or any(slot.dtype.is_half and slot.kind not in _EXACT for slot in found.reducer.slots):
        return block
    return reduction
