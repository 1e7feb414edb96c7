"""An array of any library, as the back ends see it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

import numpy as np

from looprules.tir.arguments import ArrayType

Library: TypeAlias = Literal["numpy", "torch", "cupy", "pycuda", "other"]
DEFAULT_STREAM = 0
# Whether two views overlap is NP-hard in general. Slices and transposes take a few steps.
_OVERLAP_WORK: Any = 100_000


@dataclass(slots=True)
class Array:
    """`strides` are in bytes, or None if it is known to be dense.

    On a GPU, `device` and `stream` (the one that its owner is working on) are None where they are unknown.
    """

    owner: Any
    library: Library
    type: ArrayType
    itemsize: int
    address: int
    strides: tuple[int, ...] | None
    writable: bool = True
    on_gpu: bool = False
    device: int | None = None
    stream: int | None = None
    keep_alive: object = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.type.shape) * self.itemsize

    @property
    def bounds(self) -> tuple[int, int]:
        """The offsets from `address` of the first byte that it has, and of the one past the last."""
        if self.strides is None or self.nbytes == 0:
            return 0, self.nbytes
        reaches = [
            (extent - 1) * stride for extent, stride in zip(self.type.shape, self.strides, strict=True)
        ]
        return sum(min(n, 0) for n in reaches), sum(max(n, 0) for n in reaches) + self.itemsize

    @property
    def is_dense(self) -> bool:
        if self.strides is None or self.nbytes == 0:
            return True
        axes = zip(self.type.shape, self.strides, dense_strides(self.type.shape, self.itemsize), strict=True)
        return all(extent == 1 or stride == dense for extent, stride, dense in axes)

    @property
    def start(self) -> int:
        """Its lowest address, which is not that of its first element if an axis runs backwards."""
        return self.address + self.bounds[0]

    @property
    def span(self) -> int:
        low, high = self.bounds
        return high - low

    @property
    def element_strides(self) -> tuple[int, ...]:
        if self.strides is None:
            return dense_strides(self.type.shape, 1)
        return tuple(stride // self.itemsize for stride in self.strides)

    @property
    def strided_type(self) -> ArrayType:
        return self.type if self.is_dense else replace(self.type, strides=self.element_strides)

    def as_span(self) -> Array:
        return replace(
            self, type=ArrayType((self.span,), "uint8"), itemsize=1, address=self.start, strides=None
        )

    def laid_over(self, start: int) -> np.ndarray[Any, Any]:
        """A NumPy array of untyped elements that lie from `start` on as these do. Making it reads nothing."""
        interface = {
            "version": 3,
            "shape": self.type.shape,
            "strides": self.strides,
            "typestr": f"V{self.itemsize}",
            "data": (start - self.bounds[0], False),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def overlaps(self, other: Array) -> bool:
        """Views may interleave without that, as the slices of a packed QKV do."""
        start = max(self.start, other.start)
        if self.on_gpu != other.on_gpu or start >= min(self.start + self.span, other.start + other.span):
            return False
        try:
            return bool(
                np.shares_memory(self.laid_over(self.start), other.laid_over(other.start), _OVERLAP_WORK)
            )
        except np.exceptions.TooHardError:
            return True

    def host_memory(self) -> memoryview:
        return memoryview((ctypes.c_char * self.nbytes).from_address(self.address)).cast("B")


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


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
