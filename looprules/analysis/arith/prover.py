"""Lower bounds of polynomials, by eliminating one atom at a time.

To bound `n * m - 1 - (i * m + j)`, put the innermost variable at its worst, `j = m - 1`, then `i = n - 1`,
and 0 is left. An atom may have several bounds, and an assumption may cancel it, so this is a search. It
gives up after a fixed number of steps, and what it has found by then is still a bound.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd, inf
from typing import TypeAlias

from looprules.analysis.arith.polynomial import ZERO, Atom, Compound, Leaf, Poly, compound, without
from looprules.analysis.arith.ranges import UNBOUNDED, Ranges
from looprules.analysis.arith.sample_points import least_sample
from looprules.analysis.arith.upper_bounds import ceilings

# Proofs about real schedules take a few dozen steps at most. The limit bounds the cost of a failure.
MAX_STEPS = 150

Assumptions: TypeAlias = tuple[Poly, ...]  # each is >= 0


def lower_bound(ranges: Ranges, poly: Poly, goal: float = inf) -> float:
    """A number that `poly` is never below. The search stops as soon as it reaches `goal`."""
    key = poly, goal
    bound = ranges.lower_bounds.get(key)
    if bound is None:
        bound = ranges.lower_bounds[key] = _Search(ranges).lower(poly, goal, ranges.inequalities)
    return bound


def at_least(ranges: Ranges, poly: Poly, goal: int = 0) -> bool:
    """Whether `poly >= goal` is proved."""
    low, high = ranges.interval(poly)
    return low >= goal or (high >= goal and lower_bound(ranges, poly, goal) >= goal)


def lies_below(ranges: Ranges, poly: Poly, extent: Poly) -> bool:
    """Whether `0 <= poly < extent` is proved."""
    return at_least(ranges, extent - poly, 1) and at_least(ranges, poly)


def is_zero(ranges: Ranges, poly: Poly) -> bool:
    return poly == ZERO or (at_least(ranges, poly) and at_least(ranges, -poly))


class _Search:
    """One query. Searches share no partial results, so an answer never depends on earlier queries."""

    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.steps = 0

    def lower(self, poly: Poly, goal: float, unused: Assumptions) -> float:
        """`unused` holds the assumptions that this branch of the search may still call on."""
        best, high = self.ranges.interval(poly)
        if best >= goal or not poly.terms or (high < goal < inf):
            return best
        # The values of `poly` are `stride` apart, so a bound may be rounded up to the next of them.
        stride = self.ranges.stride(poly)
        if goal != inf:
            goal -= (goal - poly.constant - 1) % stride
        if best < goal and self.steps < MAX_STEPS and not self.is_box(poly, unused):
            self.steps += 1
            high = min(high, least_sample(self.ranges, poly))
            is_open = best < high and not high < goal < inf
            for bound in self.eliminate(poly, goal, unused) if is_open else ():
                best = max(best, bound)
                if best >= min(goal, high) or self.steps >= MAX_STEPS:
                    break
        return best if best in UNBOUNDED else best + (poly.constant - best) % stride

    def is_box(self, poly: Poly, unused: Assumptions) -> bool:
        """Whether `poly` is a sum of unrelated variables, so that its interval cannot be bettered."""
        for monomial in poly.terms:
            atom = monomial[0]
            if len(monomial) > 1 or isinstance(atom, Compound):
                return False
            if any(bound.terms for bound in ceilings(self.ranges, atom)):
                return False
            if any(atom in other for known in unused for other in known.terms):
                return False
        return True

    def holds(self, poly: Poly, unused: Assumptions) -> bool:
        return (self.lower(poly, 0, unused) if poly.terms else poly.constant) >= 0

    def scaled(self, multiple: Poly, scale: int, goal: float, unused: Assumptions) -> float:
        """A lower bound of an integer that, times `scale`, is at least `multiple`."""
        bound = self.lower(multiple, (goal - 1) * scale + 1, unused)
        return bound if bound in UNBOUNDED else -(-bound // scale)

    def eliminate(self, poly: Poly, goal: float, unused: Assumptions) -> Iterator[float]:
        """Bounds from each way to be rid of the innermost atom in which `poly` is monotonic."""
        for atom in self.ranges.ranked_atoms(poly):
            factor, rest = poly.split(atom)
            # An assumption that shortens `poly` is likely the one meant for it. The others come later.
            uses = list(self.cancel(poly, atom, unused))
            for shorter, scale, left in uses:
                if len(shorter.terms) < len(poly.terms):
                    yield self.scaled(shorter, scale, goal, left)
            rising = self.holds(factor, unused)
            monotonic = rising or self.holds(-factor, unused)
            for worst in self.extremes(atom, rising, unused) if monotonic else ():
                yield self.lower(factor * worst + rest, goal, unused)
            for longer, scale, left in uses:
                if len(longer.terms) >= len(poly.terms):
                    yield self.scaled(longer, scale, goal, left)
            if not monotonic:
                continue
            if isinstance(atom, Compound):
                yield from self.open_up(atom, factor, rest, rising, goal, unused)
            # Opening up a weighted quotient loses its rounding, which may matter less once others are gone.
            if isinstance(atom, Leaf) or atom.op != "//" or factor.as_int() in (1, -1) or goal == inf:
                return

    def cancel(self, poly: Poly, atom: Atom, unused: Assumptions) -> Iterator[tuple[Poly, int, Assumptions]]:
        """Subtracts a multiple of an assumption, which is >= 0, so that a term with `atom` vanishes.

        Gives what remains, the number by which `poly` had to be scaled, and the other assumptions.
        """
        own_terms = self.ranges.ranked_terms(poly, atom) if unused else []
        for known in unused:
            pairs = (
                (others, abs(c), abs(k))
                for theirs, k in self.ranges.ranked_terms(known, atom)
                for ours, c in own_terms
                if c * k > 0 and (others := without(ours, theirs)) is not None
                if self.ranges.product_interval(others)[0] >= 0
            )
            if pair := next(pairs, None):
                others, c, k = pair
                common = gcd(c, k)
                remainder = poly * (k // common) - known * Poly.term(others, c // common)
                yield remainder, k // common, tuple(other for other in unused if other is not known)

    def extremes(self, atom: Atom, lowest: bool, unused: Assumptions) -> Iterator[Poly]:
        """Lower or upper bounds of `atom`."""
        low, high = self.ranges.atom_interval(atom)
        if lowest:
            if low < 0 and isinstance(atom, Compound) and self.is_natural_division(atom, unused):
                low = 0
            if low != -inf:
                yield Poly.of(int(low))
            return
        symbolic = ceilings(self.ranges, atom)
        yield from symbolic
        if high != inf and all(high < self.ranges.interval(bound)[1] for bound in symbolic):
            yield Poly.of(int(high))

    def is_natural_division(self, atom: Compound, unused: Assumptions) -> bool:
        """Whether `atom` is a quotient or remainder that cannot be negative."""
        if atom.op not in ("//", "%") or not self.holds(atom.b - 1, unused):
            return False
        return atom.op == "%" or self.holds(atom.a, unused)

    def open_up(
        self, atom: Compound, factor: Poly, rest: Poly, rising: bool, goal: float, unused: Assumptions
    ) -> Iterator[float]:
        """Bounds of `factor * atom + rest` from the definition of `atom`."""
        a, b = atom.a, atom.b
        if atom.op in ("min", "max"):
            sides = sorted((a, b), key=self.ranges.poly_rank)
            bounds = (self.lower(factor * side + rest, goal, unused) for side in sides)
            if rising == (atom.op == "max"):
                yield from bounds
            else:
                yield min(bounds)
            return
        if not self.holds(b - 1, unused):
            return
        if atom.op == "%":
            if not rising and not ceilings(self.ranges, atom):
                yield self.lower(factor * (b - 1) + rest, goal, unused)
            if not a.variables.isdisjoint(rest.variables):
                yield self.lower(factor * (a - b * Poly.of(compound("//", a, b))) + rest, goal, unused)
            return
        if factor.as_int() not in (1, -1):
            # A digit with a weight: bound the digit alone, or the weight would multiply its rounding.
            weight, digit = (factor, Poly.of(atom)) if rising else (-factor, -Poly.of(atom))
            whole, part = self.ranges.divide(rest, weight)
            for spare in (1, 0) if whole.terms else ():
                if self.holds(digit + whole - spare, unused):
                    yield self.lower(part + weight * spare, goal, unused)
                    break
        a, b = _through_finer_quotient(self.ranges, atom, rest) or (a, b)
        # a - b < (a // b) * b <= a
        worst = a - b + 1 if rising else a
        if rising and not b.terms:
            worst += (a.constant - worst.constant) % gcd(self.ranges.stride(a), b.constant)
        times, left_over = self.ranges.divide(factor, b)
        if left_over == ZERO:
            yield self.lower(times * worst + rest, goal, unused)
        elif not b.terms:
            yield self.scaled(factor * worst + rest * b, b.constant, goal, unused)
        elif goal != inf and self.holds(factor * worst + (rest - int(goal) + 1) * b - 1, unused):
            yield goal


def _through_finer_quotient(ranges: Ranges, atom: Compound, rest: Poly) -> tuple[Poly, Poly] | None:
    """Beside `m = (w + 1) // 2` in `rest`, `(w + 15) // 16` is `(m + 7) // 8`: their roundings are not unrelated."""
    for other in ranges.ranked_atoms(rest) if not atom.b.terms else ():
        if isinstance(other, Compound) and other.op == "//" and (unit := other.b.as_int() or 0) > 0:
            gap = (atom.a - other.a).as_int()
            if gap is not None and gap % unit == atom.b.constant % unit == 0:
                return Poly.of(other) + gap // unit, Poly.of(atom.b.constant // unit)
    return None
