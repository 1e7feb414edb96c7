"""The bridge to isl: is there an integer point at which some conditions all hold?

isl decides this exactly for affine conditions. Any other term, such as `i * n` or `f // n`, becomes an
unknown within the bounds that the facts give it. That can only add points, so "none" is a proof, while a
point counts only once the conditions have been worked out at it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from looprules.analysis.arith.comparisons import OPPOSITE
from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.polynomial import leaf
from looprules.tir.build import all_of, as_int, binary, eq, index, negate
from looprules.tir.nodes import COMPARISONS, FALSE, Binary, Call, Cast, Const, Expr, Select, Var
from looprules.tir.visit import loads, operands, subexprs, substitute, variables

# A dependence in a tiled matmul takes a few thousand operations; this many take a fraction of a second.
MAX_OPERATIONS = 500_000

# When symbolic factors keep isl from an exact answer, a witness is sought with each set to one of these.
TRIAL_SIZES = (2, 3, 8)

# A coefficient for each term, and a constant, whose sum is at least 0.
Inequality: TypeAlias = tuple[Mapping[Expr, int], int]


@dataclass(frozen=True, slots=True)
class NoPoint:
    """Proof that the conditions never hold together."""


@dataclass(frozen=True, slots=True)
class Point:
    """Values of all variables at which the conditions hold."""

    values: Mapping[Var, int]

    def value_of(self, expr: Expr) -> Expr:
        return Facts().simplify(substitute(expr, {var: index(n) for var, n in self.values.items()}))


@dataclass(frozen=True, slots=True)
class Unknown:
    """Neither proved nor refuted."""

    reason: str

    def describe(self) -> str:
        return f"This is unproved: {self.reason}."


def find_point(conditions: Sequence[Expr], facts: Facts) -> NoPoint | Point | Unknown:
    """Looks for a small point that satisfies `conditions` and `facts`.

    `facts` contribute the constant bounds of each variable and term, so put a relation between variables,
    such as `i < n`, among the conditions too.
    """
    answer = _search(conditions, facts)
    if not isinstance(answer, Unknown):
        return answer
    factors = _symbolic_factors(conditions, facts)
    for size in TRIAL_SIZES if factors else ():
        values = {var: _nearest(size, *facts.bounds(var)) for var in factors}
        fixed = [Facts().simplify(substitute(condition, values)) for condition in conditions]
        trial = _search([*fixed, *(eq(var, value) for var, value in values.items())], facts)
        if isinstance(trial, Point):
            return trial
    return answer


def _search(conditions: Sequence[Expr], facts: Facts) -> NoPoint | Point | Unknown:
    answer, whole = candidate(conditions, facts), all_of(conditions)
    if not isinstance(answer, Point):
        return answer
    if not loads(whole) and Facts().prove(answer.value_of(whole)):
        there = all_of(eq(var, value) for var, value in answer.values.items())
        if not facts.prove(negate(there)):
            return answer
    return not_affine(conditions)


def candidate(
    conditions: Sequence[Expr], facts: Facts, over: Iterable[Var] = (), unless: Iterable[Sequence[Expr]] = ()
) -> NoPoint | Point | Unknown:
    """isl's smallest point, which the caller must check. It has values for `over`, then the other variables.

    Points are left out where one of `unless` holds, for any values of the variables that it alone has.
    """
    import islpy  # Most functions are proved without it, and it is slow to import.

    system = _System(facts)
    for var in over:
        system.term(var)
    wanted = system.conjunction(conditions)
    names = {var: name for var, name in system.names.items() if isinstance(var, Var)}
    context = islpy.Context()
    context.set_max_operations(MAX_OPERATIONS)

    def to_set(text: str, terms: Mapping[Expr, str]) -> islpy.Set:
        if hidden := ", ".join(name for term, name in terms.items() if term not in names):
            text = f"exists ({hidden} : {text})"
        return islpy.Set(f"{{ [{', '.join(names.values())}] : {text} }}", context)

    try:
        points = to_set(wanted, system.names)
        for excluded in unless:
            if _non_affine_term(excluded) is None:  # or the set would be too large to take away
                other = _System(facts, names.items(), prefix="y")
                points = points.subtract(to_set(other.conjunction(excluded), other.names))
        if points.is_empty():
            return NoPoint()
        natural = points.intersect(to_set(" and ".join(["true", *(f"{n} >= 0" for n in names.values())]), {}))
        sample = (points if natural.is_empty() else natural).sample_point()
        with suppress(islpy.Error):  # the smallest point is the easiest to read, but any will do
            sample = sample if natural.is_empty() else natural.lexmin().sample_point()
        numbers = [sample.get_coordinate_val(islpy.dim_type.set, n).to_python() for n in range(len(names))]
    except islpy.Error:
        return Unknown("the indices are too intricate to decide in reasonable time")
    return Point(dict(zip(names, numbers, strict=True)))


def eliminate(condition: Expr, hidden: Iterable[Var], facts: Facts) -> tuple[list[list[Inequality]], bool]:
    """Polyhedra over the other variables that hold each point where some `hidden` satisfy an affine `condition`.

    Also says whether they hold no other point. Bounds that `facts` give anyway are left out.
    """
    import islpy

    system = _System(facts)
    text = system.conjunction([condition])
    kept = {
        term: name for term, name in system.names.items() if isinstance(term, Var) and term not in {*hidden}
    }
    rest = ", ".join(name for term, name in system.names.items() if term not in kept)
    space, context = f"[{', '.join(kept.values())}]", islpy.Context()
    context.set_max_operations(MAX_OPERATIONS)
    outside = _System(facts)
    for var in kept:
        outside.term(var)
    try:
        points = islpy.Set(f"{{ {space} : {f'exists ({rest} : {text})' if rest else text} }}", context)
        known = islpy.Set(f"{{ [{', '.join(outside.names.values())}] : {outside.conjunction([])} }}", context)
        hull = points.remove_divs().coalesce()
        pieces = [
            [
                inequality
                for constraint in piece.remove_divs().gist(known.simple_hull()).get_constraints()
                for inequality in _inequalities(constraint, list(kept))
            ]
            for piece in hull.get_basic_sets()
        ]
        return pieces, hull.remove_divs().is_subset(points)
    except islpy.Error:
        return [[]], False


def _inequalities(constraint: Any, over: Sequence[Var]) -> list[Inequality]:
    import islpy

    numbers = (constraint.get_coefficient_val(islpy.dim_type.set, n).to_python() for n in range(len(over)))
    terms: dict[Expr, int] = {var: number for var, number in zip(over, numbers, strict=True) if number}
    constant = constraint.get_constant_val().to_python()
    signs = (1, -1) if constraint.is_equality() else (1,)
    return [({var: n * sign for var, n in terms.items()}, constant * sign) for sign in signs]


def is_affine(condition: Expr) -> bool:
    return _non_affine_term([condition]) is None


def not_affine(conditions: Iterable[Expr]) -> Unknown:
    """Says why a `candidate` for `conditions` failed its check."""
    term = _non_affine_term(conditions)
    return Unknown("the indices are too intricate to decide" if term is None else f"`{term}` is not affine")


def _non_affine_term(conditions: Iterable[Expr]) -> Expr | None:
    for expr in (expr for condition in conditions for expr in subexprs(condition)):
        if isinstance(expr, Binary):
            is_scaling = expr.op == "*" and (as_int(expr.a) is not None or as_int(expr.b) is not None)
            is_digit = expr.op in ("//", "%") and (as_int(expr.b) or 0) > 0
            is_test = expr.op in COMPARISONS and expr.a.dtype.is_index
            if not (is_scaling or is_digit or is_test or expr.op in ("+", "-", "min", "max", "and", "or")):
                return expr
        elif isinstance(expr, Cast | Select) and not (
            expr.dtype.is_index and operands(expr)[-1].dtype.is_index
        ):
            return expr
    return None


def _symbolic_factors(conditions: Sequence[Expr], facts: Facts) -> list[Var]:
    """The variables that multiply or divide other variables; of two factors, the one with no upper bound."""
    found: list[Var] = []
    for expr in (expr for condition in conditions for expr in subexprs(condition)):
        if isinstance(expr, Binary) and expr.op in ("*", "//", "%") and variables(expr.a):
            is_left = expr.op == "*" and variables(expr.b) and facts.bounds(expr.b)[1] is not None
            found += variables(expr.a if is_left else expr.b)
    return [var for var in dict.fromkeys(found) if var.dtype.is_index]


def _nearest(value: int, low: int | None, high: int | None) -> Expr:
    value = value if low is None else max(value, low)
    return index(value if high is None else min(value, high))


class _System:
    """Conditions as isl text. Names are generated, since isl reserves many and confuses equal ones."""

    def __init__(self, facts: Facts, names: Iterable[tuple[Expr, str]] = (), prefix: str = "x") -> None:
        self.facts, self.prefix = facts, prefix
        self.names = dict(names)
        self.bounds: list[str] = []

    def conjunction(self, conditions: Iterable[Expr]) -> str:
        """All of `conditions`, with what is known of the terms in them."""
        return " and ".join(["true", *map(self.formula, conditions), *self.bounds])

    def formula(self, condition: Expr, truth: bool = True) -> str:
        """A formula that holds wherever `condition` has the value `truth`."""
        match condition:
            case Const():
                return "true" if bool(condition.value) == truth else "false"
            case Call(op="not"):
                return self.formula(condition.args[0], not truth)
            case Binary(op="and" | "or"):
                joint = "and" if truth == (condition.op == "and") else "or"
                return f"({self.formula(condition.a, truth)} {joint} {self.formula(condition.b, truth)})"
            case Binary() if condition.op in COMPARISONS and condition.a.dtype.is_index:
                op = condition.op if truth else OPPOSITE[condition.op]
                a, b = self.term(condition.a), self.term(condition.b)
                return f"({a} < {b} or {a} > {b})" if op == "!=" else f"({a} {op.replace('==', '=')} {b})"
        return "true"

    def term(self, expr: Expr) -> str:
        if expr in self.names:
            return self.names[expr]
        if isinstance(expr, Const):
            return f"({expr.value})"
        if self.facts.is_index(expr):
            match expr:
                case Cast():
                    return self.term(expr.value)
                case Binary(op="+" | "-"):
                    return f"({self.term(expr.a)} {expr.op} {self.term(expr.b)})"
                case Binary(op="*", a=Const(value=k), b=other) | Binary(op="*", a=other, b=Const(value=k)):
                    return f"({k} * {self.term(other)})"
                case Binary(op="//" | "%") if (divisor := as_int(expr.b) or 0) > 0:
                    quotient = f"floor({self.term(expr.a)} / {divisor})"
                    return quotient if expr.op == "//" else f"({self.term(expr.a)} - {divisor} * {quotient})"
        return self._unknown(expr)

    def _unknown(self, expr: Expr) -> str:
        """A new variable for `expr`, tied to the others by whatever is affine about it."""
        if not loads(expr):
            for var in variables(expr):
                if var is not expr and var.dtype.is_index:
                    self.term(var)
        name = self.names[expr] = f"{self.prefix}{len(self.names)}"
        low, high = self.facts.bounds(expr)
        self.bounds += [
            f"{name} {op} {bound}" for op, bound in ((">=", low), ("<=", high)) if bound is not None
        ]
        match expr:
            case Var() if (step := self.facts.ranges.multiples.get((leaf(expr),), 1)) > 1:
                self.bounds.append(f"{name} mod {step} = 0")
            case Binary(op="min" | "max"):
                a, b, op = self.term(expr.a), self.term(expr.b), "<=" if expr.op == "min" else ">="
                self.bounds.append(f"{name} {op} {a} and {name} {op} {b} and ({name} = {a} or {name} = {b})")
            case Binary(op="%"):
                self.bounds.append(f"({self.term(expr.b)} <= 0 or 0 <= {name} < {self.term(expr.b)})")
            case Select():
                then = f"{self.formula(expr.condition)} and {name} = {self.term(expr.then)}"
                otherwise = f"{self.formula(expr.condition, False)} and {name} = {self.term(expr.otherwise)}"
                self.bounds.append(f"(({then}) or ({otherwise}))")
        return name


def comes_first(pairs: Sequence[tuple[Expr, Expr]], on_a_tie: Expr = FALSE) -> Expr:
    """Whether the iteration with the first value of each pair runs before that with the second."""
    condition = on_a_tie
    for a, b in reversed(pairs):
        condition = binary("or", a < b, all_of((eq(a, b), condition)))
    return condition
