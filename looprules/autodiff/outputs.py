"""Lets a tensor that an output only copies be that output."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.autodiff.equations import Equation, components, is_recurrence, needed
from looprules.tir.build import as_int, index
from looprules.tir.nodes import Buffer, Expr, Load


@dataclass(frozen=True)
class Copy:
    """`output` is all of `source`. For each of its axes, `axes` has that of `source`, or None for a length of 1."""

    output: Equation
    source: Equation
    axes: tuple[int | None, ...]

    def place(self, indices: Sequence[Expr]) -> Load:
        """The output's element for the source's at `indices`."""
        return Load(
            self.output.buffer, tuple(index(0) if axis is None else indices[axis] for axis in self.axes)
        )

    @property
    def alias(self) -> Equation:
        """The source, as a copy of the output."""
        return replace(self.source, value=self.place(self.source.axes), update=None)


def copies(equations: Sequence[Equation], outputs: Collection[Buffer], facts: Facts) -> dict[Buffer, Copy]:
    """By their sources."""
    sources = {equation.buffer: equation for equation in equations if equation.buffer not in outputs}
    found = {}
    for output in equations:
        if (
            output.buffer in outputs
            and isinstance(element := output.value, Load)
            and element.buffer in sources
        ):
            at = {i: n for n, i in enumerate(element.indices) if as_int(element.buffer.shape[n]) != 1}
            moving = {axis: extent for axis, extent in output.ranges.items() if as_int(extent) != 1}
            if (
                sum(as_int(extent) != 1 for extent in element.buffer.shape) == len(moving)
                and at.keys() == moving.keys()
                and all(
                    facts.equal(extent, element.buffer.shape[at[axis]]) for axis, extent in moving.items()
                )
            ):
                found[element.buffer] = Copy(output, sources[element.buffer], tuple(map(at.get, output.axes)))
    return found


def with_outputs_computed(
    equations: Sequence[Equation], outputs: Collection[Buffer], facts: Facts
) -> list[Equation]:
    """An output that copies a formula takes it over, and the formula's other readers read the output."""
    cyclic = {e.buffer for component in components(equations) if is_recurrence(component) for e in component}
    moved = {
        b: c for b, c in copies(equations, outputs, facts).items() if not c.source.update and b not in cyclic
    }
    done: list[Equation] = []
    for equation in equations:
        if copy := moved.get(equation.buffer):
            assert isinstance(copy.output.value, Load)
            value = equation.at(copy.output.value.indices)
            done += replace(copy.output, value=value, block=equation.block), copy.alias
        elif all(equation is not copy.output for copy in moved.values()):
            done.append(equation)
    return needed(done, outputs)


def with_outputs_given(
    equations: Sequence[Equation], outputs: Collection[Buffer], facts: Facts
) -> list[Equation]:
    """Takes `outputs` as inputs, so that what they hold is not computed again."""
    found = copies(equations, outputs, facts)
    return [found[e.buffer].alias if e.buffer in found else e for e in equations if e.buffer not in outputs]
