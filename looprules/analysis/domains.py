"""Whether two iteration domains are the same, as those of `n * 32` and `32 * n` are."""

from __future__ import annotations

from functools import cache
from typing import Any

from looprules.analysis.facts import Facts
from looprules.tir.build import index
from looprules.tir.nodes import Binary, Cast, Const, Expr
from looprules.tir.visit import variables


def same_extent(a: Expr | int, b: Expr | int, facts: Facts | None = None) -> bool:
    """Whether `a` and `b` are proved equal for all sizes that `facts` allow."""
    a, b = index(a), index(b)
    facts = facts or Facts()
    if facts.equal(a, b):
        return True
    if not (facts.is_index(a) and facts.is_index(b)):
        return False
    # Importing sympy takes longer than scheduling a function, so it is not asked what is plain already:
    # polynomials with different normal forms differ.
    facts = facts.knowing(a, b)
    gap = facts.poly(a) - facts.poly(b)
    if all(len(atom.variables) == 1 and facts.ranges.rank(atom)[1] == 0 for atom in gap.atoms):
        return False
    return set(variables(a)) == set(variables(b)) and _expands_to_zero(a - b)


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
