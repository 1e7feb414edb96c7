"""One form for a mask: a loop whose extent varies, or an `if` around loops, becomes an `if` around each store."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.primitives.normalize.storage import largest
from looprules.tir.build import all_of, or_zero
from looprules.tir.nests import loop_chain, wrap
from looprules.tir.nodes import Alloc, Block, Body, Expr, If, Let, Load, Loop, Stmt, Store, Var
from looprules.tir.visit import (
    always_computed,
    blocks,
    buffers_read,
    declared_variables,
    divisors,
    loads,
    own_exprs,
    statements,
    substitute,
    variables,
)


def rectangular(nest: Stmt, facts: Facts) -> Stmt:
    """`nest` with outer loops such as `range(i + 1)` or `range(Length[b])` at their longest, and an `if` inside."""
    loops, body = loop_chain(nest)
    own, written = set(declared_variables((nest,))), footprint(nest).writes
    padded: list[Loop] = []
    tests: dict[Var, Expr] = {}
    for loop in loops:
        if _varies(loop.extent, own):
            bounds = (largest(loop.extent, padded, facts), *_dimensions(loop.body, loop.var, facts))
            bound = next((n for n in bounds if not _varies(n, own)), None)
            if (
                bound is None
                or not written.isdisjoint(buffers_read(loop.extent))
                or not facts.fits(bound, loop.var.dtype)
            ):
                return nest
            tests[loop.var] = loop.var < loop.extent
            loop = replace(loop, extent=bound)
        padded.append(loop)
    if not tests:
        return nest
    if not blocks(body):
        return wrap(padded, (If(all_of(tests.values()), body),))[0]

    # An init runs even if its reduction is empty, so the test goes inside the block.
    block, extents = body[0], {loop.var: loop.extent for loop in padded}
    if len(body) > 1 or not isinstance(block, Block) or not all(it.value in extents for it in block.iters):
        return nest
    named = {it.value: it.var for it in block.iters if isinstance(it.value, Var)}
    if len(named) < len(loops):
        return nest
    spatial = all_of(
        tests[it.value]
        for it in block.iters
        if it.value in tests and it.kind != "reduce" and isinstance(it.value, Var)
    )
    block = replace(
        block,
        iters=tuple(
            replace(it, extent=extents[it.value]) if isinstance(it.value, Var) else it for it in block.iters
        ),
        init=(If(substitute(spatial, named), block.init),)
        if block.init and variables(spatial)
        else block.init,
        body=(If(substitute(all_of(tests.values()), named), block.body),),
    )
    return wrap(padded, (block,))[0]


def _varies(extent: Expr, own: set[Var]) -> bool:
    return bool(loads(extent)) or not own.isdisjoint(variables(extent))


def _dimensions(body: Body, var: Var, facts: Facts) -> Iterator[Expr]:
    """The extents of the dimensions that `var` indexes whenever `body` runs. It cannot pass one of them."""
    for stmt in body:
        if isinstance(stmt, Loop) and facts.prove(stmt.extent > 0):
            yield from _dimensions(stmt.body, var, facts)
        elif isinstance(stmt, Block) and not variables(stmt.predicate):
            for it in (it for it in stmt.iters if it.value is var):
                yield from _dimensions(stmt.body, it.var, facts)
        elif isinstance(stmt, Store | Let):
            parts = (*always_computed(stmt.value), *([stmt.target] if isinstance(stmt, Store) else []))
            for element in (part for part in parts if isinstance(part, Load)):
                yield from (n for i, n in zip(element.indices, element.buffer.shape, strict=True) if i is var)


def with_masks_sunk(nest: Stmt) -> Stmt:
    """`nest` with the `if` that holds its whole body around each statement, so that loop fission can part them."""
    loops, body = loop_chain(nest)
    match body:
        case (If(condition, then, ()),) if loops and not blocks(then):
            sizes = (
                n for stmt in statements(then) if isinstance(stmt, Loop | Alloc) for n in own_exprs(stmt)
            )
            is_steady = joint_footprint(then).writes.isdisjoint(buffers_read(condition))
            if is_steady and not any(loads(n) or divisors(n) for n in sizes):
                return wrap(loops, _sunk(condition, then))[0]
    return nest


def _sunk(condition: Expr, body: Body) -> Body:
    done: list[Stmt] = []
    for stmt in body:
        match stmt:
            case Alloc():
                done.append(stmt)
            case Let(var, value):
                done.append(Let(var, or_zero(condition, value)) if loads(value) or divisors(value) else stmt)
            case Loop():
                done.append(replace(stmt, body=_sunk(condition, stmt.body)))
            case If(inner, then, ()) if len(body) == 1 and joint_footprint(then).writes.isdisjoint(
                buffers_read(inner)
            ):
                done += _sunk(all_of([condition, inner]), then)
            case _:
                done.append(If(condition, (stmt,)))
    return tuple(done)
