"""Persistent kernels: a fixed number of thread blocks share out the iterations of a loop on blockIdx.x."""

from __future__ import annotations

from dataclasses import replace

from looprules.cuda_emit.kernel_ir import Axis, KernelIR
from looprules.cuda_emit.threads.barriers import BLOCK_SYNC, WARP_SYNC
from looprules.errors import EmitError
from looprules.tir.annotations import PERSISTENT
from looprules.tir.build import cast, ceildiv, fold
from looprules.tir.nodes import Alloc, Body, Let, Loop, Var
from looprules.tir.visit import statements


def share_out_tiles(kernel: KernelIR) -> KernelIR:
    """The loop becomes one over rounds, which keeps its annotations. Block b takes b, b + blocks, ..."""
    *declarations, tiles = kernel.body or (None,)
    if not (isinstance(tiles, Loop) and PERSISTENT in tiles.annotations):
        return kernel
    count = tiles.annotations[PERSISTENT]
    alone = all(isinstance(stmt, Alloc) for stmt in declarations) and kernel.threads("clusterRank") == 1
    if tiles.thread != "blockIdx.x" or type(count) is not int or count < 1 or not alone:
        raise EmitError(
            f"loop `{tiles.var.name}` must be on blockIdx.x, without clusters, for 1 or more blocks"
        )
    block = Axis(Var("block"), kernel.facts.simplify_index(fold("min", tiles.extent, count)))
    turn = Var("round", tiles.var.dtype)
    tile = Let(tiles.var, cast(tiles.var.dtype, turn * count + block.var))
    rounds = ceildiv(tiles.extent - block.var, count)
    loop = Loop(
        turn, rounds, (tile, *tiles.body, *closing_barrier(tiles.body)), annotations=tiles.annotations
    )
    facts = kernel.facts.with_loop(block.var, count).assuming(block.var < tiles.extent)
    return replace(
        kernel, body=(*kernel.body[:-1], loop), axes={**kernel.axes, "blockIdx.x": block}, facts=facts
    )


def closing_barrier(body: Body) -> Body:
    """What keeps one round from overwriting the shared memory that the last still reads."""
    inside = list(statements(body))
    return tuple(barrier for barrier in (BLOCK_SYNC, WARP_SYNC) if barrier in inside)[:1]
