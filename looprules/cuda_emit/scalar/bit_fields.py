"""Converts packed small integers to floats without the integer units, which dequantisation would saturate."""

from __future__ import annotations

from dataclasses import replace

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.tir.build import as_int, cast, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Call, Cast, Expr, Loop, Var
from looprules.tir.visit import applications, loads, map_exprs, rewrite, statements, variables

# A field must fit a float's mantissa wherever it lies in half a word.
MAX_MASK = 0xFF


def convert_bit_fields(kernel: KernelIR) -> KernelIR:
    """Rewrites `float((word >> shift & mask) - offset)`, where unrolling makes `shift` a constant."""
    if not applications(kernel.body, (">>",)):
        return kernel
    unrolled = {
        stmt.var for stmt in statements(kernel.body) if isinstance(stmt, Loop) and stmt.kind == "unroll"
    }
    return replace(
        kernel, body=map_exprs(kernel.body, lambda e: rewrite(e, lambda part: _convert(part, unrolled)))
    )


def _convert(expr: Expr, unrolled: set[Var]) -> Expr:
    if not (isinstance(expr, Cast) and expr.dtype.is_float and expr.dtype.bits <= 32):
        return expr
    field, offset = expr.value, 0
    if isinstance(field, Binary) and field.op == "-" and field.dtype is DType.INT32:
        offset, field = as_int(field.b) or -1, field.a
    match field:
        case Binary("&", Binary(">>", word, shift), mask) if word.dtype.bits == 32 and loads(word):
            fits = 0 < (as_int(mask) or 0) <= MAX_MASK and 0 <= offset <= MAX_MASK
            if fits and not loads(shift) and set(variables(shift)) <= unrolled:
                args = (word, cast(DType.INT32, shift), cast(DType.INT32, mask), index(offset))
                return cast(expr.dtype, Call("lr_field", args, DType.FLOAT32))
    return expr
