"""Lets a cluster's blocks exchange results by `st.async`, and wait for the bytes at an mbarrier.

A cluster's barrier also fences all of memory and empties the L1 cache, which an exchange has no need of.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import takewhile

from looprules.cuda_emit.kernel_ir import KernelIR, effect, read_from, write_to
from looprules.cuda_emit.threads.accesses import buffers_changed
from looprules.cuda_emit.threads.barriers import CLUSTER_SYNC, PUSH_ASYNC
from looprules.cuda_emit.threads.cluster_sync import FENCE_BARRIERS, PEERS_READY, PUSH
from looprules.cuda_emit.threads.launch_axes import first_thread
from looprules.tir.annotations import STAGES, TENSORIZE
from looprules.tir.build import index, product
from looprules.tir.dtypes import DType
from looprules.tir.nodes import BLOCK_AXES, Alloc, Body, Buffer, Effect, If, Load, Loop, Stmt
from looprules.tir.visit import rewrite_stmts, statements

# `st.async` moves whole words.
WORD_BYTES = 4


def push_asynchronously(kernel: KernelIR) -> KernelIR:
    """Applies if all threads run each exchange exactly once, so that its bytes are known and its slots are fresh."""
    count = sum(stmt == PEERS_READY for stmt in statements(kernel.body))
    if not count:
        return kernel
    slots: dict[Load, set[Buffer]] = {}

    def convert(body: Body) -> Body:
        result: list[Stmt] = []
        rest = iter(body)
        for stmt in rest:
            if isinstance(stmt, Loop) and stmt.thread and stmt.extent == kernel.extent(stmt.thread):
                result.append(replace(stmt, body=convert(stmt.body)))
            elif stmt == PEERS_READY:
                send = tuple(takewhile(lambda each: each != CLUSTER_SYNC, rest))
                barrier = Load(Buffer("arrived", (index(1),), DType.UINT64, "shared"), (index(0),))
                # Only the first exchange waits for the peers to start.
                result += () if slots else (stmt,)
                result += rewrite_stmts(send, partial(_counted, barrier))
                result += (Alloc(barrier.buffer), effect("lr_mbarrier_wait", read_from(barrier), 0))
                slots[barrier] = buffers_changed(send)
            else:
                result.append(stmt)
        return tuple(result)

    body = convert(kernel.body)
    in_words = all(buffer.dtype.bytes >= WORD_BYTES for buffers in slots.values() for buffer in buffers)
    if len(slots) < count or not in_words or any(map(_deals_threads_anew, statements(body))):
        return kernel
    set_up: list[Stmt] = []
    for barrier, buffers in slots.items():
        size = sum((product(buffer.shape) * buffer.dtype.bytes for buffer in buffers), index(0))
        set_up.append(effect("lr_mbarrier_init", write_to(barrier), 1))
        set_up.append(effect("lr_mbarrier_expect", write_to(barrier), size))
    return replace(kernel, body=(If(first_thread(kernel, set(BLOCK_AXES)), (*set_up, FENCE_BARRIERS)), *body))


def _deals_threads_anew(stmt: Stmt) -> bool:
    """Pipelines and tensor-core instructions may, and they look for the cluster's barrier first."""
    return isinstance(stmt, Loop) and (STAGES in stmt.annotations or TENSORIZE in stmt.annotations)


def _counted(barrier: Load, stmt: Stmt) -> Body:
    if isinstance(stmt, Effect) and stmt.call.op == PUSH:
        return (effect(PUSH_ASYNC, *stmt.call.args, write_to(barrier)),)
    return (stmt,)
