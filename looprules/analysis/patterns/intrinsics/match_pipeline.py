"""Software pipelining's legality: whether the copies at the top of a loop may run some iterations ahead."""

from __future__ import annotations

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.accesses import accesses_to
from looprules.analysis.memory.dependence import Independent, dependence_between
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.patterns.intrinsics.match_intrinsic import BULK_COPY, BULK_STORE
from looprules.tir.annotations import PERSISTENT, STAGES, TENSORIZE
from looprules.tir.build import as_int
from looprules.tir.nodes import TRUE, Block, Body, Buffer, Expr, If, Loop, Stmt
from looprules.tir.visit import loads, statements


def why_not_pipelined(loop: Loop, launch: Body) -> str | None:
    """None if `loop` first fills shared tiles from memory that `launch` leaves alone, and then uses them."""
    stages, is_persistent = loop.annotations.get(STAGES), PERSISTENT in loop.annotations
    if not (loop.kind == "serial" or is_persistent) or type(stages) is not int or stages < 2:
        return "It must be a serial or a persistent loop, and have 2 stages or more."
    guard, body = guarded_steps(loop)
    if loads(guard) or (guard != TRUE and is_persistent):
        return "Only a condition on a serial loop's iterations, without loads, can skip some."
    if not all(isinstance(stmt, Loop | Block) for stmt in body):
        return "Its body must be loops and blocks."
    count = _filling(body)
    if not 0 < count < len(body):
        return "It must first fill tiles in shared memory, and then use them."
    is_nested = any(isinstance(s, Loop) and STAGES in s.annotations for s in statements(body))
    if (is_nested or is_persistent) and not all(map(is_bulk_copy, body[:count])):
        return "Only a pipeline of bulk copies can hold another, or be persistent."
    ahead = footprint(Loop(loop.var, loop.extent, body[:count]))
    behind = footprint(Loop(loop.var, loop.extent, body[count:]))
    written = joint_footprint(launch).writes
    for buffer in sorted(ahead.reads | ahead.writes | behind.reads | behind.writes, key=lambda b: b.name):
        if buffer in ahead.writes:
            if buffer.scope == "shared":
                passed_on = buffer not in ahead.reads | behind.writes
            else:
                passed_on = not behind.touches(buffer)
            if buffer.scope == "global" or not passed_on or not is_fresh(buffer, loop, launch):
                return f"Each iteration must have a tile of `{buffer.name}` of its own, and pass it on once."
        elif buffer in written and (
            buffer in ahead.reads or (buffer.scope == "global" and not is_persistent)
        ):
            return f"`{buffer.name}` changes while the pipeline runs."
    return None


def why_not_stored_late(loop: Loop, launch: Body, facts: Facts) -> str | None:
    """None if the stores of `loop` may land at any time before the end of `launch`."""
    for buffer in footprint(loop).writes:
        uses = [access for stmt in launch for access in accesses_to(buffer, stmt)]
        if len(uses) > 1 or not isinstance(
            dependence_between(uses, uses, list(uses[0].ranges), facts), Independent
        ):
            return f"The launch must store each element of `{buffer.name}` at most once, and not read it."
    return None


def is_bulk_store(stmt: Stmt) -> bool:
    return isinstance(stmt, Loop) and stmt.annotations.get(TENSORIZE) == BULK_STORE


def guarded_steps(loop: Loop) -> tuple[Expr, Body]:
    """When an iteration of `loop` is not skipped, and what it then does."""
    match loop.body:
        case (If(otherwise=()) as branch,):
            return branch.condition, branch.then
    return TRUE, loop.body


def is_bulk_copy(stmt: Stmt) -> bool:
    return isinstance(stmt, Loop) and stmt.annotations.get(TENSORIZE) == BULK_COPY


def _filling(body: Body) -> int:
    """How many statements it takes to fill the tiles: those that are written before any tile is read."""
    count = 0
    for n, touched in enumerate(map(footprint, body)):
        if any(buffer.scope == "shared" for buffer in touched.reads):
            break
        count = n + 1 if any(buffer.scope == "shared" for buffer in touched.writes) else count
    return count


def is_fresh(buffer: Buffer, loop: Loop, launch: Body) -> bool:
    """Whether one dimension of `buffer` is always indexed by `loop`."""
    every = [access.indices for stmt in launch for access in accesses_to(buffer, stmt)]
    owned = (all(indices[n] is loop.var for indices in every) for n in range(len(buffer.shape)))
    return as_int(loop.extent) == 1 or any(owned)
