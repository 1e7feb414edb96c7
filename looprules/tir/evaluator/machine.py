"""Runs statements, for many iterations of their loops at once wherever that changes nothing.

A batch of iterations is an attempt. If memory finds two accesses out of order the attempt is undone, and
the next one takes more care: it runs the statements at fault as a recurrence, or the loop at fault in order.
"""

from __future__ import annotations

import math
from typing import assert_never

import numpy as np

from looprules.errors import EvaluationError
from looprules.tir.evaluator.expressions import Expressions
from looprules.tir.evaluator.lanes import TIME_BITS, Lanes, OutOfOrder
from looprules.tir.evaluator.memory import Memory, poisoned
from looprules.tir.evaluator.operations import Value, as_fold
from looprules.tir.evaluator.recurrence import Recurrence, as_recurrence, run_recurrence
from looprules.tir.nodes import (
    Alloc,
    Assert,
    Block,
    Body,
    Buffer,
    Effect,
    Expr,
    If,
    Let,
    Loop,
    Stmt,
    Store,
    While,
)
from looprules.tir.visit import bodies, buffers_written, loads

# Enough lanes to hide Python's overhead, and few enough to bound the memory that they take.
MAX_LANES = 1 << 17
# Epochs take the bits of an int64 that are left above a time.
EPOCHS = (1 << (63 - TIME_BITS)) - 1


class _Retry(Exception):
    """The attempt failed, and the machine has already learnt from it."""


class _ErrorInBlock(EvaluationError):
    """An error whose message names its block."""


class Machine(Expressions):
    """What it learns about a loop or a body is filed under that node's identity."""

    def __init__(self, memories: dict[Buffer, Memory], in_order: bool) -> None:
        super().__init__(memories)
        self._all_in_order = in_order
        self._in_order: set[int] = set()
        self._recurrences: dict[int, Recurrence | None] = {}
        self._epoch = 0

    def run(self, body: Body, lanes: Lanes) -> None:
        if lanes.is_timed and (recurrence := self._recurrences.get(id(body))):
            if run_recurrence(recurrence, self, lanes):
                return
            self._recurrences[id(body)] = None
            raise _Retry
        try:
            for position, stmt in enumerate(body):
                now = lanes.step(position, len(body)) if lanes.is_timed and len(body) > 1 else lanes
                self._stmt(stmt, now, lanes)
        except OutOfOrder:
            if id(body) not in self._recurrences:
                self._recurrences[id(body)] = as_recurrence(body)
                if self._recurrences[id(body)]:
                    raise _Retry from None
            raise

    def _stmt(self, stmt: Stmt, lanes: Lanes, scope: Lanes) -> None:
        match stmt:
            case Store():
                self._store(stmt, lanes)
            case Let():
                scope.bind(stmt.var, self.value(stmt.value, lanes))
            case Block():
                self._block(stmt, lanes)
            case Loop():
                self._loop(stmt, lanes)
            case If():
                condition = self.value(stmt.condition, lanes)
                self._run_where(condition, stmt.then, lanes)
                self._run_where(~condition, stmt.otherwise, lanes)
            case Alloc():
                scope.bind(stmt.buffer, self._allocate(stmt.buffer, lanes))
            case While():
                if lanes.is_timed:
                    raise lanes.out_of_order()
                while self.value(stmt.condition, lanes):
                    self.run(stmt.body, lanes)
            case Assert():
                if not self.value(stmt.condition, lanes).all():
                    raise EvaluationError(f"assertion failed: {stmt.message or stmt.condition}")
            case Effect():
                raise EvaluationError(f"`{stmt.call.op}` is a device helper, which only a kernel can call")
            case _:
                assert_never(stmt)

    def _run_where(self, condition: Value, body: Body, lanes: Lanes) -> None:
        if body and (chosen := lanes.where(condition)):
            self.run(body, chosen)

    def _store(self, store: Store, lanes: Lanes) -> None:
        memory, address = self.locate(store, lanes)
        fold = as_fold(store.target, store.value) if lanes.is_timed else None
        value = self.value(fold[1] if fold else store.value, lanes)
        memory.claim(address, lanes)
        if fold:
            fold[0].at(memory.data, lanes.spread(address), lanes.spread(value))
        else:
            # Of several values for one address NumPy keeps the last, as the program would.
            memory.data[lanes.spread(address) if value.ndim else address] = value

    def _block(self, block: Block, outer: Lanes) -> None:
        try:
            lanes = outer.where(self.value(block.predicate, outer))
            if lanes is None:
                return
            for it in block.iters:
                lanes.bind(it.var, self.value(it.value, lanes))
            if block.init:
                first = np.True_
                for it in block.iters:
                    first = first & (lanes[it.var] == 0) if it.kind == "reduce" else first
                self._run_where(first, block.init, lanes.step(0, 2))
                lanes = lanes.step(1, 2)
            self.run(block.body, lanes)
        except EvaluationError as error:
            if isinstance(error, _ErrorInBlock) or not block.name:
                raise
            raise _ErrorInBlock(f"in block `{block.name}`: {error}") from None

    def _allocate(self, buffer: Buffer, lanes: Lanes) -> Value:
        """Gives each lane a copy of `buffer`, and returns where each begins."""
        extents = [self.value(extent, lanes) for extent in buffer.shape]
        shape = tuple(int(extent.max()) for extent in extents)
        if any(extent.min() != extent.max() for extent in extents):
            raise lanes.out_of_order()
        data = poisoned(buffer, (lanes.count, *shape) if lanes.is_timed else shape).reshape(-1)
        memory = self.memories[buffer] = Memory(buffer.name, data, shape, private=lanes.is_timed)
        if not lanes.is_timed:
            return np.int64(0)
        memory.watch(0)
        return np.arange(lanes.count) * math.prod(shape)

    def _loop(self, loop: Loop, lanes: Lanes) -> None:
        extent = self.value(loop.extent, lanes)
        length = int(extent.max())
        width = 1
        if length > 1 and not self._all_in_order and id(loop) not in self._in_order:
            width = max(1, MAX_LANES // (lanes.count * self._volume(loop.body, lanes)))
        start = 0
        while start < length:
            stop = min(start + (1 if id(loop) in self._in_order else width), length)
            if stop - start == 1:
                inner = lanes.step(start, length, loop)
                inner.bind(loop.var, np.int64(start))
                self._run_where(start < extent, loop.body, inner)
            elif lanes.is_timed:
                inner = lanes.iterations(loop, start, stop, length)
                live = inner[loop.var] < np.repeat(extent, stop - start) if extent.ndim else np.True_
                self._run_where(live, loop.body, inner)
            elif (next_width := self._attempt(loop, start, stop, lanes)) is not None:
                width = next_width
                continue
            start = stop

    def _attempt(self, loop: Loop, start: int, stop: int, lanes: Lanes) -> int | None:
        """Runs some iterations together. If they have to be undone, returns how many to try next."""
        self._epoch = self._epoch % EPOCHS + 1
        watched = [self.memories[buffer] for buffer in buffers_written(loop) if buffer in self.memories]
        for memory in watched:
            memory.watch(self._epoch << TIME_BITS)
        width: int | None = stop - start
        try:
            self.run(loop.body, lanes.start_clock(self._epoch).iterations(loop, start, stop, stop))
            width = None
        except OutOfOrder as conflict:
            self._in_order.add(id(loop if id(conflict.loop) in self._in_order else conflict.loop))
        except EvaluationError:
            # It may come from a value read too early. Closing in on it shows whether it is real.
            width = (stop - start) // 2
        except _Retry:
            pass
        for memory in watched:
            memory.finish(undo=width is not None)
        return width

    def _volume(self, body: Body, lanes: Lanes) -> int:
        """About how many lanes one instance of `body` can fill, so that inner loops need not be cut up."""
        volume = 1
        for stmt in body:
            inner = max((self._volume(nested, lanes) for nested in bodies(stmt)), default=1)
            if isinstance(stmt, Loop) and id(stmt) not in self._in_order:
                inner *= self._guess(stmt.extent, lanes)
            elif isinstance(stmt, Alloc):
                inner = math.prod(self._guess(extent, lanes) for extent in stmt.buffer.shape)
            volume = max(volume, inner)
        return volume

    def _guess(self, extent: Expr, lanes: Lanes) -> int:
        try:
            return 1 if loads(extent) else max(1, int(self.value(extent, lanes).max()))
        except EvaluationError:  # It depends on a loop further in.
            return 1
