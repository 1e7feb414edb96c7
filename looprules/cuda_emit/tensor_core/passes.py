"""The order of the passes in this package."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.patterns.intrinsics.match_pipeline import (
    is_bulk_store,
    why_not_pipelined,
    why_not_stored_late,
)
from looprules.cuda_emit.kernel_ir import KernelIR, effect
from looprules.cuda_emit.tensor_core.bulk_stores import AWAIT_STORES, FENCE, order_bulk_stores
from looprules.cuda_emit.tensor_core.instructions import (
    COPY_BOX,
    STORE_BOX,
    intrinsic_of,
    select_instructions,
)
from looprules.cuda_emit.tensor_core.pipeline import calls, is_pipelined, pipeline_loops
from looprules.cuda_emit.tensor_core.swizzle import apply_swizzles, find_swizzles
from looprules.cuda_emit.tensor_core.warp_specialize import specialize_warps
from looprules.cuda_emit.threads.barriers import BLOCK_SYNC
from looprules.cuda_emit.threads.launch_axes import merge_lane_axes
from looprules.errors import EmitError
from looprules.tir.annotations import IN_ORDER, SWIZZLE
from looprules.tir.nodes import Body, Loop, Stmt
from looprules.tir.visit import rewrite_stmts, statements


def check_pipelines(kernel: KernelIR) -> KernelIR:
    """Annotations can be written by hand, so what `pipeline` checked is checked again while blocks exist."""
    for stmt in statements(kernel.body):
        if isinstance(stmt, Loop) and is_pipelined(stmt) and (why := why_not_pipelined(stmt, kernel.body)):
            raise EmitError(f"loop `{stmt.var.name}` cannot be pipelined. {why}")
        if (
            isinstance(stmt, Loop)
            and is_bulk_store(stmt)
            and (why := why_not_stored_late(stmt, kernel.body, kernel.facts))
        ):
            raise EmitError(f"loop `{stmt.var.name}` cannot be a bulk store. {why}")
    return kernel


def lower_tiles(kernel: KernelIR) -> KernelIR:
    """Takes the code of one thread, with its barriers, and with buffers that are compact but not yet flat."""
    loops = [stmt for stmt in statements(kernel.body) if isinstance(stmt, Loop)]
    if not any(
        intrinsic_of(loop) is not None or is_pipelined(loop) or SWIZZLE in loop.annotations for loop in loops
    ):
        return kernel
    kernel = order_bulk_stores(merge_lane_axes(kernel))
    kernel = replace(kernel, body=rewrite_stmts(kernel.body, _kept_in_order))
    swizzles = find_swizzles(kernel)
    kernel = apply_swizzles(select_instructions(kernel, swizzles), swizzles)
    kernel = specialize_warps(kernel) if calls(kernel.body, COPY_BOX) else _fenced(pipeline_loops(kernel))
    # Shared memory must outlive the stores that read it.
    return replace(kernel, body=(*kernel.body, AWAIT_STORES)) if calls(kernel.body, STORE_BOX) else kernel


def _kept_in_order(stmt: Stmt) -> Body:
    if isinstance(stmt, Loop) and stmt.annotations.get(IN_ORDER):
        return (replace(stmt, body=(*stmt.body, effect("lr_keep_order"))),)
    return (stmt,)


def _fenced(kernel: KernelIR) -> KernelIR:
    """Lets wgmma see what threads have put in shared memory."""
    if not calls(kernel.body, "lr_wgmma"):
        return kernel
    return replace(kernel, body=rewrite_stmts(kernel.body, lambda s: (FENCE, s) if s == BLOCK_SYNC else (s,)))
