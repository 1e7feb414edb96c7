"""Questions about indices as a map from a nest of loops: is it one-to-one, is it onto, what is its inverse?

`ranges` gives each loop variable's extent, outermost first; every other variable is a parameter.
`mixed_radix.py` finds the inverse. That a map is onto is then checked by putting the inverse back in.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

from looprules.analysis.arith.division import exact_quotient, floor_divmod
from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.polynomial import ONE, ZERO, Compound, Leaf, Poly
from looprules.analysis.index_maps.mixed_radix import Solver
from looprules.tir.build import as_int, conjuncts, index
from looprules.tir.nodes import TRUE, Binary, Expr, Var
from looprules.tir.visit import substitute, variables

Loops: TypeAlias = tuple[tuple[Var, Expr], ...]
Digit: TypeAlias = tuple[Expr, Expr]  # a value and its extent

_NO_FACTS = Facts()


def invert(
    indices: Sequence[Expr],
    ranges: Mapping[Var, Expr],
    results: Sequence[Var],
    facts: Facts,
    predicate: Expr = TRUE,
) -> dict[Var, Expr]:
    """Each variable of `ranges` that the values of `indices` determine, in terms of `results`.

    The map is one-to-one where `predicate` holds if no variable is left out.
    """
    placeholders, inverse = _inverse(tuple(indices), _loops(ranges), facts, predicate)
    names = dict(zip(placeholders, results, strict=True))
    facts = facts.knowing(*results)
    return {var: facts.simplify_index(substitute(value, names)) for var, value in inverse.items()}


def covers(
    indices: Sequence[Expr],
    ranges: Mapping[Var, Expr],
    extents: Sequence[Expr],
    facts: Facts,
    predicate: Expr = TRUE,
) -> bool:
    """Whether the iterations that `predicate` lets run hit each point of the box once, and no other."""
    loops = _loops(ranges)
    if predicate == TRUE and _are_digits(indices, dict(loops), extents, facts):
        return True
    if _is_empty((extent for _, extent in loops), facts):
        return _is_empty(extents, facts)
    results, inverse = _inverse(tuple(indices), loops, facts, predicate)
    if len(inverse) < len(loops) or not _stays_inside(indices, extents, _inside(loops, facts, predicate)):
        return False
    box = _inside(zip(results, extents, strict=True), facts)
    return _reaches(indices, results, inverse, loops, box, predicate)


def _are_digits(
    indices: Sequence[Expr], ranges: dict[Var, Expr], extents: Sequence[Expr], facts: Facts
) -> bool:
    """Whether each loop is one digit of one index, as after exact splits. This needs no inverse."""
    if any(not ranges.keys().isdisjoint(variables(extent)) for extent in ranges.values()):
        return False
    for value, extent in zip(indices, map(index, extents), strict=True):
        if isinstance(value, Var) and ranges.get(value) == extent:
            del ranges[value]
            continue
        terms, constant = _NO_FACTS.terms(value) if facts.is_index(value) else ({}, 1)
        reach = 1
        for digit, weight in sorted(terms.items(), key=lambda term: term[1]):
            count = as_int(ranges.pop(digit, -1)) if isinstance(digit, Var) else None
            if weight != reach or count is None or count < 1:
                return False
            reach *= count
        if constant or as_int(extent) != reach:
            return False
    return all(as_int(extent) == 1 for extent in ranges.values())


def complete(indices: Sequence[Expr], ranges: Mapping[Var, Expr], facts: Facts) -> list[Digit] | None:
    """The digits of `ranges` that `indices` leave free, outermost first, with their extents.

    Together with `indices` they map the loops one-to-one onto a box; None if we find no such digits.
    """
    used = _used_loops(indices, ranges)
    digits = _free_digits(indices, used, facts)
    if digits is None:
        return None
    extents = [_extent(digit, used, facts) for digit in (*indices, *digits)]
    if not covers([*indices, *digits], dict(used), extents, facts):
        return None
    found = list(zip(digits, extents[len(indices) :], strict=True))
    touched = dict(used)
    found += [(var, n) for var, n in _loops(ranges) if var not in touched and not facts.equal(n, 1)]
    position = {var: at for at, var in enumerate(ranges)}
    return sorted(found, key=lambda digit: min(position.get(v, len(position)) for v in variables(digit[0])))


def extent_of(index: Expr, ranges: Mapping[Var, Expr], facts: Facts) -> Expr | None:
    """The `n` for which `index` takes exactly the values `range(n)`, provided that no loop is empty."""
    loops = _used_loops([index], ranges)
    if isinstance(index, Var) and index in ranges and len(loops) == 1:
        return loops[0][1]
    digits = _free_digits([index], loops, facts)
    if digits is None:
        return None
    inside, extent = _inside(loops, facts), _extent(index, loops, facts)
    (result, *others), inverse = _inverse((index, *digits), loops, facts, TRUE)
    if len(inverse) < len(loops) or not _stays_inside([index], [extent], inside):
        return None
    # It is enough that each value is reached with the free digits at 0.
    zeros: dict[Var, Expr] = {other: other * 0 for other in others}
    inverse = {var: substitute(value, zeros) for var, value in inverse.items()}
    for _, size in loops:
        facts = facts.assuming(size > 0) if ranges.keys().isdisjoint(variables(size)) else facts
    reached = _reaches([index], [result], inverse, loops, facts.with_loop(result, extent), TRUE)
    return extent if reached else None


def _loops(ranges: Mapping[Var, Expr]) -> Loops:
    return tuple((var, index(extent)) for var, extent in ranges.items())


def _used_loops(indices: Sequence[Expr], ranges: Mapping[Var, Expr]) -> Loops:
    """The loops that `indices` mention, and all that are tied to another through an extent."""
    used = {var for value in indices for var in variables(value)}
    for var, extent in _loops(ranges):
        if outer := ranges.keys() & variables(extent):
            used |= {var, *outer}
    return tuple((var, extent) for var, extent in _loops(ranges) if var in used)


def _inside(loops: Iterable[tuple[Var, Expr]], facts: Facts, predicate: Expr = TRUE) -> Facts:
    return facts.with_loops(dict(loops)).assuming(predicate)


def _is_empty(extents: Iterable[Expr], facts: Facts) -> bool:
    return any(facts.prove(index(extent) <= 0) for extent in extents)


def _stays_inside(indices: Sequence[Expr], extents: Sequence[Expr], facts: Facts) -> bool:
    pairs = zip(indices, extents, strict=True)
    return all(facts.prove(value >= 0) and facts.prove(value < extent) for value, extent in pairs)


def _reaches(
    indices: Sequence[Expr],
    results: Sequence[Var],
    inverse: Mapping[Var, Expr],
    loops: Loops,
    box: Facts,
    predicate: Expr,
) -> bool:
    """Whether, for all `results` in `box`, `inverse` names an iteration that runs and gives them."""
    inverse = {var: box.simplify_index(value) for var, value in inverse.items()}
    return (
        _stays_inside([inverse[var] for var, _ in loops], [substitute(n, inverse) for _, n in loops], box)
        and all(box.equal(substitute(a, inverse), b) for a, b in zip(indices, results, strict=True))
        and box.prove(substitute(predicate, inverse))
    )


def _solve(indices: Sequence[Expr], results: Sequence[Var], loops: Loops, inside: Facts) -> Solver:
    inside = inside.knowing(*indices)
    solver = Solver(inside, [var for var, _ in loops])
    for value, result in zip(indices, results, strict=True):
        if inside.is_index(value):
            solver.add(inside.poly(value), result)
    solver.solve()
    return solver


@lru_cache(maxsize=512)
def _inverse(
    indices: tuple[Expr, ...], loops: Loops, facts: Facts, predicate: Expr
) -> tuple[list[Var], dict[Var, Expr]]:
    """A fresh variable for each index, and the loop variables that those determine."""
    results = [Var("result", value.dtype) for value in indices]
    solver = _solve(indices, results, loops, _inside(loops, facts, predicate))
    for part in conjuncts(predicate):
        if isinstance(part, Binary) and part.op == "==" and facts.is_index(part.a - part.b):
            solver.add(solver.facts.poly(part.a - part.b), index(0))
            solver.solve()
    values = ((var, solver.value(solver.facts.poly(var))) for var, _ in loops)
    return results, {var: value for var, value in values if value is not None}


def _free_digits(indices: Sequence[Expr], loops: Loops, facts: Facts) -> list[Expr] | None:
    """Digits that fill the gaps between those that `indices` give, higher digits first."""
    if not all(map(facts.is_index, indices)):
        return None
    solver = _solve(indices, [Var("result") for _ in indices], loops, _inside(loops, facts))
    digits: list[Poly] = []
    while gaps := [gap for gap in _gaps(solver) if gap not in digits]:
        digits.append(gaps[0])
        solver.add(gaps[0], Var("digit"))
        solver.solve()
    whole = [var for var, _ in loops if solver.value(solver.facts.poly(var)) is None]
    return [*map(solver.facts.expr, digits), *whole]


def _gaps(solver: Solver) -> Iterator[Poly]:
    """For each number of which only some digits are solved, the highest run of missing ones."""
    ranges = solver.ranges
    # A digit is `source % upper // lower`, and the top digit has no `upper`.
    places: dict[Poly, list[tuple[Poly, Poly | None]]] = {}
    for atom in solver.solved:
        if isinstance(atom, Compound) and atom.op in ("//", "%") and solver.value(atom.a) is None:
            inner = atom.a.as_atom()
            if atom.op == "//":
                places.setdefault(atom.a, []).append((atom.b, None))
            elif isinstance(inner, Compound) and inner.op == "//":
                places.setdefault(inner.a, []).append((inner.b, inner.b * atom.b))
            else:
                places.setdefault(atom.a, []).append((ONE, atom.b))
    for source, known in places.items():
        cuts = list(dict.fromkeys([ONE, *(cut for place in known for cut in place if cut is not None)]))
        depth = {cut: sum(exact_quotient(ranges, cut, other) is not None for other in cuts) for cut in cuts}
        rest = source
        for cut in sorted(cuts, key=depth.__getitem__, reverse=True):
            digit = floor_divmod(ranges, rest, cut)[0]
            if solver.value(digit) is None:
                yield digit
                break
            rest = floor_divmod(ranges, source, cut)[1]


def _extent(value: Expr, loops: Loops, facts: Facts) -> Expr:
    """A likely extent of `value`, written so that it is 0 when its loops are empty. The caller checks it."""
    inside = _inside(loops, facts).knowing(value)
    extent = _past_highest(value, loops, inside)
    if all(inside.simplify(size) == facts.simplify(size) for _, size in loops):
        return extent
    # Inside the loops a size n <= 1 is simply 1. Without the assumptions it stays n.
    plain = Facts()
    for var in dict.fromkeys(var for _, size in loops for var in variables(size)):
        plain = plain.assuming(var >= 0) if facts.prove(var >= 0) else plain
    general = _past_highest(value, loops, _inside(loops, plain).knowing(value))
    return facts.simplify_index(general) if inside.equal(general, extent) else extent


def _past_highest(value: Expr, loops: Loops, inside: Facts) -> Expr:
    """One more than what `value` is when each of its digits is at its highest."""
    ranges, extents = inside.ranges, dict(loops)

    def highest(poly: Poly) -> Poly:
        total = Poly.of(poly.constant)
        for monomial, coefficient in poly.terms.items():
            term = Poly.of(coefficient)
            for atom in monomial:
                if extents.keys().isdisjoint(atom.variables):
                    term *= Poly.of(atom)
                elif isinstance(atom, Leaf) and isinstance(atom.expr, Var):
                    term *= (inside.poly(extents[atom.expr]) - 1) * (coefficient > 0)
                elif isinstance(atom, Leaf) or coefficient < 0:
                    term = ZERO
                else:
                    term *= atom.b - 1 if atom.op == "%" else floor_divmod(ranges, highest(atom.a), atom.b)[0]
            total += term
        return total

    if isinstance(value, Var) and value in extents:
        return extents[value]
    return inside.expr(highest(inside.poly(value)) + 1)
