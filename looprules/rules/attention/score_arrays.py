"""Biases and masks that are arrays. Loaded where they are used, each step would wait for them."""

from __future__ import annotations

from collections.abc import Collection

from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.rules.attention.derive import Rolled
from looprules.rules.attention.match import Chain
from looprules.rules.gemm.match import has_aligned_pitches
from looprules.target import VECTOR_BYTES
from looprules.tir.build import as_int
from looprules.tir.nodes import Buffer, Expr, Load, Var
from looprules.tir.visit import buffers_read, loads, variables

LANES_IN_A_ROW = 4


def boxed_arrays(chain: Chain) -> list[Buffer]:
    """The inputs with an element for each score, of which a tile is a box that TMA can load."""
    results = joint_footprint(link.stage.block for link in chain.links).writes
    found: dict[Buffer, bool] = {}
    for link in chain.links:
        for load in (load for load in link.stage.reads if load.buffer not in results):
            is_box = link.axis == "key" and _is_indexed_by(load, link.member.row[-1], link.member.column)
            is_aligned = is_box and has_aligned_pitches(load.buffer, link.stage.outside, VECTOR_BYTES)
            found[load.buffer] = found.get(load.buffer, True) and is_aligned
    return [buffer for buffer, is_boxed in found.items() if is_boxed]


def _is_indexed_by(load: Load, row: Expr, key: Expr | None) -> bool:
    if not (isinstance(row, Var) and isinstance(key, Var) and load.indices[-2:] == (row, key)):
        return False
    return len(loads(load)) == 1 and not any({row, key} & {*variables(i)} for i in load.indices[:-2])


def stage_arrays(sch: Schedule, rolled: Rolled, arrays: Collection[Buffer]) -> dict[BlockRef, LoopRef]:
    """Brings those that one elementwise block reads to shared memory at each step. Gives each copy's loop."""
    copies: list[BlockRef] = []
    for buffer in arrays:
        readers = [block for block in rolled.inside if buffer in footprint(sch.get(block)).reads]
        if len(readers) == 1 and _is_elementwise(sch, rolled, readers[0]):
            copies += sch.cache_loads(readers[0], rolled.step, "global", "shared", buffer)
    return dict.fromkeys(copies, rolled.step)


def key_arrays(sch: Schedule, rolled: Rolled, registers: int) -> list[tuple[BlockRef, Buffer]]:
    """The arrays with an element for each key that fit in `registers`, and the block that reads each."""
    found = []
    for block in (block for block in rolled.inside if _is_elementwise(sch, rolled, block)):
        stmt = sch.get(block)
        row, key = stmt.iters[-2:]
        for buffer in (buffer for buffer in buffers_read(stmt) if buffer.scope == "global"):
            first, *others = {load for load in loads(stmt) if load.buffer is buffer}
            needed = (as_int(key.extent) or 0) // LANES_IN_A_ROW * max(2, buffer.dtype.bytes) // 4
            is_plain = not others and len(loads(first)) == 1
            if is_plain and {row.var, key.var} & {*variables(first)} == {key.var} and needed <= registers:
                found.append((block, buffer))
                registers -= needed
    return found


def prefetch(
    sch: Schedule, rolled: Rolled, arrays: list[tuple[BlockRef, Buffer]], tiles: list[BlockRef]
) -> None:
    """Loads `arrays` into registers while the scores are multiplied. The copies of `tiles` stay first in the step."""
    for block, buffer in arrays:
        (copy,) = sch.cache_loads(block, rolled.step, "global", "local", buffer)
        for tile in tiles:
            sch.move_before(tile, copy)


def _is_elementwise(sch: Schedule, rolled: Rolled, block: BlockRef) -> bool:
    return rolled.axes(block) == "ij" and all(it.kind == "spatial" for it in sch.get(block).iters)
