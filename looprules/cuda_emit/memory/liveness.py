"""Liveness: how long the elements of a local or shared buffer must be kept."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.cuda_emit.threads.accesses import LoweredAccess
from looprules.tir.build import conjuncts, eq, within_shape
from looprules.tir.nodes import BLOCK_AXES, Loop, Var, While
from looprules.tir.visit import statements, substitute


def is_written_once(accesses: list[LoweredAccess], facts: Facts) -> bool:
    """Whether the buffer has one store, whose iterations would all hit different elements even with no guard."""
    writes = [access for access in accesses if access.writes]
    if len(writes) != 1 or any(isinstance(stmt, While) for stmt in writes[0].path):
        return False
    unguarded = replace(writes[0], path=tuple(writes[0].loops))
    known = unguarded.inverse(unguarded.loops, facts).values
    private = unguarded.element.buffer.scope == "local"
    needed = (
        loop for loop in unguarded.loops if not loop.thread or (loop.thread in BLOCK_AXES and not private)
    )
    return all(loop.var in known for loop in needed)


def fresh_loops(accesses: list[LoweredAccess], sharers: set[Var], facts: Facts) -> set[Var]:
    """The serial loops around all `accesses` that hand no element from one iteration to another.

    `sharers` are the thread axes whose threads see one copy of the buffer.
    """
    first = accesses[0]
    common = []
    for depth, loop in enumerate(first.loops):
        if not all(len(access.loops) > depth and access.loops[depth] is loop for access in accesses):
            break
        common.append(loop)
    serial = [loop for loop in common if not loop.thread]
    if not serial or any(isinstance(stmt, While) for stmt in first.path):
        return set()

    inverse = first.inverse(first.loops, facts)
    count = 0
    while count < len(serial):
        if all(access.stays_in_own(serial[count].var, inverse) for access in accesses):
            count += 1
            continue
        deeper = (i for i in range(count, len(serial)) if _refilled(accesses, serial[i], sharers, facts))
        if (refilled := next(deeper, None)) is None:
            break
        count = refilled + 1
    return {loop.var for loop in serial[:count]}


def _refilled(accesses: list[LoweredAccess], loop: Loop, sharers: set[Var], facts: Facts) -> bool:
    """Whether each iteration of `loop` begins by storing every element that it goes on to read."""
    fill = accesses[0]
    depth = next(i for i, stmt in enumerate(fill.path) if stmt is loop)
    filling = {id(stmt) for stmt in statements((*fill.path, fill.stmt)[depth + 1])}
    reads = [access for access in accesses if not access.writes]
    if not fill.writes or any(id(read.stmt) in filling for read in reads):
        return False

    inner = [stmt for stmt in fill.path[depth + 1 :] if isinstance(stmt, Loop)]
    inner = [stmt for stmt in inner if not stmt.thread or stmt.var in sharers]
    for outer in fill.path[: depth + 1]:
        facts = facts.inside(outer) if isinstance(outer, Loop) else facts
    inverse = fill.inverse(inner, facts)
    if any(stmt.var not in inverse.values for stmt in inner):
        return False
    for read in reads:
        when, indices = inverse.at(read.element.indices), read.element.indices
        needs = [substitute(part, when) for part in conjuncts(fill.guard)]
        needs += [bound for stmt in inner for bound in (when[stmt.var] >= 0, when[stmt.var] < stmt.extent)]
        needs += [eq(substitute(a, when), b) for a, b in zip(fill.element.indices, indices, strict=True)]
        known = read.facts.assuming(within_shape(read.element))
        if not all(map(known.prove, needs)):
            return False
    return True
