"""Which masks make an iteration of a loop do nothing, by constant propagation through its blocks.

It takes `0 * y` for 0 and `-inf - y` for -inf even if `y` is NaN, and `0 * y` even if it is infinite.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from looprules.analysis.numerics.float_terms import is_literal, kept_finite
from looprules.analysis.numerics.repair import EXPONENTIALS
from looprules.analysis.patterns.assignments import net_updates
from looprules.analysis.patterns.reducer import Kind, Reducer, Slot
from looprules.tir.build import all_of, conjuncts, const, negate
from looprules.tir.dtypes import DType
from looprules.tir.nodes import FALSE, Binary, Block, Buffer, Call, Cast, Const, Expr, Load, Select, Var
from looprules.tir.visit import buffers_read, loads, variables

_KINDS: tuple[Kind, ...] = ("nan_min", "nan_max")


@dataclass(frozen=True, slots=True)
class Mask:
    """A condition over the iterators of `block`."""

    block: Block
    condition: Expr


@dataclass(frozen=True, slots=True)
class _Known:
    """An expression equals `value`, a literal or the element being updated, if all `masks` fail everywhere."""

    value: Expr
    masks: tuple[Mask, ...] = ()


def masks_that_hide(
    steps: dict[Block, Var], private: Collection[Buffer], written: Collection[Buffer]
) -> list[Mask] | str:
    """Masks such that an iteration in which none ever holds changes only `private` buffers; or why there are none.

    `steps` has the loop's blocks in order, each with its iterator for the loop. They write `written`.
    """
    masks: list[Mask] = []
    state: dict[Buffer, _Known] = {}
    for block, step in steps.items():
        updates, starts = net_updates(block.body), net_updates(block.init)
        if updates is None or starts is None:
            return f"Block `{block.name}` is not a plain sequence of stores."
        results = {}
        for target, update in updates.items():
            known = _Propagation(block, step, target, state, written).of(update)
            if target.buffer not in private:
                if known is None or known.value != target:
                    return f"Block `{block.name}` may change `{target.buffer.name}` even where no mask holds."
                masks += known.masks
            elif known is not None:
                value = starts.get(target) if known.value == target else known.value
                if isinstance(value, Const):
                    results[target.buffer] = _Known(value, known.masks)
        state |= results
    return list(dict.fromkeys(masks))


@dataclass(frozen=True)
class _Propagation:
    block: Block
    step: Var
    target: Load
    state: dict[Buffer, _Known]
    written: Collection[Buffer]

    def of(self, expr: Expr) -> _Known | None:
        match expr:
            case Const():
                return _Known(expr)
            case Load():
                return _Known(expr) if expr == self.target else self.state.get(expr.buffer)
            case Cast() if known := self._literal(expr.value):
                number = _number(known)
                return _Known(const(number, expr.dtype), known.masks) if expr.dtype.is_float else None
            case Call() if expr.op in EXPONENTIALS and (known := self._literal(expr.args[0])):
                return _Known(const(0, expr.dtype), known.masks) if _number(known) == -math.inf else None
            case Binary():
                return self._binary(expr) or self._test(expr)
            case Select():
                return self._identity(expr) or self._select(expr)
        return None

    def _literal(self, expr: Expr) -> _Known | None:
        known = self.of(expr)
        return known if known and isinstance(known.value, Const) else None

    def _identity(self, update: Expr) -> _Known | None:
        """For NumPy's maximum of `target` and a temporary that holds the identity."""
        for element in loads(update) if self.target in loads(update) else ():
            known = self.state.get(element.buffer)
            for kind in _KINDS if known and element.dtype is self.target.dtype else ():
                reducer = Reducer((Slot(kind, element.dtype),))
                if (
                    known
                    and (known.value,) == reducer.identity
                    and reducer.combine([self.target], [element]) == (update,)
                ):
                    return _Known(self.target, known.masks)
        return None

    def _binary(self, expr: Binary) -> _Known | None:
        a, b = self.of(expr.a), self.of(expr.b)
        # What the loop has computed comes first: its masks are those of the scores, not of a padded operand.
        sides = sorted(
            ((a, b, expr.a), (b, a, expr.b)),
            key=lambda side: self.state.keys().isdisjoint(buffers_read(side[2])),
        )
        neutral = {"+": 0, "*": 1, "max": -math.inf, "min": math.inf, "or": 0, "and": 1}.get(expr.op)
        for one, other, _ in sides:
            if one is None or not isinstance(one.value, Const):
                continue
            number = _number(one)
            if number == neutral and other is not None:
                return _Known(other.value, one.masks + other.masks)
            if expr.op in ("*", "and") and number == 0:
                return one
            if expr.op == "*" and number == -math.inf and other and isinstance(other.value, Const):
                return _Known(one.value, one.masks + other.masks) if _number(other) > 0 else None
        if a and is_literal(a.value, -math.inf):
            if expr.op == ">":
                return _Known(const(0, expr.dtype), a.masks)
            if expr.op == "-" and kept_finite(expr.b):
                return a
        return None

    def _select(self, expr: Select) -> _Known | None:
        if not self.state.keys().isdisjoint(buffers_read(expr.condition)) and (
            test := self._literal(expr.condition)
        ):
            arm = self.of(expr.then if _number(test) else expr.otherwise)
            return arm and _Known(arm.value, test.masks + arm.masks)
        for condition, hidden in ((expr.condition, expr.otherwise), (negate(expr.condition), expr.then)):
            if (mask := self._mask(condition)) and (known := self.of(hidden)):
                return _Known(known.value, (mask, *known.masks))
        return None

    def _test(self, expr: Binary) -> _Known | None:
        mask = self._mask(expr) if expr.dtype is DType.BOOL and expr.op == "and" else None
        return None if mask is None else _Known(FALSE, (mask,))

    def _mask(self, condition: Expr) -> Mask | None:
        steady = all_of(
            c for c in conjuncts(condition) if not any(b in self.written for b in buffers_read(c))
        )
        return Mask(self.block, steady) if self.step in variables(steady) else None


def _number(known: _Known) -> float:
    assert isinstance(known.value, Const)
    return known.value.value
