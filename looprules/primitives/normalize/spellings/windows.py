"""Turns a loop over a window of keys, as in `range(max(0, i - 128), i + 1)`, into one over all keys under a mask.

Loops count from 0, so such a loop subscripts its keys with `j + start`. Neighbouring rows then share no tile of keys,
and their dot products are no matrix product.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.primitives.normalize.spellings.uneven import with_bounds_written_out
from looprules.primitives.support.speculation import certain_subscripts
from looprules.tir.build import all_of, binary, cast
from looprules.tir.nodes import Binary, Body, Buffer, Expr, If, Loop, PrimFunc, Stmt, Var
from looprules.tir.visit import (
    blocks,
    buffers_read,
    declared_variables,
    loads,
    map_bodies,
    map_exprs,
    statements,
    stores,
    subexprs,
    swap,
    variables,
)


def mask_windows(func: PrimFunc, facts: Facts) -> PrimFunc:
    """Only where a window's dot products go to temporaries, for later loops to reduce. Steps keep their order."""
    if not any(_key(stmt) is not None for stmt in statements(func.body) if isinstance(stmt, Loop)):
        return func
    body, written = with_bounds_written_out(func.body), joint_footprint(func.body).writes
    found = [each for nest in body for each in _windows(nest, set(), facts, written)]
    scoring = [(loop, key) for loop, key, rows in found if _takes_dot_products(loop, key, rows)]
    if not scoring or any(footprint(loop).writes & {*func.params} for loop, _ in scoring):
        return func
    keys = {loop.var: key for loop, key, _ in found}
    lengths = {loop.var: _length(loop.body, key, facts) for loop, key, _ in found}

    def masked(stmt: Stmt) -> Stmt:
        stmt = map_bodies(stmt, lambda inner: tuple(map(masked, inner)))
        if not isinstance(stmt, Loop) or stmt.var not in keys:
            return stmt
        key, length = keys[stmt.var], lengths[stmt.var]
        assert length is not None
        var, extent = Var(stmt.var.name, key.dtype), stmt.extent
        is_difference = isinstance(extent, Binary) and extent.op == "-" and extent.b == key.b
        stop = extent.a if isinstance(extent, Binary) and is_difference else binary("+", key.b, extent)
        inside = map_exprs(stmt.body, lambda expr: swap(expr, {key: var}))
        mask = all_of([binary("<=", key.b, var), binary("<", var, stop)])
        return replace(stmt, var=var, extent=cast(var.dtype, length), body=(If(mask, inside),))

    return replace(func, body=tuple(map(masked, body)))


def _key(loop: Loop) -> Binary | None:
    """`j + start`, if the loop uses its variable in no other way, and `start` is no constant."""
    sums = (e for e in subexprs(loop.body) if isinstance(e, Binary) and e.op == "+" and e.a is loop.var)
    key = next(sums, None) if loop.kind == "serial" else None
    if key is None or not variables(key.b):
        return None
    rest = map_exprs(loop.body, lambda expr: swap(expr, {key: key.b}))
    # A row's own scratch, as in `S[j - start]`, would not become a row of the product.
    kept = (i for store in stores(loop) for i in store.indices if loop.var in variables(i))
    return key if loop.var not in variables(rest) and all(i == key for i in kept) else None


def _windows(
    stmt: Stmt, rows: set[Var], facts: Facts, written: frozenset[Buffer]
) -> Iterator[tuple[Loop, Binary, set[Var]]]:
    """Each loop that can be masked, with its key and the variables of the loops around, of which none is ragged."""
    if not isinstance(stmt, Loop) or stmt.thread:
        return
    key = _key(stmt)
    if key is not None and rows & {*variables(key.b)}:
        steady = written.isdisjoint(buffers_read(binary("+", key.b, stmt.extent)))
        is_outer = {*variables(key.b)}.isdisjoint(declared_variables((stmt,)))
        has_init = any(block.init for block in blocks(stmt))
        if steady and is_outer and not has_init and _length(stmt.body, key, facts) is not None:
            yield stmt, key, rows
    elif not loads(stmt.extent):
        for inner in stmt.body:
            yield from _windows(inner, rows | {stmt.var}, facts, written)


def _length(body: Body, key: Expr, facts: Facts) -> Expr | None:
    """The extent of an axis that each step that does anything subscripts with `key`, which must stay inside it."""
    if len(body) == 1 and isinstance(body[0], If) and not body[0].otherwise:
        return _length(body[0].then, key, facts)
    axes = certain_subscripts(body, facts)
    return next(
        (extent for subscript, extent, _ in axes if subscript == key and facts.prove(extent >= 0)), None
    )


def _takes_dot_products(loop: Loop, key: Binary, rows: set[Var]) -> bool:
    """Whether a step sums products of a row's own elements and of its key's, which other rows read too."""
    placing = {var for element in loads(key.b) for var in variables(element)}
    for inner in (stmt for stmt in statements(loop.body) if isinstance(stmt, Loop)):
        for store in (store for store in stores(inner) if inner.var not in variables(store.target)):
            for part in (e for e in subexprs(store.value) if isinstance(e, Binary) and e.op == "*"):
                moving = [e for e in loads(part) if inner.var in variables(e)]
                theirs = [e for e in moving if key in e.indices]
                shared = {var for e in theirs for i in e.indices if i != key for var in variables(i)}
                # A loaded start of one row's own, as in a packed batch, shares no keys.
                if theirs and len(theirs) < len(moving) and placing & rows <= shared:
                    return True
    return False
