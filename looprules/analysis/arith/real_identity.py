"""Whether two float expressions are the same rational function, were nothing rounded."""

from __future__ import annotations

from functools import cache
from typing import Any

from looprules.tir.nodes import Binary, Call, Cast, Const, Expr


def same_in_reals(a: Expr, b: Expr) -> bool:
    """Whatever is not arithmetic counts as an unknown, and so does a float that was cast."""
    import sympy

    @cache
    def convert(node: Expr) -> Any:
        match node:
            case Const() if abs(node.value) < float("inf"):
                return sympy.Rational(node.value)
            case Cast() if node.value.dtype.is_index and (node.dtype.is_float or node.dtype.is_index):
                return convert(node.value)
            case Call(op="fma", args=(x, y, z)):
                return convert(x) * convert(y) + convert(z)
            case Call(args=(x,)) if node.op.startswith("fast_reciprocal"):
                return 1 / convert(x)
            case Binary(op="+" | "-" | "*" | "/"):
                x, y = convert(node.a), convert(node.b)
                return {"+": x + y, "-": x - y, "*": x * y, "/": x / y}[node.op]
        return sympy.Dummy()

    return bool(sympy.cancel(convert(a) - convert(b)) == 0)
