"""Epilogue fusion: the elementwise work on a product's sums, done on their way to memory."""

from __future__ import annotations

import math

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.cache.at_loop import AtLoop
from looprules.primitives.checks import why_not_fuse_epilogue
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names, find_block
from looprules.tir.build import as_int
from looprules.tir.nodes import Binary, Block, Buffer, Call, Expr, PrimFunc, Select
from looprules.tir.visit import subexprs

# Instructions for one call of a function, roughly. Any other operation on floats takes one.
FAST_CALL, EXACT_CALL = 2, 22


def epilogues(func: PrimFunc, block: str) -> list[Block]:
    """The elementwise blocks that work on what `block` writes, or on what they have made of it."""
    results, found = footprint(find_block(func, block).stmt).writes, []
    for stage in _later_stages(func, block):
        if footprint(stage.block).reads & results:
            results |= footprint(stage.block).writes
            found.append(stage.block)
    return found


def epilogue_work(func: PrimFunc, block: str) -> int:
    """About how many instructions the epilogues take for each output."""

    def cost(expr: Expr) -> int:
        if isinstance(expr, Call):
            return FAST_CALL if expr.op.startswith("fast_") or expr.op in ("abs", "fma") else EXACT_CALL
        return (
            EXACT_CALL // 2
            if isinstance(expr, Binary) and expr.op == "/"
            else isinstance(expr, Binary | Select)
        )

    return sum(cost(expr) for expr in set(subexprs(tuple(epilogues(func, block)))) if expr.dtype.is_float)


def _later_stages(func: PrimFunc, block: str) -> list[Stage]:
    start, facts = find_block(func, block).route[0][1], function_facts(func)
    stages = (as_stage(nest, facts) for nest in func.body[start + 1 :])
    return [stage for stage in stages if isinstance(stage, Stage) and not stage.reduce]


def fuse_epilogues(sch: Schedule, store: BlockRef) -> tuple[list[BlockRef], list[str]]:
    """Fuses each elementwise consumer that keeps the stores coalesced. Returns their holders and names."""
    holders, fused = [store], []
    for stage in _later_stages(sch.func, store.name):
        for holder in holders:
            results = footprint(sch.get(holder)).writes
            if _keeps_order(stage, results) and not why_not_fuse_epilogue(sch, holder, stage.name):
                holders = list(dict.fromkeys([*holders, sch.fuse_epilogue(holder, stage.name)]))
                holders = [each for each in holders if each.name in block_names(sch.func)]
                fused.append(stage.name)
                break
    return holders, fused


def _keeps_order(stage: Stage, results: frozenset[Buffer]) -> bool:
    """Whether `stage` reads one of `results`, and neighbours there stay neighbours in what it writes."""
    read = next((load for load in stage.reads if load.buffer in results), None)
    if read is None:
        return False
    last = [var for var in stage.spatial if stage.stride(read, var) == 1]
    return all(stage.stride(write, var) == 1 for write in stage.writes for var in last[-1:])


def prefetch(sch: Schedule, holders: list[BlockRef], tile: LoopRef, spare: int) -> None:
    """Loads biases and residuals before the products start, if they fit in `spare` registers."""
    registers = sum(
        math.prod(as_int(loop.extent) or 1 for loop in loops if not loop.thread) * cached.dtype.bytes // 4
        for holder in holders
        for cached, _, loops in AtLoop(find_block(sch.func, holder.name), tile.var).early_loads("global")
    )
    for holder in holders if 0 < registers <= spare else ():
        sch.cache_loads(holder, tile, "global", "local")
