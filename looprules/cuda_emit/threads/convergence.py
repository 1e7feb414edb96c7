"""Convergence check: refuses a barrier or a shuffle under control flow that diverges within a block."""

from __future__ import annotations

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.cuda_emit.threads.barriers import BARRIERS
from looprules.errors import EmitError
from looprules.tir.nodes import BLOCK_AXES, Body, Effect, Expr, If, Let, Loop, Var, While
from looprules.tir.visit import bodies, loads, subexprs, variables


def check_convergence(kernel: KernelIR) -> KernelIR:
    _check_uniform(
        kernel.body, kernel, {axis.var for name, axis in kernel.axes.items() if name in BLOCK_AXES}, None
    )
    return kernel


def _check_uniform(
    body: Body, kernel: KernelIR, varying: set[Var], branch: Let | Loop | If | While | None
) -> None:
    """`varying` differ between threads, and `branch` is a statement around `body` that they steer."""
    for stmt in body:
        meets = isinstance(stmt, Effect) and stmt in BARRIERS
        shuffles = not bodies(stmt) and any(getattr(e, "op", "") == "__shfl_xor_sync" for e in subexprs(stmt))
        if branch is not None and (meets or shuffles):
            cause = f"loop `{branch.var.name}`" if isinstance(branch, Loop) else f"`{_control(branch)}`"
            raise EmitError(
                f"the threads of `{kernel.name}` must meet under {cause}, which they may not all enter: "
                "move the condition into the blocks with T.where, and bind loops of equal extents"
            )
        if isinstance(stmt, Let | Loop | If | While):
            control = _control(stmt)
            differs = bool(varying & set(variables(control)))
            differs |= any(load.buffer.scope == "local" for load in loads(control))
            if isinstance(stmt, Loop) and stmt.thread:
                differs = stmt.extent != kernel.extent(stmt.thread)
            if isinstance(stmt, Let) and differs:
                varying = varying | {stmt.var}
            for inner in bodies(stmt):
                _check_uniform(inner, kernel, varying, stmt if differs else branch)


def _control(stmt: Let | Loop | If | While) -> Expr:
    return stmt.value if isinstance(stmt, Let) else stmt.extent if isinstance(stmt, Loop) else stmt.condition
