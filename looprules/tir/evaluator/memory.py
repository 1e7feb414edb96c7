"""Buffers that notice when instances reach an element in another order than the sequential program would.

Each element remembers the latest time at which it was read, and written. A read is in order if no later
write has happened yet, and a write if no later access has. If all are, every instance saw the right values.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from looprules.errors import EvaluationError
from looprules.tir.evaluator.instances import Instances
from looprules.tir.nodes import Buffer
from looprules.tir.semantics import Array, Value


def poisoned(buffer: Buffer, shape: tuple[int, ...]) -> Array:
    """Fresh memory that spoils whatever reads it too early: NaN, or an integer far from zero."""
    dtype = buffer.dtype
    try:
        return np.full(shape, np.nan if dtype.is_float else max(int(dtype.highest) // 3 * 2, 1), dtype.numpy)
    except (ValueError, MemoryError):
        raise EvaluationError(f"cannot allocate `{buffer.name}` with shape {shape}") from None


class Memory:
    """The elements of one buffer. If it is `private`, `data` holds a copy for each instance that allocated it."""

    def __init__(self, name: str, data: Array, shape: tuple[int, ...], private: bool = False) -> None:
        self.name, self.data, self.shape, self.private = name, data, shape, private
        self._watched = False
        self._read = self._written = np.zeros(0, np.int64)
        self._start = 0
        self._undo: list[tuple[Array, Array]] = []

    def address(self, indices: Sequence[Value]) -> Value:
        address = np.int64(0)
        for axis, (index, extent) in enumerate(zip(indices, self.shape, strict=True)):
            if not (index.view(np.uint64).max() < extent if index.ndim else 0 <= index < extent):
                instance = np.argmax((index < 0) | (index >= extent))
                point = ", ".join(str(value[instance] if value.ndim else value) for value in indices)
                raise EvaluationError(f"{self.name}[{point}] is out of bounds: its shape is {self.shape}")
            address = address * extent + index if axis else index
        return address

    def watch(self, start: int) -> None:
        """Checks accesses from time `start` on, and keeps what it takes to undo them."""
        if len(self._read) != len(self.data) or start <= self._start:
            self._read, self._written = np.zeros((2, len(self.data)), np.int64)
        self._watched, self._start = True, start

    def finish(self, undo: bool) -> None:
        if undo:
            for address, old in self._undo:
                self.data[address] = old
        self._watched, self._undo = False, []

    def load(self, address: Value, instances: Instances) -> Value:
        if self._watched:
            everywhere, time = instances.spread(address), instances.time
            _check(self._written[everywhere], time, instances)
            np.maximum.at(self._read, everywhere, time)
        return self.data[address]

    def claim(self, address: Value, instances: Instances) -> None:
        """Comes before each write to `data`. Instances that share an address must then write it in order."""
        if self._watched:
            address, time = instances.spread(address), instances.time
            written = self._written[address]
            _check(np.maximum(written, self._read[address]), time, instances)
            if len(fresh := address[written < self._start]):
                self._undo.append((fresh, self.data[fresh]))
            np.maximum.at(self._written, address, time)


def _check(earlier: Array, time: Array, instances: Instances) -> None:
    late = earlier > time
    if late.any():
        instance = late.argmax()
        raise instances.out_of_order(int(earlier[instance]), int(time[instance]))
