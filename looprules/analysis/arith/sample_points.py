"""A few points at which all the facts hold. They tell the prover what is not worth trying to prove.

Most questions put to the prover have the answer no, and a counterexample is much cheaper than a search
that fails. Samples only ever stop a search, so no proof rests on them.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from math import inf, lcm
from operator import mul
from typing import TypeAlias

from looprules.analysis.arith.polynomial import Atom, Leaf, Monomial, Poly, leaf
from looprules.analysis.arith.ranges import Ranges
from looprules.tir.build import INTEGER_OPS
from looprules.tir.nodes import Var

Point: TypeAlias = dict[Atom, int]

# Stands for a size that has no bound. A prime, so that its remainders are not special.
LARGE = 1_000_003
# How many points to try inside the loops. Multiples of the golden ratio spread them evenly.
INNER_POINTS, GOLDEN = 8, 0.6180339887


class Samples:
    """Starts from a point where the facts hold, then raises one variable at a time as far as they allow.

    Of the sizes that no fact ties to another variable, and a function may have hundreds, it has only `wanted`.
    """

    def __init__(self, ranges: Ranges, wanted: frozenset[Var]) -> None:
        self._ranges = ranges
        self._columns: dict[Monomial, list[int]] = {}
        self._extents = {leaf(var): extent for var, extent in ranges.extents.items()}
        self._rules = [extent - 1 - Poly.of(atom) for atom, extent in self._extents.items() if extent.terms]
        self._rules += ranges.inequalities
        for atom, (low, high) in ranges.limits.items():
            if not isinstance(atom, Leaf) or atom.expr not in ranges.order:
                self._rules += [Poly.of(atom) - int(low)] if low != -inf else []
                self._rules += [Poly.of(int(high)) - Poly.of(atom)] if high != inf else []

        self.variables = wanted.union(ranges.extents, *(rule.variables for rule in self._rules))
        atoms = [
            leaf(var) for var in sorted(ranges.order.keys() & self.variables, key=ranges.order.__getitem__)
        ]
        sizes = [atom for atom in atoms if atom not in self._extents]
        self._points = [*islice((x for x in self._starts(atoms, sizes) if _hold(self._rules, x)), 1)]
        if self._points:
            for atom in (*sizes, *reversed(self._extents)):
                self._raise(atom)

    def least(self, poly: Poly) -> float:
        """The lowest value of `poly` among the samples."""
        try:
            rows = zip(*map(self._column, poly.terms), strict=True)
        except (KeyError, ZeroDivisionError):  # it holds a load, or is not defined everywhere
            return inf
        coefficients = poly.terms.values()
        return min((sum(map(mul, coefficients, row)) for row in rows), default=inf) + poly.constant

    def _starts(self, atoms: list[Leaf], sizes: list[Leaf]) -> Iterator[Point]:
        """The lowest point, that with the highest sizes, and some inside the loops, where an edge's tests pass."""
        point: Point = {atom: self._lowest(atom) for atom in atoms}
        yield point
        point = point | {atom: self._high_values(atom, point)[0] for atom in sizes}
        yield point
        for attempt in range(INNER_POINTS):
            point = point.copy()
            for n, (atom, extent) in enumerate(self._extents.items()):
                if not _hold([extent - 1], point):
                    return
                point[atom], step = self._lowest(atom), self._step(atom)
                room = self._high_values(atom, point)[0] - point[atom]
                point[atom] += int(room * ((attempt + 1) * (n + 1) * GOLDEN % 1)) // step * step
            yield point

    def _column(self, monomial: Monomial) -> list[int]:
        column = self._columns.get(monomial)
        if column is None:
            term = Poly.term(monomial)
            column = self._columns[monomial] = [_value(term, point) for point in self._points]
        return column

    def _step(self, atom: Leaf) -> int:
        return lcm(*(k for monomial, k in self._ranges.multiples.items() if atom in monomial))

    def _lowest(self, atom: Leaf) -> int:
        low, high = self._ranges.atom_interval(atom)
        value = int(low if low != -inf else min(high, 0))
        raised = value + -value % self._step(atom)
        return raised if raised <= high else value

    def _high_values(self, atom: Leaf, point: Point) -> list[int]:
        high = self._ranges.atom_interval(atom)[1]
        if atom in self._extents:
            high = min(high, _value(self._extents[atom], point) - 1)
        top, step = int(high if high != inf else point[atom] + LARGE), self._step(atom)
        return [max(value - value % step, point[atom]) for value in (top, top - step, top // 2, top // 1024)]

    def _raise(self, atom: Leaf) -> None:
        point = self._points[-1]
        rules = [rule for rule in self._rules if atom.expr in rule.variables]
        for value in dict.fromkeys(self._high_values(atom, point)):
            if value > point[atom] and _hold(rules, raised := point | {atom: value}):
                self._points.append(raised)
                return


def least_sample(ranges: Ranges, poly: Poly) -> float:
    """The lowest value that `poly` is seen to take."""
    samples: Samples | None = ranges.samples
    if samples is None or not poly.variables <= samples.variables:
        samples = ranges.samples = Samples(ranges, poly.variables.union(samples.variables if samples else ()))
    return samples.least(poly)


def _hold(rules: list[Poly], point: Point) -> bool:
    try:
        return all(_value(rule, point) >= 0 for rule in rules)
    except (KeyError, ZeroDivisionError):
        return False


def _value(poly: Poly, point: Point) -> int:
    total = poly.constant
    for monomial, term in poly.terms.items():
        for atom in monomial:
            if isinstance(atom, Leaf):
                term *= point[atom]
            else:
                term *= INTEGER_OPS[atom.op](_value(atom.a, point), _value(atom.b, point))
        total += term
    return total
