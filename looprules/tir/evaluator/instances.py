"""Instances of a statement that run together, and the time at which each would have run alone.

A time is a string of bits. From the top down, each loop around the statement gives its iteration, and each
body the position of the statement in it. So times compare as the sequential program orders them.
"""

from __future__ import annotations

import numpy as np

from looprules.errors import EvaluationError
from looprules.tir.nodes import Buffer, Loop, Var
from looprules.tir.semantics import Array, Value

TIME_BITS = 48
_TIME = Var("time")


class OutOfOrder(Exception):
    """Running iterations of `loop` together may change the result."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop


class Instances:
    """`count` instances, in sequential order. Variables are fetched from `parent` when first used."""

    __slots__ = ("_bits", "_loops", "_parent", "_pick", "_tick", "_values", "count")

    def __init__(self, parent: Instances | None = None, pick: Array | int = 1) -> None:
        """`pick` lists the parent's instances to keep, or says how often to repeat each."""
        self._parent, self._pick = parent, pick
        self._values: dict[Var | Buffer, Value] = {}
        self.count: int = (
            len(pick) if isinstance(pick, np.ndarray) else pick * (parent.count if parent else 1)
        )
        self._tick: int = parent._tick if parent else 0  # The part of the time that all instances share.
        self._bits: int = parent._bits if parent else 0  # How many low bits of the time are still unused.
        self._loops: tuple[tuple[Loop, range], ...] = parent._loops if parent else ()

    def bind(self, key: Var | Buffer, value: Value) -> None:
        self._values[key] = value

    def __getitem__(self, key: Var | Buffer) -> Value:
        value = self._values.get(key)
        if value is None:
            if self._parent is None:
                raise EvaluationError(f"`{key.name}` is used where it is not defined")
            value = self._parent[key]
            if value.ndim and isinstance(self._pick, np.ndarray):
                value = value[self._pick]
            elif value.ndim and self._pick != 1:
                value = np.repeat(value, self._pick)
            self._values[key] = value
        return value

    def spread(self, value: Value) -> Array:
        """`value` with one element for each instance."""
        return value if value.ndim else np.full(self.count, value)

    def where(self, condition: Value) -> Instances | None:
        """The instances in which `condition` holds, if there are any."""
        if not condition.ndim:
            return self if condition else None
        pick = np.flatnonzero(condition)
        return self if len(pick) == self.count else Instances(self, pick) if len(pick) else None

    @property
    def is_timed(self) -> bool:
        """False while every loop around runs one iteration at a time, when there is nothing to check."""
        return bool(self._loops)

    @property
    def time(self) -> Array:
        return self.spread(self[_TIME] + self._tick)

    def start_clock(self, epoch: int) -> Instances:
        """The same instances, later than any of an earlier epoch."""
        instances = Instances(self)
        instances._tick, instances._bits = epoch << TIME_BITS, TIME_BITS
        instances.bind(_TIME, np.int64(0))
        return instances

    def step(self, position: int, length: int, loop: Loop | None = None) -> Instances:
        """The same instances at one of `length` statements, or iterations of `loop`."""
        instances = Instances(self)
        if self.is_timed:
            instances._take_bits(length, loop)
            instances._tick += position << instances._bits
        return instances

    def iterations(self, loop: Loop, start: int, stop: int, length: int) -> Instances:
        """An instance for each present instance and each of some iterations of a loop of `length`."""
        instances = Instances(self, stop - start)
        instances._take_bits(length, loop)
        values = np.tile(np.arange(start, stop, dtype=np.int64), self.count)
        instances.bind(loop.var, values)
        instances.bind(_TIME, instances[_TIME] + (values << instances._bits))
        return instances

    def _take_bits(self, length: int, loop: Loop | None) -> None:
        top, self._bits = self._bits, self._bits - (length - 1).bit_length()
        if loop is not None:
            self._loops += ((loop, range(self._bits, top)),)
        if self._bits < 0:
            raise self.out_of_order()

    def out_of_order(self, one_time: int = 0, other_time: int = 0) -> OutOfOrder:
        """Blames the loop in which the two times part, or else the outermost."""
        bit = (one_time ^ other_time).bit_length() - 1
        return OutOfOrder(next((loop for loop, bits in self._loops if bit in bits), self._loops[0][0]))
