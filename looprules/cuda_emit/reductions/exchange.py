"""How threads hand one another their partial results: by shuffles, shared memory, or pushes in a cluster."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from looprules.cuda_emit.kernel_ir import KernelIR, effect, write_to
from looprules.cuda_emit.reductions.accumulator import Registers, store
from looprules.cuda_emit.threads.barriers import CLUSTER_SYNC
from looprules.cuda_emit.threads.cluster_sync import PEERS_READY, PUSH
from looprules.target import WARP
from looprules.tir.build import cast, const, flat_index, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import BLOCK_AXES, Alloc, Body, Buffer, Call, Expr, If, Load, Loop, ThreadAxis, Var

# From the number of a warp or a block to where its results are in shared memory.
Slots: TypeAlias = Callable[[Expr], tuple[Load, ...]]
Digits: TypeAlias = Sequence[tuple[Expr, int]]


def lanes_along(axis: ThreadAxis, kernel: KernelIR) -> tuple[int, int]:
    """How many neighbours along `axis` are sure to be in one warp, and how many lanes apart they are."""
    stride = math.prod(map(kernel.threads, BLOCK_AXES[: BLOCK_AXES.index(axis)]))
    return math.gcd(kernel.threads(axis), WARP // stride) if WARP % stride == 0 else 1, stride


def shuffle(value: Expr, distance: Expr) -> Expr:
    carrier = DType.INT32 if value.dtype.bits < 32 and not value.dtype.is_float else value.dtype
    carrier = DType.FLOAT32 if carrier.is_float8 else carrier
    everyone = const(0xFFFFFFFF, DType.UINT32)
    return cast(value.dtype, Call("__shfl_xor_sync", (everyone, cast(carrier, value), distance), carrier))


def post_in_block(
    results: Registers, leads: Expr, groups: Digits, across: Collection[ThreadAxis], kernel: KernelIR
) -> tuple[Body, Slots]:
    """The thread that `leads` each of the `groups` along the axes `across` posts their `results`."""
    slot = _scratch(results, "of_warp", math.prod(extent for _, extent in groups), across, kernel)
    mine = slot(_position(groups))
    post = results.for_each(tuple(map(store, mine, results.elements)))
    return (*(Alloc(element.buffer) for element in mine), If(leads, post)), slot


def post_in_cluster(
    results: Registers, across: Collection[ThreadAxis], kernel: KernelIR
) -> tuple[Body, Slots]:
    """Each block pushes its `results` to every peer, so that nobody reads a block that has exited."""
    count = kernel.threads("clusterRank")
    slot = _scratch(results, "of_block", count, across, kernel)
    mine = slot(kernel.axes["clusterRank"].var)
    team = [(kernel.axes[axis].var, kernel.threads(axis)) for axis in BLOCK_AXES if axis in across]
    turn, members = Var("turn"), math.prod(extent for _, extent in team)
    peer = turn * members + _position(team)
    pushes = zip(mine, results.elements, strict=True)
    push = results.for_each(tuple(effect(PUSH, write_to(to), peer, value) for to, value in pushes))
    send = Loop(turn, index(-(-count // members)), (If(peer < count, push),), "unroll")
    return (*(Alloc(element.buffer) for element in mine), PEERS_READY, send, CLUSTER_SYNC), slot


def _position(digits: Digits) -> Expr:
    """The number of a thread, from its digits, fastest first."""
    return flat_index([value for value, _ in digits[::-1]], [index(extent) for _, extent in digits[::-1]])


def _scratch(
    results: Registers, suffix: str, count: int, across: Collection[ThreadAxis], kernel: KernelIR
) -> Slots:
    """Fresh shared memory for `count` results of each team of threads."""
    apart = [axis for axis in BLOCK_AXES if axis not in across and kernel.threads(axis) > 1]
    others = [(kernel.axes[axis].var, kernel.threads(axis)) for axis in apart]
    teams = math.prod(extent for _, extent in others)
    shape = (index(count), *(lane.extent for lane in results.lanes), index(teams))
    names = (f"{buffer.name.removesuffix('_part')}_{suffix}" for buffer in results.buffers)
    buffers = [Buffer(name, shape, b.dtype, "shared") for name, b in zip(names, results.buffers, strict=True)]
    rest = (*(lane.var for lane in results.lanes), _position(others))
    return lambda slot: tuple(Load(buffer, (slot, *rest)) for buffer in buffers)
