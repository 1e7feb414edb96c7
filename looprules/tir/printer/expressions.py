"""Expressions as TVMScript, with no parenthesis, type or cast that the parser would put back by itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import assert_never

from looprules.tir.build import const, fold
from looprules.tir.dtypes import DType
from looprules.tir.functions import FLOAT_FUNCTIONS
from looprules.tir.literals import Number, unify
from looprules.tir.nodes import COMPARISONS, Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var
from looprules.tir.printer.names import Names

# Python's precedence, loosest first.
OR, AND, NOT, COMPARE, BIT_OR, BIT_XOR, BIT_AND, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(12)
# fmt: off
PRECEDENCE = {
    "or": OR, "and": AND, "|": BIT_OR, "^": BIT_XOR, "&": BIT_AND, "<<": SHIFT, ">>": SHIFT,
    "+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT, "//": PRODUCT, "%": PRODUCT,
} | dict.fromkeys(COMPARISONS, COMPARE)
# For a node that the parser would fold away if it were written with its operator.
UNFOLDED = {
    "+": "Add", "-": "Sub", "*": "Mul", "//": "FloorDiv", "%": "FloorMod", "min": "Min", "max": "Max",
    "<": "LT", "<=": "LE", ">": "GT", ">=": "GE", "==": "EQ", "!=": "NE",
}
# fmt: on


class ExprPrinter:
    def __init__(self, names: Names) -> None:
        self.names = names

    def text(self, expr: Expr | Number, context: int = OR) -> str:
        """`expr`, in parentheses if it binds less tightly than `context`."""
        text, precedence = self._print(expr)
        return text if precedence >= context else f"({text})"

    def alone(self, expr: Expr) -> str:
        """`expr` where nothing beside it suggests a type: a subscript, an extent, a condition."""
        return self.text(_lightest([expr])[0])

    def converted(self, expr: Expr) -> str:
        """`expr` where the parser converts to its type: the value of a store or of an annotated local."""
        lighter = _lighter(expr)
        return self.text(expr if lighter is None else lighter)

    def access(self, buffer: Buffer, indices: Sequence[Expr]) -> str:
        return f"{self.names[buffer]}[{', '.join([self.alone(index) for index in indices]) or '()'}]"

    def _print(self, expr: Expr | Number) -> tuple[str, int]:
        match expr:
            case int() | float():
                return repr(expr), UNARY
            case Var():
                return self.names[expr], ATOM
            case Const():
                return _typed_literal(expr), ATOM
            case Load():
                return self.access(expr.buffer, expr.indices), ATOM
            case Binary():
                return self._binary(expr)
            case Cast(DType.INT32, Call("clz", args, dtype)) if not dtype.is_index:
                return self._call("clz", args)
            case Call(op="clz") if not expr.dtype.is_index:
                return f'T.clz({self.text(expr.args[0])}, dtype="{expr.dtype}")', ATOM
            case Cast():
                return f'T.Cast("{expr.dtype}", {self.text(expr.value)})', ATOM
            case Select():
                return self._call("if_then_else", [expr.condition, *_lightest([expr.then, expr.otherwise])])
            case Call(op="not"):
                return f"not {self.text(expr.args[0], NOT)}", NOT
            case Call(op="bitwise_not"):
                return f"~{self.text(expr.args[0], UNARY)}", UNARY
            case Call(op="reinterpret"):
                return f'T.reinterpret("{expr.dtype}", {self.text(expr.args[0])})', ATOM
            case Call() if expr.op in FLOAT_FUNCTIONS:
                return self._call(expr.op, _lightest(expr.args))
            case Call():
                return self._call(expr.op, [_lightest([arg])[0] for arg in expr.args])
            case _:
                assert_never(expr)

    def _call(self, name: str, args: Sequence[Expr | Number]) -> tuple[str, int]:
        return f"T.{name}({', '.join([self.text(arg) for arg in args])})", ATOM

    def _binary(self, expr: Binary) -> tuple[str, int]:
        op, dtype = expr.op, expr.a.dtype
        a, b = _lightest([expr.a, expr.b], compared=op in COMPARISONS)
        has_literal = isinstance(expr.a, Const) or isinstance(expr.b, Const)
        if has_literal and op in UNFOLDED and dtype.is_index and fold(op, expr.a, expr.b) != expr:
            return self._call(UNFOLDED[op], [a, b])
        if op not in PRECEDENCE:
            return self._call(op, [a, b])
        if op == "*" and dtype.is_float and expr.b == Const(-1.0, dtype) and not isinstance(expr.a, Const):
            return f"-{self.text(expr.a, ATOM)}", UNARY
        if op == "-" and dtype.is_integer and expr.a == Const(0, dtype) and not isinstance(expr.b, Const):
            return f"-{self.text(expr.b, ATOM)}", UNARY
        if isinstance(a, Number) and isinstance(b, Number):
            a = expr.a  # or Python would do the arithmetic
        level = PRECEDENCE[op]
        # Comparisons chain instead of associating. Few remember how the bit operators rank.
        if BIT_OR <= level <= SHIFT:
            left = level if isinstance(a, Binary) and a.op == op else UNARY
            return f"{self.text(a, left)} {op} {self.text(b, UNARY)}", level
        return f"{self.text(a, level + (level == COMPARE))} {op} {self.text(b, level + 1)}", level


def _lighter(expr: Expr) -> Expr | Number | None:
    """A shorter spelling of `expr` that leaves its type to the context, if it has one."""
    match expr:
        case Cast(dtype=DType.INT64) if expr.value.dtype is DType.INT32 and not isinstance(expr.value, Const):
            return expr.value
        case Const() if expr.dtype.is_integer:
            return int(expr.value)
        case Const() if expr.dtype.is_float and abs(expr.value) < expr.dtype.highest:
            return _shortest(expr)
    return None


def _lightest(operands: Sequence[Expr], compared: bool = False) -> list[Expr | Number]:
    """The operands of one operation, as lightly spelled as still parses back to them."""
    spelled: list[Expr | Number] = list(operands)
    for position in sorted(range(len(operands)), key=lambda i: (isinstance(operands[i], Const), -i)):
        if (lighter := _lighter(operands[position])) is not None:
            attempt = [*spelled[:position], lighter, *spelled[position + 1 :]]
            try:
                if unify(attempt, compared) == tuple(operands):
                    spelled = attempt
            except OverflowError:
                continue
    return spelled


@lru_cache(maxsize=1024)
def _shortest(literal: Const) -> float:
    """The number with the fewest digits that rounds to `literal`."""
    value = float(literal.value)
    if value.is_integer() and abs(value) < 1e7:
        return value
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return next((x for x in candidates if const(x, literal.dtype).value == value), value)


def _typed_literal(literal: Const) -> str:
    value, dtype = literal.value, literal.dtype
    if not dtype.is_float:
        return f"T.{dtype}({bool(value) if dtype is DType.BOOL else value})"
    if not math.isfinite(value):
        return f'T.{dtype}("{value}")'
    if abs(value) == dtype.highest:
        return f'T.{"min" if value < 0 else "max"}_value("{dtype}")'
    text = repr(_shortest(literal))
    return f"T.{dtype}({text if text == '-0.0' else text.removesuffix('.0')})"
