"""All-reduce: butterfly shuffles in a warp, shared memory between warps, then the thread block cluster."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from looprules.cuda_emit.kernel_ir import KernelIR, effect, write_to
from looprules.cuda_emit.reductions.accumulator import Partial, store
from looprules.cuda_emit.threads.barriers import CLUSTER_SYNC
from looprules.cuda_emit.threads.cluster_sync import PEERS_READY
from looprules.target import WARP
from looprules.tir.build import all_of, binary, cast, const, eq, flat_index, index, select
from looprules.tir.dtypes import DType
from looprules.tir.nodes import BLOCK_AXES, Alloc, Body, Buffer, Call, Expr, If, Load, Loop, ThreadAxis, Var

# Up to this many results, each thread reads them all; past it a butterfly is shorter.
MAX_SERIAL_GATHER = 4


def all_reduce(partial: Partial, across: set[ThreadAxis], kernel: KernelIR) -> Body:
    """Leaves in every thread the combination of the results of all threads along the axes `across`."""
    body: Body = ()
    leaders: list[Expr] = []
    groups: list[tuple[Expr, int]] = []
    others: list[tuple[Expr, int]] = []
    lane: tuple[Expr, int, int] = (index(0), 1, 1)
    stride = 1
    for axis in BLOCK_AXES:
        extent = kernel.threads(axis)
        if extent == 1:
            continue
        var = kernel.axes[axis].var
        if axis in across:
            lanes = math.gcd(extent, WARP // stride) if WARP % stride == 0 else 1
            body += _butterfly(partial, lanes, stride)
            leaders.append(eq(var % lanes, 0))
            groups.append((var // lanes, extent // lanes))
            lane = max(lane, (var, lanes, stride), key=lambda candidate: candidate[1])
        else:
            others.append((var, extent))
        stride *= extent

    if (count := math.prod(extent for _, extent in groups)) > 1:
        slot = _scratch(partial, "of_warp", others, count)
        mine = slot(_position(groups))
        post = tuple(map(store, mine, partial.elements))
        body += (*(Alloc(element.buffer) for element in mine), If(all_of(leaders), partial.for_each(post)))
        body += _gather(partial, slot, count, *lane)

    if "clusterRank" in across and (count := kernel.threads("clusterRank")) > 1:
        # Each block pushes its result to every peer, so that nobody reads a block that has exited.
        slot = _scratch(partial, "of_block", others, count)
        mine = slot(kernel.axes["clusterRank"].var)
        team = [(kernel.axes[a].var, kernel.threads(a)) for a in BLOCK_AXES if a in across]
        turn, members = Var("turn"), math.prod(extent for _, extent in team)
        peer = turn * members + _position(team)
        pushes = zip(mine, partial.elements, strict=True)
        push = partial.for_each(tuple(effect("lr_push", write_to(to), peer, value) for to, value in pushes))
        send = Loop(turn, index(-(-count // members)), (If(peer < count, push),), "unroll")
        body += (*(Alloc(element.buffer) for element in mine), PEERS_READY, send, CLUSTER_SYNC)
        body += _gather(partial, slot, count, *lane)
    return body


def _position(digits: Sequence[tuple[Expr, int]]) -> Expr:
    """The number of a thread, from its digits, fastest first."""
    return flat_index([value for value, _ in digits[::-1]], [index(extent) for _, extent in digits[::-1]])


def _scratch(
    partial: Partial, suffix: str, others: Sequence[tuple[Expr, int]], count: int
) -> Callable[[Expr], tuple[Load, ...]]:
    """Fresh shared memory for `count` results of each team of threads, as a function from slot to elements."""
    teams = math.prod(extent for _, extent in others)
    shape = (index(count), *(lane.extent for lane in partial.lanes), index(teams))
    names = (f"{buffer.name.removesuffix('_part')}_{suffix}" for buffer in partial.buffers)
    buffers = [Buffer(name, shape, b.dtype, "shared") for name, b in zip(names, partial.buffers, strict=True)]
    rest = (*(lane.var for lane in partial.lanes), _position(others))
    return lambda slot: tuple(Load(buffer, (slot, *rest)) for buffer in buffers)


def _gather(
    partial: Partial,
    slot: Callable[[Expr], tuple[Load, ...]],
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
        lets, theirs = partial.named("other", tuple(_shuffle(e, distance) for e in partial.elements))
        return lets + partial.include(theirs)

    if not partial.is_exp_pair:
        return partial.for_each(rounds(include_all))
    # The maximum goes round first, so that each sum is rescaled once rather than at every level.
    top, total = partial.elements
    raise_top = rounds(lambda distance: (store(top, binary("max", top, _shuffle(top, distance))),))
    add_sums = rounds(lambda distance: (store(total, total + _shuffle(total, distance)),))
    return partial.for_each((*replace(partial, loops=()).raising_maximum(raise_top), *add_sums))


def _shuffle(value: Expr, distance: Expr) -> Expr:
    carrier = DType.INT32 if value.dtype.bits < 32 and not value.dtype.is_float else value.dtype
    everyone = const(0xFFFFFFFF, DType.UINT32)
    return cast(value.dtype, Call("__shfl_xor_sync", (everyone, cast(carrier, value), distance), carrier))
