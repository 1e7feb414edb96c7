"""A NumPy copy of any library's array, wherever it is."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from looprules.errors import ArgumentError
from looprules.runtime.arrays.array import Array
from looprules.runtime.gpu import cuda_driver
from looprules.tir.dtypes import DType


def host_copy(array: Array) -> np.ndarray[Any, Any]:
    """A dense one. On a GPU, all the work that has been queued comes first."""
    dtype = DType.named(array.type.dtype).numpy
    if not array.nbytes:
        return np.empty(array.type.shape, dtype)
    if not array.on_gpu:
        return array.laid_over(array.start).copy().view(dtype)
    context = cuda_driver.context_of(array.address)
    if context is None:
        raise ArgumentError(f"a {type(array.owner).__name__} claims to be in a GPU's memory, but is not")
    span = np.empty(array.span, np.uint8)
    with context:
        cuda_driver.call("cuCtxSynchronize")
        to, source = ctypes.c_void_p(span.ctypes.data), ctypes.c_uint64(array.start)
        cuda_driver.call("cuMemcpyDtoH_v2", to, source, ctypes.c_size_t(array.span))
    return array.laid_over(span.ctypes.data).copy().view(dtype)
