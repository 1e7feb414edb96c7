"""Reading a DLPack capsule."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from looprules.runtime.arrays.array import Array
from looprules.tir.arguments import ArrayType

# Device types. Pinned host memory counts as the host's, managed memory as the GPU's.
_HOST, _GPU = (1, 3), (2, 13)
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_FIXED_TYPES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_READ_ONLY_OR_COPIED = 0b11


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_is_named = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def export(array: Any) -> Array:
    """The capsule is not consumed, so it frees what it holds once the result lets go of it."""
    try:
        capsule = array.__dlpack__(max_version=(1, 0))
    except TypeError:  # The producer is older than version 1.
        capsule = array.__dlpack__()
    if _is_named(capsule, b"dltensor_versioned"):
        versioned = _VersionedTensor.from_address(_pointer(capsule, b"dltensor_versioned"))
        tensor, writable = versioned.tensor, not versioned.flags & _READ_ONLY_OR_COPIED
    else:
        tensor, writable = _Tensor.from_address(_pointer(capsule, b"dltensor")), True
    if tensor.device_type not in _HOST + _GPU:
        raise BufferError(f"DLPack device type {tensor.device_type} is neither the host nor a CUDA device")
    name = _TYPE_NAMES.get(tensor.code, f"DLPack type {tensor.code} of width ") + str(tensor.bits)
    itemsize = tensor.bits // 8 * tensor.lanes
    dtype = _FIXED_TYPES.get(tensor.code, name) + (f"x{tensor.lanes}" if tensor.lanes != 1 else "")
    kind, address = (
        ArrayType(tuple(tensor.shape[: tensor.ndim]), dtype),
        (tensor.data or 0) + tensor.byte_offset,
    )
    strides = tuple(stride * itemsize for stride in tensor.strides[: tensor.ndim]) if tensor.strides else None
    on_gpu = tensor.device_type in _GPU
    device = tensor.device_id if on_gpu else None
    return Array(
        array, "other", kind, itemsize, address, strides, writable, on_gpu, device, keep_alive=capsule
    )
