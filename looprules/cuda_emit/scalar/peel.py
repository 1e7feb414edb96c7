"""Loop peeling: the last iteration runs apart, so that the others lose the guards that only it needs."""

from __future__ import annotations

from dataclasses import replace

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.tir.annotations import PEEL_LAST
from looprules.tir.nodes import Body, If, Loop, Stmt
from looprules.tir.visit import loads, rewrite_stmts, substitute_body


def peel_last_iterations(kernel: KernelIR) -> KernelIR:
    return replace(kernel, body=rewrite_stmts(kernel.body, _peel))


def _peel(stmt: Stmt) -> Body:
    if not (isinstance(stmt, Loop) and PEEL_LAST in stmt.annotations and stmt.kind == "serial") or loads(
        stmt.extent
    ):
        return (stmt,)
    last = stmt.extent - 1
    return replace(stmt, extent=last), If(last >= 0, substitute_body(stmt.body, {stmt.var: last}))
