"""Rings of tiles that TMA fills, and the count of iterations that picks their slots.

Each slot has two barriers in shared memory: the copies complete `full`, and the warps that have used the slot
arrive at `empty`. Tiles that different statements use have rings of their own, so each is freed at the earliest.

A tile that is the same for all blocks of a cluster is multicast: they take turns to load it for all, and so
their warps arrive at the `empty` barriers of all.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.intrinsics.match_pipeline import guarded_steps
from looprules.cuda_emit.kernel_ir import KernelIR, effect, read_from, write_to
from looprules.cuda_emit.tensor_core.instructions import COPY_BOX
from looprules.cuda_emit.tensor_core.multibuffer import replicas, shared_written
from looprules.cuda_emit.tensor_core.pipeline import NOT_UNROLLED, calls
from looprules.cuda_emit.threads.accesses import touches
from looprules.tir.annotations import STAGES
from looprules.tir.attrs import Attrs
from looprules.tir.build import all_of, as_int, binary, cast, const, eq, index, product, select
from looprules.tir.dtypes import DType
from looprules.tir.nodes import TRUE, Alloc, Body, Buffer, Effect, Expr, If, Let, Load, Loop, Stmt, Store, Var
from looprules.tir.visit import loads, rewrite_stmts, statements, variables

# Iterations of a loop that skips some, at most, that are written out.
MAX_UNROLLED = 72


@dataclass(frozen=True)
class Cluster:
    """`blocks` that walk the same loops. Only the variables in `own` differ among them."""

    rank: Var
    blocks: int
    own: frozenset[Var]

    def shares(self, copy: Stmt) -> bool:
        is_tiled = all(s.call.op == COPY_BOX for s in statements((copy,)) if isinstance(s, Effect))
        return is_tiled and self.own.isdisjoint(variables(copy))


@dataclass(frozen=True)
class Ring:
    """`copies` fill `tiles`, which the statements from `first` to `last` of their loop's work then read.

    It has a `cluster` if that shares some of them.
    """

    tiles: dict[Buffer, Buffer]
    copies: Body
    first: int
    last: int
    full: Buffer
    empty: Buffer
    cluster: Cluster | None

    def fill(self, stream: Stream) -> Body:
        full = write_to(Load(self.full, (stream.slot,)))

        def start(copy: Stmt) -> Body:
            cluster = self.cluster if self.cluster and self.cluster.shares(copy) else None

            def at_barrier(stmt: Stmt) -> Body:
                if not isinstance(stmt, Effect):
                    return (stmt,)
                return (
                    effect(stmt.call.op + (f"<{cluster.blocks}>" if cluster else ""), full, *stmt.call.args),
                )

            body = rewrite_stmts((copy,), at_barrier)
            return (If(eq(stream.count % cluster.blocks, cluster.rank), body),) if cluster else body

        size = sum((as_int(product(tile.shape)) or 0) * tile.dtype.bytes for tile in self.tiles)
        return (
            wait(self.empty, stream.slot, binary("^", stream.phase, 1)),
            effect("lr_mbarrier_expect", full, size),
            *(stmt for copy in self.copies for stmt in start(copy)),
        )

    def drain(self, stream: Stream) -> Stmt:
        """Waits for the last arrivals from the cluster, which must not find this block gone."""
        turn = Var("last")
        count = stream.total + turn
        waiting = wait(self.empty, count % stream.slots, (count // stream.slots + 1) % 2)
        return Loop(turn, index(stream.slots), (waiting,), "unroll")

    def acquire(self, stream: Stream) -> Stmt:
        return wait(self.full, stream.slot, stream.phase)

    def release(self, slot: Expr, lane: Var, *conditions: Expr) -> Stmt:
        if self.cluster is None:
            return arrive(self.empty, slot, lane, *conditions)
        arrival = effect("lr_mbarrier_arrive_at", write_to(Load(self.empty, (slot,))), lane)
        return If(all_of([*conditions, lane < self.cluster.blocks]), (arrival,))


class Stream:
    """A loop with bulk copies in it: its rings, the `work` that is left without their copies, and inner streams.

    `count` numbers its iterations on through all those of the loops around it. Where its extent varies with
    them, or it skips the iterations in which a `guard` fails, each thread keeps that number in `counter`. The count
    picks the `slot` and the barriers' `phase`. An inner loop steps those on by itself: a lone warp takes ten cycles
    for an instruction, so dividing would hold up TMA.
    """

    def __init__(self, loop: Loop, cluster: Cluster | None, outer: Stream | None = None) -> None:
        self.guard, body = guarded_steps(loop) if outer else (TRUE, loop.body)
        loop = replace(loop, body=body)
        self.loop, self.outer, self.count = loop, outer, Var("count")
        slots = loop.annotations.get(STAGES)
        self.slots = slots if isinstance(slots, int) else 1
        self.slot: Expr = self.count % self.slots
        self.phase: Expr = self.count // self.slots % 2
        self.next: dict[Var, Load] = {}
        if outer and self.slots > 1:
            self.slot, self.phase = Var("slot", DType.INT32), Var("phase", DType.INT32)
            for var in (self.slot, self.phase):
                self.next[var] = Load(Buffer(f"next_{var.name}", (), DType.INT32, "local"), ())
        self.varying: set[Var] = {loop.var, *(stmt.var for stmt in loop.body if isinstance(stmt, Let))}
        self.varying |= outer.varying if outer else set()
        self.varies = bool(outer and (loads(loop.extent) or outer.varying & set(variables(loop.extent))))
        self.counter = Buffer("counted", (), DType.INT32, "local") if self.varies or self.skips else None
        self.work = tuple(stmt for stmt in loop.body if not is_copy(stmt))
        self.inner = {
            n: Stream(stmt, cluster, self)
            for n, stmt in enumerate(self.work)
            if isinstance(stmt, Loop) and calls(stmt, COPY_BOX)
        }
        self.rings = self._rings(cluster)

    def _rings(self, cluster: Cluster | None) -> list[Ring]:
        touched = [{touch.element.buffer for touch in touches((stmt,), Facts())} for stmt in self.work]
        groups: dict[tuple[int, int], Body] = {}
        decoding = _decoding(self.work)
        for copy in filter(is_copy, self.loop.body):
            users = [n for n, buffers in enumerate(touched) if buffers & set(shared_written((copy,)))] or [0]
            span = (
                decoding
                if decoding and decoding[0] <= users[0] <= users[-1] <= decoding[1]
                else (users[0], users[-1])
            )
            groups[span] = (*groups.get(span, ()), copy)
        rings = []
        for span, copies in groups.items():
            tiles = replicas(shared_written(copies), self.slots)
            prefix = next(iter(tiles)).name.removesuffix("shared") if len(groups) > 1 or self.inner else ""
            full, empty = (barriers(prefix + name, self.slots) for name in ("full", "empty"))
            sharing = cluster if cluster and any(map(cluster.shares, copies)) else None
            rings.append(Ring(tiles, copies, *span, full, empty, sharing))
        return rings

    @property
    def skips(self) -> bool:
        return self.guard != TRUE

    def skipping(self, body: Body) -> Loop:
        """The loop around `body` and the guard. Written out, most of each test is a constant."""
        loop = replace(self.loop, body=(If(self.guard, body),), annotations=NOT_UNROLLED)
        is_short = (as_int(loop.extent) or MAX_UNROLLED + 1) <= MAX_UNROLLED
        return replace(loop, kind="unroll", annotations=Attrs()) if is_short else loop

    def taken(self) -> tuple[Body, Expr]:
        """Code that counts the iterations which a visit does not skip, and their number."""
        if not self.skips:
            return (), self.loop.extent
        total, steps = Load(Buffer("taken", (), DType.INT32, "local"), ()), Var("steps")
        counting = self.skipping((Store(total.buffer, (), total + 1),))
        return (Alloc(total.buffer), Store(total.buffer, (), index(0)), counting, Let(steps, total)), steps

    @property
    def all(self) -> list[Stream]:
        return [self, *(stream for inner in self.inner.values() for stream in inner.all)]

    @property
    def visits(self) -> Expr:
        """How often the loop has run before."""
        return self.outer.count if self.outer else index(0)

    @property
    def total(self) -> Expr:
        """The count after all visits."""
        if self.counter:
            return Load(self.counter, ())
        return self.outer.total * self.loop.extent if self.outer else self.loop.extent

    def so_far(self, iterations: Expr) -> Expr:
        """The count after `iterations` of the present visit, which must be all those that it has begun."""
        if self.counter:
            return Load(self.counter, ())
        return cast(self.count.dtype, self.visits * self.loop.extent + iterations)

    def reset(self) -> Body:
        return (Alloc(self.counter), Store(self.counter, (), index(0))) if self.counter else ()

    def enter(self) -> Body:
        """What goes before the loop."""
        first = self.so_far(index(0))
        starts = zip(self.next.values(), (first % self.slots, first // self.slots % 2), strict=False)
        return tuple(
            s for at, value in starts for s in (Alloc(at.buffer), Store(at.buffer, (), cast(at.dtype, value)))
        )

    def advance(self, work: Body) -> Body:
        """What each iteration starts with, before `work`."""
        body: Body = tuple(Let(var, value) for var, value in self.next.items())
        if self.counter or self.count in variables(work):
            body = (Let(self.count, self.so_far(self.loop.var)), *body)
        if self.next:
            wraps = eq(self.slot, self.slots - 1)
            values = (
                select(wraps, const(0, DType.INT32), self.slot + 1),
                select(wraps, binary("^", self.phase, 1), self.phase),
            )
            body += tuple(
                Store(at.buffer, (), value) for at, value in zip(self.next.values(), values, strict=True)
            )
        return (*body, Store(self.counter, (), self.count + 1)) if self.counter else body

    def before(self, slot: Expr) -> Expr:
        return select(eq(slot, 0), const(self.slots - 1, slot.dtype), slot - 1)

    @property
    def last_slot(self) -> Expr:
        """That of the last iteration, after the loop."""
        if self.next:
            return self.before(next(iter(self.next.values())))
        return (self.so_far(self.loop.extent) - 1) % self.slots


def cluster_of(kernel: KernelIR) -> Cluster | None:
    """The blocks of a cluster, if they run all their loops equally often."""
    if kernel.threads("clusterRank") == 1:
        return None
    rank = kernel.axes["clusterRank"].var
    own = {rank}
    for stmt in statements(kernel.body):
        if isinstance(stmt, Let) and own & set(variables(stmt.value)):
            own.add(stmt.var)
        if isinstance(stmt, Loop) and own & {*variables(stmt.extent), *variables(_guard_of(stmt))}:
            return None
    return Cluster(rank, kernel.threads("clusterRank"), frozenset(own))


def _guard_of(loop: Loop) -> Expr:
    return guarded_steps(loop)[0] if STAGES in loop.annotations else TRUE


def _decoding(work: Body) -> tuple[int, int] | None:
    """From the first statement that reads a tile to the only product, if all between make its operand in registers.

    Their tiles share a ring. Once that product is over, their loads are too, which saves a barrier and a fence.
    """
    products = [n for n, stmt in enumerate(work) if calls(stmt, "lr_wgmma_registers")]
    if len(products) != 1 or calls(work, "lr_wgmma<"):
        return None
    (last,) = products
    needed, first = {touch.element.buffer for touch in touches((work[last],), Facts())}, last
    for n in reversed(range(last)):
        found = list(touches((work[n],), Facts()))
        if any(touch.writes and touch.element.buffer in needed for touch in found):
            needed |= {touch.element.buffer for touch in found}
            first = n if any(touch.element.buffer.scope == "shared" for touch in found) else first
        elif any(touch.element.buffer.scope == "shared" for touch in found):
            return None
    return first, last


def is_copy(stmt: Stmt) -> bool:
    """Whether `stmt` is the bulk copies of one tile, and not a loop that has some among its work."""
    return calls(stmt, COPY_BOX) and not (isinstance(stmt, Loop) and stmt.kind == "serial")


def barriers(name: str, count: int) -> Buffer:
    return Buffer(name, (index(count),), DType.UINT64, "shared")


def wait(barrier: Buffer, which: Expr, phase: Expr) -> Stmt:
    """Waits for the end of a phase, which is 0 or 1."""
    return effect("lr_mbarrier_wait", read_from(Load(barrier, (which,))), phase)


def arrive(barrier: Buffer, which: Expr, lane: Var, *conditions: Expr) -> Stmt:
    """One lane arrives for its warp."""
    arrival = effect("lr_mbarrier_arrive", write_to(Load(barrier, (which,))))
    return If(all_of([*conditions, eq(lane, 0)]), (arrival,))
