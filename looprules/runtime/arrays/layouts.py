"""Sorts views into a few layouts, and rewrites a function for them, so that no view is copied."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from looprules.errors import ArgumentError
from looprules.runtime.arrays.array import Array
from looprules.target import CACHE_LINE
from looprules.tir.build import index
from looprules.tir.dtypes import DType
from looprules.tir.host import Values, host_int
from looprules.tir.nodes import Buffer, Expr, Load, PrimFunc, Var
from looprules.tir.signature import stride_symbols, symbols
from looprules.tir.visit import replace_buffers, variables


@dataclass(frozen=True)
class Layout:
    """`order` lists the axes as they lie in memory, outermost first. `flipped` are those that run backwards.

    For each axis of `order`, `multiples` has None if it follows on from the axes inside it with no gap, 0 if it is
    broadcast, and otherwise a power of two that divides its stride.
    """

    order: tuple[int, ...]
    multiples: tuple[int | None, ...]
    flipped: frozenset[int] = frozenset()
    is_aligned: bool = True

    @staticmethod
    def dense(rank: int) -> Layout:
        return Layout(tuple(range(rank)), (None,) * rank)

    @property
    def is_row_major(self) -> bool:
        return self.order == tuple(sorted(self.order)) and not self.flipped


# By position, for each parameter whose array does not lie as the function says.
Layouts: TypeAlias = tuple[tuple[int, Layout], ...]


class LayoutError(ArgumentError):
    """A kernel cannot take this view, though it could take a dense copy."""


def choose_layouts(
    func: PrimFunc, views: Sequence[Array | None], misaligned: frozenset[int], values: Values
) -> tuple[Layouts, list[int]]:
    """And the strides that they leave open. The outputs that `views` lacks will be made dense."""
    layouts, pitches = [], []
    for position, param in enumerate(func.params):
        array = views[position] if position < len(views) else None
        if not isinstance(param, Buffer) or not (param.strides or (array and not array.is_dense)):
            continue
        layout, open_strides = Layout.dense(len(param.shape)), list[int]()
        if array:
            layout, open_strides = _layout_of(array, position not in misaligned)
        is_plain = layout.is_row_major and layout.is_aligned
        if not (array and is_plain and _lies_as_declared(func, param, array, values)):
            layouts.append((position, layout))
            pitches += open_strides
    return tuple(layouts), pitches


def _lies_as_declared(func: PrimFunc, param: Buffer, array: Array, values: Values) -> bool:
    """Strides that have symbols of their own say less than a layout does, so they never count."""
    symbols = stride_symbols(func)
    if not (param.strides and array.nbytes) or any(
        var in symbols for s in param.strides for var in variables(s)
    ):
        return False
    axes = zip(array.type.shape, param.strides, array.element_strides, strict=True)
    return all(extent == 1 or host_int(declared, values) == actual for extent, declared, actual in axes)


def _layout_of(array: Array, is_aligned: bool) -> tuple[Layout, list[int]]:
    """And each stride that the layout leaves open, in units of its multiple."""
    shape = array.type.shape
    if array.is_dense or array.strides is None:
        return Layout.dense(len(shape)), []
    strides = [abs(stride) // array.itemsize for stride in array.strides]
    moving = [axis for axis, extent in enumerate(shape) if extent > 1 and strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
    order = tuple(next(by_stride) if axis in moving else axis for axis in range(len(shape)))
    multiples: list[int | None] = []
    pitches, packed = [], 1
    for axis in reversed(order):
        if shape[axis] == 1 or strides[axis] == packed:
            multiples.append(None)
            packed *= shape[axis]
        elif strides[axis]:
            multiples.append(multiple := math.gcd(strides[axis], CACHE_LINE // array.itemsize))
            pitches.append(strides[axis] // multiple)
            packed = strides[axis] * shape[axis]
        else:
            multiples.append(0)
    flipped = frozenset(axis for axis in moving if array.strides[axis] < 0)
    return Layout(order, tuple(reversed(multiples)), flipped, is_aligned), pitches


def with_layouts(func: PrimFunc, by_position: Layouts) -> tuple[PrimFunc, list[Var]]:
    """And the new sizes, in the order of the layouts and of the strides that `_layout_of` gives.

    Each buffer gets its axes in the order of memory, so rules plan for a transposed view as for a transpose
    that was written out.
    """
    buffers = {position: param for position, param in enumerate(func.params) if isinstance(param, Buffer)}
    layouts = {buffers[position]: layout for position, layout in by_position}
    pitches: list[Var] = []
    moved = {buffer: _laid_out(buffer, layout, pitches) for buffer, layout in layouts.items()}

    def place(element: Load) -> tuple[Expr, ...]:
        layout, shape, at = layouts[element.buffer], element.buffer.shape, element.indices
        return tuple(shape[n] - 1 - at[n] if n in layout.flipped else at[n] for n in layout.order)

    params = tuple(moved.get(param, param) if isinstance(param, Buffer) else param for param in func.params)
    new = replace(func, params=params, body=replace_buffers(func.body, moved, place))
    # A declared stride that the function also computes with stays on as a scalar.
    outer = (*func.assumptions, *(extent for temp in func.temps for extent in temp.shape))
    used = {*variables(new.body), *(var for expr in outer for var in variables(expr))} - {*symbols(new)}
    return replace(new, params=(*params, *(var for var in stride_symbols(func) if var in used))), pitches


def _laid_out(buffer: Buffer, layout: Layout, pitches: list[Var]) -> Buffer:
    strides: list[Expr] = []
    packed = index(1)
    for axis, multiple in zip(reversed(layout.order), reversed(layout.multiples), strict=True):
        if multiple:
            pitches.append(Var(f"{buffer.name}_stride{axis}", DType.INT64))
        strides.insert(0, packed if multiple is None else pitches[-1] * multiple if multiple else index(0))
        if multiple != 0:
            packed = strides[0] * buffer.shape[axis]
    return replace(
        buffer,
        shape=tuple(buffer.shape[axis] for axis in layout.order),
        strides=tuple(strides) if set(layout.multiples) - {None} else (),
        align=buffer.align if layout.is_aligned else buffer.dtype.bytes,
    )


def all_dense(func: PrimFunc) -> Layouts:
    """The layouts of a call with dense arrays, whatever strides `func` declares."""
    params = enumerate(func.params)
    return tuple((i, Layout.dense(len(p.shape))) for i, p in params if isinstance(p, Buffer) and p.strides)
