"""Quantifier elimination: what "for some i and j, the mask holds" says of the other variables, as expressions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.isl_bridge import Inequality, eliminate, is_affine
from looprules.tir.build import all_of, any_of, as_int, cast, fold, in_range, index, negate
from looprules.tir.dtypes import DType
from looprules.tir.nodes import COMPARISONS, TRUE, Binary, Call, Cast, Const, Expr, Var
from looprules.tir.visit import loads, map_operands, variables


@dataclass(frozen=True, slots=True)
class Shadow:
    """A union of pieces, each a conjunction. It holds every point that has a witness; if `exact`, no other."""

    pieces: tuple[tuple[Inequality, ...], ...]
    exact: bool

    @property
    def condition(self) -> Expr:
        return any_of(all_of(_holds(each) for each in piece) for piece in self.pieces)

    @property
    def complement(self) -> Expr:
        return all_of(any_of(_holds(each, False) for each in piece) for piece in self.pieces)

    def spans(self, var: Var, extent: Expr, facts: Facts) -> list[tuple[Expr, Expr]]:
        """Where the values of `var` in each piece start and stop, within `range(extent)`. Some may be empty."""
        found = []
        for piece in self.pieces:
            start, stop = index(0), extent
            for terms, constant in piece:
                step = terms.get(var, 0)
                rest = {term: n for term, n in terms.items() if term is not var}
                if step > 0:
                    start = fold(
                        "max",
                        start,
                        _sum({term: -n for term, n in rest.items()}, step - 1 - constant) // step,
                    )
                elif step < 0:
                    stop = fold("min", stop, _sum(rest, constant - step) // -step)
            found.append((facts.simplify_index(start), facts.simplify_index(stop)))
        return found


def shadow(condition: Expr, ranges: Mapping[Var, Expr], facts: Facts, along: Var | None = None) -> Shadow:
    """Where `condition` holds for some values of the variables of `ranges`. It is linear in `along`.

    Other terms, such as a loaded length or `tile % tiles`, are parameters. A test that is not affine in the
    eliminated variables is taken to hold.
    """
    linear = _Linearizer({*ranges, *([] if along is None else [along])}, facts)
    whole = linear.condition(all_of([*(in_range(var, n) for var, n in ranges.items()), condition]), True)
    pieces, exact = eliminate(whole, ranges, linear.facts)
    back: dict[Expr, Expr] = {var: term for term, var in linear.parameters.items()}
    restored = (
        tuple(({back.get(var, var): n for var, n in terms.items()}, constant) for terms, constant in piece)
        for piece in pieces
    )
    return Shadow(tuple(restored), exact and linear.exact)


def exists(condition: Expr, ranges: Mapping[Var, Expr], facts: Facts) -> Expr | None:
    """A condition that is true exactly if `condition` holds somewhere in `ranges`, if there is a closed form."""
    if ranges.keys().isdisjoint(variables(condition)):
        return facts.simplify(all_of([*(extent > 0 for extent in ranges.values()), condition]))
    found = shadow(condition, ranges, facts)
    return facts.simplify(found.condition) if found.exact else None


class _Linearizer:
    def __init__(self, unknowns: set[Var], facts: Facts) -> None:
        self.unknowns, self.outside, self.facts = unknowns, facts, facts
        self.parameters: dict[Expr, Var] = {}
        self.exact = True

    def condition(self, test: Expr, truth: bool) -> Expr:
        """An affine condition that holds wherever `test` has the value `truth`."""
        match test:
            case Const():
                return test if truth else negate(test)
            case Call(op="not"):
                return self.condition(test.args[0], not truth)
            case Binary(op="and" | "or"):
                a, b = self.condition(test.a, truth), self.condition(test.b, truth)
                return Binary("and" if truth == (test.op == "and") else "or", a, b)
            case Binary() if test.op in COMPARISONS and test.a.dtype.is_index:
                affine = map_operands(test, self.term)
                if not loads(affine) and is_affine(affine):
                    return affine if truth else negate(affine)
        self.exact = False
        return TRUE

    def term(self, expr: Expr) -> Expr:
        if isinstance(expr, Var | Const) or not expr.dtype.is_index:
            return expr
        if not self.unknowns.isdisjoint(variables(expr)) or (_is_linear(expr) and not loads(expr)):
            return map_operands(expr, self.term)
        if expr not in self.parameters:
            var = self.parameters[expr] = Var("parameter", expr.dtype)
            low, high = self.outside.bounds(expr) if not loads(expr) else (None, None)
            known = [TRUE if low is None else var >= low, TRUE if high is None else var <= high]
            self.facts = self.facts.assuming(all_of(known))
        return self.parameters[expr]


def _is_linear(expr: Expr) -> bool:
    if isinstance(expr, Binary) and expr.op == "*":
        return as_int(expr.a) is not None or as_int(expr.b) is not None
    return isinstance(expr, Cast) or (isinstance(expr, Binary) and expr.op in ("+", "-"))


def _sum(terms: Mapping[Expr, int], constant: int) -> Expr:
    """Loaded values are widened, so that arithmetic on them cannot wrap."""
    total = index(0)
    for term, n in sorted([*terms.items(), (index(1), constant)], key=lambda pair: pair[1] < 0):
        part = (cast(DType.INT64, term) if loads(term) else term) * abs(n)
        total = total + part if n >= 0 else total - part
    return total


def _holds(inequality: Inequality, truth: bool = True) -> Expr:
    terms, constant = inequality
    above = _sum({term: n for term, n in terms.items() if n > 0}, max(constant, 0))
    below = _sum({term: -n for term, n in terms.items() if n < 0}, max(-constant, 0))
    return below <= above if truth else above < below
