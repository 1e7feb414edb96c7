"""Calls a region's kernel on PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from looprules.runtime.arrays.array import dense_strides
from looprules.runtime.kernel import Kernel
from looprules.runtime.memo import Memo
from looprules.target import VECTOR_BYTES
from looprules.tir.host import Values, host_int, shape_of
from looprules.torch.lowering.region import Lowered, Operand

Ints = tuple[int, ...]


class _Placed(NamedTuple):
    """An operand at one call's sizes. `as_buffer` views it as its buffer, if it does not look so already."""

    shape: Ints
    strides: Ints
    dtype: Any
    as_buffer: tuple[Ints, Ints] | None


class RegionCall:
    def __init__(self, lowered: Lowered, kernel: Kernel) -> None:
        self._lowered, self._kernel, self._device = lowered, kernel, lowered.device
        self._count = len(lowered.symbols)
        self._placed: Memo[Ints, tuple[list[_Placed], list[_Placed]]] = Memo()

    def run(self, *args: Any) -> Sequence[Any]:
        """Takes the values of the region's symbols and then its inputs, and returns its outputs."""
        sizes, tensors = args[: self._count], args[self._count :]
        inputs, outputs = self._placed.get(sizes) or self._place(sizes)
        arrays = []
        for tensor, (_, strides, _, as_buffer) in zip(tensors, inputs, strict=True):
            if tensor.stride() != strides or tensor.data_ptr() % VECTOR_BYTES:
                tensor = _conformed(tensor, strides)
            arrays.append(tensor.as_strided(*as_buffer) if as_buffer else tensor)
        arrays += sizes
        made = []
        for shape, strides, dtype, as_buffer in outputs:
            made.append(tensor := torch.empty_strided(shape, strides, dtype=dtype, device=self._device))
            arrays.append(tensor.as_strided(*as_buffer) if as_buffer else tensor)
        self._kernel(*arrays)
        return made

    def _place(self, sizes: Ints) -> tuple[list[_Placed], list[_Placed]]:
        values = dict(zip(self._lowered.symbols.values(), sizes, strict=True))
        inputs, outputs = (
            [_at(one, values) for one in some] for some in (self._lowered.inputs, self._lowered.outputs)
        )
        return self._placed.remember(sizes, (inputs, outputs))


def _at(operand: Operand, values: Values) -> _Placed:
    layout, seen = operand.layout, shape_of(operand.buffer, values)
    shape, strides = (tuple(host_int(n, values) for n in part) for part in (layout.shape, layout.strides))
    as_buffer = (seen, dense_strides(seen, 1))
    return _Placed(
        shape, strides, getattr(torch, layout.dtype), None if as_buffer == (shape, strides) else as_buffer
    )


def _conformed(tensor: Any, strides: Ints) -> Any:
    """Dynamo guards no address, and a library's result need not have the strides that were traced for it."""
    given = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if not tensor.data_ptr() % VECTOR_BYTES and all(
        n == 1 or actual == traced for n, actual, traced in given
    ):
        return tensor
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[once].copy_(tensor[once])
    return copy
