"""Gathers for subscripts that have no inverse, as in resizing an image or padding it with its edge.

Two small tables give, for each element along the axis, the first and the last iteration that reaches it.
"""

from __future__ import annotations

from collections.abc import Mapping

from looprules.analysis.arith.facts import Facts
from looprules.autodiff.equations import Equation, Fold, instantiate, new_axes
from looprules.autodiff.preimage import Preimage
from looprules.tir.build import all_of, cast, const, eq, in_range
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Buffer, Expr, Load, Var
from looprules.tir.visit import loads, variables

# Up to this many comparisons, each entry of a table looks at every iteration. That needs no scatter.
MAX_COMPARISONS = 1 << 24


class Windows:
    """Adds the equations of the tables to `equations`, each once."""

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
