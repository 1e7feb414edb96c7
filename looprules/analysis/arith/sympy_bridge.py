"""Whether two iteration domains are the same, as those of `n * 32` and `32 * n` are."""

from __future__ import annotations

from functools import cache
from typing import Any

from looprules.analysis.arith.facts import Facts
from looprules.tir.build import index
from looprules.tir.nodes import Binary, Cast, Const, Expr
from looprules.tir.visit import subexprs


def same_extent(a: Expr | int, b: Expr | int, facts: Facts | None = None) -> bool:
    """Whether `a` and `b` are proved equal for all sizes that `facts` allow."""
    a, b = index(a), index(b)
    facts = facts or Facts()
    if facts.equal(a, b):
        return True
    if not (facts.is_index(a) and facts.is_index(b)):
        return False
    # Importing sympy takes longer than scheduling a function, so it is asked only where it may know more:
    # it flattens nested minima and maxima, and it is given `%` in terms of `//`.
    facts = facts.knowing(a, b)
    gap = facts.poly(a) - facts.poly(b)
    parts = subexprs(facts.expr(gap))
    if not any(isinstance(part, Binary) and part.op in ("%", "min", "max") for part in parts):
        return False
    return _expands_to_zero(a - b)


def _expands_to_zero(expr: Expr) -> bool:
    import sympy

    # sympy's own Mod gives wrong answers for some products, so `//` is a function that it knows nothing of.
    floordiv = sympy.Function("floordiv", integer=True)

    @cache
    def convert(node: Expr) -> Any:
        match node:
            case Const():
                return sympy.Integer(node.value)
            case Cast() if node.value.dtype.is_index:
                return convert(node.value)
            case Binary(op="+" | "-" | "*" | "//" | "%" | "min" | "max"):
                a, b = convert(node.a), convert(node.b)
                if node.op in ("min", "max"):
                    return (sympy.Min if node.op == "min" else sympy.Max)(a, b)
                quotient = floordiv(sympy.expand(a), sympy.expand(b))
                return {"+": a + b, "-": a - b, "*": a * b, "//": quotient, "%": a - b * quotient}[node.op]
        return sympy.Dummy(integer=True)

    return bool(sympy.expand(convert(expr)) == 0)
