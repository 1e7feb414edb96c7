"""Lower bounds of floats that hold however their operands were rounded: sums of squares, a softmax's sum."""

from __future__ import annotations

import math

from looprules.analysis.approximation.definitions import Definitions
from looprules.analysis.approximation.softmax_terms import has_unit_term, is_lowest
from looprules.analysis.patterns.assignments import net_updates
from looprules.analysis.patterns.stage import Stage
from looprules.tir.build import const
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Buffer, Call, Cast, Const, Expr, Load, Select

UNKNOWN = -math.inf
# Beside a number this large, a subnormal is lost in the rounding.
CLEAR_OF_ZERO = 2.0**-100


class LowerBounds:
    """Bounds leave NaN aside. A softmax's sum counts as 1, though a row that is all masked makes it 0."""

    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._known: dict[Expr | Buffer, float] = {}
        for buffer, stage in definitions.stages.items():
            self._known[buffer] = self._of_buffer(buffer, stage) if buffer.dtype.is_float else UNKNOWN

    def of(self, expr: Expr) -> float:
        """A bound that is 0 or more, or else `UNKNOWN`."""
        if isinstance(expr, Load):
            return self._known.get(expr.buffer, UNKNOWN)
        if expr not in self._known:
            bound = self._of(self._definitions.of_local(expr))
            self._known[expr] = bound if bound >= 0 else UNKNOWN
        return self._known[expr]

    def is_positive(self, expr: Expr) -> bool:
        return self.of(expr) >= CLEAR_OF_ZERO

    def is_never_subnormal(self, expr: Expr) -> bool:
        """Whether `expr`, as a float32, is 0 or has a finite reciprocal."""
        if expr.dtype is DType.FLOAT16 or not expr.dtype.is_float or self.is_positive(expr):
            return True
        match self._definitions.forms(expr)[-1]:
            case form if form.dtype is DType.FLOAT16:
                return True
            case Cast(value=inner) if inner.dtype is not DType.FLOAT64:
                return self.is_never_subnormal(inner)
            case Call(op="sqrt" | "rsqrt"):
                return True
        return False

    def _of(self, expr: Expr) -> float:
        facts = self._definitions.facts
        if not expr.dtype.is_float:
            return 0 if facts.is_index(expr) and facts.prove(expr >= 0) else UNKNOWN
        match expr:
            case Const(value=value):
                return value
            case Load():
                return self.of(expr)
            case Cast(dtype, inner):
                return const(self.of(inner), dtype).value
            case Select(_, a, b) | Binary("min", a, b):
                return min(self.of(a), self.of(b))
            case Binary("max", a, b):
                # Where one side is NaN the other is the result, so only a constant bounds both.
                return max(
                    [min(self.of(a), self.of(b)), *(self.of(x) for x in (a, b) if isinstance(x, Const))]
                )
            case Binary("+", a, b):
                return self.of(a) + self.of(b)
            case Binary("*", a, Const(value=factor)) | Binary("*", Const(value=factor), a) if factor > 0:
                return self.of(a) * factor
            case Binary("*" | "/", a, b) if a == b or min(self.of(a), self.of(b)) >= 0:
                return 0
            case Call(op="pow", args=(_, Const(value=power))) if power % 2 == 0:
                return 0
            case Call("fast_reciprocal" | "fast_reciprocal_ftz", (inner,)) if self.of(inner) >= 0:
                return 0
            case Call(op="sqrt", args=(inner,)):
                return math.sqrt(max(self.of(inner), 0))
            case Call(op="exp" | "fast_exp" | "exp2" | "abs" | "rsqrt" | "sigmoid"):
                return 0
        return UNKNOWN

    def _of_buffer(self, buffer: Buffer, stage: Stage) -> float:
        if (found := stage.reduction) is None:
            updates = net_updates(stage.block.body) or {}
            return next((self.of(new) for target, new in updates.items() if target.buffer is buffer), UNKNOWN)
        at = next((n for n, target in enumerate(found.targets) if target.buffer is buffer), None)
        if at is None or found.init is None:
            return UNKNOWN
        slot, term, start = found.reducer.slots[at], found.values[at], found.init[at]
        if slot.kind in ("max", "nan_max") and isinstance(start, Const):
            return self.of(start)
        if slot.kind not in ("sum", "exp_sum") or min(self.of(term), self.of(start)) < 0:
            return UNKNOWN
        if slot.kind == "sum":
            return 1 if has_unit_term(buffer, term, self._definitions) else self.of(start)
        return int(
            term == const(1, term.dtype) and is_lowest(found.init[slot.partner], found.values[slot.partner])
        )
