"""Joins a buffer's dimensions again where a load cuts one index into several."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.tir.nodes import Binary, Expr, Load
from looprules.tir.visit import subexprs, variables


@dataclass(frozen=True, slots=True)
class Dimension:
    """One or more neighbouring dimensions of a buffer, taken as one."""

    index: Expr
    extent: Expr

    def around(self, inner: Dimension, facts: Facts) -> Dimension:
        position = facts.simplify_index(self.index * inner.extent + inner.index)
        return Dimension(position, facts.simplify_index(self.extent * inner.extent))

    @property
    def bounds(self) -> list[Expr]:
        return [self.index >= 0, self.index < self.extent]


def dimensions(load: Load, facts: Facts, constant: bool = True) -> list[Dimension]:
    """The dimensions of `load`, outermost first, with `[f // n, f % n]` joined into `[f]` again.

    Unless `constant` is set, that is only done for a symbolic `n`, where proofs need it.
    """
    result: list[Dimension] = []
    for position, extent in reversed(list(zip(load.indices, load.buffer.shape, strict=True))):
        outer = Dimension(facts.simplify_index(position), extent)
        if result and (constant or variables(result[0].extent)) and _is_remainder(result[0], facts):
            joined = outer.around(result[0], facts)
            if _divisions(joined.index) < _divisions(outer.index) + _divisions(result[0].index):
                result[0] = joined
                continue
        result.insert(0, outer)
    return result


def _is_remainder(dimension: Dimension, facts: Facts) -> bool:
    return _divisions(dimension.index) > 0 and all(map(facts.prove, dimension.bounds))


def _divisions(expr: Expr) -> int:
    return sum(isinstance(part, Binary) and part.op in ("//", "%") for part in subexprs(expr))
