"""Recognises a block whose neighbouring outputs read some of the same elements."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage
from looprules.tir.build import as_int
from looprules.tir.nodes import Buffer, Expr, Load, Var
from looprules.tir.strides import strides_of
from looprules.tir.visit import loads, variables

# A window of up to this many elements is too small to share between threads.
MAX_WINDOW = 64
# The box around a window is written out, element by element.
MAX_BOX = 1024
# The most outputs of one thread along an axis.
MAX_SIDE = 8

Offset = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """Output `p` reads `source` at `p * strides + offset`, for each of `offsets`.

    All three count along `axes`, the stage's spatial iterators in memory order. The last is contiguous.
    """

    source: Buffer
    axes: tuple[Var, ...]
    strides: tuple[int, ...]
    offsets: frozenset[Offset]

    @property
    def spans(self) -> list[int]:
        return [max(along) - min(along) + 1 for along in zip(*self.offsets, strict=True)]

    @property
    def overlaps(self) -> bool:
        """Whether two outputs that are near enough to share a tile read one element."""
        return any(
            all(
                (a - b) % stride == 0 and abs(a - b) < MAX_SIDE * stride
                for a, b, stride in zip(ours, theirs, self.strides, strict=True)
            )
            for ours, theirs in itertools.combinations(self.offsets, 2)
        )


def windows_of(stage: Stage) -> list[Window]:
    """The operands that have an element for each output, if the windows on one of those overlap."""
    taps = [as_int(extent) or math.inf for extent in stage.reduce.values()]
    if stage.scan or math.prod(taps) > MAX_WINDOW:
        return []
    by_buffer: dict[Buffer, list[Load]] = {}
    for load in stage.reads:
        by_buffer.setdefault(load.buffer, []).append(load)
    if not stage.reduce and all(len(reads) == 1 for reads in by_buffer.values()):
        return []
    axes = tuple(stage.in_memory_order(stage.moving(stage.spatial), stage.writes[0]))
    if not axes or stage.stride(stage.writes[0], axes[-1]) != 1:
        return []
    unchanged = (reads for buffer, reads in by_buffer.items() if buffer not in footprint(stage.block).writes)
    found = [window for reads in unchanged if (window := _window(stage, axes, reads))]
    return found if any(window.overlaps for window in found) else []


def _window(stage: Stage, axes: tuple[Var, ...], reads: list[Load]) -> Window | None:
    source, offsets = reads[0].buffer, set[Offset]()
    if source.scope != "global" or not source.shape or as_int(strides_of(source)[-1]) != 1:
        return None
    slides: set[tuple[tuple[int, int], ...]] = set()
    for load in reads:
        if len(loads(load)) > 1:
            return None
        subscripts = [stage.facts.terms(subscript) for subscript in load.indices]
        places = [[at for at, value in enumerate(load.indices) if var in variables(value)] for var in axes]
        dims = [place[0] for place in places if len(place) == 1]
        if len(set(dims)) < len(axes) or dims[-1] != len(subscripts) - 1:
            return None
        for at, (terms, _) in enumerate(subscripts):
            if not all(term in axes or (term in stage.reduce and at in dims) for term in terms):
                return None
        slides.add(tuple((at, subscripts[at][0].get(var, 0)) for at, var in zip(dims, axes, strict=True)))
        offsets |= _offsets(stage, [subscripts[at] for at in dims])
    strides = tuple(stride for _, stride in next(iter(slides)))
    others = {tuple(i for i in load.indices if not {*variables(i)} & {*axes}) for load in reads}
    window = Window(source, axes, strides, frozenset(offsets))
    is_small = math.prod(window.spans) <= MAX_BOX
    return window if len(slides) == len(others) == 1 and min(strides) > 0 and is_small else None


def _offsets(stage: Stage, subscripts: list[tuple[dict[Expr, int], int]]) -> set[Offset]:
    """What `subscripts` come to at the first output, for each step of the reduction."""
    steps = itertools.product(*(range(as_int(extent) or 0) for extent in stage.reduce.values()))
    return {
        tuple(
            constant + sum(terms.get(var, 0) * value for var, value in zip(stage.reduce, step, strict=True))
            for terms, constant in subscripts
        )
        for step in steps
    }
