"""Warp specialisation: a producer warp issues the TMA loads, and consumer warps compute.

Each slot of the ring of tiles has two barriers in shared memory: the copies complete `full`, and the warps
that have used the slot arrive at `empty`. Teams of such warps take the rounds of a persistent loop in turn.
"""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.cuda_emit.kernel_ir import Axis, KernelIR, effect, read_from, write_to
from looprules.cuda_emit.tensor_core.instructions import COPY_BOX
from looprules.cuda_emit.tensor_core.multibuffer import in_replica, replicas, shared_written
from looprules.cuda_emit.tensor_core.persistent import closing_barrier
from looprules.cuda_emit.tensor_core.pipeline import NOT_UNROLLED, PipelineBody, calls, is_pipelined
from looprules.cuda_emit.threads.accesses import touches
from looprules.cuda_emit.threads.barriers import BLOCK_SYNC, WARP_SYNC
from looprules.errors import EmitError
from looprules.target import MAX_THREADS, QUARTER_REGISTERS, QUARTERS, WARP
from looprules.tir.annotations import PERSISTENT, TEAMS
from looprules.tir.attrs import Attrs
from looprules.tir.build import all_of, as_int, cast, eq, index, product
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Alloc, Body, Buffer, Call, Const, Effect, Expr, If, Let, Load, Loop, Stmt, Var
from looprules.tir.visit import loads, rewrite_stmts, statements, variables

ALL_LANES = Const(2**WARP - 1, DType.UINT32)
MAX_REGISTERS, COPIER_REGISTERS = 240, 24
# Besides its accumulators, a thread needs about this many registers for an epilogue not to spill.
WORKING_REGISTERS = 64
# One block would need minutes for this many steps, so their count is kept in 32 bits.
MAX_STEPS = 2**31 - 64


def specialize_warps(kernel: KernelIR) -> KernelIR:
    return _Roles(kernel).kernel()


class _Roles:
    def __init__(self, kernel: KernelIR) -> None:
        self.old, self.declarations = kernel, tuple(s for s in kernel.body if isinstance(s, Alloc))
        code = tuple(stmt for stmt in kernel.body if not isinstance(stmt, Alloc))
        persistent = isinstance(code[0], Loop) and PERSISTENT in code[0].annotations
        self.rounds = (
            code[0] if persistent and isinstance(code[0], Loop) else Loop(Var("round"), index(1), code)
        )
        teams = self.rounds.annotations.get(TEAMS, 1)
        self.teams, self.warps = teams if isinstance(teams, int) else 0, kernel.threads("threadIdx.y")
        loops = [stmt for stmt in statements(code) if isinstance(stmt, Loop) and is_pipelined(stmt)]
        self.loop, self.stages = loops[0], PipelineBody(loops[0])
        if why := self._obstacle(len(loops)):
            raise EmitError(
                f"the bulk copies of loop `{self.loop.var.name}` cannot have their own warp: {why}"
            )
        self.lane, self.warp = kernel.axes["threadIdx.x"].var, Var("block_warp")
        self.team = self.warp // self.warps if self.teams > 1 else index(0)
        self.full, self.empty, self.turn = (
            Buffer(name, (index(count),), DType.UINT64, "shared")
            for name, count in (
                ("full", self.stages.count),
                ("empty", self.stages.count),
                ("turn", self.teams),
            )
        )
        self.step = Var("count")
        self.slot, self.lap = self.step % self.stages.count, self.step // self.stages.count

    def _obstacle(self, pipelines: int) -> str | None:
        kernel, filling = self.old, self.stages.filling
        if pipelines > 1 or self.loop not in self.rounds.body:
            return "a launch can have one such loop, directly in the loop over its blocks"
        if not all(calls(stmt, COPY_BOX) for stmt in filling) or len(filling) != len(self.stages.rings):
            return "each of its tiles must be filled by one bulk copy"
        if kernel.threads("threadIdx.x") != WARP or kernel.threads("threadIdx.z") > 1:
            return f"threadIdx.x must be the {WARP} lanes of a warp, and threadIdx.y the warps"
        if not 0 < self.teams * self.warps <= MAX_THREADS // WARP - QUARTERS:
            return f"{self.teams} teams of {self.warps} warps do not fit a block"
        own = {stmt.var for stmt in self.rounds.body if isinstance(stmt, Let)}
        if loads(self.loop.extent) or own & set(variables(self.loop.extent)):
            return "its extent must depend on sizes alone"
        return None

    def kernel(self) -> KernelIR:
        kernel, workers = self.old, self.teams * self.warps
        copiers, fewer, more = self._share_registers(workers)
        first = eq(self.lane, 0)
        slot, row = Var("slot"), Var("thread_row")
        counts = ((self.full, 1), (self.empty, self.warps), (self.turn, self.warps))[
            : 3 if self.teams > 1 else 2
        ]
        setup = tuple(
            Loop(
                slot,
                barrier.shape[0],
                (effect("lr_mbarrier_init", write_to(Load(barrier, (slot,))), count),),
                "unroll",
            )
            for barrier, count in counts
        )
        is_copier = all_of([eq(self.warp, workers), first])
        warm_up = (effect("lr_prefetch_map", tensor_map) for tensor_map in kernel.tensor_maps)
        own_warp = kernel.axes.get("threadIdx.y")
        named = (Let(own_warp.var, cast(own_warp.var.dtype, self.warp % self.warps)),) if own_warp else ()
        body: Body = (
            *self.declarations,
            *(Alloc(barrier) for barrier, _ in counts),
            # After a shuffle the compiler knows that all lanes agree, and keeps descriptors in uniform registers.
            Let(self.warp, Call("__shfl_sync", (ALL_LANES, row, index(0)), row.dtype)),
            If(is_copier, (*warm_up, *setup, effect("lr_fence_async_proxy"))),
            BLOCK_SYNC,
            If(
                self.warp >= workers,
                (*fewer, If(is_copier, self._copier())),
                (*more, *named, *self._worker()),
            ),
        )
        body = in_replica(body, self.stages.rings, index(0))
        if self.teams > 1:
            ours = (*self.stages.rings.values(), self.full, self.empty, self.turn)
            private = [buffer for buffer in shared_written(body) if buffer not in ours]
            body = in_replica(body, replicas(private, self.teams), self.team)
        axes = {**kernel.axes, "threadIdx.y": Axis(row, index(workers + copiers))}
        facts = kernel.facts.with_loop(self.warp, workers + copiers).with_loop(self.step, MAX_STEPS)
        facts = facts.with_loop(row, workers + copiers)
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

    def _steps(self, body: Body) -> Loop:
        """The pipelined loop around `body`, with its steps counted on through all rounds."""
        step = Let(self.step, cast(self.step.dtype, self.rounds.var * self.loop.extent + self.loop.var))
        body = (step, *in_replica(body, self.stages.rings, self.slot))
        return replace(self.loop, body=body, annotations=NOT_UNROLLED)

    def _each_round(self, body: Body) -> Body:
        return (
            Loop(
                self.rounds.var,
                self.rounds.extent,
                body,
                annotations=NOT_UNROLLED if self.rounds.annotations else Attrs(),
            ),
        )

    def _copier(self) -> Body:
        full = write_to(Load(self.full, (self.slot,)))

        def complete_at_barrier(stmt: Stmt) -> Body:
            return (effect(COPY_BOX, full, *stmt.call.args) if isinstance(stmt, Effect) else stmt,)

        size = sum((as_int(product(tile.shape)) or 0) * tile.dtype.bytes for tile in self.stages.rings)
        copies = rewrite_stmts(self.stages.filling, complete_at_barrier)
        body = (_wait(self.empty, self.slot, self.lap + 1), effect("lr_mbarrier_expect", full, size), *copies)
        names = (stmt for stmt in self._around()[0] if isinstance(stmt, Let) and not loads(stmt.value))
        return self._each_round((*names, self._steps(body)))

    def _around(self) -> tuple[Body, Body]:
        """The code of a round before and after the pipelined loop."""
        at = self.rounds.body.index(self.loop)
        return self.rounds.body[:at], self.rounds.body[at + 1 :]

    def _worker(self) -> Body:
        stages, turn, steps = self.stages, self.rounds.var, self.loop.extent
        before, after = self._around()
        if self.rounds.annotations:
            # The barrier that closed a round may have been there for the ring, which needs none now.
            after = after[:-1] + closing_barrier(before + after[:-1])
        body: Body = (_wait(self.full, self.slot, self.lap), *stages.using)
        finish: Body = ()
        if stages.finishing:
            # One group of products stays in flight, so a slot is released a step late.
            previous = self._arrive(self.empty, (self.step - 1) % stages.count, self.loop.var > 0)
            body += (effect("lr_wgmma_wait<1>"), previous)
            last = self._arrive(self.empty, (turn * steps + steps - 1) % stages.count, steps > 0)
            finish = (*stages.finishing, last)
        else:
            body += (WARP_SYNC, self._arrive(self.empty, self.slot))
        summing: Body = (self._steps(body),)
        if self.teams > 1:
            mine = _wait(self.turn, self.team, (turn + 2 * self.teams - 1) // self.teams)
            summing = (mine, *summing, self._arrive(self.turn, (self.team + 1) % self.teams))
        shared = {t.element.buffer for t in touches(self.old.body, Facts()) if t.writes}
        if any(
            t.element.buffer in shared and t.element.buffer.scope != "local" for t in touches(before, Facts())
        ):
            # The barriers in the loop may have kept this code apart from what follows.
            finish += (BLOCK_SYNC,)
        team_sync = effect("lr_sync_team", self.team + 1, self.warps * WARP)
        body = rewrite_stmts(
            before + summing + finish + after, lambda s: (team_sync if s == BLOCK_SYNC else s,)
        )
        return self._each_round((If(eq(turn % self.teams, self.team), body),))

    def _arrive(self, barrier: Buffer, which: Expr, *conditions: Expr) -> Stmt:
        """One lane arrives for its warp."""
        arrival = effect("lr_mbarrier_arrive", write_to(Load(barrier, (which,))))
        return If(all_of([*conditions, eq(self.lane, 0)]), (arrival,))


def _wait(barrier: Buffer, which: Expr, phase: Expr) -> Stmt:
    return effect("lr_mbarrier_wait", read_from(Load(barrier, (which,))), phase % 2)
