"""Loop fission of a nest whose iterations depend on one another, such as one that both stores and sums."""

from __future__ import annotations

from collections.abc import Sequence

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.dependence import Independent, reversed_dependence
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.patterns.stage import Stage
from looprules.primitives.normalize.iterators import with_block
from looprules.primitives.normalize.recognise import is_scatter, stage_of
from looprules.primitives.normalize.storage import expand_locals
from looprules.primitives.support.names import fresh_copy
from looprules.tir.build import eq, index, within_shape
from looprules.tir.nests import loop_chain, wrap
from looprules.tir.nodes import Alloc, Body, Buffer, If, Let, Loop, Stmt, Store, Var
from looprules.tir.visit import (
    blocks,
    buffers_read,
    buffers_written,
    declared_variables,
    loads,
    own_exprs,
    statements,
    substitute_body,
    variables,
)

# Each place where a body might be cut costs a dependence test of the whole.
MAX_STATEMENTS = 32


def cut_into_stages(nest: Stmt, temps: list[Buffer], facts: Facts) -> Body:
    """Leaves `nest` whole unless every part is a stage. Adds to `temps` the locals that pass between parts."""
    made: list[Buffer] = []
    if len(loop_chain(nest)[1]) < 2 or not (parts := _stages(nest, made, facts)):
        return (nest,)
    if not all(facts.prove(extent >= 0) for temp in made for extent in temp.shape):
        return (nest,)
    temps += made
    return parts


def _stages(nest: Stmt, made: list[Buffer], facts: Facts) -> Body | None:
    if stage := stage_of(whole := with_block(nest, set(), facts), facts):
        return (nest,) if _stays_in_bounds(stage) else None
    if is_scatter(whole, facts):
        return (nest,)
    if not _may_be_cut(nest):
        return None
    loops, body = loop_chain(nest)
    body = _reading_back(body)
    for position in range(1, len(body)):
        head, tail, passed = _cut(body, position, loops)
        if _may_go_first(head, tail, loops, facts) and _keeps_reductions(head, tail, passed):
            made += passed
            first = _stages(fresh_copy(wrap(loops, head))[0], made, facts) if head else ()
            rest = None if first is None else _stages(wrap(loops, tail)[0], made, facts)
            return None if first is None or rest is None else first + rest
    return None


def _stays_in_bounds(stage: Stage) -> bool:
    """Whether its targets exist even where it has no terms, since a rule may still cache and store them."""
    if stage.block.init or all(stage.outside.prove(extent >= 1) for extent in stage.reduce.values()):
        return True
    return all(stage.outside.with_loops(stage.spatial).prove(within_shape(e)) for e in stage.writes)


def _may_be_cut(nest: Stmt) -> bool:
    loops, body = loop_chain(nest)
    own = set(declared_variables((nest,)))
    extents = (n for stmt in statements(nest) if isinstance(stmt, Loop | Alloc) for n in own_exprs(stmt))
    if not loops or len(body) > MAX_STATEMENTS or any(loads(n) or own & set(variables(n)) for n in extents):
        return False
    # A buffer in straight-line code is one that was not safe to write out, which inlining would do.
    return any(isinstance(stmt, Loop) for stmt in body) or not any(isinstance(stmt, Alloc) for stmt in body)


def _reading_back(body: Body) -> Body:
    """After `Y[k] = x`, has the local `x` read from `Y[k]`, so that it needs no buffer of its own."""
    loaded = {stmt.var for stmt in body if isinstance(stmt, Let) and loads(stmt.value)}
    for n in range(len(body)):
        match body[n]:
            case Store(buffer, indices, Var() as local) as store if local in loaded:
                rest = body[n + 1 :]
                is_plain = all(isinstance(stmt, Store | Let | If) for stmt in statements(rest))
                if is_plain and buffer not in buffers_written(rest) and not any(map(loads, indices)):
                    body = body[: n + 1] + substitute_body(rest, {local: store.target})
    return body


def _cut(body: Body, position: int, loops: Sequence[Loop]) -> tuple[Body, Body, list[Buffer]]:
    """The statements before and from `position`, and the buffers for the locals that both use."""
    tail = body[position:]
    used, touched = set(variables(tail)), joint_footprint(tail)
    passing = [
        n + 1
        for n, stmt in enumerate(body[:position])
        if (isinstance(stmt, Let) and stmt.var in used)
        or (isinstance(stmt, Alloc) and touched.touches(stmt.buffer))
    ]
    # A local that is written out brings those that it uses into the tail, so all before it are expanded too.
    body, made = expand_locals(body, tuple(loops), len(body) - max(passing, default=0))
    return body[: -len(tail)], body[-len(tail) :], made


def _may_go_first(head: Body, tail: Body, loops: Sequence[Loop], facts: Facts) -> bool:
    """Running all of `head` first is moving outermost a loop that chooses between the two."""
    part, order = Var("part"), [loop.var for loop in loops]
    (nest,) = wrap(loops, (Loop(part, index(2), (If(eq(part, 0), head, tail),)),))
    unshared = footprint(nest).writes.difference(joint_footprint(head).clashes(joint_footprint(tail)))
    verdict = reversed_dependence(nest, [*order, part], [part, *order], facts, ignore=unshared)
    return isinstance(verdict, Independent)


def _keeps_reductions(head: Body, tail: Body, passed: list[Buffer]) -> bool:
    """Whether the blocks that reduce over the loops being cut keep their meaning.

    An init runs even if those loops do not, and a 16-bit sum rounds at each step if they do more with it.
    """
    inner = {stmt.var for stmt in statements(head + tail) if isinstance(stmt, Loop)}
    shared = joint_footprint(head).clashes(joint_footprint(tail))
    halves = {buffer for buffer in shared if buffer.dtype.is_half}
    return not any(
        halves & footprint(block).writes or set(passed) & set(buffers_read(block.init))
        for block in blocks(head + tail)
        if any(it.kind == "reduce" and not inner.issuperset(variables(it.value)) for it in block.iters)
    )
