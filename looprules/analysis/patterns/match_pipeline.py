"""Software pipelining's legality: whether the copies at the top of a loop may run some iterations ahead."""

from __future__ import annotations

from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.read_write_sets import footprint
from looprules.tir.annotations import STAGES
from looprules.tir.build import as_int
from looprules.tir.nodes import Block, Body, Buffer, Loop
from looprules.tir.visit import statements


def why_not_pipelined(loop: Loop, launch: Body) -> str | None:
    """None if `loop` fills shared tiles from memory that `launch` leaves alone, then sums in registers."""
    stages = loop.annotations.get(STAGES)
    if loop.kind != "serial" or type(stages) is not int or stages < 2:
        return "It must be a serial loop, and have 2 stages or more."
    if not all(isinstance(stmt, Loop | Block) for stmt in loop.body):
        return "Its body must be loops and blocks."
    if any(isinstance(inner, Loop) and STAGES in inner.annotations for inner in statements(loop.body)):
        return "Pipelines do not nest."
    fills = [
        n for n, stmt in enumerate(loop.body) if any(b.scope == "shared" for b in footprint(stmt).writes)
    ]
    if not fills or fills[-1] == len(loop.body) - 1:
        return "It must first fill tiles in shared memory, and then use them."
    ahead = footprint(Loop(loop.var, loop.extent, loop.body[: fills[-1] + 1]))
    behind = footprint(Loop(loop.var, loop.extent, loop.body[fills[-1] + 1 :]))
    written = {buffer for stmt in launch for buffer in footprint(stmt).writes}
    for buffer in sorted(ahead.reads | ahead.writes | behind.reads | behind.writes, key=lambda b: b.name):
        if buffer in ahead.writes:
            passed_on = buffer not in ahead.reads if buffer.scope == "shared" else not behind.touches(buffer)
            if buffer.scope == "global" or not passed_on or not _is_fresh(buffer, loop, launch):
                return f"Each iteration must have a tile of `{buffer.name}` of its own, and pass it on once."
        elif buffer in written and (buffer.scope != "local" or buffer in ahead.reads):
            return f"`{buffer.name}` changes while the pipeline runs."
    return None


def _is_fresh(buffer: Buffer, loop: Loop, launch: Body) -> bool:
    """Whether one dimension of `buffer` is always indexed by `loop`."""
    every = [access.indices for stmt in launch for access in accesses(stmt) if access.buffer is buffer]
    owned = (all(indices[n] is loop.var for indices in every) for n in range(len(buffer.shape)))
    return as_int(loop.extent) == 1 or any(owned)
