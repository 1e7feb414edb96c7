"""Joins a buffer's dimensions again where a load cuts one index into several, and parts a flat one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.tir.build import index
from looprules.tir.nodes import Binary, Expr, Load
from looprules.tir.strides import strides_of
from looprules.tir.visit import subexprs, variables


@dataclass(frozen=True, slots=True)
class Dimension:
    """One or more neighbouring dimensions of a buffer, taken as one."""

    index: Expr
    extent: Expr
    stride: Expr

    def around(self, inner: Dimension, facts: Facts) -> Dimension:
        position = facts.simplify_index(self.index * inner.extent + inner.index)
        return Dimension(position, facts.simplify_index(self.extent * inner.extent), inner.stride)

    def delinearized(self, steps: Sequence[int], facts: Facts) -> list[Dimension]:
        """`[i * 64 + j]` as `[i, j]`, outermost first, for each of `steps` that `facts` prove to be a row's length."""
        if not steps or not facts.divides(step := max(steps), self.extent):
            return [self]
        terms, constant = facts.terms(self.index)
        high = sum(
            (term * (c // step) for term, c in terms.items() if c % step == 0), index(constant // step)
        )
        low = sum((term * c for term, c in terms.items() if c % step), index(constant % step))
        inner = Dimension(low, index(step), self.stride)
        if step == 1 or not all(map(facts.prove, inner.bounds)):
            return [self]
        outer = Dimension(
            high, facts.simplify_index(self.extent // step), facts.simplify_index(self.stride * step)
        )
        return [outer, *inner.delinearized([other for other in steps if other != step], facts)]

    @property
    def bounds(self) -> list[Expr]:
        return [self.index >= 0, self.index < self.extent]


def separate_dimensions(load: Load, facts: Facts) -> list[Dimension]:
    axes = zip(load.indices, load.buffer.shape, strides_of(load.buffer), strict=True)
    return [Dimension(facts.simplify_index(position), extent, stride) for position, extent, stride in axes]


def dimensions(load: Load, facts: Facts, constant: bool = True) -> list[Dimension]:
    """The dimensions of `load`, outermost first, with `[f // n, f % n]` joined into `[f]` again.

    Unless `constant` is set, that is only done for a symbolic `n`, where proofs need it.
    """
    result: list[Dimension] = []
    for outer in reversed(separate_dimensions(load, facts)):
        if result and (constant or variables(result[0].extent)) and _is_remainder(result[0], facts):
            joined = outer.around(result[0], facts)
            has_gap = load.buffer.strides and not facts.equal(
                outer.stride, result[0].extent * result[0].stride
            )
            if not has_gap and _is_rejoined(joined.index, outer.index, result[0].index):
                result[0] = joined
                continue
        result.insert(0, outer)
    return result


def _is_rejoined(joined: Expr, high: Expr, low: Expr) -> bool:
    """Whether `joined` does without a division of its parts. `f // n * (n + 1) + f % n` only hides one."""
    is_hidden = _divisions(high) > 0 and high in subexprs(joined)
    return _divisions(joined) < _divisions(high) + _divisions(low) and not is_hidden


def _is_remainder(dimension: Dimension, facts: Facts) -> bool:
    return _divisions(dimension.index) > 0 and all(map(facts.prove, dimension.bounds))


def _divisions(expr: Expr) -> int:
    return sum(isinstance(part, Binary) and part.op in ("//", "%") for part in subexprs(expr))
