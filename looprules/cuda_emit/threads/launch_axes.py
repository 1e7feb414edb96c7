"""Turns thread-bound loops into the axes of a launch."""

from __future__ import annotations

import math
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.intrinsics.match_fragments import Threads, warps_of
from looprules.cuda_emit.kernel_ir import Axis, KernelIR
from looprules.errors import EmitError
from looprules.target import MAX_THREADS, WARP
from looprules.tir.build import all_of, as_int, eq, index
from looprules.tir.nodes import (
    BLOCK_AXES,
    GRID_AXES,
    TRUE,
    Alloc,
    Block,
    Body,
    Expr,
    If,
    Loop,
    Stmt,
    Store,
    ThreadAxis,
    Var,
)
from looprules.tir.visit import (
    buffers_written,
    map_bodies,
    rewrite_stmts,
    statements,
    substitute_body,
    variables,
)

MAX_THREADS_IN_Z = 64


def find_axes(kernel: KernelIR) -> KernelIR:
    """Sizes the launch, gives all loops of an axis one variable, and idles spare threads."""
    loops: dict[ThreadAxis, list[Loop]] = {}
    for stmt in statements(kernel.body):
        if isinstance(stmt, Loop) and stmt.thread:
            loops.setdefault(stmt.thread, []).append(stmt)
    inner = {stmt.var for stmt in statements(kernel.body) if isinstance(stmt, Loop)}
    inner |= {it.var for stmt in statements(kernel.body) if isinstance(stmt, Block) for it in stmt.iters}

    axes, facts = {}, kernel.facts
    for axis, bound in loops.items():
        var = Var(bound[0].var.name, bound[0].var.dtype)
        axes[axis] = Axis(var, _launch_extent(axis, bound, inner, kernel.facts))
        facts = facts.with_loop(var, axes[axis].extent)
    kernel = replace(kernel, axes=axes, facts=facts)
    _check_limits(kernel)
    return replace(kernel, body=_share_variables(_idle_spare_threads(kernel.body, kernel, set()), kernel))


def remove_thread_loops(kernel: KernelIR) -> KernelIR:
    """Leaves the code of one thread."""

    def remove(stmt: Stmt) -> Body:
        if not isinstance(stmt, Loop) or stmt.thread is None:
            return (stmt,)
        if stmt.extent == kernel.extent(stmt.thread):
            return stmt.body
        return (If(stmt.var < stmt.extent, stmt.body),)

    return replace(kernel, body=rewrite_stmts(kernel.body, remove))


def block_threads(kernel: KernelIR) -> Threads:
    return {str(name): (axis.var, axis.extent) for name, axis in kernel.axes.items() if name in BLOCK_AXES}


def merge_lane_axes(kernel: KernelIR) -> KernelIR:
    """Where two axes make up the lanes of a warp, puts the lanes on threadIdx.x and the warps on threadIdx.y."""
    warps = warps_of(block_threads(kernel))
    if warps is None or len(warps.digits) == 1:
        return kernel
    lane, low = Var("lane"), kernel.threads("threadIdx.x")
    axes = {name: axis for name, axis in kernel.axes.items() if name not in BLOCK_AXES}
    axes |= {"threadIdx.x": Axis(lane, index(WARP)), "threadIdx.y": Axis(warps.warp, index(warps.count))}
    body = substitute_body(kernel.body, dict(zip(warps.digits, (lane % low, lane // low), strict=True)))
    facts = kernel.facts.with_loop(warps.warp, warps.count).with_loop(lane, WARP)
    return replace(kernel, body=body, axes=axes, facts=facts)


def first_thread(kernel: KernelIR, axes: set[ThreadAxis]) -> Expr:
    """True in the thread at 0 on each of `axes`."""
    return all_of(eq(axis.var, 0) for name, axis in kernel.axes.items() if name in axes)


def _launch_extent(axis: ThreadAxis, loops: list[Loop], inner: set[Var], facts: Facts) -> Expr:
    if axis in GRID_AXES:
        extent = loops[0].extent
        if len(loops) > 1 or inner & set(variables(extent)):
            raise EmitError(
                f"a launch can bind {axis} once, to a loop whose extent depends on sizes alone: "
                f"see loop `{loops[-1].var.name}`"
            )
        return facts.simplify_index(extent)
    bounds = [facts.bounds(loop.extent)[1] for loop in loops]
    for loop, bound in zip(loops, bounds, strict=True):
        if bound is None:
            raise EmitError(
                f"loop `{loop.var.name}` is bound to {axis}, but its extent {loop.extent} has no "
                "constant bound: split it, and bind the constant part"
            )
    return index(max(1, *(bound or 1 for bound in bounds)))


def _check_limits(kernel: KernelIR) -> None:
    threads = math.prod(map(kernel.threads, BLOCK_AXES))
    if threads > MAX_THREADS or kernel.threads("threadIdx.z") > MAX_THREADS_IN_Z:
        shape = " x ".join(str(kernel.threads(axis)) for axis in BLOCK_AXES)
        raise EmitError(
            f"`{kernel.name}` needs blocks of {shape} threads; the limits are {MAX_THREADS} in all and "
            f"{MAX_THREADS_IN_Z} in z"
        )
    if kernel.threads("clusterRank") > kernel.target.max_cluster:
        raise EmitError(
            f"`{kernel.name}` needs clusters of {kernel.threads('clusterRank')} blocks, but "
            f"{kernel.target.arch} allows {kernel.target.max_cluster}"
        )


def _idle_spare_threads(body: Body, kernel: KernelIR, bound: set[ThreadAxis]) -> Body:
    """Outside an axis, all its threads write their own registers, but only the first writes memory."""

    def guard(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Loop) and stmt.thread:
            return replace(stmt, body=_idle_spare_threads(stmt.body, kernel, bound | {stmt.thread}))
        inside = list(statements(stmt))
        if isinstance(stmt, Store | Block) and not any(isinstance(s, Loop) and s.thread for s in inside):
            private = {s.buffer for s in inside if isinstance(s, Alloc)}
            scopes = {buffer.scope for buffer in buffers_written(stmt) if buffer not in private}
            if scopes == {"local"}:
                return stmt
            if len(scopes) == 1:
                spare = set(kernel.axes) - bound
                first = first_thread(kernel, spare if scopes == {"global"} else spare & set(BLOCK_AXES))
                if isinstance(stmt, Block):
                    return replace(stmt, predicate=all_of([stmt.predicate, first]))
                return stmt if first == TRUE else If(first, (stmt,))
        return map_bodies(stmt, lambda inner: _idle_spare_threads(inner, kernel, bound))

    return tuple(map(guard, body))


def _share_variables(body: Body, kernel: KernelIR) -> Body:
    def share(stmt: Stmt) -> Body:
        if not isinstance(stmt, Loop):
            return (stmt,)
        if stmt.thread is None:
            unit = as_int(stmt.extent) == 1 and not stmt.annotations
            return substitute_body(stmt.body, {stmt.var: index(0)}) if unit else (stmt,)
        for inner in statements(stmt.body):
            if isinstance(inner, Loop) and inner.thread == stmt.thread and stmt.var in variables(inner):
                raise EmitError(f"{stmt.thread} is bound twice around code that uses `{stmt.var.name}`")
        axis = kernel.axes[stmt.thread]
        extent = axis.extent if kernel.facts.equal(stmt.extent, axis.extent) else stmt.extent
        body = substitute_body(stmt.body, {stmt.var: axis.var})
        return (replace(stmt, var=axis.var, extent=extent, body=body),)

    return rewrite_stmts(body, share)
