"""Inverts a mixed-radix index: from `x = i * 8 + j` and `j < 8`, finds `i = x // 8` and `j = x % 8`.

Three steps, repeated until none applies, undo any nest of splits and fuses:

- a sum comes apart: `i * m + j == y` gives `i == y // m` and `j == y % m`, once `0 <= j < m` is proved;
- digits join: `f // m == x` and `f % m == y` give `f == x * m + y`;
- what is solved moves to the other side: `i + j == y` and `j == x` give `i == y - x`.

Ranges come from the prover, so a predicate or an assumption counts however it is written.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from math import gcd

from looprules.analysis.arith.division import digit_splits, exact_quotient, floor_divmod
from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import ordered_terms
from looprules.analysis.arith.polynomial import ONE, ZERO, Atom, Compound, Leaf, Poly, leaf
from looprules.analysis.arith.prover import at_least, lies_below, lower_bound
from looprules.analysis.arith.ranges import UNBOUNDED
from looprules.analysis.arith.upper_bounds import peak
from looprules.tir.build import fold, index
from looprules.tir.nodes import Expr, Var
from looprules.tir.visit import substitute


class Solver:
    """Equations between polynomials over `unknowns` and expressions free of them, where `facts` hold."""

    def __init__(self, facts: Facts, unknowns: Collection[Var]) -> None:
        self.facts = facts
        self.ranges = facts.ranges
        self.unknowns = frozenset(unknowns)
        self.solved: dict[Atom, Expr] = {}
        self._pending: list[tuple[Poly, Expr]] = []
        self._joined: set[Atom] = set()
        self._respelled: set[Atom] = set()

    def add(self, poly: Poly, value: Expr) -> None:
        self._pending.append((poly, value))

    def solve(self) -> None:
        while self._use_an_equation() or self._join_digits() or self._divide_in_two_steps():
            pass

    def value(self, poly: Poly) -> Expr | None:
        """`poly` in terms of what is given, if that determines it."""
        total = index(0)
        for monomial, coefficient in ordered_terms(poly, self.ranges):
            term = index(coefficient)
            for atom in sorted(monomial, key=self.ranges.rank):
                if (factor := self._atom_value(atom)) is None:
                    return None
                term *= factor
            total += term
        return total + poly.constant

    def _atom_value(self, atom: Atom) -> Expr | None:
        if atom in self.solved:
            return self.solved[atom]
        if isinstance(atom, Leaf):
            needed = atom.variables & self.unknowns
            if any(leaf(var) not in self.solved for var in needed):
                return None
            return substitute(atom.expr, {var: self.solved[leaf(var)] for var in needed})
        if (b := self.value(atom.b)) is None:
            return None
        if (a := self.value(atom.a)) is not None:
            return fold(atom.op, a, b)
        return self._coarser_digit(atom)

    def _coarser_digit(self, atom: Compound) -> Expr | None:
        """`f // 8` from `f // 4`."""
        for known, value in self.solved.items():
            if isinstance(known, Compound) and known.op == atom.op == "//" and known.a == atom.a:
                ratio = exact_quotient(self.ranges, atom.b, known.b)
                if ratio is None or not at_least(self.ranges, ratio, 1):
                    continue
                if ratio.variables.isdisjoint(self.unknowns):
                    return value // self.facts.expr(ratio)
        return None

    def _use_an_equation(self) -> bool:
        # The shortest equation gives the plainest answer.
        self._pending.sort(key=lambda equation: len(equation[0].terms))
        for position, (poly, value) in enumerate(self._pending):
            if self._take_apart(poly, value):
                del self._pending[position]
                return True
        return False

    def _open_terms(self, poly: Poly) -> Poly:
        """The terms that have no value yet."""
        return Poly({m: c for m, c in poly.terms.items() if any(self._atom_value(x) is None for x in m)})

    def _take_apart(self, poly: Poly, value: Expr) -> bool:
        """Replaces `poly == value` by simpler equations, or by an atom's value."""
        open_terms = self._open_terms(poly)
        if open_terms == ZERO:
            return True
        if (atom := open_terms.as_atom()) and (offset := self.value(poly - open_terms)) is not None:
            self.solved[atom] = value - offset
            return True
        for stride in self._strides(open_terms):
            high, low = self.ranges.divide(open_terms, stride)
            if high == ZERO or (low == ZERO and stride == ONE):
                continue
            # What has a value already may be a shift of the low part, which keeps that in its range.
            known = poly - open_terms
            for shift in dict.fromkeys((ZERO, self.ranges.divide(known, stride)[1], known)):
                if (floor := self._window(low + shift, stride)) is None:
                    continue
                offset, divisor = self.value(known - shift + floor), self.value(stride)
                if offset is not None and divisor is not None:
                    self.add(high, (value - offset) // divisor)
                    self.add(low + shift - floor, (value - offset) % divisor)
                    return True
        # A stride that is only assumed, as that of `t * 8 % m` is where `m % 8 == 0`.
        for high, low, step in digit_splits(self.ranges, open_terms):
            if high.terms and low.terms and (offset := self.value(poly - open_terms)) is not None:
                self.add(high, (value - offset) // step * step)
                self.add(low, (value - offset) % step)
                return True
        if len(open_terms.terms) == 1 and (-open_terms).as_atom():
            self.add(-poly, 0 - value)
            return True
        return False

    def _strides(self, poly: Poly) -> Iterator[Poly]:
        """The positive weights of the atoms of `poly`, likely the largest first."""
        weights = []
        for atom in self.ranges.ranked_atoms(poly)[::-1]:
            weight = poly.split(atom)[0]
            if self._atom_value(atom) is None and self.value(weight) is not None:
                weights += [w for w in (weight, -weight) if w != ONE and at_least(self.ranges, w, 1)]
        yield from sorted(
            dict.fromkeys(weights),
            key=lambda weight: max((len(monomial), c) for monomial, c in weight.items()),
            reverse=True,
        )

    def _window(self, poly: Poly, width: Poly) -> Poly | None:
        """A `floor` that has a value, with `floor <= poly < floor + width`."""

        def candidates() -> Iterator[Poly]:
            yield ZERO
            yield -peak(self.ranges, -poly)
            if (least := lower_bound(self.ranges, poly)) not in UNBOUNDED:
                yield Poly.of(int(least))

        for floor in candidates():
            if lies_below(self.ranges, poly - floor, width) and self.value(floor) is not None:
                return floor
        return None

    def _join_digits(self) -> bool:
        for atom, value in self.solved.items():
            if not isinstance(atom, Compound) or atom.op not in ("//", "%") or atom in self._joined:
                continue
            if self.value(atom.a) is None and (equation := self._dividend(atom, value)) is not None:
                self._joined.add(atom)
                self.add(*equation)
                return True
        return False

    def _divide_in_two_steps(self) -> bool:
        """`f // (m * 8)` is also `f // 8 // m`, which may have another normal form: the one that `f // 8 % m` joins."""
        for atom, value in self.solved.items():
            if (
                isinstance(atom, Compound)
                and atom.op == "//"
                and atom.b.terms
                and atom not in self._respelled
            ):
                scale = gcd(*atom.b.terms.values(), atom.b.constant)
                if scale > 1 and self.value(atom.a) is None and at_least(self.ranges, atom.b, 1):
                    self._respelled.add(atom)
                    coarse = floor_divmod(self.ranges, atom.a, Poly.of(scale))[0]
                    self.add(floor_divmod(self.ranges, coarse, atom.b.divide_terms((), scale)[0])[0], value)
                    return True
        return False

    def _dividend(self, atom: Compound, value: Expr) -> tuple[Poly, Expr] | None:
        """An equation for `a`, where `atom` is `a // b` or `a % b` and has `value`."""
        if (divisor := self.value(atom.b)) is None:
            return None
        quotient, remainder = floor_divmod(self.ranges, atom.a, atom.b)
        if atom.op == "//":
            low = self.value(remainder)
            return None if low is None else (atom.a, value * divisor + low)
        if (high := self.value(quotient)) is not None:
            return atom.a, high * divisor + value
        # `a` takes at most `b` values, as in a rotation.
        if (floor := self._window(atom.a, atom.b)) and (start := self.value(floor)) is not None:
            return atom.a - floor, (value - start) % divisor
        # The quotient is known only as part of a sum.
        for poly, total in self._pending:
            if all(poly.terms.get(monomial) == c for monomial, c in quotient.terms.items()):
                return (poly - quotient) * atom.b + atom.a, total * divisor + value
        return None
