"""One view of every kind of array. No array library is imported here."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

import numpy as np

from looprules.runtime.arrays import dlpack
from looprules.tir.arguments import ArrayType

Library: TypeAlias = Literal["numpy", "torch", "cupy", "pycuda", "other"]
DEFAULT_STREAM = 0
# Whether two views overlap is NP-hard in general. Slices and transposes take a few steps.
_OVERLAP_WORK: Any = 100_000


@dataclass(slots=True)
class Array:
    """An array as the back ends see it. `strides` are in bytes, or None if it is known to be dense.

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


def view(argument: Any) -> Array | None:
    """None if `argument` is no array. Raises BufferError, or what its library does, if it cannot be used."""
    if isinstance(argument, int | float | np.generic):
        return None
    if isinstance(argument, np.ndarray):
        flags = argument.flags
        strides = None if flags.c_contiguous else argument.strides
        address = argument.ctypes.data
        return Array(argument, "numpy", _type(argument), argument.itemsize, address, strides, flags.writeable)
    if (torch := sys.modules.get("torch")) and isinstance(argument, torch.Tensor):
        return _view_torch(torch, argument)
    if (cupy := sys.modules.get("cupy")) and isinstance(argument, cupy.ndarray):
        array = _view_gpu(argument, "cupy", argument.data.ptr)
        array.device = argument.device.id
        array.stream = cupy.cuda.get_current_stream(array.device).ptr
        return array
    if (gpuarray := sys.modules.get("pycuda.gpuarray")) and isinstance(argument, gpuarray.GPUArray):
        # PyCUDA has no current stream. The streams that it makes are ordered with the default one.
        array = _view_gpu(argument, "pycuda", int(argument.gpudata or 0))
        array.stream = DEFAULT_STREAM
        return array
    if hasattr(argument, "__dlpack__"):
        return _view_dlpack(argument)
    if hasattr(argument, "__cuda_array_interface__"):
        return _view_interface(argument)
    return None


@lru_cache(maxsize=64)
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _type(array: Any) -> ArrayType:
    return ArrayType(tuple(map(int, array.shape)), _dtype_name(array.dtype))


def _view_gpu(array: Any, library: Library, address: int) -> Array:
    strides = None if array.flags.c_contiguous else tuple(array.strides)
    return Array(array, library, _type(array), array.dtype.itemsize, address, strides, on_gpu=True)


def _view_torch(torch: Any, tensor: Any) -> Array:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise BufferError(f"it is on the device {tensor.device}, not on the CPU or a CUDA device")
    if tensor.layout != torch.strided or tensor.is_neg():
        raise BufferError("its memory does not hold its elements one by one")
    size = tensor.element_size()
    strides = None if tensor.is_contiguous() else tuple(stride * size for stride in tensor.stride())
    array = Array(tensor, "torch", _type(tensor), size, tensor.data_ptr(), strides, on_gpu=tensor.is_cuda)
    if array.address and array.nbytes and bytes_behind(tensor, size) < array.bounds[1]:
        raise BufferError("its storage has been freed or shrunk")
    if tensor.is_cuda:
        array.device = tensor.get_device()
        array.stream = torch._C._cuda_getCurrentRawStream(array.device)
    return array


def bytes_behind(tensor: Any, itemsize: int) -> int:
    """How much of a PyTorch tensor's storage lies from its first element on. FSDP frees that between uses."""
    nbytes: int = tensor.untyped_storage().nbytes() - tensor.storage_offset() * itemsize
    return nbytes


def _view_dlpack(argument: Any) -> Array:
    found = dlpack.export(argument)
    return Array(
        argument,
        "other",
        ArrayType(found.shape, found.dtype),
        found.itemsize,
        found.address,
        found.strides,
        found.writable,
        on_gpu=found.device is not None,
        device=found.device,
        keep_alive=found.capsule,
    )


def _view_interface(argument: Any) -> Array:
    interface = argument.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    dtype = np.dtype(interface["typestr"])
    # The interface has no code for bfloat16: producers give two bytes of no type.
    name = "bfloat16" if dtype.kind == "V" and dtype.itemsize == 2 else str(dtype)
    address, read_only = interface["data"]
    return Array(
        argument,
        "other",
        ArrayType(tuple(interface["shape"]), name),
        dtype.itemsize,
        address or 0,
        interface.get("strides") and tuple(interface["strides"]),
        not read_only,
        on_gpu=True,
        stream=interface.get("stream"),
    )
