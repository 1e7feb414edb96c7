"""What cp.async and TMA mean: the copy of a vector or a box between global and shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.index_maps.merge_dimensions import Dimension, dimensions, separate_dimensions
from looprules.analysis.numerics.float_terms import with_safe_loads
from looprules.analysis.patterns.contraction.match_contraction import peel_zeros
from looprules.analysis.patterns.intrinsics.match_im2col import Side, match_walk
from looprules.analysis.patterns.intrinsics.nest import Mismatch, Nest
from looprules.tir.build import all_of, as_int, conjuncts, index, negate
from looprules.tir.nodes import (
    TRUE,
    Binary,
    Expr,
    Load,
    Select,
    Var,
)
from looprules.tir.strides import offset_of, strides_of
from looprules.tir.visit import (
    loads,
    substitute,
    swap,
    variables,
)

MAX_BOX, MAX_BOX_RANK, MAX_BOX_STRIDE, MAX_PIXELS = 256, 5, 8, 1024
# The bytes in a row of a swizzled tile's panel: the first of these that divides the tile's row.
PANEL_WIDTHS = (128, 64, 32)


@dataclass(frozen=True, slots=True)
class VectorSource:
    """Where `chosen` holds, the copy is from `first` on if `valid` holds, and else of zeros."""

    chosen: Expr
    valid: Expr
    first: Load


@dataclass(frozen=True, slots=True)
class BoxSource:
    """Where `chosen` holds, the copy is of the box at `corner`. All run from the innermost outwards.

    With `sides` it is in im2col mode. The `counts` are then of channels and of pixels, and `corner` is that of
    the tile's panel number `panel`.
    """

    chosen: Expr
    first: Load
    corner: tuple[Dimension, ...]
    counts: tuple[int, ...]
    steps: tuple[int, ...]
    sides: tuple[Side, ...] = ()
    panel: Var | None = None


@dataclass(frozen=True, slots=True)
class Copy:
    """Where `guard` holds, `count` elements from `to` on are filled from one of `sources`."""

    guard: Expr
    to: Load
    count: int
    sources: tuple[VectorSource | BoxSource, ...]


@dataclass(frozen=True, slots=True)
class BoxStore:
    """Where `guard` holds, the tile that starts at `tile` is written to `box`."""

    guard: Expr
    tile: Load
    box: BoxSource


def match_copy(nest: Nest, is_box: bool) -> Copy:
    """An index that is loaded, such as a page's number, counts as a size if it is the same for the whole copy."""
    loaded = (inner for load in loads(nest.value) for subscript in load.indices for inner in loads(subscript))
    names: dict[Expr, Expr] = {
        load: Var("loaded", load.dtype) for load in loaded if load.dtype.is_index and not nest.varies(load)
    }
    nest.value = nest.facts.simplify(swap(nest.value, names))
    copy = _match_box(nest) if is_box else _match_vector(nest)

    # The instruction works out an address even where it copies zeros.
    safe = {name: with_safe_loads(load, nest.outside) for load, name in names.items()}

    def restore(source: VectorSource | BoxSource) -> VectorSource | BoxSource:
        first = Load(source.first.buffer, tuple(swap(i, safe) for i in source.first.indices))
        if isinstance(source, VectorSource):
            return VectorSource(swap(source.chosen, safe), swap(source.valid, safe), first)
        corner = tuple(replace(axis, index=swap(axis.index, safe)) for axis in source.corner)
        sides = tuple(replace(side, offset=swap(side.offset, safe)) for side in source.sides)
        return replace(source, chosen=swap(source.chosen, safe), first=first, corner=corner, sides=sides)

    return replace(copy, sources=tuple(map(restore, copy.sources)))


def match_store(nest: Nest) -> BoxStore:
    """The mirror image of a load: what lies outside the tensor is dropped."""
    tile, to = nest.value, nest.target
    if not (isinstance(tile, Load) and (tile.buffer.scope, to.buffer.scope) == ("shared", "global")):
        raise Mismatch("it must copy elements of shared memory to a global buffer as they are")
    if not all(map(is_index, (*tile.indices, *to.indices))):
        raise Mismatch("its subscripts must load nothing")
    first, box = _whole_tile(nest, tile), _tiled(nest, TRUE, nest.edges, to)
    if max(box.steps) > 1 or not all(nest.facts.prove(axis.index >= 0) for axis in box.corner):
        raise Mismatch(f"its box must have no gaps, and may not start before `{to.buffer.name}` does")
    if not nest.facts.divides(16, box.corner[0].extent * to.dtype.bytes):
        raise Mismatch(f"the rows of `{to.buffer.name}` may not end at multiples of 16 bytes")
    return BoxStore(nest.guard, first, box)


def _choices(nest: Nest, value: Expr, chosen: Expr = TRUE) -> list[tuple[Expr, list[Expr], Load]]:
    """The loads that a copy chooses among: when each is chosen, and where it is not replaced by zero."""
    conditions, value = peel_zeros(value)
    if isinstance(value, Load) and value.buffer.scope == "global" and nest.target.buffer.scope == "shared":
        if all(map(is_index, value.indices)):
            return [(chosen, conditions, value)]
    elif isinstance(value, Select) and not loads(value.condition):
        which = nest.uniform(value.condition)
        if which is not None:
            arms = ((value.then, which), (value.otherwise, negate(which)))
            found = [each for arm, when in arms for each in _choices(nest, arm, all_of([chosen, when]))]
            return [(when, conditions + inner, load) for when, inner, load in found]
    raise Mismatch("it must copy elements of a global buffer, or zeros, to shared memory as they are")


def _match_vector(nest: Nest) -> Copy:
    count, position = math.prod(nest.extents.values()), nest.position(list(nest.extents))
    size = count * nest.target.dtype.bytes
    if size not in (4, 8, 16):
        raise Mismatch(f"it copies {size} bytes, not 4, 8 or 16")
    sources = []
    for chosen, conditions, load in _choices(nest, nest.value):
        for element in (nest.target, load):
            if not (nest.is_dense(element, position) and _is_aligned(nest.first(element), count, nest.facts)):
                raise Mismatch(f"the elements of `{element.buffer.name}` may not be consecutive and aligned")
            if element.buffer.align % size:
                raise Mismatch(f"`{element.buffer.name}` is not aligned to {size} bytes")
        valid = [nest.uniform(condition) for condition in conditions]
        if any(condition is None for condition in valid):
            raise Mismatch("some of its elements may be zeros while others are not")
        sources.append(VectorSource(chosen, all_of(c for c in valid if c is not None), nest.first(load)))
    return Copy(nest.guard, nest.first(nest.target), count, tuple(sources))


def _is_aligned(element: Load, count: int, facts: Facts) -> bool:
    """Dimension by dimension too: where `i` is known to be even, `i // 2 * 10` is `i * 5`, which looks odd."""
    axes = zip(element.indices, strides_of(element.buffer), strict=True)
    return facts.divides(count, offset_of(element)) or all(
        facts.divides(count, stride) or facts.divides(count, i * stride) for i, stride in axes
    )


def _match_box(nest: Nest) -> Copy:
    first = _whole_tile(nest, nest.target)
    sources = tuple(_box(nest, *choice) for choice in _choices(nest, nest.value))
    return Copy(nest.guard, first, math.prod(nest.extents.values()), sources)


def _whole_tile(nest: Nest, target: Load) -> Load:
    """The first element of the tile that `target` runs through."""
    loops = list(nest.extents)
    count, tile = math.prod(nest.extents.values()), [as_int(n) or 0 for n in target.buffer.shape[-2:]]
    first = nest.first(target)
    whole = len(tile) == 2 and math.prod(tile) == count and tile[1] == nest.extents[loops[-1]]
    if not (
        whole and nest.is_dense(target, nest.position(loops)) and nest.facts.divides(count, offset_of(first))
    ):
        raise Mismatch("it must fill the last two dimensions of its buffer, in order")
    return first


def _box(nest: Nest, chosen: Expr, conditions: list[Expr], load: Load) -> BoxSource:
    try:
        return _tiled(nest, chosen, conditions, load)
    except Mismatch:
        if len(nest.extents) != 2 or len(load.indices) < 3:
            raise
    return _im2col(nest, chosen, conditions, load)


def _tiled(nest: Nest, chosen: Expr, conditions: list[Expr], load: Load) -> BoxSource:
    facts, name = nest.facts.assuming(chosen), load.buffer.name
    whole = _innermost_first(_affine_dimensions(load, nest, facts), conditions, nest, facts)
    axes = [_trimmed(axis, conditions, facts) for axis in whole]
    waiting, counts, steps = list(nest.extents), [], []
    is_idle = len(waiting) > 1 and waiting[0] not in variables(load)
    if axes and is_idle and facts.assuming(all_of(conditions)).prove(waiting[0] <= 0):
        # Only the first row is copied, so a dimension of one row supplies the zeros below it.
        axes.append(Dimension(waiting[0], index(1), facts.simplify_index(axes[-1].stride * axes[-1].extent)))
    for axis in axes:
        moving = _moving(axis, nest, facts)
        if moving and (not waiting or list(moving) != [waiting[-1]]):
            raise Mismatch(f"each loop must move along one dimension of `{name}`, in the order of memory")
        steps.append(moving[waiting[-1]] if moving else 1)
        counts.append(nest.extents[waiting.pop()] if moving else 1)
    if (
        waiting
        or counts[0] == 1
        or as_int(axes[0].stride * steps[0]) != 1
        or not 2 <= len(axes) <= MAX_BOX_RANK
    ):
        raise Mismatch(f"it must read a box of 2 to {MAX_BOX_RANK} dimensions of `{name}`, row by row")
    if not all(0 < s <= MAX_BOX_STRIDE and n * s <= MAX_BOX for n, s in zip(counts, steps, strict=True)):
        raise Mismatch(f"a box spans at most {MAX_BOX} elements each way, in steps of up to {MAX_BOX_STRIDE}")
    corner = tuple(replace(axis, index=nest.at_start(axis.index)) for axis in axes)
    return _checked(
        BoxSource(chosen, nest.first(load), corner, tuple(counts), tuple(steps)), axes, conditions, facts
    )


def _trimmed(axis: Dimension, conditions: list[Expr], facts: Facts) -> Dimension:
    """A tensor's map may end before its buffer does, as where a cache is only partly used."""
    for part in conjuncts(all_of(conditions)):
        if isinstance(part, Binary) and part.op in ("<", "<=") and is_index(part.a) and is_index(part.b):
            end = as_int(facts.simplify_index(axis.index - part.a + part.b + int(part.op == "<=")))
            if end is not None and end > 0 and facts.prove(axis.extent > end):
                axis = replace(axis, extent=index(end))
    return axis


def _im2col(nest: Nest, chosen: Expr, conditions: list[Expr], load: Load) -> BoxSource:
    """Each panel of the tile is a copy of its own, so each may have another tap of the window."""
    (row, pixels), (column, columns) = nest.extents.items()
    sizes = (width // load.dtype.bytes for width in PANEL_WIDTHS)
    width, panel = next((size for size in sizes if columns % size == 0), columns), Var("panel")
    first, channel = nest.first(load), Var("channel")
    values: dict[Var, Expr] = {column: panel * width + channel if width < columns else channel}
    nest = nest.narrowed({row: pixels, channel: width}, {panel: index(columns // width)})
    facts = nest.facts.assuming(chosen)
    load = Load(load.buffer, tuple(substitute(i, values) for i in load.indices))
    conditions = [substitute(condition, values) for condition in conditions]
    channels, *axes = _innermost_first(separate_dimensions(load, facts), conditions, nest, facts)
    if _moving(channels, nest, facts) != {channel: 1} or as_int(channels.stride) != 1 or not axes:
        raise Mismatch(f"each row must be a run in the last dimension of `{load.buffer.name}`")
    walk = match_walk(nest, row, axes, facts)
    if pixels > MAX_PIXELS or max(walk.steps) > MAX_BOX_STRIDE:
        raise Mismatch(f"a run has at most {MAX_PIXELS} pixels, in steps of up to {MAX_BOX_STRIDE}")
    corner = (replace(channels, index=nest.at_start(channels.index)), *walk.axes)
    source = BoxSource(chosen, first, corner, (columns, pixels), (1, *walk.steps), walk.sides, panel)
    return _checked(source, [channels, *axes], conditions, facts)


def _checked(source: BoxSource, axes: list[Dimension], conditions: list[Expr], facts: Facts) -> BoxSource:
    """`source`, if its tensor can have a map, and `conditions` fail only outside `axes`."""
    buffer, corner = source.first.buffer, source.corner
    if any(facts.prove(axis.extent >= 2**31) for axis in axes):
        raise Mismatch(f"a dimension of `{buffer.name}` is too long for coordinates of 32 bits")
    aligned = (corner[0].index, index(source.counts[0]), *(axis.stride for axis in corner[1:]))
    if buffer.align % 16 or not all(facts.divides(16, n * buffer.dtype.bytes) for n in aligned):
        raise Mismatch(f"the rows of `{buffer.name}` may not start at multiples of 16 bytes")
    inside = facts.assuming(all_of(bound for axis in axes for bound in axis.bounds))
    for condition in conjuncts(all_of(conditions)):
        if not inside.prove(condition):
            raise Mismatch(f"`{condition}` may put zeros in place of elements that `{buffer.name}` has")
    return source


def _innermost_first(
    axes: list[Dimension], conditions: list[Expr], nest: Nest, facts: Facts
) -> list[Dimension]:
    """A row that is cut short in each copy, as at the end of a group's channels, is a dimension of its own."""
    ends = [
        part for part in conditions if variables(part) and all(var in nest.extents for var in variables(part))
    ]
    if ends and axes:
        steps = [step for term, step in facts.terms(axes[-1].index)[0].items() if not nest.varies(term)]
        axes = [*axes[:-1], *axes[-1].delinearized(steps, facts.assuming(all_of(ends)))]
    return [axis for axis in reversed(axes) if as_int(axis.extent) != 1 or as_int(axis.index) != 0]


def _moving(axis: Dimension, nest: Nest, facts: Facts) -> dict[Expr, int]:
    return {term: step for term, step in facts.terms(axis.index)[0].items() if nest.varies(term)}


def _affine_dimensions(load: Load, nest: Nest, facts: Facts) -> list[Dimension]:
    """Dimensions stay apart where the loops move evenly along them, since only then are zeros supplied."""
    apart = separate_dimensions(load, facts)
    terms = (term for axis in apart for term in facts.terms(axis.index)[0])
    return apart if all(isinstance(t, Var) or not nest.varies(t) for t in terms) else dimensions(load, facts)
