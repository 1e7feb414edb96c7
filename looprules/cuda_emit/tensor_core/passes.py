"""The order of the passes in this package."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.patterns.match_pipeline import why_not_pipelined
from looprules.cuda_emit.kernel_ir import KernelIR, effect
from looprules.cuda_emit.tensor_core.instructions import COPY_BOX, intrinsic_of, select_instructions
from looprules.cuda_emit.tensor_core.pipeline import calls, is_pipelined, pipeline_loops
from looprules.cuda_emit.tensor_core.swizzle import apply_swizzles, find_swizzles
from looprules.cuda_emit.tensor_core.warp_specialize import specialize_warps
from looprules.cuda_emit.threads.barriers import BLOCK_SYNC
from looprules.cuda_emit.threads.launch_axes import merge_lane_axes
from looprules.errors import EmitError
from looprules.tir.annotations import SWIZZLE
from looprules.tir.nodes import Loop
from looprules.tir.visit import rewrite_stmts, statements


def check_pipelines(kernel: KernelIR) -> KernelIR:
    """Annotations can be written by hand, so what `pipeline` checked is checked again while blocks exist."""
    for stmt in statements(kernel.body):
        if isinstance(stmt, Loop) and is_pipelined(stmt) and (why := why_not_pipelined(stmt, kernel.body)):
            raise EmitError(f"loop `{stmt.var.name}` cannot be pipelined. {why}")
    return kernel


def lower_tiles(kernel: KernelIR) -> KernelIR:
    """Takes the code of one thread, with its barriers, and with buffers that are compact but not yet flat."""
    loops = [stmt for stmt in statements(kernel.body) if isinstance(stmt, Loop)]
    if not any(
        intrinsic_of(loop) is not None or is_pipelined(loop) or SWIZZLE in loop.annotations for loop in loops
    ):
        return kernel
    kernel = merge_lane_axes(kernel)
    swizzles = find_swizzles(kernel)
    kernel = apply_swizzles(select_instructions(kernel, swizzles), swizzles)
    if calls(kernel.body, COPY_BOX):
        return specialize_warps(kernel)
    kernel = pipeline_loops(kernel)
    if calls(kernel.body, "lr_wgmma"):
        fenced = (effect("lr_fence_async_proxy"), BLOCK_SYNC)
        kernel = replace(
            kernel, body=rewrite_stmts(kernel.body, lambda s: fenced if s == BLOCK_SYNC else (s,))
        )
    return kernel
