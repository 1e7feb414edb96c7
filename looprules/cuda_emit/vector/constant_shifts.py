"""Unswitches the inside of a misaligned row on its shift, which has only as many values as a vector has elements.

Cutting a vector out of two takes 15 instructions at a shift that varies, and next to none at a constant one.
"""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.normal_form import is_index
from looprules.cuda_emit.kernel_ir import KernelIR, effect
from looprules.cuda_emit.vector.alignment import SHIFTED_COPY
from looprules.target import VECTOR_BYTES
from looprules.tir.build import binary, cast, eq, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Body, Call, Effect, Expr, If, Load, Loop, Stmt, Var
from looprules.tir.visit import rewrite_stmts, variables

# Each shift gets a copy of the loop, so bytes would take too much code.
COUNT = VECTOR_BYTES // 2


def unswitch_shifts(kernel: KernelIR) -> KernelIR:
    lanes = {axis.var for name, axis in kernel.axes.items() if name.startswith("thread")}

    def shift_of(stmt: Stmt) -> Expr | None:
        """How many elements past an aligned address `stmt` loads a vector into registers, if it does."""
        match stmt:
            case Effect(Call(op, (Call(_, (Load(to),)), Call(_, (Load(_, (start,)),))))) if (
                op == f"{SHIFTED_COPY}{COUNT}>" and to.scope == "local" and is_index(start)
            ):
                return kernel.facts.simplify_index(start % COUNT)
        return None

    def unswitch(loop: Stmt) -> Body:
        if not (isinstance(loop, Loop) and loop.kind == "unroll"):
            return (loop,)
        shifts = [shift_of(stmt) for stmt in loop.body]
        found = {shift for shift in shifts if shift is not None}
        if len(found) != 1 or {*lanes, loop.var} & {*variables(value := found.pop())}:
            return (loop,)
        known = Var("shift")
        body = tuple(
            effect(f"lr_copy_shifted_by<{COUNT}>", *stmt.call.args, known)
            if isinstance(stmt, Effect) and shift is not None
            else stmt
            for stmt, shift in zip(loop.body, shifts, strict=True)
        )
        # Told that the two are equal, the compiler would put the variable back in place of the constant.
        bit = binary("&", binary(">>", binary("<<", index(1), cast(DType.INT32, value)), known), index(1))
        return (Loop(known, index(COUNT), (If(eq(bit, 1), (replace(loop, body=body),)),), "unroll"),)

    return replace(kernel, body=rewrite_stmts(kernel.body, unswitch))
