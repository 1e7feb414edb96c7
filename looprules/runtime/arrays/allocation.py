"""New arrays of the same kind as a call's."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from looprules.errors import ArgumentError, BackendError
from looprules.runtime.arrays.array import Array
from looprules.runtime.arrays.view import view
from looprules.tir.arguments import ArrayType
from looprules.tir.dtypes import DType


def empty_like(model: Array | None, shape: tuple[int, ...], dtype: DType) -> Array:
    """A new array of `model`'s library, on its device. With no model it is NumPy's."""
    try:
        array = view(_empty(model, shape, dtype))
    except (MemoryError, RuntimeError, ValueError) as error:
        raise out_of_memory(math.prod(shape) * dtype.bytes, error) from error
    if array is None:
        raise ArgumentError("cannot make an output of the inputs' kind: pass every output")
    if problem := _why_unfit(array, model, ArrayType(shape, dtype)):
        raise ArgumentError(
            f"asked for an output of dtype {dtype} and shape {shape}, {type(array.owner).__module__} made "
            f"{problem}: pass every output"
            + (", or let JAX make 64-bit arrays with `jax_enable_x64`" if dtype.bits == 64 else "")
        )
    array.writable = True  # Even where arrays are immutable, nobody else has seen this one.
    return array


def _why_unfit(array: Array, model: Array | None, wanted: ArrayType) -> str | None:
    """A library may quietly make something else, and a kernel would write past the end of that."""
    if array.type != wanted:
        return f"one of dtype {array.type.dtype} and shape {array.type.shape}"
    if not array.is_dense or (array.nbytes and not array.address):
        return "one that is not contiguous memory"
    if model and array.nbytes and (array.on_gpu != model.on_gpu or model.device not in (None, array.device)):
        return "one on another device"
    return None


def _empty(model: Array | None, shape: tuple[int, ...], dtype: DType) -> Any:
    if model is None or model.library == "numpy":
        return np.empty(shape, dtype.numpy)
    if model.library == "torch":
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=model.owner.device)
    if model.library == "cupy":
        with model.owner.device:
            return sys.modules["cupy"].empty(shape, dtype.numpy)
    if hasattr(model.owner, "__array_namespace__"):
        namespace = model.owner.__array_namespace__()
        return namespace.empty(shape, dtype=getattr(namespace, dtype, dtype.numpy), device=model.owner.device)
    # The protocols only read arrays. The next best is an array that speaks them too.
    if not model.on_gpu:
        return np.empty(shape, dtype.numpy)
    if "torch" in sys.modules and (torch := sys.modules["torch"]).cuda.is_available():
        return torch.empty(shape, dtype=getattr(torch, dtype), device=torch.device("cuda", model.device))
    if "cupy" in sys.modules:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(model.device):
            return cupy.empty(shape, dtype.numpy)
    return None


def out_of_memory(nbytes: int, cause: object) -> BackendError:
    return BackendError(
        f"out of memory: could not allocate {nbytes} bytes. Free other arrays, or call with smaller sizes. "
        f"({cause})"
    )
