"""What cp.async and TMA mean: the copy of a vector or a box from global to shared memory, or of zeros."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.index_maps.merge_dimensions import Dimension, dimensions, separate_dimensions
from looprules.analysis.patterns.intrinsic_nest import Mismatch, Nest, address
from looprules.analysis.patterns.match_contraction import peel_zeros
from looprules.tir.build import all_of, as_int, conjuncts, index, negate, or_zero, within_shape
from looprules.tir.nodes import (
    TRUE,
    Expr,
    Load,
    Select,
    Var,
)
from looprules.tir.visit import (
    loads,
    rewrite,
    swap,
)

MAX_BOX, MAX_BOX_RANK, MAX_BOX_STRIDE = 256, 5, 8


@dataclass(frozen=True, slots=True)
class VectorSource:
    """Where `chosen` holds, the copy is from `first` on if `valid` holds, and else of zeros."""

    chosen: Expr
    valid: Expr
    first: Load


@dataclass(frozen=True, slots=True)
class BoxSource:
    """Where `chosen` holds, the copy is of the box at `corner`. All run from the innermost outwards."""

    chosen: Expr
    first: Load
    corner: tuple[Dimension, ...]
    counts: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Copy:
    """Where `guard` holds, `count` elements from `to` on are filled from one of `sources`."""

    guard: Expr
    to: Load
    count: int
    sources: tuple[VectorSource | BoxSource, ...]


def match_copy(nest: Nest, is_box: bool) -> Copy:
    """An index that is loaded, such as a page's number, counts as a size if it is the same for the whole copy."""
    loaded = (inner for load in loads(nest.value) for subscript in load.indices for inner in loads(subscript))
    names: dict[Expr, Expr] = {
        load: Var("loaded", load.dtype) for load in loaded if load.dtype.is_index and not nest.varies(load)
    }
    nest.value = nest.facts.simplify(swap(nest.value, names))
    copy = _match_box(nest) if is_box else _match_vector(nest)

    def if_it_exists(expr: Expr) -> Expr:
        return or_zero(nest.outside.simplify(within_shape(expr)), expr) if isinstance(expr, Load) else expr

    # The instruction works out an address even where it copies zeros.
    safe = {name: rewrite(load, if_it_exists) for load, name in names.items()}

    def restore(source: VectorSource | BoxSource) -> VectorSource | BoxSource:
        first = Load(source.first.buffer, tuple(swap(i, safe) for i in source.first.indices))
        if isinstance(source, VectorSource):
            return VectorSource(swap(source.chosen, safe), swap(source.valid, safe), first)
        corner = tuple(replace(axis, index=swap(axis.index, safe)) for axis in source.corner)
        return replace(source, chosen=swap(source.chosen, safe), first=first, corner=corner)

    return replace(copy, sources=tuple(map(restore, copy.sources)))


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
            start = address(nest.first(element))
            if not (nest.is_dense(element, position) and nest.facts.divides(count, start)):
                raise Mismatch(f"the elements of `{element.buffer.name}` may not be consecutive and aligned")
            if element.buffer.align % size:
                raise Mismatch(f"`{element.buffer.name}` is not aligned to {size} bytes")
        valid = [nest.uniform(condition) for condition in conditions]
        if any(condition is None for condition in valid):
            raise Mismatch("some of its elements may be zeros while others are not")
        sources.append(VectorSource(chosen, all_of(c for c in valid if c is not None), nest.first(load)))
    return Copy(nest.guard, nest.first(nest.target), count, tuple(sources))


def _match_box(nest: Nest) -> Copy:
    loops, target = list(nest.extents), nest.target
    count, tile = math.prod(nest.extents.values()), [as_int(n) or 0 for n in target.buffer.shape[-2:]]
    first = nest.first(target)
    whole = len(tile) == 2 and math.prod(tile) == count and tile[1] == nest.extents[loops[-1]]
    if not (
        whole and nest.is_dense(target, nest.position(loops)) and nest.facts.divides(count, address(first))
    ):
        raise Mismatch("it must fill the last two dimensions of its buffer, in order")
    sources = tuple(_box(nest, *choice) for choice in _choices(nest, nest.value))
    return Copy(nest.guard, first, count, sources)


def _box(nest: Nest, chosen: Expr, conditions: list[Expr], load: Load) -> BoxSource:
    facts, name, item = nest.facts.assuming(chosen), load.buffer.name, load.dtype.bytes
    axes = [
        axis
        for axis in reversed(_affine_dimensions(load, nest, facts))
        if as_int(axis.extent) != 1 or as_int(axis.index) != 0
    ]
    waiting, counts, steps = list(nest.extents), [], []
    for axis in axes:
        moving = {term: step for term, step in facts.terms(axis.index)[0].items() if nest.varies(term)}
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
    if any(facts.prove(axis.extent >= 2**31) for axis in axes):
        raise Mismatch(f"a dimension of `{name}` is too long for coordinates of 32 bits")
    corner = tuple(replace(axis, index=nest.at_start(axis.index)) for axis in axes)
    aligned = (corner[0].index, index(counts[0]), *(axis.stride for axis in corner[1:]))
    if load.buffer.align % 16 or not all(facts.divides(16, n * item) for n in aligned):
        raise Mismatch(f"the rows of `{name}` may not start at multiples of 16 bytes")
    inside = facts.assuming(all_of(bound for axis in axes for bound in axis.bounds))
    for condition in conjuncts(all_of(conditions)):
        if not inside.prove(condition):
            raise Mismatch(f"`{condition}` may put zeros in place of elements that `{name}` has")
    return BoxSource(chosen, nest.first(load), corner, tuple(counts), tuple(steps))


def _affine_dimensions(load: Load, nest: Nest, facts: Facts) -> list[Dimension]:
    """Dimensions stay apart where the loops move evenly along them, since only then are zeros supplied."""
    apart = separate_dimensions(load, facts)
    terms = (term for axis in apart for term in facts.terms(axis.index)[0])
    return apart if all(isinstance(t, Var) or not nest.varies(t) for t in terms) else dimensions(load, facts)
