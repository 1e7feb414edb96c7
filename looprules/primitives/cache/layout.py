"""set_layout: the order of a temporary's dimensions in memory, and the pitch of its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import is_bound
from looprules.primitives.support.def_use import BufferArg, buffer_of, replace_temp
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.tir.nodes import PrimFunc
from looprules.tir.strides import PITCH_MULTIPLES, padded_strides


def set_layout(
    func: PrimFunc, block: str, buffer: BufferArg, order: Sequence[int], multiple: int = 1
) -> PrimFunc:
    """Puts the dimensions of a temporary that `block` writes in this `order`, and pads its rows.

    Each row then starts at a `multiple` of elements. Legal for a temporary that no launch uses yet.
    """
    site = find_block(func, block)
    with refusing("set the layout in", site):
        old = buffer_of(site.stmt, buffer, "write")
        if old not in func.temps:
            raise Obstacle(f"`{old.name}` is not a temporary. Use cache_read or cache_write.")
        if old.scope != "global" and multiple != 1:
            raise Obstacle(f"`{old.name}` is {old.scope}, and only global memory keeps padded rows.")
        if not all(type(axis) is int for axis in order) or sorted(order) != list(range(len(old.shape))):
            raise Obstacle(
                f"The order must list each of the {len(old.shape)} dimensions of `{old.name}` once."
            )
        if multiple not in PITCH_MULTIPLES:
            raise Obstacle(f"The multiple must be a power of two, up to {PITCH_MULTIPLES[-1]}.")
        if any(is_bound(nest) and footprint(nest).touches(old) for nest in func.body):
            raise Obstacle(f"A nest that already has threads uses `{old.name}`, and may rely on its layout.")
    shape = tuple(old.shape[axis] for axis in order)
    new = replace(old, shape=shape, strides=padded_strides(shape, multiple))
    return replace_temp(func, old, new, lambda element: tuple(element.indices[axis] for axis in order))
