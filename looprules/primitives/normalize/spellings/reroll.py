"""Loop rerolling: several stores to one buffer at loaded indices become one, in a loop of their own."""

from __future__ import annotations

from collections.abc import Sequence

from looprules.tir.build import eq, index, select
from looprules.tir.limits import MAX_LOCAL_SIZE
from looprules.tir.nests import guarded, loop_chain, wrap
from looprules.tir.nodes import TRUE, Body, Expr, If, Let, Load, Loop, Stmt, Store, Var
from looprules.tir.visit import buffers_read, buffers_written, loads, substitute_body, swap

# The corners of a cell in three dimensions.
MAX_STORES = 8


def rerolled(nest: Stmt) -> Body | None:
    """So the two ends of an edge, or the corners of an interpolation, are items of one scatter."""
    loops, body = loop_chain(nest)
    written, guards, parts = buffers_written(body), list[Expr](), list[Store]()
    while body and len(written) == 1:
        stmt, body = body[0], body[1:]
        match stmt:
            case Let(var, value) if written[0] not in buffers_read(value):
                if value.summary.size > MAX_LOCAL_SIZE:
                    return None
                body = substitute_body(body, {var: value})
            case Store():
                guards.append(TRUE)
                parts.append(stmt)
            case If(condition, (Store() as store,), ()):
                guards.append(condition)
                parts.append(store)
            case _:
                return None
    if not 1 < len(parts) <= MAX_STORES or not all(any(map(loads, store.indices)) for store in parts):
        return None
    part = Var("part")

    def chosen(values: Sequence[Expr], first: int = 0) -> Expr:
        is_same = len(set(values)) == 1
        return values[0] if is_same else select(eq(part, first), values[0], chosen(values[1:], first + 1))

    target = Load(written[0], tuple(map(chosen, zip(*(store.indices for store in parts), strict=True))))
    value = chosen([swap(store.value, {store.target: target}) for store in parts])
    store = Store(target.buffer, target.indices, value)
    return wrap([*loops, Loop(part, index(len(parts)), ())], guarded(chosen(guards), (store,)))
