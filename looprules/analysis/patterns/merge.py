"""An associative merge that need not commute: what lets threads take the runs of a recurrence side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from looprules.analysis.patterns.reducer import Reducer
from looprules.tir.build import all_of, binary, const, select
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Const, Expr

# "scale"    a factor for the old state of a sum, which makes it a linear recurrence;
# "reset"    a flag that the run forgets the old state, as a segmented scan does;
# "store"    the same, for state that the run otherwise leaves alone: the last store wins;
# "arrival"  a flag that the run has an offer for an argmax that breaks ties by order of arrival.
Role: TypeAlias = Literal["scale", "reset", "store", "arrival"]


@dataclass(frozen=True, slots=True)
class Extra:
    """One more value of a summary, which acts on the slots at `positions`."""

    role: Role
    dtype: DType
    positions: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Merge:
    """A run of steps is summed up by a term for each slot of `reducer`, followed by the `extras`."""

    reducer: Reducer
    extras: tuple[Extra, ...] = ()

    @property
    def identity(self) -> tuple[Const, ...]:
        """The summary of no steps."""
        return (*self.reducer.neutral(None), *(const(e.role == "scale", e.dtype) for e in self.extras))

    @property
    def only_reorders(self) -> bool:
        """Whether it rounds as the steps do, but for the order of a sum's or a product's terms."""
        scales = any(extra.role == "scale" and extra.dtype.is_float for extra in self.extras)
        return not scales and {"exp_sum", "mean"}.isdisjoint(self.reducer.kinds)

    def names(self, state: Sequence[str]) -> list[str]:
        """A name for each value of a summary, from those of the state."""
        return [*state, *(f"{state[extra.positions[0]]}_{extra.role}" for extra in self.extras)]

    def apply(self, state: Sequence[Expr], summary: Sequence[Expr]) -> tuple[Expr, ...]:
        """The state after the steps that `summary` stands for."""
        terms, extras = summary[: len(state)], list(zip(self.extras, summary[len(state) :], strict=True))
        scales = {at: value for extra, value in extras if extra.role == "scale" for at in extra.positions}
        scaled = [binary("*", scales[at], old) if at in scales else old for at, old in enumerate(state)]
        new = list(self.reducer.combine(scaled, terms))
        for extra, flag in extras:
            if extra.role == "arrival":
                best, index = extra.positions
                slot, takes_ties = self.reducer.slots[best], self.reducer.slots[index].largest
                takes = slot.beats(terms[best], state[best])
                takes = binary("or", takes, slot.ties(terms[best], state[best])) if takes_ties else takes
                flag = all_of((flag, takes))
            for at in extra.positions if extra.role != "scale" else ():
                new[at] = select(flag, terms[at], new[at] if extra.role == "reset" else state[at])
        return tuple(new)

    def combine(self, earlier: Sequence[Expr], later: Sequence[Expr]) -> tuple[Expr, ...]:
        """The summary of two runs, one just after the other."""
        count = len(self.reducer.slots)
        pairs = zip(self.extras, earlier[count:], later[count:], strict=True)
        extras = (binary("*" if extra.role == "scale" else "or", a, b) for extra, a, b in pairs)
        return (*self.apply(earlier[:count], later), *extras)
