"""A recurrence whose steps have loops of their own, as a state-space model's do: a thread for each row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import takewhile

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.dependence import Independent, dependence_between
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.checks import why_not_cache_read, why_not_reindex_cache_read
from looprules.primitives.handles import LoopRef
from looprules.primitives.normalize.recurrences import MAX_STATE
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.loop_helpers import split, unroll
from looprules.rules.engine.rule import Claim
from looprules.rules.rows.plan import RowPlan
from looprules.rules.scan.planner import block_size
from looprules.target import Target
from looprules.tir.annotations import UNROLL_FACTOR
from looprules.tir.build import as_int, index, product
from looprules.tir.nests import loop_chain
from looprules.tir.nodes import Block, Buffer, Expr, Loop, PrimFunc, Stmt, Var
from looprules.tir.visit import (
    blocks,
    buffers_read,
    declared_variables,
    loads,
    statements,
    stores,
    substitute,
    variables,
)

# A thread loads for this many steps at once, since few others hide its latency.
STEPS = 8


def schedule_serial(sch: Schedule, starts: Sequence[Stmt], nest: Stmt, target: Target) -> Claim | None:
    """Takes `nest` if the stages in `starts` do nothing but set its state, which is then kept in registers.

    The stages just after it that store the last state come along.
    """
    func, facts = sch.func, function_facts(sch.func)
    state, (loops, body) = joint_footprint(starts).writes, loop_chain(nest)
    later = func.body[func.body.index(nest) + 1 :]
    ends = list(takewhile(lambda each: _only_copies(each, state, facts), later))
    if not state or not all(_is_private(buffer, nest, [*starts, *ends], func) for buffer in state):
        return None
    if len(body) != 1 or not isinstance(body[0], Block) or any(loop.thread for loop in loops):
        return None
    rows = _rows(nest, state)
    owners = [_rows(each, state)[: len(rows)] for each in (*starts, nest, *ends)]
    shapes = {tuple(loop.extent for loop in each) for each in owners}
    steps = [loop for loop in loops if all(loop is not row for row in rows)]
    if not rows or len(steps) != 1 or len(shapes) > 1 or any(as_int(row.extent) is None for row in rows[1:]):
        return None
    if not facts.prove(sum((product(b.shape[len(rows) :]) for b in state), index(0)) <= MAX_STATE):
        return None
    found = accesses(nest)
    if any(loads(loop.extent) or {x.var for x in loops} & set(variables(loop.extent)) for loop in loops):
        return None
    if not isinstance(dependence_between(found, found, [row.var for row in rows], facts), Independent):
        return None

    threads = block_size(facts.bounds(product(row.extent for row in rows))[1], target)
    tiles, teams = [], []
    for each, own in zip((*starts, nest, *ends), owners, strict=True):
        first = [LoopRef(loop.var) for loop in own]
        rest = [LoopRef(loop.var) for loop in loop_chain(each)[0] if LoopRef(loop.var) not in first]
        sch.reorder(*first, *rest)
        tile, team = split(sch, sch.fuse(*first), tile=None, team=threads)
        tiles.append(tile)
        teams.append(team)
        for loop in statements(each):
            is_inner = all(loop is not other for other in (*own, *steps))
            if is_inner and isinstance(loop, Loop) and 0 < (as_int(loop.extent) or 0) <= MAX_STATE:
                sch.unroll(LoopRef(loop.var))
    tile, team = sch.merge(*tiles), sch.merge(*teams)
    for start in starts:
        for buffer in sorted(footprint(start).writes, key=lambda buffer: buffer.name):
            sch.set_scope(blocks(start)[0].name, buffer.name, "local")
    chunk = None if facts.prove(steps[0].extent <= STEPS) else _prefetch(sch, body[0].name, steps[0].var)
    sch.bind(tile, "blockIdx.x")
    sch.bind(team, "threadIdx.x")
    if chunk and facts.divides(threads, rows[-1].extent):
        _share_inputs(sch, body[0], chunk, rows[-1].var, steps[0].var, threads)
    names = tuple(block.name for block in blocks((*starts, nest, *ends)))
    return Claim(
        names,
        RowPlan(rows=threads, hold="stream"),
        ("gives each row to one thread, with its state in registers",),
    )


def _prefetch(sch: Schedule, name: str, time: Var) -> LoopRef:
    """Runs the steps a chunk at a time, with each element that a step loads once already in a register."""
    block = sch.get(name)
    moving = {it.var for it in block.iters if it.value is time}
    inner = set(declared_variables(block.body))
    chunks, steps = ([loop] for loop in split(sch, LoopRef(time), chunk=None, step=STEPS))
    for load in dict.fromkeys(loads(block.body)):
        used = set(variables(load))
        is_stream = moving <= used and inner.isdisjoint(used) and len(loads(load)) == 1
        is_input = load.buffer.scope == "global" and load.buffer not in footprint(block).writes
        if is_stream and is_input and why_not_reindex_cache_read(sch, name, load, "local") is None:
            *_, chunk, step = sch.get_loops(sch.reindex_cache_read(name, load, "local"))
            chunks.append(chunk)
            steps.append(step)
    chunk = sch.merge(*chunks) if len(chunks) > 1 else chunks[0]
    sch.annotate(chunk, UNROLL_FACTOR, 1)
    unroll(sch, *steps)
    return chunk


def _share_inputs(sch: Schedule, written: Block, chunk: LoopRef, row: Var, time: Var, threads: int) -> None:
    """The threads fetch together, to shared memory, what all their rows read in a chunk."""
    iterators = {it.value: it.var for it in written.iters}
    inner: dict[Expr, int | None] = {
        s.var: as_int(s.extent) for s in statements(written) if isinstance(s, Loop)
    }
    for buffer in buffers_read(sch.get(written.name).body):
        load, *others = {load for load in loads(sch.get(written.name).body) if load.buffer is buffer}
        sizes = [1 if at in iterators.values() else inner.get(at) for at in load.indices]
        is_small = not others and None not in sizes and math.prod(filter(None, sizes)) <= MAX_STATE
        is_common = is_small and iterators[time] in load.indices and iterators[row] not in load.indices
        is_input = buffer.scope == "global" and buffer not in footprint(written).writes
        if is_common and is_input and why_not_cache_read(sch, written.name, buffer, "shared") is None:
            copy = sch.cache_read(written.name, buffer, "shared")
            sch.compute_at(copy, chunk)
            flat = sch.fuse(*sch.get_loops(copy)[3:])
            sch.bind(split(sch, flat, turn=None, thread=threads)[1], "threadIdx.x")


def _is_private(buffer: Buffer, nest: Stmt, users: Sequence[Stmt], func: PrimFunc) -> bool:
    """Whether `buffer` is a temporary that `nest` updates, and that only `users` need besides."""
    others = joint_footprint(each for each in func.body if all(each is not user for user in (nest, *users)))
    return buffer in func.temps and buffer in footprint(nest).writes and not others.touches(buffer)


def _only_copies(nest: Stmt, state: frozenset[Buffer], facts: Facts) -> bool:
    stage, touched = as_stage(nest, facts), footprint(nest)
    return isinstance(stage, Stage) and not stage.reduce and bool(touched.reads) and touched.reads <= state


def _rows(nest: Stmt, state: frozenset[Buffer]) -> list[Loop]:
    """The loops of `nest` that are the leading subscripts of every access to `state`."""
    loops = {loop.var: loop for loop in loop_chain(nest)[0]}
    bindings: dict[Var, Expr] = {it.var: it.value for block in blocks(nest) for it in block.iters}
    elements = [e for e in (*loads(nest), *(store.target for store in stores(nest))) if e.buffer in state]
    rows: list[Loop] = []
    for subscripts in zip(*(element.indices for element in elements), strict=False):
        first, *others = {substitute(subscript, bindings) for subscript in subscripts}
        if others or not isinstance(first, Var) or first not in loops:
            break
        rows.append(loops[first])
    return rows
