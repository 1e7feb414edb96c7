"""Bounds inference: the box of values that indices take as the loops around them run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.memory.accesses import Access
from looprules.tir.build import binary, index
from looprules.tir.nodes import Binary, Cast, Expr, Var
from looprules.tir.visit import divisors, variables

# The lowest and the highest value, both included.
Interval: TypeAlias = tuple[Expr, Expr]


@dataclass(frozen=True, slots=True)
class Span:
    """The values `start + k` for `k` in `range(extent)`. They may reach past the edges of a domain."""

    start: Expr
    extent: Expr


def span_of(values: Iterable[tuple[Expr, Access]], limit: Expr, facts: Facts, loops: Iterable[Var]) -> Span:
    """A span that holds each of `values`, within `range(limit)`, whenever its access happens.

    `facts` hold outside the statements of the accesses, and `loops` are the variables of the loops around
    those. The start may depend on them, but the extent never does, so that all tiles have one shape.
    """
    whole = Span(index(0), limit)
    hull: Interval | None = None
    for value, access in values:
        found = _interval_in(value, access, facts)
        hull = found if hull is None or found is None else _hull(hull, found, facts)
        if hull is None:
            return whole
    if hull is None:
        return whole
    low, high = hull
    # The start is computed in every iteration, also where a condition kept the access from dividing by zero.
    if any(not set(loops).isdisjoint(variables(n)) and not facts.prove(n > 0) for n in divisors(low)):
        return whole
    extent = facts.simplify_index(high - low + 1)
    if not set(loops).isdisjoint(variables(extent)):
        most = facts.bounds(extent)[1]
        extent = limit if most is None else index(most)
    # A single point stays one even in a domain of one, where the two are the same.
    if extent != index(1) and facts.prove(extent >= limit):
        return whole
    return Span(facts.simplify_index(low), extent)


def _interval_in(value: Expr, access: Access, facts: Facts) -> Interval | None:
    ranges = access.ranges
    if not (is_index(value) and all(map(access.context.is_static, (value, *ranges.values())))):
        return None
    inside = access.in_loops(facts)
    found = _interval(inside.simplify_index(value), ranges, access.facts(facts))
    return None if found is None else (inside.simplify_index(found[0]), inside.simplify_index(found[1]))


def _interval(value: Expr, ranges: Mapping[Var, Expr], known: Facts) -> Interval | None:
    """Bounds on `value` that are free of the variables of `ranges`."""
    if ranges.keys().isdisjoint(variables(value)):
        return value, value
    terms, constant = known.terms(value)
    fixed, moving = index(constant), index(0)
    low: Expr | None = index(0)
    high: Expr | None = index(0)
    for term, coefficient in terms.items():
        if ranges.keys().isdisjoint(variables(term)):
            fixed += term * coefficient
            continue
        moving += term * coefficient
        found = _term_interval(term, ranges, known)
        if found is None or low is None or high is None:
            low = high = None
        else:
            least, most = found if coefficient > 0 else found[::-1]
            low, high = low + least * coefficient, high + most * coefficient
    # A predicate can cut the range short, as it does after a split with a ragged last step.
    floor, ceiling = known.bounds(moving)
    relative = not all(var in ranges for var in variables(moving))
    if floor is not None and (low is None or (not relative and known.prove(low < floor))):
        low = index(floor)
    if ceiling is not None and (high is None or known.prove(high > ceiling)):
        high = index(ceiling)
    return None if low is None or high is None else (fixed + low, fixed + high)


def _term_interval(term: Expr, ranges: Mapping[Var, Expr], known: Facts) -> Interval | None:
    match term:
        case Var():
            extent = _interval(ranges[term], ranges, known)
            return None if extent is None else (index(0), extent[1] - 1)
        case Cast():
            return _interval(term.value, ranges, known)
        case Binary(op="%") if ranges.keys().isdisjoint(variables(term.b)) and known.prove(term.b > 0):
            return index(0), term.b - 1
        case Binary(op="//") if ranges.keys().isdisjoint(variables(term.b)) and known.prove(term.b > 0):
            a = _interval(term.a, ranges, known)
            if a is None:
                return None
            most = known.bounds(term)[1]
            is_tighter = most is not None and not known.prove(a[1] // term.b <= most)
            is_tighter = is_tighter and all(var in ranges for var in variables(term.a))
            return a[0] // term.b, index(most) if most is not None and is_tighter else a[1] // term.b
        case Binary(op="*" | "min" | "max"):
            a, b = _interval(term.a, ranges, known), _interval(term.b, ranges, known)
            if a is None or b is None:
                return None
            if term.op != "*" or (known.prove(a[0] >= 0) and known.prove(b[0] >= 0)):
                return binary(term.op, a[0], b[0]), binary(term.op, a[1], b[1])
    return None


def _hull(a: Interval, b: Interval, facts: Facts) -> Interval | None:
    def order(x: Expr, y: Expr) -> Interval | None:
        return (x, y) if facts.prove(x <= y) else (y, x) if facts.prove(y <= x) else None

    lows, highs = order(a[0], b[0]), order(a[1], b[1])
    return None if lows is None or highs is None else (lows[0], highs[1])
