"""A reducer as a value: an identity and a commutative, associative way to combine two tuples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from looprules.analysis.numerics.repair import exponential_repair
from looprules.tir.build import binary, cast, const
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, BinaryOp, Const, Expr, Select

# fmt: off
Kind: TypeAlias = Literal[
    "sum", "product", "min", "max", "and", "or", "bitwise_and", "bitwise_or", "bitwise_xor",
    "nan_min", "nan_max", "arg_value", "arg_index", "exp_max", "exp_sum", "mean", "comoment", "second",
]
# The kinds that combine by one operator and need no other slot.
OPERATORS: dict[Kind, BinaryOp] = {
    "sum": "+", "product": "*", "min": "min", "max": "max", "and": "and", "or": "or",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
}
# fmt: on


@dataclass(frozen=True, slots=True)
class Slot:
    """One accumulator of a reducer.

    `partner` is the position of the other half of an arg-reduction, or of an "exp_sum"'s maximum.
    `largest` tells argmax from argmin in an "arg_value", and last ties from first in an "arg_index".
    "nan_min", "nan_max" and an "arg_value" with `nan_wins` prefer a NaN to every number, as NumPy's do.

    A "mean" has the sum that counts its terms as its partner. A "comoment" is the sum of the products of
    deviations from the means `partner` and `other`, which for a variance are the same. A "second" is the
    runner-up of its partner, a maximum if `largest` and otherwise a minimum.
    """

    kind: Kind
    dtype: DType
    partner: int = 0
    largest: bool = False
    nan_wins: bool = False
    other: int = 0

    @property
    def identity(self) -> Const:
        dtype = self.dtype
        if self.kind in ("sum", "or", "bitwise_or", "bitwise_xor", "exp_sum", "mean", "comoment"):
            return const(0, dtype)
        if self.kind in ("product", "and"):
            return const(1, dtype)
        if self.kind == "bitwise_and":
            return const(-1, dtype)
        if self.kind in ("max", "nan_max", "exp_max") or self.largest:
            return const(-math.inf if dtype.is_float else dtype.lowest, dtype)
        return const(math.inf if dtype.is_float else dtype.highest, dtype)

    def neutral(self, start: Expr | None) -> Const:
        """The identity that leaves even `start` as it is. `min` and `max` pass over a NaN, so for one it is NaN."""
        is_number = isinstance(start, Const) and not math.isnan(start.value)
        if self.kind in ("min", "max") and self.dtype.is_float and not is_number:
            return const(math.nan, self.dtype)
        return self.identity

    @property
    def is_half_sum(self) -> bool:
        return self.kind == "sum" and self.dtype.is_half

    def beats(self, rival: Expr, best: Expr) -> Expr:
        """For an "arg_value": whether `rival` is strictly better."""
        better = binary(">" if self.largest else "<", rival, best)
        if not self.nan_wins:
            return better
        return Binary("or", better, Binary("and", binary("!=", rival, rival), binary("==", best, best)))

    def ties(self, rival: Expr, best: Expr) -> Expr:
        equal = binary("==", rival, best)
        if not self.nan_wins:
            return equal
        return Binary("or", equal, Binary("and", binary("!=", rival, rival), binary("!=", best, best)))


@dataclass(frozen=True, slots=True)
class Reducer:
    """How to merge partial results, one slot for each accumulator.

    An "exp_max" `x` and its "exp_sum" `w` stand for `w * exp(x)`; `exp` names the function they use.
    """

    slots: tuple[Slot, ...]
    exp: str = "exp"

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(slot.kind for slot in self.slots)

    @property
    def identity(self) -> tuple[Const, ...]:
        return tuple(slot.identity for slot in self.slots)

    def neutral(self, init: Sequence[Expr] | None) -> tuple[Const, ...]:
        """Where partial results start, in a reduction from `init`, or without one from anything."""
        if "second" in self.kinds:
            return self.identity
        return tuple(slot.neutral(init[at] if init else None) for at, slot in enumerate(self.slots))

    def widened(self) -> Reducer:
        """The same reducer with its 16-bit sums in float32."""
        slots = (replace(slot, dtype=DType.FLOAT32) if slot.is_half_sum else slot for slot in self.slots)
        return replace(self, slots=tuple(slots))

    def combine(self, left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
        """Merges two partial results, in the type of the operands.

        Put the accumulator on the left: an arg-reduction then passes over a NaN, unless `nan_wins`.
        """
        return tuple(self._combine(position, left, right) for position in range(len(self.slots)))

    def fold_init(self, init: Sequence[Expr], total: Sequence[Expr]) -> tuple[Expr, ...]:
        """The result of a reduction that starts from `init`, given the `total` from the identity."""
        if tuple(init) == self.identity:
            return tuple(total)
        folded = self.combine(init, total)
        return tuple(
            part if slot.kind in OPERATORS and start == slot.identity else both
            for slot, start, part, both in zip(self.slots, init, total, folded, strict=True)
        )

    def _combine(self, position: int, left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
        slot = self.slots[position]
        a, b = left[position], right[position]
        match slot.kind:
            case "nan_min" | "nan_max":
                keeps = binary(">" if slot.kind == "nan_max" else "<", a, b)
                return Select(Binary("or", keeps, binary("!=", a, a)), a, b)
            case "arg_value":
                return Select(slot.beats(b, a), b, a)
            case "arg_index":
                best, rival = left[slot.partner], right[slot.partner]
                value = self.slots[slot.partner]
                wins_tie = Binary("and", value.ties(rival, best), binary(">" if slot.largest else "<", b, a))
                return Select(Binary("or", value.beats(rival, best), wins_tie), b, a)
            case "exp_max":
                return binary("max", a, b)
            case "exp_sum":
                tops = left[slot.partner], right[slot.partner]
                top = binary("max", *tops)
                # Two maxima of -inf would otherwise give exp(-inf + inf), which is NaN.
                shift = binary("max", top, const(top.dtype.lowest, top.dtype))
                return binary("+", self._rescale(a, tops[0], shift), self._rescale(b, tops[1], shift))
            case "mean":
                return binary("+", a, self._move_of_mean(position, left, right))
            case "comoment":
                # Chan, Golub and LeVeque's formula. Neither factor is large where one side has no terms.
                count = cast(a.dtype, left[self.slots[slot.partner].partner])
                gap = binary("*", binary("-", right[slot.other], left[slot.other]), count)
                between = binary("*", self._move_of_mean(slot.partner, left, right), gap)
                return binary("+", binary("+", a, b), between)
            case "second":
                better: BinaryOp = "max" if slot.largest else "min"
                loser = binary("min" if slot.largest else "max", left[slot.partner], right[slot.partner])
                return binary(better, binary(better, a, b), loser)
            case kind:
                return binary(OPERATORS[kind], a, b)

    def _move_of_mean(self, position: int, left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
        dtype, count = left[position].dtype, self.slots[position].partner
        total = binary("max", binary("+", left[count], right[count]), const(1, left[count].dtype))
        share = binary("/", cast(dtype, right[count]), cast(dtype, total))
        return binary("*", binary("-", right[position], left[position]), share)

    def _rescale(self, weight: Expr, top: Expr, shift: Expr) -> Expr:
        scale = exponential_repair(self.exp, top, shift)
        return scale if weight == const(1, scale.dtype) else binary("*", weight, scale)
