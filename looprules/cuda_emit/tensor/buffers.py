"""Gives buffers of lowered code new shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from looprules.analysis.facts import Facts
from looprules.cuda_emit.kernel import touches
from looprules.tir.build import index
from looprules.tir.nodes import Alloc, Body, Buffer, Expr, Load, Stmt
from looprules.tir.visit import map_accesses, rewrite_stmts


def move_buffers(
    body: Body, moved: Mapping[Buffer, Buffer], place: Callable[[Load], tuple[Expr, ...]]
) -> Body:
    """`body` with each element of an old buffer at its `place` in the new one."""

    def access(element: Load) -> Load:
        return Load(moved[element.buffer], place(element)) if element.buffer in moved else element

    def declare(stmt: Stmt) -> Body:
        return (Alloc(moved.get(stmt.buffer, stmt.buffer)) if isinstance(stmt, Alloc) else stmt,)

    return rewrite_stmts(map_accesses(body, access), declare) if moved else body


def replicas(buffers: Iterable[Buffer], count: int) -> dict[Buffer, Buffer]:
    """For each buffer, one that holds `count` of it."""
    return {buffer: replace(buffer, shape=(index(count), *buffer.shape)) for buffer in buffers}


def in_replica(body: Body, copies: Mapping[Buffer, Buffer], which: Expr) -> Body:
    return move_buffers(body, copies, lambda element: (which, *element.indices))


def shared_written(body: Body) -> list[Buffer]:
    written = (touch.element.buffer for touch in touches(body, Facts()) if touch.writes)
    return list(dict.fromkeys(buffer for buffer in written if buffer.scope == "shared"))
