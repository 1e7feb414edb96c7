"""Repairs: how a partial sum is brought up to date when a value that all its terms used has changed.

For a term `g(r, data)` a repair is a basis of terms, `g` first, and a matrix `A(old, new)` that is free of the
data, with `basis(new) = A basis(old)`. Being linear, `A` carries whole sums from `old` to `new`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

from looprules.analysis.numerics.float_terms import uncast
from looprules.tir.build import binary, cast, const
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Call, Cast, Const, Expr, Var
from looprules.tir.visit import substitute, variables

# Each exponential, with the natural logarithm of its base.
EXPONENTIALS = {"exp": 1.0, "fast_exp": 1.0, "exp2": math.log(2)}
# A basis takes an accumulator for each term, so polynomials are repaired up to the fourth degree.
MAX_BASIS = 5

# What matrices are written over, in each type that they are computed in.
OLD = {dtype: Var("old", dtype) for dtype in (DType.FLOAT32, DType.FLOAT64)}
NEW = {dtype: Var("new", dtype) for dtype in OLD}


@dataclass(frozen=True, slots=True)
class Repair:
    basis: tuple[Expr, ...]
    matrix: tuple[tuple[Expr, ...], ...]

    def at(self, old: Expr, new: Expr) -> list[list[Expr]]:
        dtype = self.matrix[0][0].dtype
        values = {OLD[dtype]: old, NEW[dtype]: new}
        return [[substitute(entry, values) for entry in row] for row in self.matrix]


def working_dtype(dtype: DType) -> DType:
    """The type in which a sum of `dtype` is repaired."""
    return dtype if dtype is DType.FLOAT64 else DType.FLOAT32


def exponential_repair(op: str, old: Expr, new: Expr, rate: float = 1.0) -> Expr:
    """The repair of `op((x - r) * rate)`, whatever data multiply it."""
    gap = binary("-", old, new)
    return Call(op, (gap if rate == 1 else binary("*", gap, const(rate, gap.dtype)),), gap.dtype)


def scaled(expr: Expr) -> tuple[Expr, float]:
    """`expr` as an expression times a literal, but for roundings."""
    match uncast(expr):
        case Binary("*", other, Const(value=factor)) | Binary("*", Const(value=factor), other):
            inner, rate = scaled(other)
            return inner, rate * factor
        case Binary("/", other, Const(value=divisor)) if divisor:
            inner, rate = scaled(other)
            return inner, rate / divisor
    return expr, 1.0


def repair_of(term: Expr, r: Var, dtype: DType) -> Repair | None:
    """The repair of `term` for a change of `r`, computed in `dtype`. Roundings count as exact."""
    return known_repair(term, r, dtype) or derive_repair(term, r, dtype)


def known_repair(term: Expr, r: Var, dtype: DType) -> Repair | None:
    """The repair of a softmax's weight, which is common enough to spare the import of sympy."""
    part = uncast(term)
    while (
        isinstance(part, Binary) and part.op == "*" and (r in variables(part.a)) != (r in variables(part.b))
    ):
        part = uncast(part.a if r in variables(part.a) else part.b)
    if isinstance(part, Call) and part.op in EXPONENTIALS:
        gap, rate = scaled(part.args[0])
        match uncast(gap):
            case Binary("-", x, shift) if uncast(shift) is r and r not in variables(x):
                return Repair((term,), ((exponential_repair(part.op, OLD[dtype], NEW[dtype], rate),),))
    return None


class _NoRepair(Exception):
    pass


@lru_cache(maxsize=256)
def derive_repair(term: Expr, r: Var, dtype: DType) -> Repair | None:
    """Proposes a matrix, and accepts it only if sympy simplifies `A basis(old) - basis(new)` to 0."""
    import sympy  # It takes longer to import than a function takes to schedule.

    old, new = sympy.symbols("old new", real=True)
    bridge = _Bridge(r, old, dtype)
    try:
        formula = bridge.to_sympy(term)
        if formula.is_polynomial(old):
            # The derivatives are a basis, and Taylor's series, which ends, is the matrix.
            size = max(sympy.degree(formula, old), 0) + 1
            if size > MAX_BASIS:
                return None
            basis = [sympy.factor(sympy.diff(formula, old, n)) for n in range(size)]
            steps = [(new - old) ** n / math.factorial(n) for n in range(size)]
            matrix = sympy.Matrix([[0] * n + steps[: size - n] for n in range(size)])
        else:
            basis, matrix = [formula], sympy.Matrix([[sympy.simplify(formula.subs(old, new) / formula)]])
        gap = matrix * sympy.Matrix(basis) - sympy.Matrix(basis).subs(old, new)
        if not (matrix.free_symbols <= {old, new} and sympy.simplify(gap).is_zero_matrix):
            return None
        terms = (term, *map(bridge.from_sympy, basis[1:]))
        bridge.values |= {old: OLD[dtype], new: NEW[dtype]}
        return Repair(terms, tuple(tuple(map(bridge.from_sympy, row)) for row in matrix.tolist()))
    except _NoRepair:
        return None


class _Bridge:
    """Floats as sympy's reals. Each largest part of a term that does not use `r` is one symbol."""

    def __init__(self, r: Var, symbol: Any, dtype: DType) -> None:
        self.r, self.dtype = r, dtype
        self.symbols: dict[Expr, Any] = {r: symbol}
        self.values: dict[Any, Expr] = {symbol: r}

    def to_sympy(self, expr: Expr) -> Any:
        import sympy

        match expr:
            case Const() if math.isfinite(expr.value):
                return sympy.Rational(expr.value)
            case Cast() if uncast(expr) is not expr:
                return self.to_sympy(expr.value)
            case _ if expr is self.r or self.r not in variables(expr):
                if expr not in self.symbols:
                    self.symbols[expr] = sympy.Symbol(f"data{len(self.symbols)}", real=True)
                    self.values[self.symbols[expr]] = expr
                return self.symbols[expr]
            case Binary(op="+" | "-" | "*" | "/"):
                a, b = self.to_sympy(expr.a), self.to_sympy(expr.b)
                return {"+": a + b, "-": a - b, "*": a * b, "/": a / b}[expr.op]
            case Call(op="exp" | "fast_exp" | "exp2"):
                return (2 if expr.op == "exp2" else sympy.E) ** self.to_sympy(expr.args[0])
            case Call(op="fast_reciprocal" | "fast_reciprocal_ftz"):
                return 1 / self.to_sympy(expr.args[0])
            case Call(op="pow", args=(base, Const(value=power))) if float(power).is_integer():
                return self.to_sympy(base) ** int(power)
        raise _NoRepair

    def from_sympy(self, formula: Any) -> Expr:
        import sympy

        if formula.is_Symbol:
            return cast(self.dtype, self.values[formula])
        if formula.is_number:
            return const(float(formula), self.dtype)
        if formula.is_Add:
            return reduce(lambda a, b: binary("+", a, b), map(self.from_sympy, formula.args))
        above, below = formula.as_numer_denom()
        if formula.is_Mul and not below.is_number:
            # Powers of a ratio stay in range where the ratio of powers would not.
            powers = [factor.as_base_exp() for factor in formula.args]
            if len(powers) == 2 and powers[0][1] == -powers[1][1] and powers[0][1].is_Integer:
                (base, power), (divisor, _) = sorted(powers, key=lambda pair: -pair[1])
                return _power(binary("/", self.from_sympy(base), self.from_sympy(divisor)), int(power))
            return binary("/", self.from_sympy(above), self.from_sympy(below))
        if formula.is_Mul:
            return reduce(lambda a, b: binary("*", a, b), map(self.from_sympy, formula.args))
        base, power = formula.as_base_exp()
        if power.is_Integer and power > 1:
            return _power(self.from_sympy(base), int(power))
        if base in (2, sympy.E):
            return Call("exp2" if base == 2 else "exp", (self.from_sympy(sympy.factor(power)),), self.dtype)
        raise _NoRepair


def _power(base: Expr, power: int) -> Expr:
    return reduce(lambda a, b: binary("*", a, b), [base] * power)
