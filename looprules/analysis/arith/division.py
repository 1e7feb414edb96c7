"""The rules for `//` and `%`: taking a division apart, and putting digits back together."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from math import gcd

from looprules.analysis.arith.polynomial import ONE, ZERO, Atom, Compound, Poly, compound, shared_factors
from looprules.analysis.arith.prover import at_least, lies_below
from looprules.analysis.arith.ranges import UNBOUNDED, Ranges


def atom_value(ranges: Ranges, atom: Atom) -> Poly:
    """`atom`, or the only value that it can take."""
    low, high = ranges.atom_interval(atom)
    return Poly({}, int(low)) if low == high else Poly({(atom,): 1})


def floor_divmod(ranges: Ranges, a: Poly, b: Poly) -> tuple[Poly, Poly]:
    """`(a // b, a % b)` in normal form. Almost nothing is done unless `b` is proved positive."""
    result = ranges.divisions.get((a, b))
    if result is None:
        result = ranges.divisions[a, b] = _divmod(ranges, a, b)
    return result


def _divmod(ranges: Ranges, a: Poly, b: Poly) -> tuple[Poly, Poly]:
    if not a.terms and b.as_int():
        return Poly.of(a.constant // b.constant), Poly.of(a.constant % b.constant)
    if not b.terms and b.constant < 0:
        quotient, remainder = floor_divmod(ranges, -a, -b)
        return quotient, -remainder
    if b == ZERO or not at_least(ranges, b, 1):
        return atom_value(ranges, compound("//", a, b)), atom_value(ranges, compound("%", a, b))

    # (i * m + j) // m is i + j // m.
    a = recombine(ranges, a)
    whole, rest = ranges.divide(a, b)
    if not b.terms:
        whole, rest = whole + rest.constant // b.constant, rest - rest.constant // b.constant * b.constant
    if rest == ZERO:
        return whole, ZERO
    if (known := _known_quotient(ranges, rest, b)) is not None:
        return whole + known, rest - b * known
    if whole != ZERO and lies_below(ranges, a, b):
        return ZERO, a
    quotient, remainder = (
        _cancel_common_factor(ranges, rest, b)
        or _use_assumed_factor(ranges, rest, b)
        or _cancel_remainder(ranges, rest, b)
        or (_quotient(ranges, rest, b), _remainder(ranges, rest, b))
    )
    return whole + quotient, remainder


def _known_quotient(ranges: Ranges, a: Poly, b: Poly) -> int | None:
    """`a // b`, if it is the same everywhere."""
    low, high = ranges.interval(a)
    if not b.terms and low not in UNBOUNDED and high not in UNBOUNDED:
        if low // b.constant == high // b.constant:
            return int(low // b.constant)
        if not ranges.inequalities:
            return None
    return next((q for q in (0, -1) if lies_below(ranges, a - b * q, b)), None)


def _cancel_common_factor(ranges: Ranges, a: Poly, b: Poly) -> tuple[Poly, Poly] | None:
    """`(t * 8 + v) // 32` is `t // 4` if `v < 8`: a part below a common factor never carries."""
    term = b.as_term()
    if term is None:
        return None
    factors, scale = term
    candidates = {(shared_factors(monomial, factors), gcd(c, scale)) for monomial, c in a.terms.items()}
    for common, k in sorted(candidates, key=lambda c: (len(c[0]), c[1], ranges.monomial_rank(c[0])))[::-1]:
        unit = Poly.term(common, k)
        if unit in (ONE, b) or not at_least(ranges, unit, 1):
            continue
        high, low = a.divide_terms(common, k)
        if not common:
            high, low = high + low.constant // k, low - low.constant // k * k
        if (carry := _known_quotient(ranges, low, unit)) is not None:
            quotient, remainder = floor_divmod(ranges, high + carry, b.divide_terms(common, k)[0])
            return quotient, (remainder - carry) * unit + low
    return None


def _use_assumed_factor(ranges: Ranges, a: Poly, b: Poly) -> tuple[Poly, Poly] | None:
    """A factor that is only assumed, as in `m % 8 == 0`, cannot be cancelled, but it still stops a carry."""
    if not ranges.multiples:
        return None
    modulus = gcd(ranges.stride(b), b.constant)
    for high, low, step in digit_splits(ranges, a, modulus):
        if high != ZERO and low != ZERO:
            quotient, remainder = floor_divmod(ranges, high, b)
            return quotient, (low if Poly.of(step) == b else remainder + low)
    return None


def digit_splits(ranges: Ranges, poly: Poly, modulus: int = 0) -> Iterator[tuple[Poly, Poly, int]]:
    """Each `(high, low, step)` with `poly == high + low`, `0 <= low < step`, and `step` dividing `high`
    and `modulus`. The largest step comes first."""
    divisors = {monomial: ranges.term_divisor(monomial, c) for monomial, c in poly.terms.items()}
    steps = []
    for divisor in sorted(divisors.values(), reverse=True):
        modulus = gcd(modulus, divisor)
        steps.append(modulus)
    for step in dict.fromkeys(steps):
        if step > 1:
            low = Poly({m: c for m, c in poly.terms.items() if divisors[m] % step}, poly.constant)
            least, most = ranges.interval(low)
            if least not in UNBOUNDED and most not in UNBOUNDED and least // step == most // step:
                low -= int(least) // step * step
                yield poly - low, low, step


def _atoms(ranges: Ranges, poly: Poly, op: str) -> list[Compound]:
    found = {x for monomial in poly.terms for x in monomial if isinstance(x, Compound) and x.op == op}
    return sorted(found, key=ranges.rank, reverse=True)


def _remainders(ranges: Ranges, poly: Poly) -> Iterator[tuple[Compound, Poly, Poly]]:
    """Each `(atom, factor, rest)` where `poly == factor * atom + rest` and `atom` is a `%`."""
    for atom in _atoms(ranges, poly, "%"):
        factor, rest = poly.split(atom)
        if atom not in factor.atoms:
            yield atom, factor, rest


def exact_quotient(ranges: Ranges, a: Poly, b: Poly) -> Poly | None:
    quotient, rest = ranges.divide(a, b)
    return quotient if rest == ZERO else None


def _cancel_remainder(ranges: Ranges, a: Poly, b: Poly) -> tuple[Poly, Poly] | None:
    """Divides what holds a remainder by a multiple of `b`: `x % 12` by 3, or `x - x % 8 + v` by 8."""
    for atom, factor, rest in _remainders(ranges, a):
        times = exact_quotient(ranges, factor * atom.b, b)
        if times is None or not at_least(ranges, atom.b, 1):
            continue
        if factor == ONE and rest == ZERO:
            quotient, remainder = floor_divmod(ranges, atom.a, b)
            return floor_divmod(ranges, quotient, times)[1], remainder
        opened = factor * atom.a + rest
        if len(opened.terms) < len(a.terms):
            quotient, remainder = floor_divmod(ranges, opened, b)
            return quotient - times * floor_divmod(ranges, atom.a, atom.b)[0], remainder
    return None


def _quotient(ranges: Ranges, a: Poly, b: Poly) -> Poly:
    """`a // b`, in the one form that all the ways to write this digit share."""
    modulus = gcd(ranges.stride(b), b.constant)
    for atom in _atoms(ranges, a, "//"):
        factor, rest = a.split(atom)
        # (x // c + y) // b is (x + y * c) // (c * b).
        if factor == ONE and at_least(ranges, atom.b, 1):
            return floor_divmod(ranges, atom.a + rest * atom.b, recombine(ranges, atom.b * b))[0]
        # x // 8 * 8 // m is x // m if 8 divides m.
        step = factor.as_int() or 0
        if factor == atom.b and step > 0 and gcd(modulus, ranges.stride(rest), rest.constant) % step == 0:
            return floor_divmod(ranges, rest + atom.a, b)[0]
    # x % 24 // 16 is x // 8 % 3 // 2.
    inner = a.as_atom()
    if isinstance(inner, Compound) and inner.op == "%" and not inner.b.terms and not b.terms:
        common = gcd(inner.b.constant, b.constant)
        if 1 < common < min(inner.b.constant, b.constant):
            digit = floor_divmod(ranges, a, Poly.of(common))[0]
            return floor_divmod(ranges, digit, Poly.of(b.constant // common))[0]
    return atom_value(ranges, compound("//", a, b))


def _remainder(ranges: Ranges, a: Poly, b: Poly) -> Poly:
    inner = (a - a.constant).as_atom()
    if isinstance(inner, Compound) and inner.op == "%" and inner.b == b:
        return floor_divmod(ranges, inner.a + a.constant, b)[1]
    if not b.terms and ranges.multiples:
        kept = {m: c for m, c in a.terms.items() if ranges.term_divisor(m, c) % b.constant}
        if len(kept) < len(a.terms):
            return floor_divmod(ranges, Poly(kept, a.constant), b)[1]
    return atom_value(ranges, compound("%", a, b))


def recombine(ranges: Ranges, poly: Poly) -> Poly:
    """Joins digits that were split: `f // m * m + f % m` is `f`."""
    if Compound not in map(type, chain.from_iterable(poly.terms)):
        return poly
    while (joined := _join_digits(ranges, poly) or _undo_exact_division(ranges, poly)) is not None:
        poly = joined
    return poly


def _join_digits(ranges: Ranges, poly: Poly) -> Poly | None:
    if len(poly.terms) < 2:
        return None
    for atom, factor, rest in _remainders(ranges, poly):
        quotient = floor_divmod(ranges, atom.a, atom.b)[0]
        weight = factor * atom.b
        upper = quotient * weight
        if len(atom.b.terms) == 1:
            upper = _undo_exact_division(ranges, upper) or upper
        if upper.terms and all(rest.terms.get(monomial) == c for monomial, c in upper.terms.items()):
            return rest - upper + factor * atom.a
        # f // 3 % 4 * 3 + f % 3 is f % 12.
        for other, other_factor, others in _remainders(ranges, rest):
            above = other.a - quotient
            if other_factor != weight or not quotient.terms or not above.atoms.isdisjoint(quotient.atoms):
                continue
            if at_least(ranges, atom.b, 1) and at_least(ranges, other.b, 1):
                joined = floor_divmod(ranges, above * atom.b + atom.a, atom.b * other.b)[1]
                return others + factor * joined
    return None


def _undo_exact_division(ranges: Ranges, poly: Poly) -> Poly | None:
    """`m // 8 * 8` is `m` where `m % 8 == 0`."""
    for atom in _atoms(ranges, poly, "//"):
        factor, rest = poly.split(atom)
        times = exact_quotient(ranges, factor, atom.b)
        if times is not None and floor_divmod(ranges, atom.a, atom.b)[1] == ZERO:
            return times * atom.a + rest
    return None
