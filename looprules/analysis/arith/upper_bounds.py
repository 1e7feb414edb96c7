"""Upper bounds that can be read off an atom or a polynomial, with no search."""

from __future__ import annotations

from collections.abc import Iterator

from looprules.analysis.arith.polynomial import Atom, Compound, Leaf, Poly
from looprules.analysis.arith.ranges import Ranges
from looprules.tir.nodes import Var


def ceilings(ranges: Ranges, atom: Atom) -> list[Poly]:
    """Upper bounds of `atom` that can be read off, such as `n - 1` for `f // m` where `f < n * m`."""
    if atom not in ranges.ceilings:
        ranges.ceilings[atom] = list(dict.fromkeys(_ceilings(ranges, atom)))
    return ranges.ceilings[atom]


def _ceilings(ranges: Ranges, atom: Atom) -> Iterator[Poly]:
    if isinstance(atom, Leaf):
        if isinstance(atom.expr, Var) and atom.expr in ranges.extents:
            yield ranges.extents[atom.expr] - 1
        return
    least_divisor = ranges.interval(atom.b)[0]
    if atom.op == "%" and least_divisor >= 1:
        yield atom.b - 1
    elif atom.op == "//" and least_divisor >= 1 and any(map(ranges.varies, atom.a.atoms)):
        for bound in (*_assumed_bounds(ranges, atom.a), atom.a):
            if any(isinstance(x, Compound) and ranges.rank(x) >= ranges.rank(atom) for x in bound.atoms):
                continue  # its peak could depend on the ceiling that we are looking for
            top = peak(ranges, bound)
            if not any(map(ranges.varies, top.atoms)):
                quotient, rest = ranges.divide(top, atom.b)
                high = ranges.interval(rest)[1]
                if high < least_divisor:
                    yield quotient - (high < 0)


def _assumed_bounds(ranges: Ranges, poly: Poly) -> Iterator[Poly]:
    """Upper bounds of `poly`: it plus the multiple of an assumption that takes its longest stride away."""
    terms = [term for term in ranges.ranked_terms(poly) if any(map(ranges.varies, term[0]))]
    terms.sort(key=lambda term: (len(term[0]), term[1]), reverse=True)
    for known in ranges.inequalities:
        for monomial, c in terms:
            k = known.terms.get(monomial, 0)
            if c * k < 0 and c % k == 0:
                yield poly + known * (-c // k)
                break


def peak(ranges: Ranges, poly: Poly) -> Poly:
    """An upper bound of `poly`, with as many of the atoms that depend on loops taken out as is easy."""
    total = Poly.of(poly.constant)
    for monomial, coefficient in poly.terms.items():
        term = Poly.term(monomial, coefficient)
        if any(map(ranges.varies, monomial)) and all(ranges.atom_interval(x)[0] >= 0 for x in monomial):
            term = Poly.of(max(coefficient, 0))
            for atom in monomial:
                tops = ceilings(ranges, atom) if ranges.varies(atom) else []
                term *= tops[0] if tops else Poly.of(atom)
        total += term
    return total
