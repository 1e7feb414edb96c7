"""Convergence: every thread of a block must reach a barrier or a shuffle.

A barrier under an `if` that diverges moves out of it, by predication. Whatever else diverges is refused.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import groupby

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.cuda_emit.threads.barriers import BARRIERS
from looprules.errors import EmitError
from looprules.tir.build import all_of, negate, or_zero
from looprules.tir.dtypes import DType
from looprules.tir.nodes import BLOCK_AXES, TRUE, Alloc, Body, Effect, Expr, If, Let, Loop, Stmt, Var, While
from looprules.tir.visit import applications, bodies, loads, map_bodies, statements, variables


def converge(kernel: KernelIR) -> KernelIR:
    threads = {axis.var for name, axis in kernel.axes.items() if name in BLOCK_AXES}
    return replace(kernel, body=_converged(kernel.body, kernel, threads, None))


def _converged(
    body: Body, kernel: KernelIR, varying: set[Var], branch: Let | Loop | If | While | None
) -> Body:
    """`varying` differ between threads, and `branch` is a statement around `body` that they steer."""
    result: list[Stmt] = []
    for stmt in body:
        shuffles = branch and not bodies(stmt) and applications(stmt, ("__shfl_xor_sync",))
        if branch is not None and (_is_barrier(stmt) or shuffles):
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
            if isinstance(stmt, If) and differs and _can_open(stmt) and _has_barrier(stmt):
                result += _converged(_predicated(TRUE, (stmt,)), kernel, varying, branch)
                continue
            stmt = map_bodies(
                stmt, partial(_converged, kernel=kernel, varying=varying, branch=stmt if differs else branch)
            )
        result.append(stmt)
    return tuple(result)


def _predicated(condition: Expr, body: Body) -> Body:
    """`body` where `condition` holds, with its barriers and declarations for all threads."""
    result: list[Stmt] = []
    for is_for_all, run in groupby(body, lambda stmt: isinstance(stmt, Let | Alloc) or _has_barrier(stmt)):
        if not is_for_all:
            result.append(If(condition, tuple(run)))
            continue
        for stmt in run:
            if isinstance(stmt, If):
                # The code before a barrier may change what the condition reads.
                taken = Let(Var("taken", DType.BOOL), all_of([condition, stmt.condition]))
                result += (taken, *_predicated(taken.var, stmt.then))
                result += _predicated(all_of([condition, negate(taken.var)]), stmt.otherwise)
            elif isinstance(stmt, Let):
                result.append(Let(stmt.var, or_zero(condition, stmt.value)))
            else:
                result.append(map_bodies(stmt, partial(_predicated, condition)))
    return tuple(result)


def _can_open(branch: If) -> bool:
    """Whether the threads that `branch` leaves out can go round the loops that hold its barriers."""
    repeated = (stmt for stmt in statements(branch) if isinstance(stmt, Loop | While) and _has_barrier(stmt))
    return all(isinstance(stmt, Loop) and not loads(stmt.extent) for stmt in repeated)


def _is_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, Effect) and stmt in BARRIERS


def _has_barrier(stmt: Stmt) -> bool:
    return any(map(_is_barrier, statements(stmt)))


def _control(stmt: Let | Loop | If | While) -> Expr:
    return stmt.value if isinstance(stmt, Let) else stmt.extent if isinstance(stmt, Loop) else stmt.condition
