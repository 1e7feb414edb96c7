"""Which types tensor cores multiply, and what they sum the products in."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.tir.dtypes import DType, holds_exactly
from looprules.tir.functions import TF32
from looprules.tir.nodes import Binary, Call, Cast, Expr

# Whatever its operands' type, an instruction takes this many bytes from each of their rows.
DEPTH_BYTES = 32
# The names that PTX gives them. Tensor cores read only the upper 19 bits of a float32.
PTX_TYPES = {
    DType.FLOAT16: "f16",
    DType.BFLOAT16: "bf16",
    DType.INT8: "s8",
    DType.UINT8: "u8",
    DType.FLOAT8_E4M3FN: "e4m3",
    DType.FLOAT8_E5M2: "e5m2",
    DType.FLOAT32: "tf32",
}


@dataclass(frozen=True, slots=True)
class OperandTypes:
    a: DType
    b: DType

    @property
    def exist(self) -> bool:
        """Whether an instruction takes them. Only 8-bit types may differ: in their sign, or in their exponents."""
        alike = self.a is self.b or (self.a.bits == self.b.bits == 8 and self.a.is_float == self.b.is_float)
        return alike and self.a in PTX_TYPES

    @property
    def sums(self) -> DType:
        return DType.FLOAT32 if self.a.is_float else DType.INT32

    @property
    def depth(self) -> int:
        """The products that one instruction adds to each sum."""
        return DEPTH_BYTES // self.a.bytes

    @property
    def can_transpose(self) -> bool:
        """Whether a tile's rows may run across the sum."""
        return self.a.is_half

    @property
    def first_sm(self) -> int:
        return 89 if self.a.is_float8 else 80


def as_multiplied(factor: Expr) -> Expr:
    """`factor` as tensor cores would be given it: before it is cut to tf32, or widened beyond 16 bits."""
    if isinstance(factor, Call) and factor.op == TF32:
        return factor.args[0]
    while (
        isinstance(factor, Cast)
        and holds_exactly(factor.dtype, factor.value.dtype)
        and not factor.dtype.is_half
    ):
        factor = factor.value
    return factor


def exact_factors(term: Expr) -> tuple[Expr, Expr] | None:
    """The two values whose product `term` is, if tensor cores can make that."""
    if not (isinstance(term, Binary) and term.op == "*"):
        return None
    a, b = as_multiplied(term.a), as_multiplied(term.b)
    types, is_cut = OperandTypes(a.dtype, b.dtype), a is not term.a and b is not term.b
    return (a, b) if types.exist and term.dtype is types.sums and is_cut else None
