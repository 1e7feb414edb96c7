"""Removes blocks. A reduction becomes a private partial result that is combined and stored after its loops."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.patterns.match_reduction import Reduction, match_reduction
from looprules.analysis.patterns.reduction_loops import ReductionLoops, reduce_loops
from looprules.cuda_emit.kernel_ir import KernelIR, map_bodies_with_facts
from looprules.cuda_emit.reductions.accumulator import Partial
from looprules.cuda_emit.reductions.all_reduce import all_reduce
from looprules.cuda_emit.threads.launch_axes import first_thread
from looprules.errors import EmitError
from looprules.tir.build import all_of, as_int, cast, eq, index, negate
from looprules.tir.nests import ranges_of, wrap
from looprules.tir.nodes import GRID_AXES, Alloc, Block, Body, Buffer, Expr, If, Loop, Stmt, Store, Var
from looprules.tir.visit import (
    buffers_read,
    buffers_written,
    loads,
    rewrite_stmts,
    substitute,
    substitute_body,
)

# More partial results than this would not stay in registers, so they accumulate where they are.
MAX_PARTIALS = 256


def lower_blocks(kernel: KernelIR) -> KernelIR:
    def lower(body: Body, facts: Facts) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            before: Body = ()
            after: Body = ()
            if isinstance(stmt, Block):
                stmt = _open(stmt)
            elif isinstance(stmt, Loop):
                for block in [site.block for site in _sites(stmt) if stmt.var in site.reduce_vars]:
                    site = next(site for site in _sites(stmt) if site.block.iters == block.iters)
                    start, stmt, finish = _lower_reduction(site, kernel, facts)
                    before, after = before + start, after + finish
            result += [*before, map_bodies_with_facts(stmt, facts, lower), *after]
        return tuple(result)

    return replace(kernel, body=lower(kernel.body, kernel.facts))


@dataclass(frozen=True)
class _Site(ReductionLoops):
    """A block and the loops around it, from its outermost reduce loop inwards."""

    @property
    def reduce_vars(self) -> list[Var]:
        return reduce_loops(self.block, ranges_of(self.loops))

    def for_each_output(self, body: Body) -> Body:
        return wrap(self.spatial_loops, (If(self.guard(reduce=False), substitute_body(body, self.bindings)),))

    def replacing(self, old: Stmt, new: Body) -> Loop:
        """The outermost loop, with `old` (the block or an inner loop) replaced."""
        path: list[Stmt] = [*self.loops, self.block]
        for loop in reversed(self.loops[: next(i for i, stmt in enumerate(path) if stmt is old)]):
            new = (replace(loop, body=tuple(n for s in loop.body for n in (new if s is old else (s,)))),)
            old = loop
        (outermost,) = new
        if not isinstance(outermost, Loop):
            raise TypeError("the outermost loop of a reduction cannot be replaced")
        return outermost


def _sites(loop: Loop, outer: tuple[Loop, ...] = ()) -> Iterator[_Site]:
    for stmt in loop.body:
        if isinstance(stmt, Loop):
            yield from _sites(stmt, (*outer, loop))
        elif isinstance(stmt, Block):
            yield _Site(stmt, (*outer, loop))


def _open(block: Block) -> If:
    """The block's meaning, word for word."""
    first = all_of(eq(it.var, 0) for it in block.iters if it.kind == "reduce")
    body = (If(first, block.init), *block.body) if block.init else block.body
    return If(block.predicate, substitute_body(body, {it.var: it.value for it in block.iters}))


def _lower_reduction(site: _Site, kernel: KernelIR, facts: Facts) -> tuple[Body, Loop, Body]:
    """What goes before the outermost reduce loop, that loop, and what goes after it."""
    for loop in site.loops:
        facts = facts if loop.thread else facts.with_loop(loop.var, loop.extent)
    reduction = match_reduction(site.block, facts)
    across = [loop for loop in site.loops if loop.thread and loop.var in site.reduce_vars]
    obstacle = _obstacle(site, reduction, facts)
    in_registers = all(b.scope == "local" and not b.dtype.is_half for b in buffers_written(site.block))
    if in_registers and not site.block.init and not across:
        obstacle = "it accumulates in registers already"
    if any(loop.thread in GRID_AXES for loop in across):
        obstacle = "thread blocks cannot combine their results: use rfactor"
    if reduction and obstacle is None:
        return _privatize(site, reduction, kernel, facts)
    if across:
        raise EmitError(f"block `{site.block.name}` cannot reduce across {across[0].thread}: {obstacle}")

    extents = (it.extent for it in site.block.iters if it.kind == "reduce")
    empty = negate(all_of(extent > 0 for extent in extents))
    before = site.for_each_output((If(empty, site.block.init),)) if site.block.init else ()
    return before, site.replacing(site.block, (_open(site.block),)), ()


def _obstacle(site: _Site, reduction: Reduction | None, facts: Facts) -> str | None:
    """Why the reduction has to run as it is written."""
    if reduction is None:
        return "its update is no known reduction"
    if reduction.ordered:
        return "its result depends on the order of its updates: see order_ties"
    extents = [as_int(loop.extent) for loop in site.spatial_loops if not loop.thread]
    if None in extents or math.prod(extent or 0 for extent in extents) > MAX_PARTIALS:
        return "the spatial loops inside its reduce loops are too long for registers"
    others = site.replacing(site.block, ())
    targets, written = {target.buffer for target in reduction.targets}, set(buffers_written(others))
    if targets & (set(buffers_read(others)) | written) or written & set(buffers_read(site.block.init)):
        return "other code uses its buffers while it runs"
    if site.block.init and not _starts_at_zero(site, facts):
        return "its init might not run first, exactly once"
    return None


def _starts_at_zero(site: _Site, facts: Facts) -> bool:
    iters = site.iters(reduce=True)
    ranges = ranges_of(site.reduce_loops)
    start = dict.fromkeys(ranges, index(0))
    facts = facts.assuming(site.guard(reduce=False))
    values, extents = [it.value for it in iters], [it.extent for it in iters]
    return all(facts.prove(substitute(value, start) <= 0) for value in values) and covers(
        values, ranges, extents, facts, site.guard(reduce=True)
    )


def _privatize(site: _Site, reduction: Reduction, kernel: KernelIR, facts: Facts) -> tuple[Body, Loop, Body]:
    reducer, targets = reduction.reducer, reduction.targets
    lanes = tuple(replace(loop, kind="unroll") for loop in site.spatial_loops if not loop.thread)
    dtypes = [slot.dtype for slot in reducer.widened().slots]
    shape = tuple(loop.extent for loop in lanes)
    buffers = tuple(
        Buffer(f"{target.buffer.name.removesuffix('_local')}_part", shape, dtype, "local")
        for target, dtype in zip(targets, dtypes, strict=True)
    )
    partial = Partial(
        reducer, buffers, lanes, keeps_nan=not reduction.init or any(map(loads, reduction.init))
    )
    values = partial.widen(tuple(substitute(value, site.bindings) for value in reduction.values))

    if partial.is_exp_pair and (chunk := _chunk(site)):
        loop = site.replacing(chunk, _update_in_two_passes(site, chunk, partial, values))
    else:
        loop = site.replacing(site.block, (If(site.block.predicate, partial.include(values)),))

    total: tuple[Expr, ...] = partial.elements
    if reduction.init != reducer.identity:
        total = reducer.fold_init(partial.widen(reduction.init or targets), total)
    across = {loop.thread for loop in site.reduce_loops if loop.thread}
    finish: list[Stmt] = list(partial.assign(total) if len(targets) > 1 else ())
    for target, value in zip(targets, partial.elements if len(targets) > 1 else total, strict=True):
        store = Store(target.buffer, target.indices, cast(target.dtype, value))
        writers = {"local": set(), "shared": across - {"clusterRank"}, "global": across}
        finish.append(If(first_thread(kernel, writers[target.buffer.scope]), (store,)))

    if not site.block.init:  # With no terms it touches nothing, and its target need not exist.
        finish = [If(all_of(it.extent > 0 for it in site.iters(reduce=True)), tuple(finish))]
    start = (*map(Alloc, buffers), *partial.for_each(partial.assign(partial.identity)))
    return start, loop, (*all_reduce(partial, across, kernel), *site.for_each_output(tuple(finish)))


def _chunk(site: _Site) -> Loop | None:
    """The outermost of the unrolled loops that hold nothing but the block."""
    chunk = None
    for loop in reversed(site.loops[1:]):
        if loop.kind not in ("unroll", "vectorized") or len(loop.body) > 1:
            break
        chunk = loop
    return chunk


def _update_in_two_passes(site: _Site, chunk: Loop, partial: Partial, values: tuple[Expr, ...]) -> Body:
    def over_chunk(update: Body) -> Body:
        guarded = (If(site.block.predicate, update),)
        return rewrite_stmts((chunk,), lambda stmt: guarded if isinstance(stmt, Block) else (stmt,))

    inside = site.loops[[loop.var for loop in site.loops].index(chunk.var) :]
    lanes = tuple(lane for lane in partial.lanes if any(lane.var is loop.var for loop in inside))
    return replace(partial, loops=lanes).in_two_passes(values, over_chunk)
