"""TMA's im2col mode: a tile's rows are a run of pixels, which carries on from one line and one image to the next.

The engine walks a bounding box of window corners, in strides, and adds the tap's offset to each corner.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.merge_dimensions import Dimension
from looprules.analysis.patterns.intrinsics.nest import Mismatch, Nest
from looprules.tir.build import flat_index, index
from looprules.tir.nodes import Binary, Expr, Var

# By the number of sides of an image: the bits that hold an edge of the bounding box, or an offset.
EDGE_BITS = {1: 16, 2: 8, 3: 5}
# An edge that none of those can hold.
_FAR = 1 << 20


@dataclass(frozen=True, slots=True)
class Side:
    """A side of the bounding box: `lower` from the image's first pixel, and `upper` from its last."""

    lower: int
    upper: Expr
    offset: Expr


@dataclass(frozen=True, slots=True)
class Walk:
    """`axes` are the sides of an image and then the images, innermost first, each with the first corner."""

    axes: tuple[Dimension, ...]
    steps: tuple[int, ...]
    sides: tuple[Side, ...]


def match_walk(nest: Nest, row: Var, axes: Sequence[Dimension], facts: Facts) -> Walk:
    """How the loop `row` walks through `axes`, which run from the innermost outwards."""
    digits: list[Expr] = []
    lengths: list[Expr] = []
    found: list[tuple[Dimension, int, Side]] = []
    terms = [{x: n for x, n in facts.terms(axis.index)[0].items() if nest.varies(x)} for axis in axes]
    for n, (axis, moving) in enumerate(zip(axes, terms, strict=True)):
        is_past_the_end = len(lengths) < len(digits)
        if len(moving) > 1 or (moving and is_past_the_end) or min(moving.values(), default=1) < 0:
            raise Mismatch("its rows must be a box or a run of pixels")
        digit, step = next(iter(moving.items()), (index(0), 1))
        # The run wraps around at the end of a side. One that it passes by, such as a group's, is a pixel long.
        length = digit.b if isinstance(digit, Binary) and digit.op == "%" else None
        length = index(1) if not moving and any(terms[n:]) else length
        corner, side = (
            _open_side(axis, facts)
            if length is None
            else _wrapping_side(axis, digit * step, (length - 1) * step, facts)
        )
        digits += [] if is_past_the_end else [digit]
        lengths += [] if length is None else [length]
        found.append((replace(axis, index=nest.at_start(corner)), step, side))

    last, step, side = found[-1]
    if len(found) == 1 or len(lengths) == len(found) or step != 1 or side.lower < 0:
        # A tensor that is one image. What follows it is never needed, or the run would not add up below.
        found.append((Dimension(index(0), index(1), last.stride * last.extent), 1, side))
    position = flat_index(digits[::-1], [index(1)] * (len(digits) - len(lengths)) + lengths[::-1])
    if not facts.equal(position, nest.at_start(position) + row):
        raise Mismatch("its rows must be a box or a run of pixels")
    corners, steps, (*sides, _) = zip(*found, strict=True)
    if len(sides) not in EDGE_BITS:
        raise Mismatch(f"an image can have up to {max(EDGE_BITS)} sides")
    limit = 1 << EDGE_BITS[len(sides)] - 1
    for side in sides:
        edges = (index(side.lower), side.upper, side.offset - limit)
        if not all(facts.prove(edge >= -limit) and facts.prove(edge < limit) for edge in edges):
            raise Mismatch(f"a window and its padding must stay within {limit} pixels")
    return Walk(corners, steps, tuple(sides))


def _wrapping_side(axis: Dimension, position: Expr, furthest: Expr, facts: Facts) -> tuple[Expr, Side]:
    """The corner of the window at `position`, and the side. What is left of the index is the tap."""
    tap = facts.simplify_index(axis.index - position)
    lower = _lowest(tap, facts)
    upper = facts.simplify_index(furthest + lower + 1 - axis.extent)
    return position + lower, Side(lower, upper, facts.simplify_index(tap - lower))


def _open_side(axis: Dimension, facts: Facts) -> tuple[Expr, Side]:
    """Along a side whose end the run does not reach, the corner is the pixel itself."""
    upper = facts.bounds(axis.index + 1 - axis.extent)[1]
    side = Side(min(_lowest(axis.index, facts), 0), index(_FAR if upper is None else upper), index(0))
    return axis.index, side


def _lowest(expr: Expr, facts: Facts) -> int:
    lowest = facts.bounds(expr)[0]
    return -_FAR if lowest is None else lowest
