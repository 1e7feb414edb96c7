"""The bridge to sympy, which decides whether two iteration domains are equal."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal

from looprules.analysis.arith.facts import Facts
from looprules.tir.build import as_int, eq, index, negate
from looprules.tir.nodes import Binary, Cast, Const, Expr, Var


@dataclass(frozen=True)
class Comparison:
    """Whether `a` and `b` are equal for all sizes (True), for none (False), or neither is known (None)."""

    a: Expr
    b: Expr
    equal: bool | None
    by: Literal["inspection", "sympy", "the assumptions"] | None

    def __str__(self) -> str:
        if self.equal is None:
            return f"neither sympy nor the assumptions can tell whether {self.a} == {self.b}"
        if self.by == "inspection":
            return f"both {self.a}" if self.equal else f"{self.a} != {self.b}"
        return f"{self.a} {'==' if self.equal else '!='} {self.b}, by {self.by}"


def compare_extents(a: Expr, b: Expr, facts: Facts) -> Comparison:
    """Compares two extents as they are written, for all sizes that `facts` allow."""
    # Importing sympy takes longer than scheduling a function, so the plain cases do without it.
    if a == b:
        return Comparison(a, b, True, "inspection")
    if None not in (as_int(a), as_int(b)):
        return Comparison(a, b, as_int(a) == as_int(b), "inspection")
    if not (facts.is_index(a) and facts.is_index(b)):  # Data, or arithmetic that may wrap, is no algebra.
        return Comparison(a, b, None, None)
    has_algebra = not all(isinstance(extent, Var | Const) for extent in (a, b))
    if has_algebra and (equal := _ask_sympy(a, b)) is not None:
        return Comparison(a, b, equal, "sympy")
    if (equal := facts.equal(a, b)) or facts.prove(negate(eq(a, b))):
        return Comparison(a, b, equal, "the assumptions")
    return Comparison(a, b, None, None)


def same_extent(a: Expr | int, b: Expr | int, facts: Facts) -> bool:
    """For primitives, whose loops have simplified extents: the normal form nearly always knows."""
    return facts.equal(a, b) or bool(compare_extents(index(a), index(b), facts).equal)


@lru_cache(maxsize=1024)
def _ask_sympy(a: Expr, b: Expr) -> bool | None:
    """Whether `a - b` is zero for all integers, or for none."""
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
                x, y = sympy.expand(convert(node.a)), sympy.expand(convert(node.b))
                if node.op in ("min", "max"):
                    return (sympy.Min if node.op == "min" else sympy.Max)(x, y)
                quotient = floordiv(x, y)
                return {"+": x + y, "-": x - y, "*": x * y, "//": quotient, "%": x - y * quotient}[node.op]
        return sympy.Dummy(integer=True)

    difference = sympy.expand(convert(a) - convert(b))
    return bool(difference == 0) if difference.is_number else None
