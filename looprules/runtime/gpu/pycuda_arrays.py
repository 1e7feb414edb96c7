"""New `GPUArray`s. PyCUDA allocates only in its current context, which need not be an input's."""

from __future__ import annotations

import math
import sys
import weakref
from ctypes import c_size_t, c_uint64

from looprules.runtime.arrays.allocation import out_of_memory
from looprules.runtime.arrays.array import Array
from looprules.runtime.arrays.view import view
from looprules.runtime.gpu import cuda_driver
from looprules.runtime.gpu.cuda_driver import CudaContext
from looprules.tir.dtypes import DType


class _Memory:
    """An allocation that lasts as long as this object."""

    def __init__(self, context: CudaContext, nbytes: int) -> None:
        with context:
            self.address: int = cuda_driver.get(c_uint64, "cuMemAlloc_v2", c_size_t(nbytes))
        weakref.finalize(self, _free, context, self.address).atexit = False


def _free(context: CudaContext, address: int) -> None:
    if cuda_driver.context_of(address) is context:  # or it was destroyed, and took the memory along
        with context:
            cuda_driver.call("cuMemFree_v2", c_uint64(address))


def empty_gpuarray(model: Array, context: CudaContext, shape: tuple[int, ...], dtype: DType) -> Array:
    driver, gpuarray = sys.modules["pycuda.driver"], sys.modules["pycuda.gpuarray"]
    current, nbytes = driver.Context.get_current(), math.prod(shape) * dtype.bytes
    given = {}
    if nbytes and (current is None or current.handle != context.handle):
        memory = _Memory(context, nbytes)
        given = {"base": memory, "gpudata": memory.address}
    try:
        with context:
            made = view(gpuarray.GPUArray(shape, dtype.numpy, model.owner.allocator, **given))
    except driver.MemoryError as error:
        raise out_of_memory(nbytes, error) from error
    assert made is not None
    return made
