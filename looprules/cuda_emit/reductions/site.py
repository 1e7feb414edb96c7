"""A block with reduce iterators, seen from its outermost reduce loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from looprules.analysis.patterns.reduction_loops import ReductionLoops, reduce_loops
from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.cuda_emit.reductions.accumulator import store
from looprules.cuda_emit.threads.launch_axes import first_thread
from looprules.tir.build import all_of, cast
from looprules.tir.nests import ranges_of, wrap
from looprules.tir.nodes import Block, Body, Expr, If, Load, Loop, Stmt, ThreadAxis, Var
from looprules.tir.visit import substitute_body


@dataclass(frozen=True)
class BlockSite(ReductionLoops):
    """A block and the loops around it, from its outermost reduce loop inwards."""

    @property
    def reduce_vars(self) -> list[Var]:
        return reduce_loops(self.block, ranges_of(self.loops))

    def for_each_output(self, body: Body) -> Body:
        return wrap(self.spatial_loops, (If(self.guard(reduce=False), substitute_body(body, self.bindings)),))

    @property
    def across(self) -> list[ThreadAxis]:
        """The axes whose threads share its steps, outermost first."""
        return [loop.thread for loop in self.loops if loop.thread and loop.var in self.reduce_vars]

    @property
    def lanes(self) -> tuple[Loop, ...]:
        """The spatial loops that each thread runs."""
        return tuple(replace(loop, kind="unroll") for loop in self.spatial_loops if not loop.thread)

    def if_it_runs(self, body: Body) -> Body:
        """With no steps and no init a block touches nothing, and its targets need not exist."""
        return (
            body if self.block.init else (If(all_of(it.extent > 0 for it in self.iters(reduce=True)), body),)
        )

    def store_results(self, targets: Sequence[Load], values: Sequence[Expr], kernel: KernelIR) -> Body:
        """For one output. All the threads `across` hold `values`, and one of those that share a target stores it."""
        across = set(self.across)
        writers = {"local": set(), "shared": across - {"clusterRank"}, "global": across}
        return tuple(
            If(
                first_thread(kernel, writers[target.buffer.scope]),
                (store(target, cast(target.dtype, value)),),
            )
            for target, value in zip(targets, values, strict=True)
        )

    def replacing(self, old: Stmt, new: Body) -> Body:
        """The outermost loop, with `old` (the block or one of the loops) replaced."""
        path: list[Stmt] = [*self.loops, self.block]
        for loop in reversed(self.loops[: next(i for i, stmt in enumerate(path) if stmt is old)]):
            new = (replace(loop, body=tuple(n for s in loop.body for n in (new if s is old else (s,)))),)
            old = loop
        return new


def block_sites(body: Body, outer: tuple[Loop, ...] = ()) -> Iterator[BlockSite]:
    """The blocks that lie in loops of `body`, and in nothing else."""
    for stmt in body:
        if isinstance(stmt, Loop):
            yield from block_sites(stmt.body, (*outer, stmt))
        elif isinstance(stmt, Block) and outer:
            yield BlockSite(stmt, outer)
