"""Barrier insertion: `__syncthreads` wherever two threads may touch one element and one of them writes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import Inverse
from looprules.analysis.patterns.intrinsics.match_pipeline import is_bulk_copy
from looprules.cuda_emit.kernel_ir import KernelIR, effect, facts_in
from looprules.cuda_emit.threads.accesses import LoweredAccess, buffers_changed, own_touches
from looprules.target import WARP
from looprules.tir.build import eq
from looprules.tir.nodes import BLOCK_AXES, Body, Effect, Loop, Stmt, ThreadAxis, Var, While
from looprules.tir.visit import bodies, map_bodies, statements

BLOCK_SYNC = effect("__syncthreads")
WARP_SYNC = effect("__syncwarp")
CLUSTER_SYNC = effect("lr_cluster_sync")
PUSH_ASYNC = "lr_push_async"
BARRIERS = (WARP_SYNC, BLOCK_SYNC, CLUSTER_SYNC)


def insert_barriers(kernel: KernelIR) -> KernelIR:
    body = kernel.body
    if kernel.threads("clusterRank") > 1:
        body = _Placer(kernel, CLUSTER_SYNC, ("clusterRank",)).place(body, (), kernel.facts).body
    # Threads that differ only along the axes that make up a warp's lanes need no more than a warp's barrier.
    lanes = next((n for n in (1, 2) if math.prod(map(kernel.threads, BLOCK_AXES[:n])) == WARP), 0)
    body = _Placer(kernel, BLOCK_SYNC, BLOCK_AXES[lanes:]).place(body, (), kernel.facts).body
    if lanes:
        body = _Placer(kernel, WARP_SYNC, BLOCK_AXES[:lanes]).place(body, (), kernel.facts).body

    return replace(kernel, body=body)


@dataclass
class _Stretch:
    """Some code, the accesses before its first barrier and those after its last."""

    body: Body = ()
    head: list[LoweredAccess] = field(default_factory=list)
    tail: list[LoweredAccess] = field(default_factory=list)
    has_barrier: bool = False


class _Placer:
    """Places `barrier` to order the threads that differ along `axes`."""

    def __init__(self, kernel: KernelIR, barrier: Effect, axes: tuple[ThreadAxis, ...]) -> None:
        self.kernel, self.barrier = kernel, barrier
        self.threads = [kernel.axes[axis].var for axis in axes if kernel.threads(axis) > 1]
        self.scopes = ("global",) if barrier == CLUSTER_SYNC else ("global", "shared")
        # What TMA or `st.async` fills has barriers of its own.
        self.counted = buffers_changed(tuple(filter(_is_counted, statements(kernel.body))))
        self.as_strong = BARRIERS[BARRIERS.index(barrier) :]
        self.inverses: dict[LoweredAccess, Inverse] = {}

    def place(self, body: Body, path: tuple[Stmt, ...], facts: Facts) -> _Stretch:
        result = _Stretch()
        for stmt in body:
            inner = self._in(stmt, path, facts)
            if self._clash(result.tail, inner.head, path):
                result = _Stretch((*result.body, self.barrier), result.head, [], True)
            result.body += inner.body
            result.head = result.head if result.has_barrier else result.head + inner.head
            result.tail = inner.tail if inner.has_barrier else result.tail + inner.tail
            result.has_barrier |= inner.has_barrier
        return result

    def _in(self, stmt: Stmt, path: tuple[Stmt, ...], facts: Facts) -> _Stretch:
        if isinstance(stmt, Effect) and stmt in self.as_strong:
            return _Stretch((stmt,), has_barrier=True)
        own = [touch for touch in own_touches(stmt, path, facts) if touch.element.buffer.scope in self.scopes]
        own = [touch for touch in own if touch.element.buffer not in self.counted]
        inside = zip(bodies(stmt), facts_in(stmt, facts), strict=True)
        parts = [self.place(body, (*path, stmt), known) for body, known in inside]
        repeats = isinstance(stmt, While) or (isinstance(stmt, Loop) and not stmt.thread)
        if repeats and self._clash(parts[0].tail, parts[0].head, path, stmt):
            parts = [_Stretch((*parts[0].body, self.barrier), parts[0].head, [], True)]
        if self._clash(own, [touch for part in parts for touch in part.head], path):
            parts = [replace(part, body=(self.barrier, *part.body), head=[]) for part in parts]
        runs = isinstance(stmt, Loop) and parts[0].has_barrier and facts.prove(stmt.extent > 0)
        new_bodies = iter(part.body for part in parts)
        head = own + [touch for part in parts for touch in part.head]
        tail = own + [touch for part in parts for touch in part.tail]
        return _Stretch((map_bodies(stmt, lambda _: next(new_bodies)),), head, tail, runs)

    def _clash(
        self,
        earlier: list[LoweredAccess],
        later: list[LoweredAccess],
        path: tuple[Stmt, ...],
        loop: Stmt | None = None,
    ) -> bool:
        """Whether different threads may meet at an element; with `loop`, in different iterations of it."""
        # The iterations of a bound loop are independent, but a shared tile may be filled by all of them.
        bound = {stmt.var for stmt in path if isinstance(stmt, Loop) and stmt.thread}
        for a in earlier:
            for b in later:
                if a.element.buffer is not b.element.buffer or not (a.writes or b.writes):
                    continue
                if a.is_atomic and a.stmt is b.stmt:
                    continue
                write, other = (a, b) if a.writes else (b, a)
                rebound = {inner.var for touch in (a, b) for inner in touch.loops if _is_inside(inner, path)}
                threads = [var for var in self.threads if var not in bound or var in rebound]
                if all(self._same(var, write, other) for var in threads):
                    continue
                if not (isinstance(loop, Loop) and other.stays_in_own(loop.var, self._inverse(write))):
                    return True
        return False

    def _same(self, thread: Var, write: LoweredAccess, other: LoweredAccess) -> bool:
        if write.facts.prove(eq(thread, 0)) and other.facts.prove(eq(thread, 0)):
            return True
        return other.stays_in_own(thread, self._inverse(write))

    def _inverse(self, touch: LoweredAccess) -> Inverse:
        if touch not in self.inverses:
            loops = [Loop(axis.var, axis.extent, ()) for axis in self.kernel.axes.values()]
            loops += [loop for loop in touch.loops if not loop.thread]
            self.inverses[touch] = touch.inverse(loops, self.kernel.facts)
        return self.inverses[touch]


def _is_inside(loop: Loop, path: tuple[Stmt, ...]) -> bool:
    return not any(loop is outer for outer in path)


def _is_counted(stmt: Stmt) -> bool:
    return is_bulk_copy(stmt) or (isinstance(stmt, Effect) and stmt.call.op == PUSH_ASYNC)
