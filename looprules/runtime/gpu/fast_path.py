"""Fast path: caches a launch by the shapes, strides, dtypes, device and alignment of its arguments.

Such a call has a few microseconds to spend. All that was checked and decided the first time depends only on
a key that is quick to make, so what is left is to allocate, rule out overlaps and launch.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, compress
from threading import get_ident
from typing import Any, TypeAlias

from looprules.runtime.arrays.array import DEFAULT_STREAM, Array, Library, dense_strides
from looprules.runtime.arrays.view import bytes_behind
from looprules.runtime.gpu import cuda_driver
from looprules.runtime.gpu.backend import GpuExecutable
from looprules.runtime.memo import Memo
from looprules.runtime.sized_program import SizedProgram
from looprules.target import VECTOR_BYTES
from looprules.tir.dtypes import DType

# What `run` gives for a call that must take the slow path, which is also the one that reports errors.
MISS = object()
# For each array: its position among the arguments, its itemsize, and the bytes that it reaches over.
Spans: TypeAlias = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True, slots=True)
class _CachedLaunch:
    launch: Callable[[Sequence[int], int], None]
    device: int
    allocators: tuple[Callable[[], Any], ...]  # for the outputs left out, then the workspace
    outputs: int
    spans: Spans
    overwritten: tuple[int, ...]  # positions among the arguments
    # Two arrays that must not overlap, the span of each, and a distance at which they are known not to.
    apart: tuple[tuple[int, int, int, int, int], ...]


class LaunchCache(ABC):
    """One kernel's earlier calls with one library's arrays."""

    _array_types: frozenset[type]
    _address: Callable[[Any], int]
    _current_stream: Callable[[int], int]

    def __init__(self) -> None:
        self._memo: Memo[Hashable, _CachedLaunch] = Memo()

    @abstractmethod
    def _describe(self, array: Any) -> Hashable:
        """All that the slow path checks of an array, but for its address."""

    def _have_memory(self, args: Sequence[Any], spans: Spans) -> bool:
        """Whether each array's memory still reaches as far as its shape says."""
        return True

    def _can_allocate(self, device: int) -> bool:
        """Whether the library's allocator may lend workspace now."""
        return True

    def _mark_overwritten(self, array: Any) -> None:  # noqa: B027
        """Tells the library that this array has changed."""

    @abstractmethod
    def _allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Callable[[], Any]: ...

    def _key(self, args: Sequence[Any], addresses: list[int]) -> Hashable:
        """None for a call that has no fast path. The arrays' addresses are added to `addresses`."""
        key: list[Hashable] = [get_ident()]
        for arg in args:
            kind = type(arg)
            if kind in self._array_types:
                addresses.append(address := self._address(arg))
                key += (self._describe(arg), address % VECTOR_BYTES if address else None)
            elif kind is int or kind is bool:
                key.append(arg)
            elif kind is float:
                key.append(arg.hex())
            else:
                return None
        return tuple(key)

    def run(self, args: Sequence[Any]) -> Any:
        addresses: list[int] = []
        try:
            cached = self._memo.get(self._key(args, addresses))
            if cached is None or not self._have_memory(args, cached.spans):
                return MISS
            if len(cached.allocators) > cached.outputs and not self._can_allocate(cached.device):
                return MISS
            made = []
            for allocate in cached.allocators:
                made.append(array := allocate())
                addresses.append(self._address(array))
        except (RuntimeError, MemoryError):  # A tensor with no storage, or a full GPU.
            return MISS
        for first, second, first_bytes, second_bytes, checked in cached.apart:
            distance = addresses[second] - addresses[first]
            if -second_bytes < distance < first_bytes and distance != checked:
                return MISS
        cached.launch(addresses, self._current_stream(cached.device))
        for position in cached.overwritten:
            self._mark_overwritten(args[position])
        return made[0] if cached.outputs == 1 else tuple(made[: cached.outputs]) or None

    def remember(
        self,
        args: Sequence[Any],
        executable: GpuExecutable,
        sized: SizedProgram,
        arrays: Sequence[Array],
        written: Sequence[bool],
    ) -> None:
        """Notes a call that went well. `arrays` has those of `args`, then the outputs that were made."""
        addresses: list[int] = []
        if (key := self._key(args, addresses)) is None:
            return
        given, device = len(addresses), arrays[0].device or 0
        wanted = [(array.type.shape, DType(array.type.dtype)) for array in arrays[given:]]
        wanted += [((sized.workspace_bytes,), DType.UINT8)] if sized.workspace else []
        apart = tuple(
            (first, second, arrays[first].span, arrays[second].span, addresses[second] - addresses[first])
            for first, second in combinations(range(given), 2)
            if (written[first] or written[second]) and arrays[first].nbytes and arrays[second].nbytes
        )
        launcher = executable.launcher(cuda_driver.primary_context(device), sized)
        allocators = tuple(self._allocator(shape, dtype, device) for shape, dtype in wanted)
        positions = [position for position, arg in enumerate(args) if type(arg) in self._array_types]
        spans = tuple(
            (p, a.itemsize, a.bounds[1]) for p, a in zip(positions, arrays, strict=False) if a.nbytes
        )
        overwritten = tuple(compress(positions, written))
        cached = _CachedLaunch(
            launcher.launch, device, allocators, len(arrays) - given, spans, overwritten, apart
        )
        self._memo.remember(key, cached)


class _TorchLaunchCache(LaunchCache):
    def __init__(self) -> None:
        super().__init__()
        self._torch = torch = sys.modules["torch"]
        self._array_types = frozenset({torch.Tensor, torch.nn.Parameter})
        self._address = torch.Tensor.data_ptr
        self._current_stream = torch._C._cuda_getCurrentRawStream
        self._mark_overwritten = torch.autograd.graph.increment_version  # type: ignore[method-assign]

    def _describe(self, array: Any) -> Hashable:
        return (
            array.shape,
            array.dtype,
            array.get_device(),
            array.stride(),
            array.is_neg(),
            array.requires_grad and self._torch.is_grad_enabled(),
        )

    def _have_memory(self, args: Sequence[Any], spans: Spans) -> bool:
        for position, itemsize, nbytes in spans:  # noqa: SIM110, as a generator takes longer to start
            if bytes_behind(args[position], itemsize) < nbytes:
                return False
        return True

    def _allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Callable[[], Any]:
        torch, strides = self._torch, dense_strides(shape, 1)
        # What torch.compile's own code allocates with: twice as quick, but it cannot be told the device.
        direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        if direct and torch.cuda.device_count() == 1:
            return partial(direct, shape, strides, getattr(torch, dtype))
        place = torch.device("cuda", device)
        return partial(torch.empty_strided, shape, strides, dtype=getattr(torch, dtype), device=place)


class _CupyLaunchCache(LaunchCache):
    def __init__(self) -> None:
        super().__init__()
        self._cupy = cupy = sys.modules["cupy"]
        self._array_types = frozenset({cupy.ndarray})
        self._address = lambda array: array.data.ptr
        self._current_stream = lambda device: cupy.cuda.get_current_stream(device).ptr

    def _describe(self, array: Any) -> Hashable:
        return array.shape, array.dtype, array.data.device_id, array.strides

    def _can_allocate(self, device: int) -> bool:
        stream = self._cupy.cuda.get_current_stream(device)
        return stream.ptr == DEFAULT_STREAM or not stream.is_capturing()

    def _allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Callable[[], Any]:
        cupy = self._cupy

        def allocate() -> Any:
            if cupy.cuda.runtime.getDevice() == device:
                return cupy.ndarray(shape, dtype.numpy)
            with cupy.cuda.Device(device):
                return cupy.ndarray(shape, dtype.numpy)

        return allocate


_BY_LIBRARY: dict[Library, type[LaunchCache]] = {"torch": _TorchLaunchCache, "cupy": _CupyLaunchCache}


def launch_cache_for(sized: SizedProgram, arrays: Sequence[Array]) -> type[LaunchCache] | None:
    """The class that can cache this call: it must have used one library's GPU arrays, where they lie."""
    in_place = all(
        array.on_gpu
        and array.library == arrays[0].library
        and array.start == array.address
        and slot.alignment <= VECTOR_BYTES
        and array.address % slot.alignment == 0
        for slot, array in zip(sized.arrays, arrays, strict=True)
    )
    return _BY_LIBRARY.get(arrays[0].library) if arrays and sized.launches and in_place else None
