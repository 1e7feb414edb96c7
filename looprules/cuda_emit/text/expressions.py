"""Prints expressions as CUDA C++."""

from __future__ import annotations

import math
from typing import NamedTuple, assert_never

import numpy as np

from looprules.cuda_emit.text.names import Names
from looprules.tir.build import as_int, cast
from looprules.tir.dtypes import DType
from looprules.tir.functions import FLOAT_FUNCTIONS, FLOAT_TESTS
from looprules.tir.nodes import COMPARISONS, Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var

C_TYPES = {
    DType.BOOL: "bool",
    DType.INT8: "signed char",
    DType.INT16: "short",
    DType.INT32: "int",
    DType.INT64: "long long",
    DType.UINT8: "unsigned char",
    DType.UINT16: "unsigned short",
    DType.UINT32: "unsigned",
    DType.UINT64: "unsigned long long",
    DType.FLOAT8_E4M3FN: "__nv_fp8_e4m3",
    DType.FLOAT8_E5M2: "__nv_fp8_e5m2",
    DType.FLOAT16: "half",
    DType.BFLOAT16: "__nv_bfloat16",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
}
_SUFFIXES = {DType.INT64: "LL", DType.UINT32: "u", DType.UINT64: "ULL"}

ATOM, UNARY, CONDITIONAL = 14, 13, 1
# fmt: off
_INFIX = {
    "*": ("*", 12), "/": ("/", 12), "truncdiv": ("/", 12), "truncmod": ("%", 12), "+": ("+", 11), "-": ("-", 11),
    "<<": ("<<", 10), ">>": (">>", 10), "<": ("<", 9), "<=": ("<=", 9), ">": (">", 9), ">=": (">=", 9),
    "==": ("==", 8), "!=": ("!=", 8), "&": ("&", 7), "^": ("^", 6), "|": ("|", 5), "and": ("&&", 4), "or": ("||", 3),
}
# fmt: on
# The `_rn` forms are never contracted, so each 16-bit operation keeps its rounding.
_HALF_OPS = {"+": "__hadd_rn", "-": "__hsub_rn", "*": "__hmul_rn", "min": "__hmin", "max": "__hmax"}
_HELPERS = {
    "//": "lr_floordiv",
    "%": "lr_floormod",
    "sigmoid": "lr_sigmoid",
    "fast_exp": "lr_fast_exp",
    "fast_exp2": "lr_ex2",
    "fast_reciprocal": "lr_rcp",
    "fast_reciprocal_ftz": "lr_rcp_ftz",
    "fast_tanh": "lr_tanh",
    "fast_erfc": "lr_fast_erfc",
    "tf32": "lr_tf32",
    "popcount": "lr_popcount",
    "clz": "lr_clz",
    "abs": "lr_abs",
}


class Code(NamedTuple):
    text: str
    precedence: int = ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


class Expressions:
    """`scalars` are the local buffers of one element, and `packed` those declared as `lr_packed`."""

    def __init__(self, names: Names, scalars: set[Buffer], packed: set[Buffer]) -> None:
        self.names, self.scalars, self.packed = names, scalars, packed

    def text(self, expr: Expr) -> str:
        return self.code(expr).text

    def code(self, expr: Expr) -> Code:
        match expr:
            case Var():
                return Code(self.names[expr])
            case Const():
                return _literal(expr)
            case Load(buffer) if buffer in self.scalars:
                return Code(self.names[buffer])
            case Load(buffer, indices):
                return Code(f"{self.names[buffer]}[{self.text(indices[0])}]")
            case Cast():
                return self._cast(expr.dtype, expr.value)
            case Select():
                parts = [
                    self.code(e).within(CONDITIONAL + 1) for e in (expr.condition, expr.then, expr.otherwise)
                ]
                return Code("{} ? {} : {}".format(*parts), CONDITIONAL)
            case Binary():
                return self._binary(expr)
            case Call():
                return self._call(expr)
            case _:
                assert_never(expr)

    def _apply(self, function: str, *args: Expr) -> Code:
        return Code(f"{function}({', '.join(map(self.text, args))})")

    def _cast(self, dtype: DType, value: Expr) -> Code:
        if dtype.is_float8:
            wide = value if value.dtype is DType.FLOAT64 else cast(DType.FLOAT32, value)
            return self._apply(f"lr_float8<{C_TYPES[dtype]}>", wide)
        if value.dtype.is_float8:
            is_direct = dtype in (DType.FLOAT16, DType.FLOAT32)
            return _converted(dtype, self.code(value if is_direct else Cast(DType.FLOAT32, value)))
        match value:
            case Select(condition, Load(buffer) as element, Const() as filler) if (
                dtype is DType.FLOAT32 and buffer in self.packed
            ):
                # Choosing among 16-bit values would unpack each, only to widen it again.
                return self.code(Select(condition, Cast(dtype, element), cast(dtype, filler)))
        is_packed = isinstance(value, Load) and value.buffer in self.packed
        if isinstance(value, Load) and is_packed and (value.dtype, dtype) == (DType.BFLOAT16, DType.FLOAT32):
            return Code(f"lr_widen({self.names[value.buffer]}, {self.text(value.indices[0])})")
        # 16 bits are reached by way of float32, except where that would round twice.
        rounds_twice = value.dtype is DType.FLOAT64 or (dtype is DType.BFLOAT16 and value.dtype.bits >= 32)
        is_direct = DType.FLOAT32 in (dtype, value.dtype) or rounds_twice
        if (dtype.is_half or value.dtype.is_half) and not is_direct:
            value = Cast(DType.FLOAT32, value)
        return _converted(dtype, self.code(value))

    def _in_float32(self, expr: Binary | Call) -> Code:
        """An operation on narrow floats that the hardware lacks: done in float32, and rounded once."""
        if isinstance(expr, Binary):
            wide = Binary(expr.op, cast(DType.FLOAT32, expr.a), cast(DType.FLOAT32, expr.b))
            return self.code(cast(expr.dtype, wide))
        args = tuple(cast(DType.FLOAT32, arg) for arg in expr.args)
        if expr.dtype is DType.BOOL:
            return self.code(Call(expr.op, args, DType.BOOL))
        return self._cast(expr.dtype, Call(expr.op, args, DType.FLOAT32))

    def _binary(self, expr: Binary) -> Code:
        op, dtype = expr.op, expr.a.dtype
        if dtype.is_float8:
            return self._in_float32(expr)
        if dtype.is_half and op == "!=":
            # CUDA's own operator may call two NaNs equal.
            return Code(f"!({self.text(Binary('==', expr.a, expr.b))})", UNARY)
        if dtype.is_half and op not in COMPARISONS:
            return self._apply(_HALF_OPS[op], expr.a, expr.b) if op in _HALF_OPS else self._in_float32(expr)
        if op in ("min", "max"):
            name = {DType.FLOAT32: f"f{op}f", DType.FLOAT64: f"f{op}"}.get(dtype, op)
            code = self._apply(name, expr.a, expr.b)
        elif op in _HELPERS:
            code = self._apply(f"{_HELPERS[op]}<{C_TYPES[dtype]}>", expr.a, expr.b)
        else:
            code = self._infix(expr)
        # C computes narrow integers as `int`; the IR wraps each result.
        promoted = expr.dtype.bits < 32 and op not in (*COMPARISONS, "and", "or")
        promoted &= not (dtype is DType.BOOL and op in ("&", "|"))
        return _converted(dtype, code) if promoted else code

    def _infix(self, expr: Binary) -> Code:
        symbol, precedence = _INFIX[expr.op]
        a, b = expr.a, expr.b
        # C widens an `int` beside a `long long` by itself.
        if expr.op not in ("<<", ">>"):
            b = _unwidened(b) if _unwidened(a) is a or not isinstance(a, Const) else b
            a = _unwidened(a) if b.dtype is DType.INT64 else a
        # Few people remember how the bit operators rank, so their operands are bracketed.
        least = UNARY if expr.op in ("<<", ">>", "&", "^", "|") else precedence + (expr.op in COMPARISONS)
        left, right = self.code(a).within(least), self.code(b).within(max(least, precedence + 1))
        return Code(f"{left} {symbol} {right}", precedence)

    def _call(self, expr: Call) -> Code:
        op, args = expr.op, expr.args
        if op in ("read_from", "write_to") and isinstance(args[0], Load):
            return self._address(args[0])
        if op in ("not", "bitwise_not"):
            logical = expr.dtype is DType.BOOL
            code = Code(("!" if logical else "~") + self.code(args[0]).within(UNARY), UNARY)
            return code if logical or expr.dtype.bits >= 32 else _converted(expr.dtype, code)
        if op == "reinterpret":
            return self._apply(f"lr_reinterpret<{C_TYPES[expr.dtype]}>", *args)
        if op in FLOAT_FUNCTIONS or op in FLOAT_TESTS or (op == "abs" and expr.dtype.is_float):
            if args[0].dtype.bits <= 16:
                return self._in_float32(expr)
            if op == "abs" or op not in _HELPERS:
                name = "fabs" if op == "abs" else op
                return self._apply(f"{name}f" if expr.dtype is DType.FLOAT32 else name, *args)
        return self._apply(_HELPERS.get(op, op), *args)

    def _address(self, element: Load) -> Code:
        name, position = self.names[element.buffer], element.indices[0]
        if element.buffer in self.packed:
            return self._apply(f"{name}.at", position)
        if as_int(position) == 0 and element.buffer not in self.scalars:
            return Code(name)
        return Code(f"&{self.text(element)}", UNARY)


def _unwidened(expr: Expr) -> Expr:
    if expr.dtype is DType.INT64:
        if isinstance(expr, Cast) and expr.value.dtype is DType.INT32:
            return expr.value
        if isinstance(expr, Const) and abs(expr.value) <= DType.INT32.highest:
            return Const(expr.value, DType.INT32)
    return expr


def _converted(dtype: DType, code: Code) -> Code:
    name = C_TYPES[dtype]
    return Code(f"({name}){code.within(UNARY)}", UNARY) if " " in name else Code(f"{name}({code.text})")


def _literal(constant: Const) -> Code:
    value, dtype = constant.value, constant.dtype
    if dtype is DType.BOOL:
        return Code("true" if value else "false")
    if dtype.is_float and not math.isfinite(value):
        code = Code("lr_nan()") if math.isnan(value) else Code(f"{'-' * (value < 0)}lr_infinity()", UNARY)
        if dtype.is_float8:
            return Code(f"lr_float8<{C_TYPES[dtype]}>({code.text})")
        return code if dtype is DType.FLOAT32 else _converted(dtype, code)
    if dtype.is_float:
        text = repr(value) if dtype is DType.FLOAT64 else f"{np.float32(value)!s}f"
    elif dtype.is_index and value == dtype.lowest:
        # C has no literal for the lowest value: its digits alone would not fit.
        return Code(f"({int(value) + 1}{_SUFFIXES.get(dtype, '')} - 1)")
    else:
        digits = f"{int(value):#x}" if dtype.is_unsigned and value > 0xFFFF else str(int(value))
        text = digits + _SUFFIXES.get(dtype, "")
    code = Code(text, UNARY if text.startswith("-") else ATOM)
    return _converted(dtype, code) if dtype.bits < 32 else code
