"""The bridge to isl: is there an integer point at which some conditions all hold?

isl decides this exactly for affine conditions. Any other term, such as `i * n` or `f // n`, becomes an
unknown within the bounds that the facts give it. That can only add points, so "none" is a proof, while a
point counts only once the conditions have been worked out at it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from looprules.analysis.arith.comparisons import OPPOSITE
from looprules.analysis.arith.facts import Facts
from looprules.tir.build import all_of, as_int, binary, eq, index, negate
from looprules.tir.nodes import COMPARISONS, FALSE, Binary, Call, Cast, Const, Expr, Select, Var
from looprules.tir.visit import loads, subexprs, substitute, variables

# A dependence in a tiled matmul takes a few thousand operations; this many take a fraction of a second.
MAX_OPERATIONS = 500_000

# When symbolic factors keep isl from an exact answer, a witness is sought with each set to one of these.
TRIAL_SIZES = (2, 3, 8)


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
    import islpy  # Most schedules are proved without it, and it is slow to import.

    system = System(facts)
    formulas = [system.formula(condition) for condition in conditions]
    space = f"[{', '.join(system.names.values())}]"
    context = islpy.Context()
    context.set_max_operations(MAX_OPERATIONS)
    try:
        points = islpy.Set(f"{{ {space} : {' and '.join(['true', *formulas, *system.bounds])} }}", context)
        if points.is_empty():
            return NoPoint()
        signs = " and ".join(["true", *(f"{name} >= 0" for name in system.names.values())])
        natural = points.intersect(islpy.Set(f"{{ {space} : {signs} }}", context))
        sample = (points if natural.is_empty() else natural.lexmin()).sample_point()
        numbers = [
            sample.get_coordinate_val(islpy.dim_type.set, n).to_python() for n in range(len(system.names))
        ]
    except islpy.Error:
        return Unknown("the indices are too intricate to decide in reasonable time")
    found = {
        term: number for term, number in zip(system.names, numbers, strict=True) if isinstance(term, Var)
    }
    point, whole = Point(found), all_of(conditions)
    if not loads(whole) and Facts().prove(point.value_of(whole)):
        there = all_of(eq(var, value) for var, value in found.items())
        if not facts.prove(negate(there)):
            return point
    terms = [term for term in system.names if not isinstance(term, Var)]
    return Unknown(f"`{terms[0]}` is not affine" if terms else "the conditions are not all about indices")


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


class System:
    """Conditions as isl text. Names are generated, since isl reserves many and confuses equal ones."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.names: dict[Expr, str] = {}
        self.bounds: list[str] = []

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
        name = self.names[expr] = f"x{len(self.names)}"
        low, high = self.facts.bounds(expr)
        self.bounds += [
            f"{name} {op} {bound}" for op, bound in ((">=", low), ("<=", high)) if bound is not None
        ]
        match expr:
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
