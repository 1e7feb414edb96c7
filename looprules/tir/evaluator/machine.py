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
from looprules.tir.evaluator.instances import TIME_BITS, Instances, OutOfOrder
from looprules.tir.evaluator.memory import Memory, poisoned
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
from looprules.tir.semantics import Value, as_fold
from looprules.tir.visit import bodies, buffers_written, loads

# Enough instances to hide Python's overhead, and few enough to bound the memory that they take.
MAX_INSTANCES = 1 << 17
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

    def run(self, body: Body, instances: Instances) -> None:
        if instances.is_timed and (recurrence := self._recurrences.get(id(body))):
            if run_recurrence(recurrence, self, instances):
                return
            self._recurrences[id(body)] = None
            raise _Retry
        try:
            for position, stmt in enumerate(body):
                now = (
                    instances.step(position, len(body)) if instances.is_timed and len(body) > 1 else instances
                )
                self._stmt(stmt, now, instances)
        except OutOfOrder:
            if id(body) not in self._recurrences:
                self._recurrences[id(body)] = as_recurrence(body)
                if self._recurrences[id(body)]:
                    raise _Retry from None
            raise

    def _stmt(self, stmt: Stmt, instances: Instances, scope: Instances) -> None:
        match stmt:
            case Store():
                self._store(stmt, instances)
            case Let():
                scope.bind(stmt.var, self.value(stmt.value, instances))
            case Block():
                self._block(stmt, instances)
            case Loop():
                self._loop(stmt, instances)
            case If():
                condition = self.value(stmt.condition, instances)
                self._run_where(condition, stmt.then, instances)
                self._run_where(~condition, stmt.otherwise, instances)
            case Alloc():
                scope.bind(stmt.buffer, self._allocate(stmt.buffer, instances))
            case While():
                if instances.is_timed:
                    raise instances.out_of_order()
                while self.value(stmt.condition, instances):
                    self.run(stmt.body, instances)
            case Assert():
                if not self.value(stmt.condition, instances).all():
                    raise EvaluationError(f"assertion failed: {stmt.message or stmt.condition}")
            case Effect():
                raise EvaluationError(f"`{stmt.call.op}` is a device helper, which only a kernel can call")
            case _:
                assert_never(stmt)

    def _run_where(self, condition: Value, body: Body, instances: Instances) -> None:
        if body and (chosen := instances.where(condition)):
            self.run(body, chosen)

    def _store(self, store: Store, instances: Instances) -> None:
        memory, address = self.locate(store, instances)
        fold = as_fold(store.target, store.value) if instances.is_timed else None
        value = self.value(fold[1] if fold else store.value, instances)
        memory.claim(address, instances)
        if fold:
            fold[0].at(memory.data, instances.spread(address), instances.spread(value))
        else:
            # Of several values for one address NumPy keeps the last, as the program would.
            memory.data[instances.spread(address) if value.ndim else address] = value

    def _block(self, block: Block, outer: Instances) -> None:
        try:
            instances = outer.where(self.value(block.predicate, outer))
            if instances is None:
                return
            for it in block.iters:
                instances.bind(it.var, self.value(it.value, instances))
            if block.init:
                first = np.True_
                for it in block.iters:
                    first = first & (instances[it.var] == 0) if it.kind == "reduce" else first
                self._run_where(first, block.init, instances.step(0, 2))
                instances = instances.step(1, 2)
            self.run(block.body, instances)
        except EvaluationError as error:
            if isinstance(error, _ErrorInBlock) or not block.name:
                raise
            raise _ErrorInBlock(f"in block `{block.name}`: {error}") from None

    def _allocate(self, buffer: Buffer, instances: Instances) -> Value:
        """Gives each instance a copy of `buffer`, and returns where each begins."""
        extents = [self.value(extent, instances) for extent in buffer.shape]
        shape = tuple(int(extent.max()) for extent in extents)
        if any(extent.min() != extent.max() for extent in extents):
            raise instances.out_of_order()
        data = poisoned(buffer, (instances.count, *shape) if instances.is_timed else shape).reshape(-1)
        memory = self.memories[buffer] = Memory(buffer.name, data, shape, private=instances.is_timed)
        if not instances.is_timed:
            return np.int64(0)
        memory.watch(0)
        return np.arange(instances.count) * math.prod(shape)

    def _loop(self, loop: Loop, instances: Instances) -> None:
        extent = self.value(loop.extent, instances)
        length = int(extent.max())
        width = 1
        if length > 1 and not self._all_in_order and id(loop) not in self._in_order:
            width = max(1, MAX_INSTANCES // (instances.count * self._volume(loop.body, instances)))
        start = 0
        while start < length:
            stop = min(start + (1 if id(loop) in self._in_order else width), length)
            if stop - start == 1:
                inner = instances.step(start, length, loop)
                inner.bind(loop.var, np.int64(start))
                self._run_where(start < extent, loop.body, inner)
            elif instances.is_timed:
                inner = instances.iterations(loop, start, stop, length)
                live = inner[loop.var] < np.repeat(extent, stop - start) if extent.ndim else np.True_
                self._run_where(live, loop.body, inner)
            elif (next_width := self._attempt(loop, start, stop, instances)) is not None:
                width = next_width
                continue
            start = stop

    def _attempt(self, loop: Loop, start: int, stop: int, instances: Instances) -> int | None:
        """Runs some iterations together. If they have to be undone, returns how many to try next."""
        self._epoch = self._epoch % EPOCHS + 1
        watched = [self.memories[buffer] for buffer in buffers_written(loop) if buffer in self.memories]
        for memory in watched:
            memory.watch(self._epoch << TIME_BITS)
        width: int | None = stop - start
        try:
            self.run(loop.body, instances.start_clock(self._epoch).iterations(loop, start, stop, stop))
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

    def _volume(self, body: Body, instances: Instances) -> int:
        """About how many instances one instance of `body` can fill, so that inner loops need not be cut up."""
        volume = 1
        for stmt in body:
            inner = max((self._volume(nested, instances) for nested in bodies(stmt)), default=1)
            if isinstance(stmt, Loop) and id(stmt) not in self._in_order:
                inner *= self._guess(stmt.extent, instances)
            elif isinstance(stmt, Alloc):
                inner = math.prod(self._guess(extent, instances) for extent in stmt.buffer.shape)
            volume = max(volume, inner)
        return volume

    def _guess(self, extent: Expr, instances: Instances) -> int:
        try:
            return 1 if loads(extent) else max(1, int(self.value(extent, instances).max()))
        except EvaluationError:  # It depends on a loop further in.
            return 1
