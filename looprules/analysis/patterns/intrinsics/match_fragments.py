"""Fragments: which lane of a warp holds which elements of a tensor-core tile.

Four neighbouring lanes share a row, and each has two neighbouring columns out of every eight. A 16-bit left operand is
spread in the same way as a tile of sums, so the result of one product can enter the next without moving.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.memory.accesses import Access, accesses_to
from looprules.target import WARP
from looprules.tir.build import as_int, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import BLOCK_AXES, Buffer, Expr, Loop, Stmt, Var

# The loop variable of each thread axis of a block, with its extent.
Threads: TypeAlias = Mapping[str, tuple[Var, Expr]]


@dataclass(frozen=True)
class Warps:
    """A block's threads as `count` warps. The number of a lane is made of the variables `digits`."""

    lane: Expr
    digits: tuple[Var, ...]
    warp: Var
    count: int

    @property
    def first_lane(self) -> dict[Var, Expr]:
        return dict.fromkeys(self.digits, index(0))


def threads_in(loops: Iterable[Loop]) -> Threads:
    return {str(loop.thread): (loop.var, loop.extent) for loop in loops if loop.thread in BLOCK_AXES}


def warps_of(threads: Threads) -> Warps | None:
    """None unless threadIdx.x, alone or with threadIdx.y, is the lanes, and the next axis is the warps."""
    lane, lanes, digits = index(0), 1, list[Var]()
    axes = [threads.get(axis, (Var("warp"), index(1))) for axis in BLOCK_AXES]
    while len(axes) > 1 and lanes < WARP:
        var, extent = axes.pop(0)
        lane, lanes, digits = var * lanes + lane, lanes * (as_int(extent) or 0), [*digits, var]
    (warp, count), *rest = axes
    if lanes != WARP or any(as_int(extent) != 1 for _, extent in rest):
        return None
    return Warps(lane, tuple(digits), warp, as_int(count) or 1)


def fragment_position(register: Expr, lane: Expr) -> tuple[Expr, Expr]:
    """The row, among a warp's 16, and the column of what `lane` holds in `register`."""
    return register // 2 % 2 * 8 + lane // 4, register // 4 * 8 + lane % 4 * 2 + register % 2


def own_columns(operand: DType) -> int:
    """How many neighbouring columns of a left operand a lane has: a word's worth, out of every four words."""
    return 4 // operand.bytes


def why_not_in_registers(operand: Buffer, product: Loop, launch: Stmt, facts: Facts) -> str | None:
    """None if only `product`, and the lanes that give it each element, touch its left `operand`."""
    found = accesses_to(operand, launch)
    reads = [access for access in found if product.var in access.ranges]
    ours = warps_of(threads_in(reads[0].context.loops))
    if ours is None or len(set(access.indices for access in reads)) > 1:
        return f"It must read `{operand.name}` as its left operand alone."
    warp_of = inverse_of(reads[0].indices, reads[0].ranges, facts)

    def is_own(access: Access) -> bool:
        theirs, known = warps_of(threads_in(access.context.loops)), access.facts(facts)
        if theirs is None or theirs.count != ours.count:
            return False
        row, column = access.indices[-2:]
        warp = warp_of.at(access.indices).get(ours.warp)
        same_warp = ours.count == 1 or (warp is not None and known.equal(warp, theirs.warp))
        return same_warp and known.equal(row % 8 * 4 + column // own_columns(operand.dtype) % 4, theirs.lane)

    for access in found:
        if access not in reads and not is_own(access):
            where = f" in block `{access.block.name}`" if access.block else ""
            return f"`{access.load}`{where} may be in the registers of another thread."
    return None
