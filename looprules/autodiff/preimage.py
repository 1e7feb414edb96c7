"""Turns a scatter into a gather: from an element to the iterations that reach it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import inverse_of
from looprules.autodiff.equations import Equation, Fold, instantiate, new_axes
from looprules.autodiff.simplify import tidy
from looprules.tir.build import all_of, as_int, cast, ceildiv, const, eq, in_range, product
from looprules.tir.distinct import without_promise
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Buffer, Expr, Load, Var
from looprules.tir.visit import loads, subexprs, variables

# Up to this many iterations, comparing each one's subscript at every element costs less than a scatter.
FEW_ITERATIONS = 16
# Up to this many comparisons, each entry of a window's table looks at every iteration. That needs no scatter.
MAX_COMPARISONS = 1 << 24


@dataclass(frozen=True)
class Preimage:
    """The old loops have `values` in terms of the element and of the `loops` that are left.

    Those are an iteration where `exists` holds, and it reaches the element where `matches` holds
    too. The axes in `at` are still scattered to.
    """

    values: Mapping[Var, Expr]
    loops: Mapping[Var, Expr]
    exists: Expr
    matches: Expr
    at: Mapping[Var, Expr]


def preimage(
    at: Mapping[Var, Expr],
    axes: Mapping[Var, Expr],
    loops: Mapping[Var, Expr],
    facts: Facts,
    *,
    ordered: bool = False,
    gather: bool = False,
) -> Preimage:
    """Solves `axis == at[axis]` for as many of `loops` as it can.

    If `ordered`, the loops that are left meet the iterations in their old order. With `gather`, an axis that cannot
    be solved is compared in every iteration.
    """
    facts = facts.with_loops(axes)
    plain = {i: axis for axis, i in reversed(list(at.items())) if isinstance(i, Var) and i in loops}
    uneven = {var for var, extent in loops.items() if loads(extent) or loops.keys() & variables(extent)}
    if not (is_box := uneven <= plain.keys()):
        # An extent that stays is computed outside any condition, so it may only get iterations that exist.
        plain = {
            var: axis
            for var, axis in plain.items()
            if var not in uneven and facts.equal(loops[var], axes[axis])
        }
    values: dict[Var, Expr] = {var: plain[var] for var in loops if var in plain}
    exists = [axis < instantiate(loops[var], values) for var, axis in values.items()]
    at = {axis: instantiate(i, values) for axis, i in at.items() if axis not in plain.values()}
    left = {var: instantiate(extent, values) for var, extent in loops.items() if var not in values}

    computed = {axis: i for axis, i in at.items() if facts.is_index(i) and left.keys() & variables(i)}
    solved: dict[Var, Expr] = {}
    if is_box and computed:
        digits, ranges, solved = _solve(computed, left, facts)
        if ordered and (digits or any(ranges.keys() & variables(value) for value in solved.values())):
            digits, ranges, solved = {}, left, {}
        # The solution may divide by an extent.
        first = [extent > 0 for extent in left.values() if solved]
        first += [_in_range(value, ranges[var]) for var, value in solved.items()]
        solved |= {var: instantiate(value, solved) for var, value in digits.items()}
        first += [solved[var] < left[var] for var in digits]
        exists = [*first, *(instantiate(condition, solved) for condition in exists)]
        left = {var: extent for var, extent in ranges.items() if var not in solved}

    gather |= is_box and not ordered and facts.prove(product(left.values()) <= FEW_ITERATIONS)
    matches: list[Expr] = []
    scattered: dict[Var, Expr] = {}
    for axis, subscript in at.items():
        new = instantiate(subscript, solved)
        if any(axis in variables(value) for value in solved.values()):
            exists.append(eq(_as_remainder(axis - new, facts.with_loops(left)), 0))
        elif gather or left.keys().isdisjoint(variables(new)):
            (matches if not facts.is_index(new) else exists).append(eq(axis, without_promise(new)))
        else:
            scattered[axis] = new
    inside = facts.with_loops(left)
    values |= {var: inside.simplify_index(value) for var, value in solved.items() if var in loops}
    return Preimage(values, left, tidy(all_of(exists), inside), all_of(matches), scattered)


def _solve(
    at: Mapping[Var, Expr], loops: Mapping[Var, Expr], facts: Facts
) -> tuple[dict[Var, Expr], dict[Var, Expr], dict[Var, Expr]]:
    """The loops that had to be split, in terms of their digits; all loops after that; and those that are solved."""
    if len(solved := _longest(at, loops, facts)) == len(_used(at, loops)):
        return {}, dict(loops), solved
    digits: dict[Var, Expr] = {}
    ranges = dict(loops)
    for part in (part for subscript in at.values() for part in subexprs(subscript)):
        match part:
            case Binary("//" | "%", Var() as var, size) if var in ranges and var not in solved:
                if loops.keys().isdisjoint(variables(size)) and facts.prove(size > 0):
                    high, low = Var(var.name, var.dtype), Var(var.name, var.dtype)
                    ranges |= {high: facts.simplify_index(ceildiv(ranges.pop(var), size)), low: size}
                    digits[var] = high * size + low
    if not digits:
        return {}, ranges, solved
    inside = facts.with_loops(ranges)
    split = {axis: inside.simplify_index(instantiate(subscript, digits)) for axis, subscript in at.items()}
    return digits, ranges, _longest(split, ranges, facts)


def _in_range(value: Expr, extent: Expr) -> Expr:
    if isinstance(value, Binary) and value.op == "//" and (as_int(value.b) or 0) > 0:
        return in_range(value.a, extent * value.b)
    return in_range(value, extent)


def _as_remainder(gap: Expr, facts: Facts) -> Expr:
    """A stride misses an element by the remainder of the division that solved for it."""
    quotients = (part for part in subexprs(gap) if isinstance(part, Binary) and part.op == "//")
    return next((rest for part in quotients if facts.equal(gap, rest := part.a % part.b)), gap)


def _used(at: Mapping[Var, Expr], loops: Mapping[Var, Expr]) -> list[Var]:
    return [var for var in loops if any(var in variables(subscript) for subscript in at.values())]


def _longest(at: Mapping[Var, Expr], loops: Mapping[Var, Expr], facts: Facts) -> dict[Var, Expr]:
    """All the loops if they can be solved. Otherwise the longest, so that a window is the loop that is left."""

    def solution(wanted: list[Var]) -> dict[Var, Expr]:
        given = facts.with_loops({var: extent for var, extent in loops.items() if var not in wanted})
        ranges = {var: extent for var, extent in loops.items() if var in wanted}
        inverse = inverse_of(tuple(at.values()), ranges, given)
        return inverse.at(tuple(at)) if len(inverse.values) == len(wanted) else {}

    used = _used(at, loops)
    if solved := solution(used):
        return solved
    for var in sorted(used, key=lambda var: -(as_int(loops[var]) or float("inf"))):
        solved = solution([*solved, var]) or solved
    return solved


class Windows:
    """Gathers for subscripts that have no inverse, as in resizing an image or padding it with its edge.

    Two small tables give, for each element along the axis, the first and the last iteration that reaches it.
    Their equations are added to `equations`, each once.
    """

    def __init__(self, equations: list[Equation], facts: Facts) -> None:
        self._equations, self._facts = equations, facts
        self._tables: dict[tuple[Expr, Expr, Expr], list[Buffer]] = {}
        self._steps: dict[DType, Var] = {}

    def gathered(self, found: Preimage, axes: Mapping[Var, Expr]) -> Preimage:
        """`found` as a gather, if each axis that is scattered to follows one loop of its own, and loads nothing."""
        moving = {*found.loops, *axes}
        steps = {axis: [var for var in variables(i) if var in moving] for axis, i in found.at.items()}
        own = {used[0]: axis for axis, used in steps.items() if len(used) == 1 and used[0] in found.loops}
        is_box = not any(loads(n) or moving.intersection(variables(n)) for n in found.loops.values())
        if not own or len(own) < len(steps) or not is_box or any(map(loads, found.at.values())):
            return found
        loops, moved = dict(found.loops), {}
        for var, axis in own.items():
            tables = self._bounds(found.at[axis], var, loops[var], axes[axis])
            first, last = (Load(table, (axis,)) for table in tables)
            loops[var], moved[var] = last + 1 - first, first + var
        values = {**moved, **{var: instantiate(value, moved) for var, value in found.values.items()}}
        matches = all_of([*(eq(axis, subscript) for axis, subscript in found.at.items()), found.matches])
        return Preimage(values, loops, instantiate(found.exists, moved), instantiate(matches, moved), {})

    def _bounds(self, subscript: Expr, var: Var, count: Expr, length: Expr) -> list[Buffer]:
        step = self._steps.setdefault(var.dtype, Var("step", var.dtype))
        subscript = instantiate(subscript, {var: step})
        if (key := (subscript, count, length)) not in self._tables:
            (axis,) = new_axes([length])
            is_small = self._facts.prove(count * length <= MAX_COMPARISONS)
            guard, at = (
                (eq(axis, subscript), {}) if is_small else (in_range(subscript, length), {axis: subscript})
            )
            first, last = self._tables[key] = [
                Buffer(name, (length,), var.dtype) for name in ("First", "Last")
            ]
            self._equations += (
                Equation(first, (axis,), cast(var.dtype, count), Fold("min", {step: count}, guard, step, at)),
                Equation(last, (axis,), const(-1, var.dtype), Fold("max", {step: count}, guard, step, at)),
            )
        return self._tables[key]
