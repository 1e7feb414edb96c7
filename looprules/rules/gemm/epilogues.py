"""Epilogue fusion: the elementwise work on a product's sums, done on their way to memory."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.cache.at_loop import AtLoop
from looprules.primitives.cache.invariants import invariants
from looprules.primitives.checks import why_not_fuse_epilogue, why_not_move_before, why_not_set_layout
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.def_use import writers
from looprules.primitives.support.sites import block_names, find_block
from looprules.rules.engine.loop_helpers import bind_warps, split
from looprules.rules.engine.masks import is_mask_of
from looprules.rules.gemm.plan import ProductPlan
from looprules.target import VECTOR_BYTES, WARP
from looprules.tir.annotations import IN_ORDER, SWIZZLE
from looprules.tir.build import as_int, product
from looprules.tir.nodes import Binary, Block, Buffer, Call, Expr, If, PrimFunc, Select, Var
from looprules.tir.strides import strides_of
from looprules.tir.visit import blocks, statements, subexprs

# Instructions for one call of a function, roughly. Any other operation on floats takes one.
FAST_CALL, EXACT_CALL = 2, 22
# What a lane needs for one chunk's bias, and can always spare.
BIAS_REGISTERS = 8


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
    return _work(tuple(epilogues(func, block)))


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
    for each in _later_stages(func, stage.name):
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


def _work(code: tuple[Block, ...] | Expr) -> int:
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


def _later_stages(func: PrimFunc, block: str) -> list[Stage]:
    start, facts = find_block(func, block).route[0][1], function_facts(func)
    stages = (as_stage(nest, facts) for nest in func.body[start + 1 :])
    return [stage for stage in stages if isinstance(stage, Stage) and not stage.reduce]


def absorb_masks(sch: Schedule, block: str) -> list[str]:
    """Fuses an epilogue into the maker of a mask that it reads, such as a dropout's, so that both are one epilogue.

    Returns the epilogues that are gone.
    """
    absorbed = []
    for name in [each.name for each in epilogues(sch.func, block)]:
        after, stages = epilogues(sch.func, block), _later_stages(sch.func, block)
        reader = next(stage for stage in stages if stage.name == name)
        for mask in (x for x in stages if x.block not in after and is_mask_of(x, reader)):
            if not _awaits_reduction(sch.func, block, name) and not why_not_fuse_epilogue(
                sch, mask.name, name
            ):
                sch.fuse_epilogue(mask.name, name)
                absorbed.append(name)
                break
    return absorbed


def _awaits_reduction(func: PrimFunc, block: str, reader: str) -> bool:
    """Whether `reader` needs a reduction that comes after `block`, and so cannot run in its kernel."""
    start, end = (find_block(func, name).route[0][1] for name in (block, reader))
    between = blocks(func.body[start + 1 : end])
    reads = footprint(func.body[end]).reads
    return any(footprint(x).writes & reads and any(it.kind == "reduce" for it in x.iters) for x in between)


def turn_sums(sch: Schedule, stage: Stage, row: Var) -> bool:
    """Transposes a matrix of sums that is only ever stored transposed, so that the tiles' rows lie as the result's."""
    sums = stage.writes[0]
    if not (len(stage.writes) == 1 and store_runs(sch.func, stage, row, with_epilogues=True).down):
        return False
    order = sorted(range(len(sums.indices)), key=lambda axis: sums.indices[axis] is row)
    if row not in sums.indices or why_not_set_layout(sch, stage.name, sums.buffer, order):
        return False
    sch.set_layout(stage.name, sums.buffer, order)
    return True


def clear_the_way(sch: Schedule, block: str) -> None:
    """Moves what else the epilogues wait for before the product, if it does not need that."""
    after = epilogues(sch.func, block)
    needed = {buffer for each in after for buffer in footprint(each).reads}
    for stage in _later_stages(sch.func, block):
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
    first, sums = [s for s in _later_stages(func, stage.name) if s.block in after], stage.writes[0]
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
    for stage in _later_stages(sch.func, store.name):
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


def prefetch(
    sch: Schedule, holders: list[BlockRef], tile: LoopRef, plan: ProductPlan, spare: int, room: int
) -> None:
    """Starts an epilogue's loads before the products, and computes once what a tile's rows or columns share.

    It may use `spare` registers, and `room` bytes of shared memory.
    """

    def seen(block: BlockRef, loop: LoopRef) -> AtLoop:
        return AtLoop(find_block(sch.func, block.name), loop.var)

    def registers(blocks: list[BlockRef], loop: LoopRef) -> int:
        return sum(
            -(-math.prod(as_int(x.extent) or 1 for x in loops if not x.thread) * cached.dtype.bytes // 4)
            for block in blocks
            for cached, _, loops in seen(block, loop).early_loads("global")
        )

    shared = [found for holder in holders for found in invariants(seen(holder, tile))]
    size = sum(-(-x.count * x.value.dtype.bytes // VECTOR_BYTES) * VECTOR_BYTES for x in shared)
    is_computed = any(_work(found.value) > 1 for found in shared)
    if 0 < size * plan.teams <= room and (is_computed or registers(holders, tile) > spare):
        for fill in [fill for holder in holders for fill in sch.cache_invariants(holder, tile)]:
            turn, warp, lane = split(sch, sch.get_loops(fill)[-1], turn=None, warp=plan.warp_count, lane=WARP)
            sch.reorder(warp, lane, turn)
            bind_warps(sch, warp, lane)
            sch.unroll(turn)
            sch.cache_loads(fill, tile, "global", "local")
    fits = registers(holders, tile) <= spare
    for holder in holders:
        # Failing that, the loads of a column of chunks start together, or those of one chunk.
        around = sch.get_loops(holder)
        chunks = next(
            (around[n - 1 : n + 1] for n, x in enumerate(around) if SWIZZLE in sch.get(x).annotations), []
        )
        fitting = [loop for loop in chunks if registers([holder], loop) <= max(spare, BIAS_REGISTERS)]
        for loop in [tile] if fits else fitting[:1] or chunks[1:]:
            if registers([holder], loop):
                sch.cache_loads(holder, loop, "global", "local")
        if chunks and plan.bulk and (fits or plan.bulk_stores):
            sch.annotate(chunks[1], IN_ORDER, 1)
