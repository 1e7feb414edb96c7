"""All-reduce: butterfly shuffles in a warp, shared memory between warps, then the thread block cluster."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.cuda_emit.reductions.accumulator import Partial, store
from looprules.cuda_emit.reductions.exchange import (
    Slots,
    lanes_along,
    post_in_block,
    post_in_cluster,
    shuffle,
)
from looprules.tir.build import all_of, binary, eq, index, select
from looprules.tir.nodes import BLOCK_AXES, Body, Expr, If, Loop, ThreadAxis, Var

# Up to this many results, each thread reads them all; past it a butterfly is shorter.
MAX_SERIAL_GATHER = 4


def all_reduce(partial: Partial, across: set[ThreadAxis], kernel: KernelIR) -> Body:
    """Leaves in every thread the combination of the results of all threads along the axes `across`."""
    body: Body = ()
    leaders: list[Expr] = []
    groups: list[tuple[Expr, int]] = []
    lane: tuple[Expr, int, int] = (index(0), 1, 1)
    for axis in BLOCK_AXES:
        if axis in across and kernel.threads(axis) > 1:
            var, (lanes, stride) = kernel.axes[axis].var, lanes_along(axis, kernel)
            body += _butterfly(partial, lanes, stride)
            leaders.append(eq(var % lanes, 0))
            groups.append((var // lanes, kernel.threads(axis) // lanes))
            lane = max(lane, (var, lanes, stride), key=lambda candidate: candidate[1])

    if (count := math.prod(extent for _, extent in groups)) > 1:
        post, slot = post_in_block(partial, all_of(leaders), groups, across, kernel)
        body += (*post, *_gather(partial, slot, count, *lane))
    if "clusterRank" in across and (count := kernel.threads("clusterRank")) > 1:
        post, slot = post_in_cluster(partial, across, kernel)
        body += (*post, *_gather(partial, slot, count, *lane))
    return body


def _gather(
    partial: Partial,
    slot: Slots,
    count: int,
    thread: Expr,
    lanes: int,
    stride: int,
) -> Body:
    """Combines `count` slots. `lanes` threads, `stride` apart in a warp, can share the work."""
    width = min(lanes, 1 << (count - 1).bit_length()) if count > MAX_SERIAL_GATHER else 1
    mine = thread % width
    first = zip(slot(mine), partial.identity, strict=True)
    body = partial.assign(tuple(select(mine < count, value, identity) for value, identity in first))
    if count > width:
        turn = Var("turn")
        position = (turn + 1) * width + mine
        rest = If(position < count, partial.include(slot(position)))
        body += (Loop(turn, index((count - 1) // width), (rest,), "unroll"),)
    return (*partial.for_each(body), *_butterfly(partial, width, stride))


def _butterfly(partial: Partial, lanes: int, stride: int) -> Body:
    if lanes == 1:
        return ()

    def rounds(update: Callable[[Expr], Body]) -> Body:
        level = Var("level")
        body = update(binary("<<", stride, level))
        return (Loop(level, index(lanes.bit_length() - 1), body, "unroll"),)

    def include_all(distance: Expr) -> Body:
        lets, theirs = partial.named("other", tuple(shuffle(e, distance) for e in partial.elements))
        return lets + partial.include(theirs)

    if not partial.is_exp_pair:
        return partial.for_each(rounds(include_all))
    # The maximum goes round first, so that each sum is rescaled once rather than at every level.
    top, total = partial.elements
    raise_top = rounds(lambda distance: (store(top, binary("max", top, shuffle(top, distance))),))
    add_sums = rounds(lambda distance: (store(total, total + shuffle(total, distance)),))
    return partial.for_each((*replace(partial, loops=()).raising_maximum(raise_top), *add_sums))
