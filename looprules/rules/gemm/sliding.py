"""Which of a product's iterators slide along an image, and which are the taps of its window."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.patterns.contraction.match_contraction import peel_zeros
from looprules.analysis.patterns.stage import Stage
from looprules.tir.build import all_of, as_int
from looprules.tir.nodes import Binary, Expr, Load, Var
from looprules.tir.visit import loads, subexprs, variables

# Along one side of a transposed convolution's window, at most.
MAX_TAPS = 64
# Its stride, at most.
MAX_STRIDE = 16

Sizer: TypeAlias = Callable[[Iterable[Var]], int]


@dataclass(frozen=True)
class Sliding:
    """The operand `image` is read where `pixels` and `taps` put it, together.

    A convolution sums over its taps. Its weight gradient has the same subscripts, and `sums_pixels`.
    """

    image: Expr
    pixels: frozenset[Var]
    taps: frozenset[Var]
    sums_pixels: bool

    def moves(self, subscript: Expr) -> bool:
        return not (self.pixels | self.taps).isdisjoint(variables(subscript))


def sliding_of(stage: Stage, operands: Iterable[Expr], size: Sizer) -> Sliding | None:
    """The first of `operands` that is read through a window which moves with the output, or in strides."""
    for operand in operands:
        subscripts = [i for load in loads(operand) for i in load.indices if is_index(i)]
        sliding = {var for i in subscripts for var in _sliding_iterators(stage, i, size)}
        if sliding:
            summed, spatial = (frozenset(sliding.intersection(x)) for x in (stage.reduce, stage.spatial))
            last = {var for i in subscripts[-1:] for var in variables(i)}
            sums_channels = last.isdisjoint(sliding) and not last.isdisjoint(stage.reduce)
            sums_pixels = size(summed) > size(spatial) and not sums_channels
            pixels, taps = (summed, spatial) if sums_pixels else (spatial, summed)
            return Sliding(operand, pixels, taps, sums_pixels)
    return None


def _sliding_iterators(stage: Stage, subscript: Expr, size: Sizer) -> Iterator[Var]:
    terms = stage.facts.terms(subscript)[0]
    steps = {
        v: abs(n) for v, n in terms.items() if isinstance(v, Var) and as_int(stage.ranges.get(v, v)) != 1
    }
    moving, summed = (
        [steps[var] for var in steps if var in group] for group in (stage.spatial, stage.reduce)
    )
    # In `head * 64 + k` the iterators are digits of one number, and no window overlaps the next.
    window = max((size([var]) for var in steps if var in stage.reduce), default=1)
    if moving and (min(moving) < window * max(summed) if summed else len(steps) == 1 and moving[0] > 1):
        yield from (var for var in steps if var in stage.ranges)
    if _quotients(stage, subscript, size):
        yield from (var for var in variables(subscript) if var in stage.ranges)


def _quotients(stage: Stage, subscript: Expr, size: Sizer) -> list[Binary]:
    """Where a transposed convolution divides the distance from a tap to a pixel by its stride."""
    return [
        term
        for term in stage.facts.terms(subscript)[0]
        if isinstance(term, Binary) and term.op == "//" and as_int(term.b)
        if not stage.spatial.keys().isdisjoint(variables(term))
        if any(var in stage.reduce and size([var]) <= MAX_TAPS for var in variables(term))
    ]


def strides_of_holes(stage: Stage, operand: Expr) -> dict[Var, int]:
    """The iterators along which a transposed convolution reads `operand` at every so many, and zeros between."""
    found = {}
    for expr in subexprs(all_of(peel_zeros(operand)[0])):
        if isinstance(expr, Binary) and expr.op == "%" and 1 < (stride := as_int(expr.b) or 0) <= MAX_STRIDE:
            pixels = [var for var in variables(expr) if var in stage.spatial]
            if len(pixels) == 1:
                found[pixels[0]] = stride
    return found


def phases_of(stage: Stage, operand: Expr, side: Sequence[Var]) -> list[Var]:
    """Those of `side` that count within such a stride: they decide which taps meet zeros, and move no pixel."""
    conditions, load = peel_zeros(operand)
    if not (conditions and isinstance(load, Load)):
        return []
    # A window of one pixel leaves only a test that the phase is 0.
    tests = [used for x in conditions if len(used := variables(x)) == 1]
    alone = {var: MAX_STRIDE for (var,) in tests if var not in variables(load)}
    strides = alone | strides_of_holes(stage, operand)
    found = [var for var in side if var in strides and stage.outside.prove(stage.ranges[var] <= strides[var])]
    return found if len(found) < len(side) else []
