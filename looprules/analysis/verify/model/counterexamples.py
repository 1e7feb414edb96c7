"""Looks for a counterexample: values of sizes and loop variables that satisfy some conditions.

isl answers for all sizes at once if the conditions are affine. If not, they become so once the sizes that
multiply or divide are fixed, so we try a few small ones; what is left, such as `i * j`, is enumerated.
Whatever finds a point, it counts only after the conditions have been worked out at it with Python's integers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.isl_bridge import NoPoint, Point, Unknown, candidate, find_point, not_affine
from looprules.analysis.arith.normal_form import is_index_or_condition
from looprules.errors import ArgumentError
from looprules.tir.build import all_of, conjuncts, in_range, index
from looprules.tir.host import host_int
from looprules.tir.nodes import Expr, PrimFunc, Var
from looprules.tir.signature import buffer_params, sizes
from looprules.tir.visit import substitute, variables

Values = Mapping[Var, int]

# Sizes to try, dealt out in turn: odd, unequal, and at last large enough to fill more than one tile.
TRIAL_SIZES = ((2, 3, 5), (5, 3, 2), (1,), (3, 37), (37, 3), (3, 4099), (1031, 3))
# Enumerating this many values takes a fraction of a second.
MAX_STEPS = 20_000


@dataclass(frozen=True)
class Instances:
    """The values of the variables of `ranges` at which `conditions` hold."""

    ranges: Mapping[Var, Expr] = field(default_factory=dict)
    conditions: tuple[Expr, ...] = ()

    def __and__(self, other: Instances) -> Instances:
        return Instances({**self.ranges, **other.ranges}, self.conditions + other.conditions)

    def where(self, *conditions: Expr) -> Instances:
        return Instances(self.ranges, self.conditions + conditions)

    def given(self, values: Values) -> Instances:
        """With `values` filled in. None of them may be a variable of `ranges`."""
        literals, facts = {var: index(value) for var, value in values.items()}, Facts()
        ranges = {var: facts.simplify_index(substitute(n, literals)) for var, n in self.ranges.items()}
        return Instances(ranges, tuple(facts.simplify(substitute(c, literals)) for c in self.conditions))

    @property
    def formula(self) -> list[Expr]:
        ranges = (in_range(var, extent) for var, extent in self.ranges.items())
        return conjuncts(all_of((*ranges, *self.conditions)))

    @property
    def parameters(self) -> list[Var]:
        used = (var for part in self.formula for var in variables(part))
        return [var for var in dict.fromkeys(used) if var not in self.ranges]


def valid_sizes(func: PrimFunc) -> Instances:
    """What every call of `func` satisfies."""
    extents = (*sizes(func), *(extent for param in buffer_params(func) for extent in param.shape))
    assumed = (part for assumption in func.assumptions for part in conjuncts(assumption))
    usable = filter(is_index_or_condition, assumed)
    return Instances({}, tuple(conjuncts(all_of((*(extent >= 0 for extent in extents), *usable)))))


def search(
    valid: Instances, wanted: Instances, unless: Sequence[Instances] = (), try_sizes: bool = True
) -> NoPoint | Point | Unknown:
    """Seeks `valid` sizes and one of `wanted` for which there is none of `unless`."""
    wanted = valid & wanted
    free = [var for part in (wanted, *unless) for var in part.parameters if var not in wanted.ranges]
    free = list(dict.fromkeys(free))
    wanted = Instances(wanted.ranges, tuple(dict.fromkeys(wanted.conditions)))
    answer = _decide(wanted, unless, free)
    if not isinstance(answer, Unknown) or not (free and try_sizes):
        return answer
    for values in _trial_sizes(valid, free):
        trial = _decide(wanted.given(values), [other.given(values) for other in unless], [])
        if isinstance(trial, Point):
            return Point({**values, **trial.values})
    return answer


def _trial_sizes(valid: Instances, free: Sequence[Var]) -> Iterator[dict[Var, int]]:
    """For each row of `TRIAL_SIZES`, the nearest sizes that the assumptions allow."""
    tried = []
    for row in TRIAL_SIZES:
        conditions, values = list(valid.conditions), None
        for var, least in zip(free, cycle(row)):
            while not isinstance(found := find_point([*conditions, var >= least], Facts()), Point) and least:
                least //= 2
            if isinstance(found, Point):
                conditions.append(var >= least)
                values = {var: found.values.get(var, 0) for var in free}
        if values is not None and values not in tried:
            tried.append(values)
            yield values


def _decide(wanted: Instances, unless: Sequence[Instances], free: Sequence[Var]) -> NoPoint | Point | Unknown:
    answer = candidate(wanted.formula, Facts(), (*free, *wanted.ranges), [other.formula for other in unless])
    if isinstance(answer, Point):
        answer = Point({var: answer.values.get(var, 0) for var in (*free, *wanted.ranges)})
        if not _replays(answer.values, wanted, unless):
            answer = not_affine(condition for part in (wanted, *unless) for condition in part.formula)
    if isinstance(answer, Unknown) and not free:
        with suppress(_OutOfSteps):
            if isinstance(corner := _Enumeration().first(wanted, unless, ends_only=True), Point):
                return corner
        with suppress(_OutOfSteps):
            return _Enumeration().first(wanted, unless)
    return answer


def _replays(values: Values, wanted: Instances, unless: Sequence[Instances]) -> bool:
    if not all(holds(condition, values) for condition in wanted.formula):
        return False
    return all(isinstance(_decide(other.given(values), (), ()), NoPoint) for other in unless)


def holds(condition: Expr, values: Values) -> bool:
    """False too if `condition` has no value there, as after a division by zero."""
    try:
        return bool(host_int(condition, values))
    except ArgumentError:
        return False


class _OutOfSteps(Exception):
    """There are too many points to go through."""


class _Enumeration:
    """Goes through points one by one, testing each condition as soon as its variables have values."""

    def __init__(self) -> None:
        self.steps = 0

    def first(
        self, wanted: Instances, unless: Sequence[Instances], ends_only: bool = False
    ) -> NoPoint | Point:
        """With `ends_only`, each loop takes just its first and last values, where most mistakes show."""
        for values in self._points(wanted, {}, ends_only):
            if all(next(self._points(other, values), None) is None for other in unless):
                return Point(values)
        return NoPoint()

    def _points(self, instances: Instances, given: Values, ends_only: bool = False) -> Iterator[Values]:
        order = list(instances.ranges)
        tests: list[list[Expr]] = [[] for _ in range(len(order) + 1)]
        for condition in conjuncts(all_of(instances.conditions)):
            depth = max((order.index(var) + 1 for var in variables(condition) if var in order), default=0)
            tests[depth].append(condition)

        def extend(values: Values, depth: int) -> Iterator[Values]:
            self.steps += 1
            if self.steps > MAX_STEPS:
                raise _OutOfSteps
            if not all(holds(condition, values) for condition in tests[depth]):
                return
            if depth == len(order):
                yield values
            elif holds((extent := instances.ranges[order[depth]]) > 0, values):
                steps = range(host_int(extent, values))
                for value in sorted({steps[0], steps[-1]}) if ends_only else steps:
                    yield from extend({**values, order[depth]: value}, depth + 1)

        return extend(given, 0)
