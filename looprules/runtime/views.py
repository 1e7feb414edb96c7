"""Arguments that are not dense: which layout each is served in, and what a back end gets for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from looprules.errors import ArgumentError
from looprules.runtime.arrays.layouts import Layout, Layouts, layout_of
from looprules.runtime.arrays.view import Array
from looprules.tir.arguments import ArrayType
from looprules.tir.host import Values, host_int
from looprules.tir.nodes import Buffer, PrimFunc
from looprules.tir.signature import stride_symbols
from looprules.tir.visit import variables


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
            layout, open_strides = layout_of(array, position not in misaligned)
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


@contextmanager
def as_spans(arrays: Sequence[Array], written: Sequence[bool]) -> Iterator[list[Array]]:
    """Each view as all the bytes from its lowest to its highest, which is what a back end passes or copies.

    A back end copies a host array back whole, and the gaps may hold another output. So it gets a scratch copy.
    """
    spans, scratch = list(arrays), []
    for position, (array, is_written) in enumerate(zip(arrays, written, strict=True)):
        if not array.is_dense:
            spans[position] = span = array.as_span()
            if is_written and not array.on_gpu:
                span.owner = np.array(span.host_memory())
                span.address = span.owner.ctypes.data
                scratch.append((array, span))
    yield spans
    for array, span in scratch:
        array.laid_over(array.start)[...] = array.laid_over(span.address)


def type_of(array: Array) -> ArrayType:
    return (
        array.type if array.is_dense else ArrayType(array.type.shape, array.type.dtype, array.element_strides)
    )
