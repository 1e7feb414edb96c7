"""Cluster synchronisation: a block waits for its peers before it writes their distributed shared memory."""

from __future__ import annotations

from dataclasses import replace

from looprules.cuda_emit.kernel_ir import KernelIR, effect
from looprules.cuda_emit.threads.barriers import CLUSTER_SYNC
from looprules.tir.nodes import Stmt
from looprules.tir.visit import rewrite_stmts, statements

# Marks where a block is about to write its peers' shared memory.
PEERS_READY = effect("peers_ready")
PUSH = "lr_push"
# The peers see the mbarriers that were set up before this, once the block has arrived.
FENCE_BARRIERS = effect("lr_fence_barriers")


def await_peers(kernel: KernelIR) -> KernelIR:
    """A block may write a peer's shared memory once the peer has started and has read what was there."""
    body: list[Stmt] = []
    met = maybe_met = False
    for stmt in kernel.body:
        if stmt != PEERS_READY:
            body += rewrite_stmts((stmt,), lambda inner: (CLUSTER_SYNC if inner == PEERS_READY else inner,))
            met |= stmt == CLUSTER_SYNC
            maybe_met |= CLUSTER_SYNC in statements(body[-1])
        elif not maybe_met:
            # Arriving at the very start lets this barrier's latency hide behind the loads.
            start = max(
                (n + 1 for n, each in enumerate(body) if FENCE_BARRIERS in statements(each)), default=0
            )
            body = [*body[:start], effect("lr_cluster_arrive"), *body[start:], effect("lr_cluster_wait")]
        elif not met:
            body.append(CLUSTER_SYNC)
    return replace(kernel, body=tuple(body))
