"""Epilogue fusion: the elementwise work on a product's sums, done on their way to memory."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.checks import why_not_fuse_epilogue, why_not_move_before
from looprules.primitives.handles import BlockRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.def_use import writers
from looprules.primitives.support.sites import block_names, find_block
from looprules.target import VECTOR_BYTES
from looprules.tir.build import as_int, product
from looprules.tir.nodes import Binary, Block, Buffer, Call, Expr, If, PrimFunc, Select, Var
from looprules.tir.strides import strides_of
from looprules.tir.visit import blocks, statements, subexprs

# Instructions for one call of a function, roughly. Any other operation on floats takes one.
FAST_CALL, EXACT_CALL = 2, 22


def epilogues(func: PrimFunc, block: str) -> list[Block]:
    """The elementwise blocks that work on what `block` writes, or on what they have made of it."""
    results, found = footprint(find_block(func, block).stmt).writes, []
    for stage in later_stages(func, block):
        if footprint(stage.block).reads & results:
            results |= footprint(stage.block).writes
            found.append(stage.block)
    return found


def epilogue_work(func: PrimFunc, block: str) -> int:
    """About how many instructions the epilogues take for each output."""
    return work_of(tuple(epilogues(func, block)))


def result_bytes(func: PrimFunc, stage: Stage) -> int:
    """What the epilogues store for each output, or 0 unless each takes all outputs."""
    after = epilogues(func, stage.name)
    sizes = (product(it.extent for it in block.iters) for block in after)
    if not all(stage.outside.equal(size, product(stage.spatial.values())) for size in sizes):
        return 0
    if any(isinstance(stmt, If) for stmt in statements(tuple(after))):
        return 0
    return sum(buffer.dtype.bytes for buffer in _results(func, stage, after))


def loaded_bytes(func: PrimFunc, stage: Stage) -> int:
    """What the epilogues load for each output that no other output needs, as a residual is."""
    after = epilogues(func, stage.name)
    made, loaded = set(footprint(stage.block).writes), set[Buffer]()
    for each in later_stages(func, stage.name):
        if each.block in after:
            loaded |= {load.buffer for load in each.full_size_loads} - made
            made |= footprint(each.block).writes
    return sum(buffer.dtype.bytes for buffer in loaded)


def _results(func: PrimFunc, stage: Stage, after: list[Block]) -> set[Buffer]:
    """What `stage` and the epilogues `after` it write for others to read."""
    ours = (stage.block, *after)
    others = (block for nest in func.body for block in blocks(nest) if not any(block is x for x in ours))
    needed = {buffer for block in others for buffer in footprint(block).reads}
    return {b for block in ours for b in footprint(block).writes if b in needed or b not in func.temps}


def work_of(code: tuple[Block, ...] | Expr) -> int:
    def cost(expr: Expr) -> int:
        if isinstance(expr, Call) and expr.op == "fast_erfc":
            return 4 * FAST_CALL
        if isinstance(expr, Call):
            return FAST_CALL if expr.op.startswith("fast_") or expr.op in ("abs", "fma") else EXACT_CALL
        return (
            EXACT_CALL // 2
            if isinstance(expr, Binary) and expr.op == "/"
            else isinstance(expr, Binary | Select)
        )

    return sum(cost(expr) for expr in set(subexprs(code)) if expr.dtype.is_float)


def later_stages(func: PrimFunc, block: str) -> list[Stage]:
    start, facts = find_block(func, block).route[0][1], function_facts(func)
    stages = (as_stage(nest, facts) for nest in func.body[start + 1 :])
    return [stage for stage in stages if isinstance(stage, Stage) and not stage.reduce]


def clear_the_way(sch: Schedule, block: str) -> None:
    """Moves what else the epilogues wait for before the product, if it does not need that."""
    after = epilogues(sch.func, block)
    needed = {buffer for each in after for buffer in footprint(each).reads}
    for stage in later_stages(sch.func, block):
        is_input = stage.block not in after and footprint(stage.block).writes & needed
        if is_input and why_not_move_before(sch, stage.name, block) is None:
            sch.move_before(stage.name, block)


@dataclass(frozen=True)
class Runs:
    """How results are stored: `length` neighbours at a time, which lie `down` a tile's rows or else across it."""

    down: bool
    length: int
    step: float  # between the sums of such neighbours, in their own buffer


def store_runs(func: PrimFunc, stage: Stage, row: Var | None, with_epilogues: bool) -> Runs:
    """The runs that suit what finally comes of the sums of `stage`, whose tiles have `row` down their rows."""
    after = epilogues(func, stage.name) if with_epilogues else []
    first, sums = [s for s in later_stages(func, stage.name) if s.block in after], stage.writes[0]
    passed_on = {b for block in after for b in footprint(block).reads} & set(func.temps)
    results = {b for block in (stage.block, *after) for b in footprint(block).writes} - passed_on
    steps = {_step(each, {sums.buffer}) for each in first} - {None} if sums.buffer in passed_on else {1}
    step = None if row is None else stage.stride(sums, row)
    length = VECTOR_BYTES // max(2, min((b.dtype.bytes for b in results), default=4))
    for buffer in results:
        # Where rows start at odd addresses, neighbouring lanes store neighbouring elements.
        pitches = [n for n in strides_of(buffer) if as_int(n) != 1]
        while not all(stage.outside.divides(length, n) for n in pitches):
            length //= 2
    return Runs(True, length, step) if step and steps == {step} else Runs(False, length, 1)


def has_boxed_results(func: PrimFunc, stage: Stage, row: Var | None) -> bool:
    """Whether all that comes of the sums lies across the tiles, in rows that start at multiples of 16 bytes."""
    results = _results(func, stage, epilogues(func, stage.name))
    pitches = (n * buffer.dtype.bytes for buffer in results for n in strides_of(buffer) if as_int(n) != 1)
    is_aligned = all(stage.outside.divides(VECTOR_BYTES, pitch) for pitch in pitches)
    return is_aligned and not store_runs(func, stage, row, with_epilogues=True).down


def fuse_epilogues(sch: Schedule, store: BlockRef, step: float = 1) -> tuple[list[BlockRef], list[str]]:
    """Fuses each elementwise consumer that keeps the stores coalesced. Returns their holders and names.

    Neighbouring lanes hold sums that lie `step` elements apart.
    """
    holders, fused, sums = [store], [], footprint(sch.get(store)).writes
    for stage in later_stages(sch.func, store.name):
        for holder in holders:
            results = footprint(sch.get(holder)).writes
            keeps_order = _step(stage, results) in (0, 1, step if footprint(stage.block).reads & sums else 1)
            if (
                keeps_order
                and not _seeds_another(sch.func, stage, results)
                and not why_not_fuse_epilogue(sch, holder, stage.name)
            ):
                holders = list(dict.fromkeys([*holders, sch.fuse_epilogue(holder, stage.name)]))
                holders = [each for each in holders if each.name in block_names(sch.func)]
                fused.append(stage.name)
                break
    return holders, fused


def _seeds_another(func: PrimFunc, stage: Stage, results: Collection[Buffer]) -> bool:
    """Whether `stage` takes one row or column of `results` for another block to go on from, as a scan's start does."""
    read = (load for load in stage.reads if load.buffer in results)
    is_line = any(
        as_int(i) is not None and as_int(n) != 1
        for x in read
        for i, n in zip(x.indices, x.buffer.shape, strict=True)
    )
    return is_line and any(len(writers(func, write.buffer)) > 1 for write in stage.writes)


def _step(stage: Stage, results: Collection[Buffer]) -> float | None:
    """How far apart `stage` reads in one of `results` for neighbours in what it writes, or 0 if it has no choice."""
    read = next((load for load in stage.reads if load.buffer in results), None)
    if read is None:
        return None
    last = [var for var in stage.spatial if stage.stride(read, var) == 1][-1:]
    if all(stage.stride(write, var) == 1 for write in stage.writes for var in last):
        return len(last)
    across = [
        var for var in stage.moving(stage.spatial) if all(stage.stride(x, var) == 1 for x in stage.writes)
    ]
    return stage.stride(read, across[-1]) if across else math.inf
