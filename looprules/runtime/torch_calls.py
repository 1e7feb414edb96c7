"""The short way for a call with PyTorch's GPU tensors that is like an earlier one.

Such a call has a few microseconds to spend. All that was checked and decided the first time depends only on
the key made here, so what is left is to allocate, rule out overlaps and launch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from threading import get_ident
from typing import Any

from looprules.runtime import driver
from looprules.runtime.arrays import Array
from looprules.runtime.gpu import GpuExecutable
from looprules.runtime.launches import SizedProgram
from looprules.runtime.memo import Memo
from looprules.target import VECTOR_BYTES

# What `run` gives for a call that must go the long way, which is also the one that reports errors.
MISS = object()


@dataclass(frozen=True, slots=True)
class _Repeat:
    launch: Callable[[Sequence[int], int], None]
    device: int
    allocators: tuple[Callable[[], Any], ...]  # for the outputs left out, then the workspace
    outputs: int
    apart: tuple[tuple[int, int, int, int], ...]  # two arrays that must not overlap, and the bytes of each


class TorchCalls:
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._tensor_types = frozenset({self._torch.Tensor, self._torch.nn.Parameter})
        self._current_stream = self._torch._C._cuda_getCurrentRawStream
        self._repeats: Memo[Hashable, _Repeat] = Memo()

    @staticmethod
    def can_repeat(sized: SizedProgram, arrays: Sequence[Array]) -> bool:
        """Whether the call used its tensors where they lie, as every call with its key can."""
        return bool(sized.launches and arrays) and all(
            array.library == "torch"
            and array.on_gpu
            and slot.alignment <= VECTOR_BYTES
            and array.address % slot.alignment == 0
            for slot, array in zip(sized.arrays, arrays, strict=True)
        )

    def _key(self, args: Sequence[Any], addresses: list[int]) -> Hashable:
        """None for a call that has no short way. The tensors' addresses are added to `addresses`."""
        key: list[Hashable] = [get_ident()]
        for arg in args:
            kind = type(arg)
            if kind in self._tensor_types and arg.is_contiguous():
                addresses.append(address := arg.data_ptr())
                key += (arg.shape, arg.dtype, arg.device, address % VECTOR_BYTES)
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
            repeat = self._repeats.get(self._key(args, addresses))
            if repeat is None:
                return MISS
            made = []
            for allocate in repeat.allocators:
                made.append(tensor := allocate())
                addresses.append(tensor.data_ptr())
        except RuntimeError:  # A tensor with no storage, or a full GPU.
            return MISS
        for first, second, first_bytes, second_bytes in repeat.apart:
            if -second_bytes < addresses[second] - addresses[first] < first_bytes:
                return MISS
        repeat.launch(addresses, self._current_stream(repeat.device))
        return made[0] if repeat.outputs == 1 else tuple(made[: repeat.outputs]) or None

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
        given, device = len(addresses), arrays[0].owner.device
        wanted = [(array.type.shape, array.owner.dtype) for array in arrays[given:]]
        wanted += [((slot.nbytes,), self._torch.uint8) for slot in sized.workspace]
        apart = tuple(
            (first, second, arrays[first].nbytes, arrays[second].nbytes)
            for first, second in combinations(range(given), 2)
            if (written[first] or written[second]) and arrays[first].nbytes and arrays[second].nbytes
        )
        repeat = _Repeat(
            executable.launcher(driver.primary_context(device.index), sized).launch,
            device.index,
            tuple(partial(self._torch.empty, shape, dtype=dtype, device=device) for shape, dtype in wanted),
            len(arrays) - given,
            apart,
        )
        self._repeats.remember(key, repeat)
