"""Adding facts to a `Ranges`, each with the consequences that the prover would not find by itself."""

from __future__ import annotations

from functools import reduce
from math import gcd, inf, lcm

from looprules.analysis.arith.polynomial import Atom, Compound, Leaf, Poly, compound, leaf, shared_factors
from looprules.analysis.arith.prover import at_least
from looprules.analysis.arith.ranges import UNBOUNDED, Ranges
from looprules.tir.nodes import Var


def learn_loop(ranges: Ranges, var: Var, extent: Poly) -> None:
    """Records `0 <= var < extent`."""
    learn_nonnegative(ranges, extent - 1)
    atom = leaf(var)
    _limit(ranges, atom, 0, inf)
    if var not in ranges.extents and all(ranges.order[v] < ranges.order[var] for v in extent.variables):
        ranges.extents[var] = extent
        ranges.forget_answers()
    elif ranges.extents.get(var) != extent:
        learn_nonnegative(ranges, extent - 1 - Poly.of(atom))


def learn_zero(ranges: Ranges, poly: Poly) -> None:
    atom = poly.as_atom() or (-poly).as_atom()
    if isinstance(atom, Compound) and atom.op == "%":
        divisor, term = atom.b.as_int(), atom.a.as_term()
        if divisor and term and term[0]:
            monomial, coefficient = term
            divisor = abs(divisor) // gcd(divisor, coefficient)
            ranges.multiples[monomial] = lcm(ranges.multiples.get(monomial, 1), divisor)
            ranges.forget_answers()
    learn_nonnegative(ranges, poly)
    learn_nonnegative(ranges, -poly)


def learn_nonnegative(ranges: Ranges, poly: Poly) -> None:
    """Records `poly >= 0`."""
    if not poly.terms or poly in ranges.inequalities or ranges.interval(poly)[0] >= 0:
        return
    poly -= poly.constant % ranges.stride(poly)
    poly = poly.divide_terms((), gcd(*poly.terms.values()))[0]
    if poly in ranges.inequalities:
        return
    (monomial, sign), *others = poly.terms.items()
    if not others and len(monomial) == 1:
        _limit(ranges, monomial[0], *((-poly.constant, inf) if sign > 0 else (-inf, poly.constant)))
    else:
        ranges.inequalities += (poly,)
        if not others and sign < 0 and poly.constant >= 0:
            ranges.products[monomial] = min(poly.constant, ranges.products.get(monomial, poly.constant))
        ranges.forget_answers()
    _learn_about_operands(ranges, poly)
    _learn_positive_factors(ranges)


def _limit(ranges: Ranges, atom: Atom, low: float, high: float) -> None:
    old_low, old_high = ranges.limits.get(atom, UNBOUNDED)
    ranges.limits[atom] = max(low, old_low), min(high, old_high)
    ranges.forget_answers()


def _learn_about_operands(ranges: Ranges, poly: Poly) -> None:
    """From `f // m < n` follows `f < n * m`, and from `x < min(a, b)` both `x < a` and `x < b`."""
    for atom in ranges.ranked_atoms(poly):
        factor, rest = poly.split(atom)
        sign = factor.as_int()
        if sign is None:
            continue
        if isinstance(atom, Leaf):
            if sign > 0 and not rest.terms and isinstance(atom.expr, Var) and atom.expr in ranges.extents:
                learn_nonnegative(ranges, (ranges.extents[atom.expr] - 1) * sign + rest)
            continue
        if atom.op == ("min" if sign > 0 else "max"):
            for side in sorted((atom.a, atom.b), key=ranges.poly_rank):
                learn_nonnegative(ranges, side * sign + rest)
            return
        if atom.op == "%" and sign == -1 and not rest.terms:
            _limit_lower_digits(ranges, atom, rest.constant)
        if atom.op == "//" and sign in (1, -1) and at_least(ranges, atom.b, 1):
            learn_nonnegative(
                ranges, atom.a + rest * atom.b if sign > 0 else (rest + 1) * atom.b - 1 - atom.a
            )
            return


def _limit_lower_digits(ranges: Ranges, digit: Compound, most: int) -> None:
    """From `x // 2 % 4 <= 2` follows `x % 8 <= 5`."""
    quotient, base = digit.a.as_atom(), digit.b.as_int() or 0
    if (
        isinstance(quotient, Compound)
        and quotient.op == "//"
        and min(base, unit := quotient.b.as_int() or 0) > 0
    ):
        _limit(ranges, compound("%", quotient.a, Poly.of(base * unit)), 0, (most + 1) * unit - 1)


def _learn_positive_factors(ranges: Ranges) -> None:
    """A product that exceeds something non-negative has no factor 0. This is what makes divisors positive."""
    for known in ranges.inequalities:
        positive = [(monomial, c) for monomial, c in ranges.ranked_terms(known) if c > 0]
        sums = [[term] for term in positive]
        if len(positive) > 1:
            sums.append([term for term in positive if not any(map(ranges.varies, term[0]))])
        for terms in filter(None, sums):
            common = reduce(shared_factors, (monomial for monomial, _ in terms))
            doubtful = [x for x in common if not ranges.varies(x) and ranges.atom_interval(x)[0] == 0]
            if doubtful and at_least(ranges, Poly(dict(terms)), 1):
                for atom in sorted(doubtful, key=ranges.rank):
                    learn_nonnegative(ranges, Poly.of(atom) - 1)
            # The other factor of `n * p + n * q` is a sum, which is as positive as `n` is.
            is_of_sizes = len(terms) > 1 and not any(ranges.varies(x) for term in terms for x in term[0])
            if is_of_sizes and common and ranges.product_interval(common)[0] >= 0:
                cofactor = (total := Poly(dict(terms))).divide_terms(common, 1)[0]
                if not at_least(ranges, cofactor, 1) and at_least(ranges, total, 1):
                    learn_nonnegative(ranges, cofactor - 1)
