"""What is known about atoms, and the cheap conclusions: intervals, common divisors and an order."""

from __future__ import annotations

from math import gcd, inf
from typing import Any, TypeAlias

from looprules.analysis.arith.polynomial import ZERO, Atom, Compound, Leaf, Monomial, Poly, without
from looprules.tir.nodes import Binary, Call, Cast, Const, Expr, Load, Select, Var
from looprules.tir.visit import subexprs

# Inclusive. An end is an int, or an infinity where there is no bound.
Interval: TypeAlias = tuple[float, float]
Rank: TypeAlias = tuple[Any, ...]
UNBOUNDED: Interval = (-inf, inf)


class Ranges:
    """The state behind a `Facts`, empty or copied from `old`. Only `assume.py` changes one, and only a copy."""

    def __init__(self, old: Ranges | None = None) -> None:
        self.order: dict[Var, int] = old.order.copy() if old else {}  # when each variable became known
        self.extents: dict[Var, Poly] = old.extents.copy() if old else {}  # of loops and block iterators
        self.limits: dict[Atom, Interval] = old.limits.copy() if old else {}
        self.products: dict[Monomial, int] = old.products.copy() if old else {}  # as in n * m <= 4096
        self.multiples: dict[Monomial, int] = old.multiples.copy() if old else {}  # as in m % 8 == 0
        self.inequalities: tuple[Poly, ...] = old.inequalities if old else ()  # each is >= 0
        self._ranks: dict[Atom, Rank] = old._ranks.copy() if old else {}
        self.forget_answers()

    def forget_answers(self) -> None:
        self._intervals: dict[Atom, Interval] = {}
        self._product_intervals: dict[Monomial, Interval] = {}
        self.samples: Any = None  # `sample_points` makes them when they are first asked for
        self.lower_bounds: dict[tuple[Poly, float], float] = {}
        self.ceilings: dict[Atom, list[Poly]] = {}
        self.divisions: dict[tuple[Poly, Poly], tuple[Poly, Poly]] = {}

    def add_box(self, old: Ranges, atom: Leaf, var: Var, extent: int) -> None:
        """Adds to a copy of `old` a new variable with a constant extent, which changes no other's interval."""
        self.order[var], self.extents[var], self.limits[atom] = len(self.order), Poly({}, extent), (0, inf)
        self._ranks[atom] = (self.order[var], 0)
        self._intervals = {**old._intervals, atom: (0, extent - 1)}

    def rank(self, atom: Atom) -> Rank:
        """Sorts atoms by their latest variable, and an atom after its parts. Alike in every run."""
        rank = self._ranks.get(atom)
        if rank is None:
            latest = max((self.order[var] for var in atom.variables), default=-1)
            if isinstance(atom, Compound):
                depth = 1 + max((self.rank(part)[1] for part in atom.a.atoms | atom.b.atoms), default=0)
                sides = [self.poly_rank(atom.a), self.poly_rank(atom.b)]
                rank = (latest, depth, atom.op, sides if atom.op in ("//", "%") else sorted(sides))
            elif isinstance(atom.expr, Var):
                rank = (latest, 0)
            else:
                rank = (latest, 1, "", [self._label(node) for node in subexprs(atom.expr)])
            self._ranks[atom] = rank
        return rank

    def monomial_rank(self, monomial: Monomial) -> Rank:
        if len(monomial) == 1:
            return (self.rank(monomial[0]),)
        return tuple(sorted(map(self.rank, monomial), reverse=True))

    def poly_rank(self, poly: Poly) -> Rank:
        return tuple(sorted(((self.monomial_rank(m), c) for m, c in poly.items()), reverse=True))

    def ranked_terms(self, poly: Poly, atom: Atom | None = None) -> list[tuple[Monomial, int]]:
        """All terms but the constant, or those that hold `atom`, with the innermost variables' first."""
        terms = [term for term in poly.terms.items() if atom is None or atom in term[0]]
        if len(terms) > 1:
            terms.sort(key=lambda term: self.monomial_rank(term[0]), reverse=True)
        return terms

    def ranked_atoms(self, poly: Poly) -> list[Atom]:
        return sorted(poly.atoms, key=self.rank, reverse=True)

    def _label(self, node: Expr) -> str:
        match node:
            case Var():
                return f"{self.order[node]:06}"
            case Const():
                return repr(node.value)
            case Binary() | Call():
                return node.op
            case Load():
                return node.buffer.name
        return node.dtype

    def varies(self, atom: Atom) -> bool:
        """Whether `atom` depends on a loop."""
        return not self.extents.keys().isdisjoint(atom.variables)

    def divide(self, a: Poly, b: Poly) -> tuple[Poly, Poly]:
        """Long division of polynomials: a `(quotient, rest)` with `a == quotient * b + rest`."""
        if term := b.as_term():
            return a.divide_terms(*term)
        if not b.terms:
            return ZERO, a
        lead = max(b.terms, key=lambda monomial: (len(monomial), self.monomial_rank(monomial)))
        quotient = ZERO
        while (step := a.divide_terms(lead, b.terms[lead])[0]) != ZERO:
            quotient, a = quotient + step, a - step * b
        return quotient, a

    def term_divisor(self, monomial: Monomial, coefficient: int) -> int:
        """The greatest constant known to divide the term."""
        for factors, divisor in self.multiples.items():
            if (rest := without(monomial, factors)) is not None:
                monomial, coefficient = rest, coefficient * divisor
        for atom in monomial if self.multiples else ():
            if isinstance(atom, Compound) and atom.op == "%":
                coefficient *= gcd(
                    *(self.term_divisor(*term) for x in (atom.a, atom.b) for term in x.items())
                )
        return abs(coefficient) or 1

    def stride(self, poly: Poly) -> int:
        """The greatest constant known to divide every term but the constant; 0 if there is no such term."""
        if not self.multiples:
            return gcd(*poly.terms.values())
        return gcd(*(self.term_divisor(*term) for term in poly.terms.items()))

    def interval(self, poly: Poly) -> Interval:
        """Bounds that take each term by itself."""
        low: float = poly.constant
        high: float = poly.constant
        for monomial, coefficient in poly.terms.items():
            a, b = self._product_intervals.get(monomial) or self.product_interval(monomial)
            if coefficient < 0:
                a, b = b, a
            low += a * coefficient
            high += b * coefficient
        return low, high

    def product_interval(self, monomial: Monomial) -> Interval:
        known = self._product_intervals.get(monomial)
        if known is None and len(monomial) == 1:
            known = self._product_intervals[monomial] = self.atom_interval(monomial[0])
        elif known is None:
            low: float = 1
            high: float = 1
            for atom in monomial:
                corners = [x * y if x and y else 0 for x in (low, high) for y in self.atom_interval(atom)]
                low, high = min(corners), max(corners)
            known = self._product_intervals[monomial] = low, min(high, self._product_limit(monomial))
        return known

    def _product_limit(self, monomial: Monomial) -> float:
        """A bound on a product also bounds some of its factors, if the others are positive."""
        best = inf
        for product, limit in self.products.items():
            others = without(product, monomial)
            if others is not None and all(self.limits.get(atom, UNBOUNDED)[0] >= 1 for atom in others):
                for atom in others:
                    limit //= int(self.limits[atom][0])
                best = min(best, limit)
        return best

    def atom_interval(self, atom: Atom) -> Interval:
        known = self._intervals.get(atom)
        if known is None:
            low, high = self.limits.get(atom, UNBOUNDED)
            a, b = self._leaf_interval(atom) if isinstance(atom, Leaf) else self._compound_interval(atom)
            known = self._intervals[atom] = max(low, a), min(high, b, self._product_limit((atom,)))
        return known

    def _leaf_interval(self, atom: Leaf) -> Interval:
        if isinstance(atom.expr, Var) and atom.expr in self.extents:
            return 0, self.interval(self.extents[atom.expr])[1] - 1
        return _type_interval(atom.expr)

    def _compound_interval(self, atom: Compound) -> Interval:
        (a_low, a_high), (b_low, b_high) = self.interval(atom.a), self.interval(atom.b)
        if atom.op == "min":
            return min(a_low, b_low), min(a_high, b_high)
        if atom.op == "max":
            return max(a_low, b_low), max(a_high, b_high)
        if not 1 <= b_low <= b_high:
            return UNBOUNDED
        if atom.op == "%":
            return 0, min(b_high - 1, a_high if a_low >= 0 else inf)
        return (
            _floor_divide(a_low, b_high if a_low >= 0 else b_low),
            _floor_divide(a_high, b_low if a_high >= 0 else b_high),
        )


def _floor_divide(a: float, b: float) -> float:
    if a in UNBOUNDED:
        return a
    return a // b if b != inf else -(a < 0)


def _type_interval(expr: Expr) -> Interval:
    """What the types and literals of an opaque integer say about its value."""
    match expr:
        case Const():
            return expr.value, expr.value
        case Select():
            a, b = _type_interval(expr.then), _type_interval(expr.otherwise)
            return min(a[0], b[0]), max(a[1], b[1])
        case Cast() if not expr.value.dtype.is_float:
            low, high = _type_interval(expr.value)
            if expr.dtype.lowest <= low and high <= expr.dtype.highest:
                return low, high
    return UNBOUNDED if expr.dtype.is_index else (expr.dtype.lowest, expr.dtype.highest)
