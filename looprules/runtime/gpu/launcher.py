"""Launches whose arguments are laid out once, so that starting them again costs the host very little."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import addressof, byref, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from looprules.runtime.gpu import cuda_driver
from looprules.runtime.sized_program import SizedProgram, TensorMap
from looprules.tir.dtypes import DType

_TENSOR_MAP_BYTES = 128
# Values of the driver's enumerations. Types that it does not list are copied as unsigned integers.
_ELEMENT_TYPES = {DType.FLOAT16: 6, DType.FLOAT32: 7, DType.FLOAT64: 8, DType.BFLOAT16: 9}
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _FETCH_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class _EncodedMap:
    """A tensor map in the driver's form, encoded again whenever its buffer is another."""

    def __init__(self, tensor_map: TensorMap) -> None:
        self._memory = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        self.location = addressof(self._memory) + -addressof(self._memory) % _TENSOR_MAP_BYTES
        self._slot = tensor_map.slot
        self._base = c_void_p()
        self._name = "cuTensorMapEncodeIm2col" if tensor_map.edges else "cuTensorMapEncodeTiled"
        self._encode = getattr(cuda_driver.library(), self._name)
        ends = [(c_int * 3)(*end) for end in zip(*tensor_map.edges, strict=True)]
        # The driver refuses an empty tensor. No kernel copies from one, so its map stays zeros.
        self._is_empty = min(tensor_map.shape) <= 0
        self._arguments = (
            c_void_p(self.location),
            _ELEMENT_TYPES.get(tensor_map.dtype, _UNSIGNED_TYPES[tensor_map.dtype.bytes]),
            len(tensor_map.shape),
            self._base,
            (c_uint64 * 5)(*tensor_map.shape),
            (c_uint64 * 5)(*tensor_map.strides),
            *([*ends, *tensor_map.box] if ends else [(c_uint * 5)(*tensor_map.box)]),
            (c_uint * 5)(*tensor_map.element_strides),
            _NO_INTERLEAVE,
            _SWIZZLES[tensor_map.swizzle_bytes],
            _FETCH_128_BYTES,
            _FILL_WITH_ZEROS,
        )

    def update(self, addresses: Sequence[int]) -> None:
        if self._base.value != addresses[self._slot] and not self._is_empty:
            self._base.value = addresses[self._slot]
            if status := self._encode(*self._arguments):
                self._base.value = None
                raise cuda_driver.failure(self._name, status)


class Launcher:
    """Starts a sized program in one context. It is rewritten at each use, so each thread needs its own.

    The driver gets a pointer to each argument and lays them out itself: where a kernel expects a tensor
    map is not where C's rules would put it.
    """

    def __init__(
        self, context: cuda_driver.CudaContext, functions: Mapping[str, c_void_p], sized: SizedProgram
    ) -> None:
        self._context = context
        self._current = c_void_p()
        self._current_pointer = byref(self._current)
        self._get_context = cuda_driver.library().cuCtxGetCurrent
        self._launch = cuda_driver.library().cuLaunchKernelEx
        self._addresses: Any = (c_uint64 * (len(sized.arrays) + len(sized.workspace)))()
        self._offsets = sized.offsets
        self._scalars: list[object] = []
        self._maps: list[_EncodedMap] = []
        self._launches: list[tuple[str, LaunchConfig, tuple[Any, ...]]] = []
        for launch in sized.launches:
            config = LaunchConfig(launch.grid, launch.block, launch.shared_bytes)
            pointers = (c_void_p * len(launch.args))(*map(self._locate, launch.args))
            self._launches.append(
                (launch.name, config, (byref(config), functions[launch.name], pointers, None))
            )

    def _locate(self, argument: int | bytes | TensorMap) -> int:
        if isinstance(argument, int):
            return addressof(self._addresses) + argument * ctypes.sizeof(c_uint64)
        if isinstance(argument, bytes):
            self._scalars.append(scalar := ctypes.create_string_buffer(argument, 8))
            return addressof(scalar)
        self._maps.append(_EncodedMap(argument))
        return self._maps[-1].location

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        """`addresses` has one for each array, and then that of the workspace, if there is any."""
        if status := self._get_context(self._current_pointer):
            raise cuda_driver.failure("cuCtxGetCurrent", status)
        if self._current.value != self._context.handle:
            with self._context:
                return self.launch(addresses, stream)
        if self._offsets:
            addresses = [*addresses[:-1], *(addresses[-1] + offset for offset in self._offsets)]
        self._addresses[:] = addresses
        for tensor_map in self._maps:
            tensor_map.update(addresses)
        for name, config, arguments in self._launches:
            config.stream = stream
            if status := self._launch(*arguments):
                raise cuda_driver.failure(f"launching {name}", status)
        return None
