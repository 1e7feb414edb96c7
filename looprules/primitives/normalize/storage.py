"""Scalar expansion and privatisation: whether a local lives in the function, in an iteration, or nowhere."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from itertools import takewhile

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.accesses import accesses_to
from looprules.analysis.memory.dependence import Independent, carried_dependence
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.patterns.stage import is_bound
from looprules.primitives.support.privatization import scratch
from looprules.primitives.support.sites import find_loop
from looprules.tir.build import index, product
from looprules.tir.limits import MAX_LOCAL_SIZE
from looprules.tir.nests import lone_block, loop_chain
from looprules.tir.nodes import Alloc, Body, Buffer, Expr, Let, Load, Loop, PrimFunc, Stmt, Store
from looprules.tir.visit import (
    buffers_written,
    declared_variables,
    loads,
    map_accesses,
    replace_buffers,
    rewrite_stmts,
    statements,
    stores,
    substitute,
    substitute_body,
    variables,
)

# Every resident thread is given its private buffers at once, so they must be small.
MAX_PRIVATE_ELEMENTS = 1024


def lift_declarations(func: PrimFunc) -> PrimFunc:
    body: list[Stmt] = []
    temps, rest = list(func.temps), func.body
    while rest:
        stmt, rest = rest[0], rest[1:]
        if isinstance(stmt, Alloc):
            temps.append(stmt.buffer)
        elif not isinstance(stmt, Let):
            body.append(stmt)
        elif {load.buffer for load in loads(stmt.value)} & set(buffers_written(rest)):
            temps.append(Buffer(stmt.var.name, (), stmt.var.dtype))
            body.append(Store(temps[-1], (), stmt.value))
            rest = substitute_body(rest, {stmt.var: Load(temps[-1], ())})
        else:
            rest = substitute_body(rest, {stmt.var: stmt.value})
    return replace(func, body=tuple(body), temps=tuple(temps))


def privatize_scratch(func: PrimFunc) -> PrimFunc:
    """Declares a temporary inside a nest's outer loops, if sharing it is all that ties their iterations."""
    for nest in func.body:
        loops, body = loop_chain(nest)
        touched = footprint(nest)
        if not loops or is_bound(nest) or len(touched.writes) < 2 or not touched.reads & touched.writes:
            continue
        site = find_loop(func, loops[-1].var)
        others = joint_footprint(other for other in func.body if other is not nest)
        own = [buffer for buffer in scratch(site, site.stmt.var) if not others.touches(buffer)]
        verdicts = (carried_dependence(site.stmt, site.facts, ignored) for ignored in ((), own))
        if own and [isinstance(verdict, Independent) for verdict in verdicts] == [False, True]:
            private = {buffer: replace(buffer, scope="local", strides=()) for buffer in own}
            body = (*map(Alloc, private.values()), *replace_buffers(body, private))
            func = site.replace(replace(site.stmt, body=body))
            func = replace(func, temps=tuple(temp for temp in func.temps if temp not in private))
    return func


def trimmed(nests: Body, own: Collection[Buffer], facts: Facts) -> dict[Buffer, Buffer]:
    """Those of the `own` temporaries of which only a corner is used, cut down to what their first writer spans."""
    smaller, unwritten = {}, {buffer for buffer in own if not buffer.strides}
    for nest in nests:
        first = footprint(nest).writes & unwritten
        unwritten -= first
        if not first:
            continue
        spans = _spans(nest)
        for store in (store for store in stores(nest) if store.buffer in first):
            shape = tuple(
                span if (span := spans.get(i, size)) != size and facts.prove(span < size) else size
                for i, size in zip(store.indices, store.buffer.shape, strict=True)
            )
            if shape != store.buffer.shape and _stays_within(nests, store.buffer, shape, facts):
                smaller[store.buffer] = replace(store.buffer, shape=shape)
    return smaller


def _spans(nest: Stmt) -> dict[Expr, Expr]:
    """The extents of the iterators of the block in `nest`, as far as the function's sizes alone decide them."""
    (_, block), inner = lone_block(nest), set(declared_variables((nest,)))
    iters = block.iters if block else ()
    return {
        it.var: it.extent for it in iters if not loads(it.extent) and inner.isdisjoint(variables(it.extent))
    }


def _stays_within(nests: Body, buffer: Buffer, shape: tuple[Expr, ...], facts: Facts) -> bool:
    return all(
        access.facts(facts).prove(i < new)
        for nest in nests
        if footprint(nest).touches(buffer)
        for access in accesses_to(buffer, nest)
        for i, new, old in zip(access.indices, shape, buffer.shape, strict=True)
        if new is not old
    )


def expand_locals(body: Body, loops: tuple[Loop, ...], spare: int = 0) -> tuple[Body, list[Buffer]]:
    """`body` with each of its own locals turned into a global buffer that has a place for every iteration.

    Those that its last `spare` statements declare stay.
    """
    here, shape = tuple(loop.var for loop in loops), tuple(loop.extent for loop in loops)
    done: list[Stmt] = []
    made: list[Buffer] = []
    while len(body) > spare:
        stmt, body = body[0], body[1:]
        if isinstance(stmt, Let) and stmt.value.summary.size <= MAX_LOCAL_SIZE and not loads(stmt.value):
            body = substitute_body(body, {stmt.var: stmt.value})
        elif isinstance(stmt, Let):
            made.append(Buffer(stmt.var.name, shape, stmt.var.dtype))
            done.append(Store(made[-1], here, stmt.value))
            body = substitute_body(body, {stmt.var: Load(made[-1], here)})
        elif isinstance(stmt, Alloc) and not any(
            loads(n) or set(here) & set(variables(n)) for n in stmt.buffer.shape
        ):
            made.append(Buffer(stmt.buffer.name, shape + stmt.buffer.shape, stmt.buffer.dtype))
            body = _with_leading_indices(body, stmt.buffer, made[-1], here)
        else:
            done.append(stmt)
    return (*done, *body), made


def _with_leading_indices(body: Body, old: Buffer, new: Buffer, leading: tuple[Expr, ...]) -> Body:
    return map_accesses(body, lambda e: Load(new, leading + e.indices) if e.buffer is old else e)


def lift_large_buffers(nest: Stmt, temps: list[Buffer], facts: Facts) -> Stmt:
    """Moves to global memory the buffers inside `nest` that would not fit a thread."""
    loops, _ = loop_chain(nest)
    inner = set(declared_variables((nest,)))
    loops = list(
        takewhile(lambda loop: not loads(loop.extent) and not inner & set(variables(loop.extent)), loops)
    )
    for alloc in [stmt for stmt in statements(nest) if isinstance(stmt, Alloc)]:
        buffer = alloc.buffer
        shape = tuple(largest(extent, loops, facts) for extent in buffer.shape)
        size = product(shape)
        fits = buffer.scope != "shared" and facts.prove(product(buffer.shape) <= MAX_PRIVATE_ELEMENTS)
        if not fits and not loads(size) and not inner & set(variables(size)):
            temps.append(Buffer(buffer.name, (*(loop.extent for loop in loops), *shape), buffer.dtype))
            moved = _with_leading_indices((nest,), buffer, temps[-1], tuple(loop.var for loop in loops))
            (nest,) = _without(moved, alloc)
    return nest


def _without(body: Body, gone: Stmt) -> Body:
    return rewrite_stmts(body, lambda stmt: () if stmt == gone else (stmt,))


def largest(extent: Expr, loops: list[Loop], facts: Facts) -> Expr:
    """`extent` in the first or the last iteration of `loops`, if it is proved to be no larger in any other."""
    inside = reduce(Facts.inside, loops, facts)
    for ends in ({loop.var: loop.extent - 1 for loop in loops}, {loop.var: index(0) for loop in loops}):
        if not loads(extent) and inside.prove(extent <= (largest := substitute(extent, ends))):
            return largest
    return extent
