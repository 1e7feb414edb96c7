"""Removes blocks. A reduction becomes a private partial result that is combined and stored after its loops."""

from __future__ import annotations

import math
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.patterns.match_reduction import Reduction, match_reduction
from looprules.analysis.patterns.match_scan import Scan, match_scan
from looprules.cuda_emit.kernel_ir import KernelIR, map_bodies_with_facts
from looprules.cuda_emit.reductions.accumulator import Partial, Registers
from looprules.cuda_emit.reductions.all_reduce import all_reduce
from looprules.cuda_emit.reductions.moments import include_chunk, takes_single_terms
from looprules.cuda_emit.reductions.scan import lower_scan, why_not_lower_scan
from looprules.cuda_emit.reductions.site import BlockSite, block_sites
from looprules.cuda_emit.reductions.ties import first_stays, include_if_better
from looprules.errors import EmitError
from looprules.tir.build import all_of, as_int, index, negate
from looprules.tir.nests import first_step, ranges_of
from looprules.tir.nodes import GRID_AXES, TRUE, Alloc, Block, Body, Expr, If, Loop, Select, Stmt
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
            main: Body = (_open(stmt) if isinstance(stmt, Block) else stmt,)
            for block in [site.block for site in block_sites(main) if site.loops[0].var in site.reduce_vars]:
                site = next(site for site in block_sites(main) if site.block.iters == block.iters)
                start, main, finish = _lower_reduction(site, kernel, facts)
                before, after = before + start, after + finish
            result += [*before, *(map_bodies_with_facts(part, facts, lower) for part in main), *after]
        return tuple(result)

    return replace(kernel, body=lower(kernel.body, kernel.facts))


def _open(block: Block) -> If:
    """The block's meaning, word for word."""
    first = first_step(block.iters)
    body = (If(first, block.init), *block.body) if block.init else block.body
    return If(block.predicate, substitute_body(body, block.bindings))


def _lower_reduction(site: BlockSite, kernel: KernelIR, facts: Facts) -> tuple[Body, Body, Body]:
    """What goes before the outermost reduce loop, what takes its place, and what goes after it."""
    for loop in site.loops:
        facts = facts if loop.thread else facts.with_loop(loop.var, loop.extent)
    scan, across = match_scan(site.block, facts), site.across
    fold = scan or match_reduction(site.block, facts)
    obstacle = _obstacle(site, fold, facts)
    in_registers = all(b.scope == "local" and not b.dtype.is_half for b in buffers_written(site.block))
    if in_registers and not site.block.init and not across:
        obstacle = "it accumulates in registers already"
    if any(axis in GRID_AXES for axis in across):
        obstacle = f"thread blocks cannot combine their results: use {'split_scan' if scan else 'rfactor'}"
    if fold and obstacle is None:
        return (
            lower_scan(site, fold, kernel)
            if isinstance(fold, Scan)
            else _privatize(site, fold, kernel, facts)
        )
    if across:
        raise EmitError(f"block `{site.block.name}` cannot reduce across {across[0]}: {obstacle}")

    extents = (it.extent for it in site.block.iters if it.kind == "reduce")
    empty = negate(all_of(extent > 0 for extent in extents))
    before = site.for_each_output((If(empty, site.block.init),)) if site.block.init else ()
    return before, site.replacing(site.block, (_open(site.block),)), ()


def _obstacle(site: BlockSite, reduction: Reduction | Scan | None, facts: Facts) -> str | None:
    """Why the reduction has to run as it is written."""
    if reduction is None:
        return "its update is no known reduction"
    if isinstance(reduction, Reduction) and reduction.ordered:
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
    return why_not_lower_scan(site, reduction) if isinstance(reduction, Scan) else None


def _starts_at_zero(site: BlockSite, facts: Facts) -> bool:
    iters = site.iters(reduce=True)
    ranges = ranges_of(site.reduce_loops)
    start = dict.fromkeys(ranges, index(0))
    facts = facts.assuming(site.guard(reduce=False))
    values, extents = [it.value for it in iters], [it.extent for it in iters]
    return all(facts.prove(substitute(value, start) <= 0) for value in values) and covers(
        values, ranges, extents, facts, site.guard(reduce=True)
    )


def _privatize(
    site: BlockSite, reduction: Reduction, kernel: KernelIR, facts: Facts
) -> tuple[Body, Body, Body]:
    reducer, targets = reduction.reducer, reduction.targets
    dtypes = [slot.dtype for slot in reducer.widened().slots]
    buffers = Registers.of([target.buffer.name for target in targets], "part", dtypes, site.lanes).buffers
    partial = Partial(buffers, site.lanes, reducer, reduction.init)
    values = partial.widen(tuple(substitute(value, site.bindings) for value in reduction.values))

    if (partial.is_exp_pair or takes_single_terms(reducer, values)) and (chunk := _chunk(site)):
        loop = site.replacing(chunk, _update_by_chunk(site, chunk, partial, values))
    else:
        in_order = first_stays(site, reduction, values, facts.assuming(site.block.predicate))
        update = include_if_better(partial, values) if in_order else partial.include(values)
        loop = site.replacing(site.block, (If(site.block.predicate, update),))

    total: tuple[Expr, ...] = partial.elements
    if reduction.init != reducer.identity:
        total = reducer.fold_init(partial.widen(reduction.init or targets), total)
    finish = partial.assign(total) if len(targets) > 1 and total != partial.elements else ()
    finish += site.store_results(targets, partial.elements if len(targets) > 1 else total, kernel)
    start = (*map(Alloc, buffers), *partial.for_each(partial.assign(partial.identity)))
    combined = all_reduce(partial, set(site.across), kernel)
    return start, loop, (*combined, *site.for_each_output(site.if_it_runs(finish)))


def _without_mask(values: tuple[Expr, ...], neutral: tuple[Expr, ...]) -> tuple[Expr, tuple[Expr, ...]]:
    """The bounds past which rfactor has made all `values` neutral, and the values within them.

    As a guard they are tested once for a vector, and not for each accumulator of each element.
    """
    pairs = zip(values, neutral, strict=True)
    choices = [value for value, zero in pairs if isinstance(value, Select) and value.otherwise == zero]
    masks = {choice.condition for choice in choices}
    if len(choices) < len(values) or len(masks) > 1 or loads(mask := masks.pop()):
        return TRUE, values
    inner, rest = _without_mask(tuple(choice.then for choice in choices), neutral)
    return all_of([mask, inner]), rest


def _chunk(site: BlockSite) -> Loop | None:
    """The outermost of a thread's unrolled loops that hold nothing but the block."""
    chunk, has_passed_threads = None, False
    for loop in reversed(site.loops):
        if len(loop.body) > 1 or not (loop.thread or loop.kind in ("unroll", "vectorized")):
            break
        has_passed_threads |= loop.thread is not None
        if not loop.thread and (loop.var in site.reduce_vars or not has_passed_threads):
            chunk = loop
    return chunk


def _update_by_chunk(site: BlockSite, chunk: Loop, partial: Partial, values: tuple[Expr, ...]) -> Body:
    mask, values = _without_mask(values, partial.identity)

    def over_chunk(update: Body) -> Body:
        guarded = (If(all_of([site.block.predicate, mask]), update),)
        return rewrite_stmts((chunk,), lambda stmt: guarded if isinstance(stmt, Block) else (stmt,))

    inside = site.loops[[loop.var for loop in site.loops].index(chunk.var) :]
    lanes = tuple(lane for lane in partial.lanes if any(lane.var is loop.var for loop in inside))
    include = Partial.in_two_passes if partial.is_exp_pair else include_chunk
    return include(replace(partial, loops=lanes), values, over_chunk)
