"""Persistent kernels: a fixed number of thread blocks share out the iterations of a loop on blockIdx.x."""

from __future__ import annotations

from dataclasses import replace

from looprules.cuda_emit.kernel_ir import Axis, KernelIR
from looprules.cuda_emit.threads.barriers import BLOCK_SYNC, CLUSTER_SYNC, WARP_SYNC
from looprules.cuda_emit.threads.cluster_sync import PEERS_READY
from looprules.errors import EmitError
from looprules.tir.annotations import MIRRORED, PERSISTENT
from looprules.tir.build import cast, ceildiv, eq, fold, select
from looprules.tir.nodes import Alloc, Body, Let, Loop, Var
from looprules.tir.visit import statements


def share_out_tiles(kernel: KernelIR) -> KernelIR:
    """The loop becomes one over rounds, which keeps its annotations. Block b takes b, b + blocks, ..."""
    *declarations, tiles = kernel.body or (None,)
    if not (isinstance(tiles, Loop) and PERSISTENT in tiles.annotations):
        return kernel
    count = tiles.annotations[PERSISTENT]
    alone = all(isinstance(stmt, Alloc) for stmt in declarations)
    if tiles.thread != "blockIdx.x" or type(count) is not int or count < 1 or not alone:
        raise EmitError(f"loop `{tiles.var.name}` must be on blockIdx.x, for 1 or more blocks")
    if any(stmt in (CLUSTER_SYNC, PEERS_READY) for stmt in statements(tiles.body)):
        raise EmitError(f"a cluster may share only bulk copies in persistent loop `{tiles.var.name}`")
    firsts = ceildiv(tiles.extent, 2) if MIRRORED in tiles.annotations else tiles.extent
    block = Axis(Var("block"), kernel.facts.simplify_index(fold("min", firsts, count)))
    turn, rounds = Var("round", tiles.var.dtype), ceildiv(firsts - block.var, count)
    number = turn * count + block.var
    if MIRRORED in tiles.annotations:
        first = turn // 2 * count + block.var
        number = select(eq(turn % 2, 0), first, tiles.extent - 1 - first)
        rounds += ceildiv(tiles.extent // 2 - block.var, count)
    body = (Let(tiles.var, cast(tiles.var.dtype, number)), *tiles.body, *_closing_barrier(tiles.body))
    loop = Loop(turn, rounds, body, annotations=tiles.annotations)
    facts = kernel.facts.with_loop(block.var, count).assuming(block.var < firsts)
    return replace(
        kernel, body=(*kernel.body[:-1], loop), axes={**kernel.axes, "blockIdx.x": block}, facts=facts
    )


def _closing_barrier(body: Body) -> Body:
    """What keeps one round from overwriting the shared memory that the last still reads."""
    inside = list(statements(body))
    return tuple(barrier for barrier in (BLOCK_SYNC, WARP_SYNC) if barrier in inside)[:1]
