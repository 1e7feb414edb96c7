"""Lays out the matrices that lanes hold in registers as the tensor cores number their elements.

`S[row, column]` becomes `S[row // 16, lane_row, lane_column, column // 8, h, e]`. Compaction then drops what the
thread fixes, and leaves each instruction's registers consecutive.
"""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.intrinsics.match_fragments import Warps, own_columns, warps_of
from looprules.analysis.patterns.intrinsics.match_intrinsic import MMA, WGMMA, left_operand, match_intrinsic
from looprules.cuda_emit.kernel_ir import KernelIR, map_bodies_with_facts
from looprules.cuda_emit.tensor_core.instructions import intrinsic_of
from looprules.cuda_emit.threads.launch_axes import block_threads
from looprules.errors import EmitError
from looprules.tir.annotations import LEFT_IN_REGISTERS
from looprules.tir.build import ceildiv, index
from looprules.tir.nodes import Body, Buffer, Expr, Load, Loop, Stmt, Var
from looprules.tir.visit import map_accesses, replace_buffers, statements, stores, variables


def lay_out_fragments(kernel: KernelIR) -> KernelIR:
    threads, launch = block_threads(kernel), Loop(Var("launch"), index(1), kernel.body)
    warps = warps_of(threads)
    if warps is None or not any(_has_matrices(stmt, warps) for stmt in statements(kernel.body)):
        return kernel
    matrices: list[Buffer] = []

    def visit(body: Body, facts: Facts) -> Body:
        return tuple(
            product(stmt, facts)
            if isinstance(stmt, Loop) and _has_matrices(stmt, warps)
            else map_bodies_with_facts(stmt, facts, visit)
            for stmt in body
        )

    def product(loop: Loop, facts: Facts) -> Loop:
        found = match_intrinsic(intrinsic_of(loop), loop, facts, threads)
        if isinstance(found, list):
            matrices.extend(each.sums.buffer for each in found if not each.is_dense)
        if LEFT_IN_REGISTERS not in loop.annotations:
            return loop
        operand = left_operand(loop, launch, facts, kernel.facts, threads)
        if isinstance(operand, str):
            raise EmitError(f"loop `{loop.var.name}` cannot take an operand from registers. {operand}")
        matrices.append(operand)
        own = map_accesses(loop.body, lambda load: _own_part(load, warps) if load.buffer is operand else load)
        return replace(loop, body=own)

    body = visit(kernel.body, kernel.facts)
    moved = {
        b: replace(b, name=b.name.replace("_shared", "_local"), shape=_shape(b), scope="local")
        for b in matrices
    }
    return replace(kernel, body=replace_buffers(body, moved, _place))


def _has_matrices(stmt: Stmt, warps: Warps) -> bool:
    if not isinstance(stmt, Loop) or intrinsic_of(stmt) not in (MMA, WGMMA):
        return False
    columns = (column for store in stores(stmt) for column in store.indices[-1:])
    return LEFT_IN_REGISTERS in stmt.annotations or any(warps.digits[0] in variables(c) for c in columns)


def _own_part(element: Load, warps: Warps) -> Load:
    """A lane gives the instruction only its own columns, and the instruction brings it those of its neighbours."""
    *outer, column = element.indices
    own = _own(element.buffer)
    return Load(
        element.buffer, (*outer, column // (4 * own) * (4 * own) + warps.lane % 4 * own + column % own)
    )


def _own(matrix: Buffer) -> int:
    """A lane's neighbouring columns. Only operands are narrower than 32 bits."""
    return max(2, own_columns(matrix.dtype))


def _shape(matrix: Buffer) -> tuple[Expr, ...]:
    *outer, rows, columns = matrix.shape
    return (
        *outer,
        *map(index, (ceildiv(rows, 16), 8, 4, ceildiv(columns, 4 * _own(matrix)), 2, _own(matrix))),
    )


def _place(element: Load) -> tuple[Expr, ...]:
    *outer, row, column = element.indices
    own = _own(element.buffer)
    return (
        *outer,
        row // 16,
        row % 8,
        column % (4 * own) // own,
        column // (4 * own),
        row // 8 % 2,
        column % own,
    )
