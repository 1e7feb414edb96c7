"""Waits for the copies of loops annotated "async_copy", which `vectorize` makes asynchronous."""

from __future__ import annotations

from dataclasses import replace

from looprules.cuda_emit.kernel_ir import KernelIR, effect
from looprules.tir.annotations import ASYNC_VECTORS
from looprules.tir.nodes import Body, Loop, Stmt
from looprules.tir.visit import map_bodies, rewrite_stmts


def await_copies(kernel: KernelIR) -> KernelIR:
    """Marks the vectorized loops inside an annotated one, and waits after each run of annotated loops."""

    def mark(stmt: Stmt) -> Body:
        if not isinstance(stmt, Loop):
            return (stmt,)
        annotations = stmt.annotations.without(ASYNC_VECTORS)
        if stmt.kind == "vectorized" and kernel.target.has_async_copy:
            annotations = annotations.set(ASYNC_VECTORS, 1)
        return (replace(stmt, annotations=annotations),)

    def wait(body: Body) -> Body:
        result: Body = ()
        for stmt, following in zip(body, (*body[1:], None), strict=False):
            if not _is_async(stmt):
                result += (map_bodies(stmt, wait),)
                continue
            result += rewrite_stmts((stmt,), mark)
            if kernel.target.has_async_copy and not _is_async(following):
                result += (effect("lr_commit_copies"), effect("lr_wait_copies<0>"))
        return result

    return replace(kernel, body=wait(kernel.body))


def _is_async(stmt: Stmt | None) -> bool:
    return isinstance(stmt, Loop) and bool(stmt.annotations.get(ASYNC_VECTORS))
