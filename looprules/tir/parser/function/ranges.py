"""Shifts loops and block iterators so that they start at 0 and step by 1, as they do in the IR."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from looprules.tir.build import as_int, ceildiv, index
from looprules.tir.dtypes import promote
from looprules.tir.nodes import Binary, BlockIter, Cast, Const, Expr, Var
from looprules.tir.parser.expressions.constructs import Axis, Range
from looprules.tir.parser.expressions.values import describe
from looprules.tir.parser.source import Refusal
from looprules.tir.visit import variables


@dataclass(frozen=True)
class Span:
    """`var` runs over `range(extent)`, and the script's name for it means `start + var * step`."""

    var: Var
    extent: Expr
    start: Expr
    step: Expr

    @property
    def meaning(self) -> Expr:
        step = as_int(self.step)
        if step is not None and step < 0:
            return self.start - self.var * -step
        if as_int(self.start) == 0 and step == 1:
            return self.var
        return self.var * self.step + self.start


class Ranges:
    """The loops and iterators of one function, by the expression that their names stand for."""

    def __init__(self) -> None:
        self._spans: dict[Expr, Span] = {}

    def loop(self, name: str, loop: Range, start: Expr, step: Expr) -> Span:
        stop, stride = loop.stop.expr, as_int(step)
        if stride == 0:
            raise Refusal("a loop's step cannot be 0")
        if _counts_down(loop.step.expr):
            extent = ceildiv(_difference(start, stop), -stride if stride else _difference(index(0), step))
        else:
            extent = _difference(stop, start) if stride == 1 else ceildiv(_difference(stop, start), step)
        if isinstance(extent, Const) and extent.value < 0:
            extent = Const(0, extent.dtype)
        var = Var(name, loop.dtype or promote(extent.dtype, stop.dtype))
        return self._add(Span(var, extent, start, step))

    def iterator(self, name: str, axis: Axis) -> tuple[BlockIter, Expr]:
        """The iterator, and what its name means. It is 0 where `axis` is at the start of its domain."""
        value, step = axis.binding.expr, index(1)
        if axis.domain is not None:
            start, stop = (bound.expr for bound in axis.domain)
            shifted, extent = _difference(value, start), _difference(stop, start)
        elif value in self._spans:
            loop = self._spans[value]
            start, step, shifted, extent = loop.start, loop.step, loop.var, loop.extent
        else:
            raise Refusal(
                f"T.axis.remap takes loop variables, not {describe(axis.binding)}: "
                "use T.axis.spatial(extent, value) or T.axis.reduce(extent, value)"
            )
        # A domain that moves with an outer variable is not to be trusted, since TVM prints wrong ones.
        # Only a reduction needs its start, to know when T.init fires.
        if any(var in self._spans for var in variables(start)):
            if axis.kind != "reduce" and (count := self._count(value)) is not None:
                start, step, shifted, extent = index(0), index(1), value, count
            elif axis.domain is not None and (count := self._count(shifted)) is not None:
                extent = count
        if isinstance(extent, Const) and extent.value < 0:
            raise Refusal(f"an iterator's extent cannot be negative, but is {extent.value}")
        dtype = shifted.dtype if axis.domain is None else axis.dtype or extent.dtype
        span = self._add(Span(Var(name, dtype), extent, start, step))
        return BlockIter(span.var, axis.kind, extent, shifted), span.meaning

    def _add(self, span: Span) -> Span:
        self._spans[span.var] = Span(span.var, span.extent, index(0), index(1))
        self._spans[span.meaning] = span
        return span

    def _count(self, expr: Expr) -> Expr | None:
        """An `n` with `0 <= expr < n`, if `expr` plainly grows with its variables."""
        if isinstance(expr, Var) and expr in self._spans:
            return self._spans[expr].extent
        match expr:
            case Const() if expr.value >= 0:
                return expr + 1
            case Cast() if expr.dtype.is_index and expr.value.dtype.is_index:
                return self._count(expr.value)
            case Binary(op="%", b=Const(value=divisor)) if divisor > 0:
                return expr.b
            case Binary(op="//", b=Const(value=divisor)) if divisor > 0:
                count = self._count(expr.a)
                return None if count is None else ceildiv(count, expr.b)
            case Binary(op="+" | "*"):
                a, b = self._count(expr.a), self._count(expr.b)
                if a is not None and b is not None:
                    return a + (b - 1) if expr.op == "+" else (a - 1) * (b - 1) + 1
        return None


def _counts_down(step: Expr) -> bool:
    """Whether `step` is negative, given that its variables are positive."""
    match step:
        case Cast():
            return _counts_down(step.value)
        case Binary("-", Const(value=0), negated):
            return not _counts_down(negated)
        case Binary("*" | "//", a, b):
            return _counts_down(a) != _counts_down(b)
    return (as_int(step) or 0) < 0


def _difference(a: Expr, b: Expr) -> Expr:
    """`a - b`, with the terms that they share cancelled."""
    if as_int(b) == 0:
        return a
    terms: Counter[Expr] = Counter()
    constant, stack = 0, [(b, -1), (a, 1)]
    while stack:
        expr, sign = stack.pop()
        if isinstance(expr, Binary) and expr.op in ("+", "-"):
            stack += [(expr.b, sign if expr.op == "+" else -sign), (expr.a, sign)]
        elif isinstance(expr, Const):
            constant += sign * int(expr.value)
        else:
            terms[expr] += sign
    result: Expr = Const(0, promote(a.dtype, b.dtype))
    for term, count in (+terms).items():
        result += term * count
    result = result - -constant if constant < 0 else result + constant
    for term, count in (-terms).items():
        result -= term * count
    return result
