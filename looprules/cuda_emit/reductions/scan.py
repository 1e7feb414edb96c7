"""Lowers a scan. Threads sum up their own steps, learn what comes before them, and then run the steps in order."""

from __future__ import annotations

from collections.abc import Sequence

from looprules.analysis.patterns.match_scan import Scan
from looprules.analysis.patterns.merge import Merge
from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.cuda_emit.reductions.accumulator import Registers, store
from looprules.cuda_emit.reductions.exchange import (
    Slots,
    lanes_along,
    post_in_block,
    post_in_cluster,
    shuffle,
)
from looprules.cuda_emit.reductions.site import BlockSite
from looprules.tir.build import as_int, binary, const, eq, index, select
from looprules.tir.nests import wrap
from looprules.tir.nodes import Alloc, Body, Expr, If, Loop, ThreadAxis, Var
from looprules.tir.visit import map_accesses, substitute, substitute_body


def why_not_lower_scan(site: BlockSite, scan: Scan) -> str | None:
    """What stops the threads of `site` from sharing `scan`."""
    if not site.across:
        return None
    if scan.merge is None:
        return "its update has no known associative merge"
    tile = _tile(site)
    steps = [loop for loop in tile if loop.var in site.reduce_vars]
    bound = [n for n, loop in enumerate(steps) if loop.thread]
    if bound != list(range(bound[0], bound[-1] + 1)):
        return "a serial loop of the scan lies between two that are bound"
    if any(len(loop.body) > 1 for loop in tile):
        return "it is not alone in its thread loops"
    return None


def lower_scan(site: BlockSite, scan: Scan, kernel: KernelIR) -> tuple[Body, Body, Body]:
    """What goes before the outermost reduce loop, what takes its place, and what goes after it."""
    names = [target.buffer.name for target in scan.targets]
    carry = Registers.of(names, "carry", [target.dtype for target in scan.targets], site.lanes)
    init = scan.init or scan.targets
    before = (
        *map(Alloc, carry.buffers),
        *carry.for_each(carry.assign(tuple(const(0, target.dtype) for target in scan.targets))),
        *site.for_each_output(site.if_it_runs(tuple(map(store, carry.elements, init)))),
    )
    if scan.merge and site.across:
        tile = _tile(site)
        loop = site.replacing(tile[0], _shared(site, scan, scan.merge, tile, carry, kernel))
    else:
        loop = site.replacing(site.block, _steps(site, scan, carry))
    finish = site.if_it_runs(site.store_results(scan.targets, carry.elements, kernel))
    return before, loop, site.for_each_output(finish)


def _tile(site: BlockSite) -> Sequence[Loop]:
    """The loops from the first bound one of the scan inwards, and the unrolled ones just around those."""
    start = next(n for n, loop in enumerate(site.loops) if loop.thread and loop.var in site.reduce_vars)
    while start and len((outer := site.loops[start - 1]).body) == 1:
        if outer.var in site.reduce_vars and not (outer.kind == "unroll" and as_int(outer.extent)):
            break
        start -= 1
    return site.loops[start:]


def _steps(site: BlockSite, scan: Scan, state: Registers) -> Body:
    """The block as it is written, on `state`."""
    moved = dict(zip((target.buffer for target in scan.targets), state.elements, strict=True))
    body = map_accesses(site.block.body, lambda element: moved.get(element.buffer, element))
    return (If(site.block.predicate, substitute_body(body, site.bindings)),)


def _shared(
    site: BlockSite, scan: Scan, merge: Merge, tile: Sequence[Loop], carry: Registers, kernel: KernelIR
) -> Body:
    """A thread has a run of steps in each iteration of the loops around its own, and all meet just once."""
    first = next(n for n, loop in enumerate(tile) if loop.thread and loop.var in site.reduce_vars)
    runs = [loop for loop in tile[:first] if loop.var in site.reduce_vars]
    lanes = (*runs, *(lane for lane in site.lanes if any(lane.var is loop.var for loop in tile)))
    names = merge.names([buffer.name.removesuffix("_carry") for buffer in carry.buffers])
    dtypes = [value.dtype for value in merge.identity]
    total, ahead = (Registers.of(names, role, dtypes, lanes) for role in ("part", "ahead"))
    state = Registers.of(names[: len(carry.buffers)], "now", [b.dtype for b in carry.buffers], lanes)

    values = [substitute(value, site.bindings) for value in scan.values]
    sum_up = If(site.block.predicate, total.assign(merge.combine(total.elements, values)))
    start = state.assign(merge.apply(carry.elements, ahead.elements))
    advance = carry.assign(merge.apply(carry.elements, total.elements))
    return (
        *map(Alloc, (*total.buffers, *ahead.buffers, *state.buffers)),
        *total.for_each((*total.assign(merge.identity), *ahead.assign(merge.identity))),
        *wrap(tile, (sum_up,)),
        *_exclusive_scan(merge, total, ahead, site.across, kernel),
        *state.for_each((*start, *advance)),
        *wrap(tile, _steps(site, scan, state)),
    )


def _exclusive_scan(
    merge: Merge, total: Registers, ahead: Registers, across: Sequence[ThreadAxis], kernel: KernelIR
) -> Body:
    """Leaves in `ahead` the summary of the threads before this one, and in `total` that of them all."""
    body: Body = ()
    for depth, axis in reversed(list(enumerate(across))):
        thread, count = kernel.axes[axis].var, kernel.threads(axis)
        if axis == "clusterRank" and count > 1:
            post, slot = post_in_cluster(total, across[depth:], kernel)
            body += (*post, *_gather(merge, total, ahead, slot, thread, count))
        elif count > 1:
            lanes, stride = lanes_along(axis, kernel)
            body += _butterfly(merge, total, ahead, thread, lanes, stride) if lanes > 1 else ()
            if count > lanes:
                groups = [(thread // lanes, count // lanes)]
                post, slot = post_in_block(total, eq(thread % lanes, 0), groups, [axis], kernel)
                body += (*post, *_gather(merge, total, ahead, slot, *groups[0]))
    return body


def _butterfly(
    merge: Merge, total: Registers, ahead: Registers, thread: Var, lanes: int, stride: int
) -> Body:
    """At each level a thread learns the total of the other half, which is ahead of it or behind it."""
    level = Var("level")
    distance = binary("<<", stride, level)
    lets, theirs = total.named("other", tuple(shuffle(element, distance) for element in total.elements))
    is_behind = binary("!=", binary("&", thread, binary("<<", 1, level)), 0)

    def choose(behind: Sequence[Expr], otherwise: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(select(is_behind, a, b) for a, b in zip(behind, otherwise, strict=True))

    # Without extras a merge commutes.
    pair = (choose(theirs, total.elements), choose(total.elements, theirs))
    both = merge.combine(*pair) if merge.extras else merge.combine(total.elements, theirs)
    with_theirs = choose(merge.combine(theirs, ahead.elements), ahead.elements)
    body = (*lets, *ahead.assign(with_theirs), *total.assign(both))
    return total.for_each((Loop(level, index(lanes.bit_length() - 1), body, "unroll"),))


def _gather(merge: Merge, total: Registers, ahead: Registers, slot: Slots, mine: Expr, count: int) -> Body:
    turn = Var("turn")
    other = count - 1 - turn
    lets, theirs = total.named("other", slot(other))
    body = (
        *lets,
        If(other < mine, ahead.assign(merge.combine(theirs, ahead.elements))),
        *total.assign(merge.combine(theirs, total.elements)),
    )
    return total.for_each((*total.assign(merge.identity), Loop(turn, index(count), body, "unroll")))
