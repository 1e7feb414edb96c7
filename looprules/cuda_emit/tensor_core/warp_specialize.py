"""Warp specialisation: a producer warp issues the TMA loads, and consumer warps compute.

Both walk the same loops, and meet at the barriers of `rings`. Teams of consumers may take the rounds of a
persistent loop in turn, or the warpgroups of one team may take turns at the tensor cores (ping-pong).
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.intrinsics.match_intrinsic import WARPGROUP
from looprules.cuda_emit.kernel_ir import Axis, KernelIR, effect, write_to
from looprules.cuda_emit.scalar.hoist_quotients import with_quotients_first
from looprules.cuda_emit.tensor_core.instructions import (
    AWAIT_PRODUCTS,
    BEGIN_PRODUCTS,
    COMMIT_PRODUCTS,
    COPY_BOX,
)
from looprules.cuda_emit.tensor_core.multibuffer import in_replica, replicas, shared_written
from looprules.cuda_emit.tensor_core.pipeline import NOT_UNROLLED, calls, split_off_wait
from looprules.cuda_emit.tensor_core.rings import Stream, arrive, barriers, cluster_of, is_copy, wait
from looprules.cuda_emit.threads.accesses import touches
from looprules.cuda_emit.threads.barriers import BLOCK_SYNC, CLUSTER_SYNC, WARP_SYNC
from looprules.errors import EmitError
from looprules.target import MAX_THREADS, QUARTER_REGISTERS, QUARTERS, WARP
from looprules.tir.annotations import PERSISTENT, TEAMS, TURNS
from looprules.tir.attrs import Attrs
from looprules.tir.build import all_of, as_int, binary, cast, eq, index, product
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    Alloc,
    Body,
    Buffer,
    Call,
    Const,
    Effect,
    If,
    Let,
    Load,
    Loop,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import bodies, loads, rewrite_stmts, statements, variables

ALL_LANES = Const(2**WARP - 1, DType.UINT32)
# True in one lane. Unlike `lane == 0`, it lets the compiler keep that lane's values in uniform registers.
ELECTED = Call("lr_elect", (), DType.BOOL)
MAX_REGISTERS, COPIER_REGISTERS = 240, 24
# Besides its accumulators, a thread needs about this many registers for an epilogue not to spill.
WORKING_REGISTERS = 64
# One block would need minutes for this many steps, so their count is kept in 32 bits.
MAX_STEPS = 2**31 - 64


def specialize_warps(kernel: KernelIR) -> KernelIR:
    roles = _Roles(kernel)
    if why := roles.obstacle():
        raise EmitError(f"the bulk copies of `{kernel.name}` cannot have their own warp: {why}")
    return roles.kernel()


class _Roles:
    def __init__(self, kernel: KernelIR) -> None:
        self.old, self.declarations = kernel, tuple(s for s in kernel.body if isinstance(s, Alloc))
        code = tuple(stmt for stmt in kernel.body if not isinstance(stmt, Alloc))
        persistent = isinstance(code[0], Loop) and PERSISTENT in code[0].annotations
        rounds = code[0] if persistent and isinstance(code[0], Loop) else Loop(Var("round"), index(1), code)
        self.rounds = Stream(rounds, cluster_of(kernel))
        self.streams = self.rounds.all
        self.rings = [ring for stream in self.streams for ring in stream.rings]
        self.tiles = {tile: slots for ring in self.rings for tile, slots in ring.tiles.items()}
        teams = rounds.annotations.get(TEAMS, 1)
        self.teams, self.warps = teams if isinstance(teams, int) else 0, kernel.threads("threadIdx.y")
        self.lane = kernel.axes["threadIdx.x"].var if "threadIdx.x" in kernel.axes else Var("lane")
        self.warp = Var("block_warp")
        self.team = self.warp // self.warps if self.teams > 1 else index(0)
        self.alternating = [stream for stream in self.streams if TURNS in stream.loop.annotations]
        # The warps that take a turn together.
        self.side = WARPGROUP if self.alternating else max(1, self.warps)
        self.turn = barriers("turn", self.teams * self.warps // self.side)
        self.phase = Buffer("turn_phase", (), DType.INT32, "local")

    def obstacle(self) -> str | None:
        kernel, nested = self.old, self.streams[1:]
        if kernel.threads("threadIdx.x") != WARP or kernel.threads("threadIdx.z") > 1:
            return f"the first thread axes must be the {WARP} lanes of a warp, and the next the warps"
        if not 0 < self.teams * self.warps <= MAX_THREADS // WARP - QUARTERS:
            return f"{self.teams} teams of {self.warps} warps do not fit a block"
        if self.teams > 1 and (len(nested) != 1 or nested[0].varies or self.alternating):
            return "teams need one pipelined loop without turns, whose extent depends on sizes alone"
        if CLUSTER_SYNC in statements(kernel.body):
            return "the blocks of a cluster may share nothing but tiles"
        products = [stream.work.count(BEGIN_PRODUCTS) for stream in self.alternating]
        if any(
            stream.skips and (stream.inner or stream.loop.var in variables(stream.work)) for stream in nested
        ):
            return "a loop that skips iterations must do the same to the tiles of each"
        if products and (products != [2] or self.warps % WARPGROUP or self.warps == WARPGROUP):
            return "turns need several warpgroups, and one loop with two wgmma products"
        copies = [stmt for ring in self.rings for stmt in statements(ring.copies) if not bodies(stmt)]
        if len(copies) != sum(isinstance(s, Effect) and calls(s, COPY_BOX) for s in statements(kernel.body)):
            return "nothing but serial loops may lie around them"
        if not all(map(self._owns_its_tiles, self.streams)):
            return "each of their tiles must be filled by one copy, and read after it in the same loop"
        written = {touch.element.buffer for touch in touches(kernel.body, Facts()) if touch.writes}
        copier = self._copier(self.rounds)
        inputs = {t.element.buffer for t in touches(copier, Facts()) if t.element.buffer not in self.tiles}
        named = {stmt.var for stmt in statements(kernel.body) if isinstance(stmt, Let) and loads(stmt.value)}
        inputs |= {arg.buffer for var, arg in kernel.tensor_maps.items() if var in variables(copier)}
        if inputs & written or named & set(variables(copier)):
            return "what they copy, and how often, must not depend on what the launch computes"
        return None

    def _owns_its_tiles(self, stream: Stream) -> bool:
        def uses(body: Body, tile: Buffer) -> list[bool]:
            return [touch.writes for touch in touches(body, Facts()) if touch.element.buffer is tile]

        body = stream.loop.body
        return all(
            uses(self.old.body, tile) == uses((copy,), tile) + [False] * len(uses(body[n + 1 :], tile))
            for n, copy in enumerate(body)
            if is_copy(copy)
            for tile in shared_written((copy,))
        )

    def kernel(self) -> KernelIR:
        kernel, workers = self.old, self.teams * self.warps
        copiers, fewer, more = self._share_registers(workers)
        slot, row = Var("slot"), Var("thread_row")
        arrivals = {ring.full: 1 for ring in self.rings}
        arrivals |= {
            ring.empty: self.warps * (ring.cluster.blocks if ring.cluster else 1) for ring in self.rings
        }
        arrivals |= {self.turn: self.side} if self.side < workers else {}
        setup = tuple(
            Loop(
                slot,
                barrier.shape[0],
                (effect("lr_mbarrier_init", write_to(Load(barrier, (slot,))), count),),
                "unroll",
            )
            for barrier, count in arrivals.items()
        )
        is_copier = all_of([eq(self.warp, workers), eq(self.lane, 0)])
        warm_up = (effect("lr_prefetch_map", tensor_map) for tensor_map in kernel.tensor_maps)
        own_warp = kernel.axes.get("threadIdx.y")
        named: Body = (
            (Let(own_warp.var, cast(own_warp.var.dtype, self.warp % self.warps)),) if own_warp else ()
        )
        if self.turn in arrivals:  # The first side has its first turn without waiting.
            named += (Alloc(self.phase), Store(self.phase, (), cast(DType.INT32, self.warp < self.side)))
        team_sync = effect("lr_sync_team", self.team + 1, self.warps * WARP)
        worker = rewrite_stmts(self._worker(self.rounds), lambda s: (team_sync if s == BLOCK_SYNC else s,))
        drains = tuple(ring.drain(each) for each in self.streams for ring in each.rings if ring.cluster)
        # No block may reach into another before that has set up its barriers.
        meet = map(effect, ("lr_fence_barriers", "lr_cluster_arrive", "lr_cluster_wait") if drains else ())
        body: Body = (
            *self.declarations,
            *map(Alloc, arrivals),
            *(stmt for stream in self.streams for stmt in stream.reset()),
            # After a shuffle the compiler knows that all lanes agree, and keeps descriptors in uniform registers.
            Let(self.warp, Call("__shfl_sync", (ALL_LANES, row, index(0)), row.dtype)),
            If(is_copier, (*warm_up, *setup, effect("lr_fence_async_proxy"))),
            BLOCK_SYNC,
            *meet,
            If(
                self.warp >= workers,
                (*fewer, If(eq(self.warp, workers), (If(ELECTED, (*self._copier(self.rounds), *drains)),))),
                (*more, *named, *worker),
            ),
        )
        body = in_replica(body, self.tiles, index(0))
        if self.teams > 1:
            private = [b for b in shared_written(body) if b not in (*self.tiles.values(), *arrivals)]
            body = in_replica(body, replicas(private, self.teams), self.team)
        axes = {**kernel.axes, "threadIdx.y": Axis(row, index(workers + copiers))}
        facts = kernel.facts.with_loops(dict.fromkeys((self.warp, row), index(workers + copiers)))
        facts = facts.with_loops({stream.count: index(MAX_STEPS) for stream in self.streams})
        facts = facts.with_loops({var: index(stream.slots) for stream in self.streams for var in stream.next})
        return replace(kernel, body=body, axes=axes, facts=facts, min_blocks=kernel.min_blocks or 1)

    def _share_registers(self, workers: int) -> tuple[int, Body, Body]:
        """How many warps copy, and what each role does first. Only whole groups of four can trade registers."""
        blocks = self.old.min_blocks or 1
        arrays = (alloc.buffer for alloc in self.declarations if alloc.buffer.scope == "local")
        needed = WORKING_REGISTERS + sum(as_int(product(array.shape)) or 0 for array in arrays)
        alone = QUARTER_REGISTERS // -(-(workers + 1) * blocks // QUARTERS) // 8 * 8
        if alone >= needed or workers % QUARTERS or not calls(self.old.body, "lr_wgmma"):
            return 1, (), ()
        groups = workers // QUARTERS
        each = QUARTER_REGISTERS // ((groups + 1) * blocks) // 8 * 8
        more = min(MAX_REGISTERS, (each * (groups + 1) - COPIER_REGISTERS) // groups // 8 * 8)
        if more <= max(alone, each):
            return 1, (), ()
        return (
            QUARTERS,
            (effect(f"lr_set_registers<{COPIER_REGISTERS}, false>"),),
            (effect(f"lr_set_registers<{more}, true>"),),
        )

    def _loop(self, stream: Stream, body: Body) -> Loop:
        for ring in stream.rings:
            body = in_replica(body, ring.tiles, stream.slot)
        annotations = NOT_UNROLLED if stream.outer or stream.loop.annotations else Attrs()
        return replace(stream.loop, body=(*stream.advance(body), *body), annotations=annotations)

    def _copier(self, stream: Stream) -> Body:
        fills = (stmt for ring in stream.rings for stmt in ring.fill(stream))
        inner = (stmt for each in stream.inner.values() for stmt in self._copier(each))
        loop = self._loop(stream, (*_names(stream), *fills, *inner))
        loop = stream.skipping(loop.body) if stream.skips else loop
        return (*stream.enter(), *(with_quotients_first(loop) if stream.outer else (loop,)))

    def _worker(self, stream: Stream) -> Body:
        # Only the copier needs to know which steps are skipped.
        counting, steps = stream.taken()
        loop, count = replace(stream.loop, extent=steps), stream.count
        work, finishing = _leaving_products_in_flight(stream)
        # What goes before each statement of the work, and at its end.
        added: dict[int, Body] = defaultdict(tuple)
        head, tail = tuple[Stmt, ...](), tuple[Stmt, ...]()
        for ring in stream.rings:
            added[ring.first - (work[ring.first - 1 : ring.first] == (BEGIN_PRODUCTS,))] += (
                ring.acquire(stream),
            )
        if finishing:
            # Its slots are released a step late, when the products that follow it are waited for or started.
            awaited = work.index(AWAIT_PRODUCTS) + 1 if AWAIT_PRODUCTS in work else len(work)
            added[awaited] += finishing[1:] if AWAIT_PRODUCTS in work else (effect("lr_wgmma_wait<1>"),)
        for ring in stream.rings:
            if finishing and ring.last + 2 == len(work):
                added[awaited] += (ring.release(stream.before(stream.slot), self.lane, loop.var > 0),)
                tail += (ring.release(stream.last_slot, self.lane, loop.extent > 0),)
            else:
                end = ring.last + 1 + 2 * (work[ring.last + 1 : ring.last + 2] == (COMMIT_PRODUCTS,))
                # A plain load may still be under way. Tensor cores have waited for theirs.
                is_plain = not any(calls(work[ring.last], helper) for helper in ("lr_wgmma", "lr_mma"))
                fence = (effect("lr_fence_async_proxy"),) * is_plain
                added[end] = (*fence, WARP_SYNC, ring.release(stream.slot, self.lane), *added[end])
        passing: Body = ()
        if stream in self.alternating:
            # A turn spans the last product of a step and the first of the next. Others do their arithmetic then.
            head, passing = self._take_turn(), (self._pass_turn(),)
            added[work.index(COMMIT_PRODUCTS) + 1] += passing
            added[len(work) - 1 - work[::-1].index(BEGIN_PRODUCTS)] += self._take_turn()
        elif self.teams > 1 and stream.outer:
            head, passing = self._take_turn(), (self._pass_turn(),)
        body: Body = ()
        for n, stmt in enumerate(work):
            body += added[n] + (self._worker(stream.inner[n]) if n in stream.inner else (stmt,))
        body += added[len(work)]
        if not stream.outer:
            body = (If(eq(count % self.teams, self.team), body, self._sitting_out(stream)),)
        running = replace(self._loop(stream, body), extent=steps)
        return (*counting, *stream.enter(), *head, running, *passing, *finishing, *tail)

    def _sitting_out(self, rounds: Stream) -> Body:
        """While another team has the round, a team counts the steps that it does not skip."""
        body: Body = ()
        for stream in rounds.inner.values() if self.teams > 1 else ():
            if stream.counter:
                counting, steps = stream.taken()
                body += (*counting, Store(stream.counter, (), Load(stream.counter, ()) + steps))
        return (*_names(rounds), *body) if body else ()

    def _take_turn(self) -> Body:
        phase = Load(self.phase, ())
        return (wait(self.turn, self.warp // self.side, phase), Store(self.phase, (), binary("^", phase, 1)))

    def _pass_turn(self) -> Stmt:
        return arrive(self.turn, (self.warp // self.side + 1) % self.turn.shape[0], self.lane)


def _names(stream: Stream) -> Body:
    return tuple(stmt for stmt in stream.work if isinstance(stmt, Let) and not loads(stmt.value))


def _leaving_products_in_flight(stream: Stream) -> tuple[Body, Body]:
    """A loop's work without the wait that it ends with, and that wait, if the next iteration can start before it."""
    work, finishing = split_off_wait(stream.work)
    if not finishing or stream.slots < 2 or stream.inner:
        return stream.work, ()
    sums = {touch.element.buffer for touch in touches(finishing, Facts())}
    if AWAIT_PRODUCTS in work:
        meanwhile = work[: work.index(AWAIT_PRODUCTS)]
    elif calls(work, "lr_wgmma_registers"):  # The next iteration would overwrite the operand that it reads.
        return stream.work, ()
    else:
        meanwhile = tuple(stmt for stmt in work[:-2] if not calls(stmt, "lr_pin"))
    is_free = not any(touch.element.buffer in sums for touch in touches(meanwhile, Facts()))
    return (work, finishing) if is_free else (stream.work, ())
