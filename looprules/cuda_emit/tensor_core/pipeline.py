"""Software pipelining: copies run ahead of the arithmetic, into a ring buffer of tiles. All threads do both."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.intrinsics.match_pipeline import guarded_steps
from looprules.cuda_emit.kernel_ir import KernelIR, effect
from looprules.cuda_emit.memory.async_copies import COPY_ASYNC
from looprules.cuda_emit.tensor_core.instructions import AWAIT_PRODUCTS
from looprules.cuda_emit.tensor_core.multibuffer import in_replica, replicas, shared_written
from looprules.cuda_emit.threads.accesses import touches
from looprules.cuda_emit.threads.barriers import BLOCK_SYNC, WARP_SYNC
from looprules.errors import EmitError
from looprules.tir.annotations import STAGES, UNROLL_FACTOR
from looprules.tir.attrs import Attrs
from looprules.tir.build import all_of, index
from looprules.tir.nodes import TRUE, Body, Buffer, Effect, Expr, If, Loop, Stmt, Var
from looprules.tir.visit import rewrite_stmts, statements, substitute, substitute_body

# Unrolling a pipeline only lengthens the code: its stages already overlap.
NOT_UNROLLED = Attrs({UNROLL_FACTOR: 1})


class PipelineBody:
    """The body of a pipelined loop in two parts: filling the tiles, and using them."""

    def __init__(self, loop: Loop) -> None:
        count, (self.guard, body) = loop.annotations[STAGES], _guarded(loop)
        loop = replace(loop, body=body)
        self.count = count if isinstance(count, int) else 2
        reading = next((n for n, stmt in enumerate(loop.body) if _shared_read((stmt,))), len(loop.body))
        cut = max((n + 1 for n in range(reading) if shared_written((loop.body[n],))), default=0)
        self.filling, using = _without_barriers(loop.body[:cut]), loop.body[cut:]
        self.rings = replicas(shared_written(self.filling), self.count)
        # Each iteration starts with a barrier, which is all that the rings need.
        if shared_written(using):
            using = _without_barriers(loop.body[cut:reading]) + loop.body[reading:]
        else:
            using = _without_barriers(using)
        self.using, self.finishing = (
            split_off_wait(using) if self.guard == TRUE else ((If(self.guard, using),), ())
        )
        self.shares_more = any(
            buffer not in self.rings for buffer in _shared_read(using) + shared_written(using)
        )


def _guarded(loop: Loop) -> tuple[Expr, Body]:
    """The condition that skips steps, and the rest. Barriers beside it give way to the pipeline's own."""
    guard, body = guarded_steps(
        replace(loop, body=tuple(s for s in loop.body if s not in (BLOCK_SYNC, WARP_SYNC)))
    )
    return guard, loop.body if guard == TRUE else body


def split_off_wait(body: Body) -> tuple[Body, Body]:
    """`body` up to the wait for products that it ends with, if any, and the rest. They can run on meanwhile."""
    last = max((n for n, stmt in enumerate(body) if stmt == AWAIT_PRODUCTS), default=len(body))
    if all(calls(stmt, "lr_pin") and isinstance(stmt, Effect) for stmt in body[last + 1 :]):
        return body[:last], body[last:]
    return body, ()


def _without_barriers(body: Body) -> Body:
    return rewrite_stmts(body, lambda stmt: () if stmt in (BLOCK_SYNC, WARP_SYNC) else (stmt,))


def _shared_read(body: Body) -> list[Buffer]:
    read = (touch.element.buffer for touch in touches(body, Facts()) if not touch.writes)
    return [buffer for buffer in read if buffer.scope == "shared"]


def is_pipelined(stmt: Stmt) -> bool:
    return isinstance(stmt, Loop) and STAGES in stmt.annotations


def calls(code: Stmt | Body, helper: str) -> bool:
    return any(isinstance(stmt, Effect) and stmt.call.op.startswith(helper) for stmt in statements(code))


def pipeline_loops(kernel: KernelIR) -> KernelIR:
    rings: dict[Buffer, Buffer] = {}

    def lower(stmt: Stmt) -> Body:
        if not (isinstance(stmt, Loop) and is_pipelined(stmt)):
            return (stmt,)
        stages = PipelineBody(stmt)
        if not stages.filling and calls(stmt, COPY_ASYNC):
            raise EmitError(
                f"loop `{stmt.var.name}` cannot be pipelined: its threads may skip different steps"
            )
        rings.update(stages.rings)
        # A loop that runs again would begin to refill tiles that slower threads still read.
        return _pipeline(stmt, stages) + (
            () if stmt in kernel.body and not stages.shares_more else (BLOCK_SYNC,)
        )

    body = rewrite_stmts(kernel.body, lower)
    return replace(kernel, body=in_replica(body, rings, index(0)))


def _pipeline(loop: Loop, stages: PipelineBody) -> Body:
    ahead, first = stages.count - 1, Var("ahead")

    def fill(body: Body, step: Expr) -> Body:
        body = in_replica(substitute_body(body, {loop.var: step}), stages.rings, step % stages.count)
        return (If(all_of([step < loop.extent, substitute(stages.guard, {loop.var: step})]), body),)

    # Loads to registers start before the arithmetic, and are stored after it, when they have arrived.
    loads = tuple(stmt for stmt in stages.filling if not shared_written((stmt,)))
    copies = tuple(stmt for stmt in stages.filling if calls(stmt, COPY_ASYNC))
    stores = tuple(stmt for stmt in stages.filling if stmt not in loads + copies)
    commit = (effect("lr_commit_copies"),) if copies else ()
    wait = (effect(f"lr_wait_copies<{ahead - 1}>"),) if copies else ()
    start = Loop(first, index(ahead), (*fill(stages.filling, first), *commit), "unroll")

    step = loop.var + ahead
    copying, using = (
        (*fill(copies, step), *commit),
        in_replica(stages.using, stages.rings, loop.var % stages.count),
    )
    middle = using + copying if stages.finishing else copying + using
    body = (*wait, BLOCK_SYNC, *fill(loads, step), *middle, *fill(stores, step), *stages.finishing)
    return (start, replace(loop, body=body, annotations=NOT_UNROLLED))
