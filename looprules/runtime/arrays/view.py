"""Reads each library's arrays as an `Array`. No array library is imported here."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any

import numpy as np

from looprules.runtime.arrays import dlpack
from looprules.runtime.arrays.array import DEFAULT_STREAM, Array, Library
from looprules.tir.arguments import ArrayType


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
        return dlpack.export(argument)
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
