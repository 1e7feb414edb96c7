"""A NumPy copy of any library's array, wherever it is."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from looprules.errors import ArgumentError
from looprules.runtime.arrays.view import Array
from looprules.runtime.gpu import cuda_driver
from looprules.tir.dtypes import DType


def host_copy(array: Array) -> np.ndarray[Any, Any]:
    """`array` must be dense. On a GPU, all the work that has been queued comes first."""
    copy = np.empty(array.type.shape, DType.named(array.type.dtype).numpy)
    if not array.nbytes:
        return copy
    if not array.on_gpu:
        ctypes.memmove(copy.ctypes.data, array.address, array.nbytes)
        return copy
    context = cuda_driver.context_of(array.address)
    if context is None:
        raise ArgumentError(f"a {type(array.owner).__name__} claims to be in a GPU's memory, but is not")
    with context:
        cuda_driver.call("cuCtxSynchronize")
        to, source = ctypes.c_void_p(copy.ctypes.data), ctypes.c_uint64(array.address)
        cuda_driver.call("cuMemcpyDtoH_v2", to, source, ctypes.c_size_t(array.nbytes))
    return copy
