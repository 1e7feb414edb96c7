"""Shares the blocks of a tile among its threads, so that each works on the fragments that it holds.

A lane is two thread axes: four lanes along threadIdx.x share a row, and a warp has eight such along threadIdx.y.
A reduction over a row is then one over threadIdx.x, and what a row has once is computed by all four.
"""

from __future__ import annotations

from collections.abc import Mapping

from looprules.analysis.memory.accesses import accesses
from looprules.analysis.patterns.contraction.match_contraction import match_product, operands_of
from looprules.analysis.patterns.intrinsics.match_intrinsic import DEPTH, MMA, WGMMA
from looprules.primitives import checks
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import find_block
from looprules.rules.attention.plan import FRAGMENT_ROWS, AttentionPlan
from looprules.rules.engine.loop_helpers import split, unroll
from looprules.rules.gemm.match import principal_load
from looprules.target import VECTOR_BYTES, WARP
from looprules.tir.annotations import UNROLL_FACTOR, UNSWITCH
from looprules.tir.nodes import BLOCK_AXES, Load, Select
from looprules.tir.visit import stores, substitute, variables


def bind_lanes(sch: Schedule, warp: LoopRef, lane: LoopRef) -> None:
    """For work that is shared among the lanes in any other way."""
    _bind(sch, warp, *split(sch, lane, lane_row=8, lane_column=4))


def share_blocks(sch: Schedule, blocks: Mapping[BlockRef, str], warps: int, chunk: int) -> None:
    """For all blocks but the products, each with its axes. Results leave in `chunk` columns at a time, if not 0."""
    # The loops of each block: over its rows, and over its columns, if any, in fragments' order.
    loops = {block: sch.get_loops(block)[-len(axes) :] for block, axes in blocks.items()}
    for block, own in list(loops.items()):
        if len(own) == 2 and chunk and _can_store_in_vectors(sch, block):
            _store_through_shared(sch, block, warps, chunk)
            del loops[block]
        elif len(own) == 2:
            own[1:] = _columns(sch, own[1])
            if sch.get(block).init and checks.why_not_defer_reduction(sch, own[2]) is None:
                loops |= {each: sch.get_loops(each)[-2:] for each in sch.defer_reduction(own[2])}
    for block, (row, *columns) in loops.items():
        warp, i, half, lane_row = _rows(sch, row, warps)
        # A block may have all the columns, just the lanes of a row, or neither.
        lanes, own = (columns[1:2], columns[::2]) if len(columns) == 3 else (columns, [])
        inner = [i, half, *own]
        _spread(sch, [warp, lane_row, *lanes], inner)
        unroll(sch, *inner[:-1])
        reaches_out = any(
            x.buffer.scope == "global" or (x.buffer.scope == "shared" and not x.is_write)
            for x in accesses(sch.get(block))
        )
        (sch.vectorize if own and reaches_out and not sch.get(block).init else sch.unroll)(inner[-1])
        if own and [type(store.value) for store in stores(sch.get(block))] == [Select]:
            sch.annotate(half, UNSWITCH, 1)


def _can_store_in_vectors(sch: Schedule, block: BlockRef) -> bool:
    """Whether all that `block` does is to store, along rows, what it makes of one tile of results."""
    site, column = find_block(sch.func, block.name), sch.get_loops(block)[-1]
    found = accesses(site.stmt)
    own = [access for access in found if access.buffer.scope == "local"]
    return (
        not site.stmt.init
        and len(site.stmt.body) == len({access.load for access in own}) == 1
        and all(column.var in variables(x.indices[-1]) for x in found if x.is_write or x in own)
        and all(access.buffer.scope == "global" for access in found if access.is_write)
    )


def _store_through_shared(sch: Schedule, block: BlockRef, warps: int, chunk: int) -> None:
    """A lane has two neighbouring results. Its warp trades them for runs of 16 bytes."""
    row, column = sch.get_loops(block)[-2:]
    warp, i, row = split(sch, row, warp=warps, i=None, row=FRAGMENT_ROWS)
    part, column = split(sch, column, chunk=None, column=chunk)
    sch.reorder(part, row)
    for copy in sch.cache_loads(block, part, "local", "shared"):
        own_row, own_column = sch.get_loops(copy)[-2:]
        (half, lane_row), (j, lane_column, pair) = (
            split(sch, own_row, h=2, lane_row=8),
            _columns(sch, own_column),
        )
        sch.reorder(lane_row, lane_column, j, half, pair)
        _bind(sch, None, lane_row, lane_column)
        unroll(sch, j, half)
        sch.vectorize(pair)
    vector = VECTOR_BYTES // max(2, stores(sch.get(block))[0].buffer.dtype.bytes)
    turn, lane, element = split(sch, sch.fuse(row, column), turn=None, lane=WARP, element=vector)
    sch.reorder(lane, turn)
    bind_lanes(sch, warp, lane)
    unroll(sch, i, part, turn)
    sch.vectorize(element)
    sch.swizzle(part)


def multiply_on_tensor_cores(sch: Schedule, block: BlockRef, plan: AttentionPlan) -> LoopRef:
    """For a product with loops over rows, columns and terms. Returns the loop that is one instruction."""
    row, column, depth = sch.get_loops(block)[-3:]
    slab, _ = split(sch, depth, slab=None, k=DEPTH)
    i, j, half, _ = _share_product(sch, row, column, plan.warps, slab)
    unroll(sch, slab, i, j)
    instruction, name = (j, WGMMA) if plan.engine == "wgmma" else (half, MMA)
    sch.tensorize(instruction, name)
    return instruction


def multiply_in_lanes(sch: Schedule, block: BlockRef, warps: int) -> None:
    """The same without tensor cores. A lane reads the operands in vectors, and uses each for all its sums."""
    operands, (row, column, depth) = operands_in(sch, block), sch.get_loops(block)[-3:]
    width = min(4, VECTOR_BYTES // max(load.dtype.bytes for load, _, _ in operands))
    slab, k = split(sch, depth, slab=None, k=width)
    i, j, half, pair = _share_product(sch, row, column, warps, slab, k)
    sides = [([i, half] if is_left else [j, pair], along_sum) for _, is_left, along_sum in operands]
    layouts = [[*side, k] if along_sum else [k, *side] for side, along_sum in sides]
    for copy in sch.cache_operands(block, slab, layouts, "local"):
        *outer, last = sch.get_loops(copy)[-3:]
        unroll(sch, *outer)
        sch.vectorize(last)
    unroll(sch, k, i, j, half, pair)
    sch.annotate(slab, UNROLL_FACTOR, 2)


def operands_in(sch: Schedule, block: BlockRef) -> list[tuple[Load, bool, bool]]:
    """For each operand of a product: its load, whether it has the rows, and whether it lies along the sum."""
    site, (row, column, _) = find_block(sch.func, block.name), sch.get_loops(block)[-3:]
    terms, found = match_product(site.stmt, site.facts), []
    for operand in () if isinstance(terms, str) else operands_of(terms):
        value = substitute(operand, site.stmt.bindings)
        load, is_left = principal_load(value), column.var not in variables(value)
        found.append((load, is_left, (row if is_left else column).var not in variables(load.indices[-1])))
    return found


def _share_product(
    sch: Schedule, row: LoopRef, column: LoopRef, warps: int, *first: LoopRef
) -> list[LoopRef]:
    """Returns the loops over a thread's own sums, in the order of an instruction's registers, after those `first`."""
    (warp, i, half, lane_row), (j, lane_column, pair) = _rows(sch, row, warps), _columns(sch, column)
    _spread(sch, [warp, lane_row, lane_column], [*first, i, j, half, pair])
    return [i, j, half, pair]


def _spread(sch: Schedule, threads: list[LoopRef], own: list[LoopRef]) -> None:
    """Binds `threads`, the last of which may be missing: warps, then rows of lanes, then a row's lanes."""
    sch.reorder(*threads, *own)
    _bind(sch, *threads)


def _rows(sch: Schedule, row: LoopRef, warps: int) -> list[LoopRef]:
    return split(sch, row, warp=warps, i=None, h=2, lane_row=8)


def _columns(sch: Schedule, column: LoopRef) -> list[LoopRef]:
    return split(sch, column, j=None, lane_column=4, e=2)


def _bind(sch: Schedule, *loops: LoopRef | None) -> None:
    for loop, axis in zip(loops, reversed(BLOCK_AXES), strict=False):
        if loop:
            sch.bind(loop, axis)
