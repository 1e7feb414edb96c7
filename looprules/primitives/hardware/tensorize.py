"""tensorize, pipeline, swizzle and persist: checked annotations for tensor cores, TMA and cp.async."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.intrinsics.match_fragments import threads_in
from looprules.analysis.patterns.intrinsics.match_intrinsic import BULK_STORE, left_operand, match_intrinsic
from looprules.analysis.patterns.intrinsics.match_pipeline import why_not_pipelined, why_not_stored_late
from looprules.primitives.support.refusals import Refusal
from looprules.primitives.support.sites import Site, find_loop
from looprules.tir.annotations import (
    LEFT_IN_REGISTERS,
    MIRRORED,
    PERSISTENT,
    STAGES,
    SWIZZLE,
    TEAMS,
    TENSORIZE,
    TURNS,
)
from looprules.tir.attrs import Attrs, AttrValue
from looprules.tir.nodes import Loop, PrimFunc, Var


def tensorize(func: PrimFunc, loop: Var, intrinsic: str) -> PrimFunc:
    """Has one instruction do the work of `loop`. Legal when they mean the same: see `match_intrinsic`."""
    site = find_loop(func, loop)
    launch, found = (
        site.ancestor(0),
        match_intrinsic(intrinsic, site.stmt, site.facts, threads_in(site.loops)),
    )
    if isinstance(found, str):
        raise Refusal("tensorize", site, f"It is not what `{intrinsic}` does: {found}.")
    if intrinsic == BULK_STORE and (why := why_not_stored_late(site.stmt, (launch.stmt,), launch.facts)):
        raise Refusal("tensorize", site, why)
    return site.replace(_annotated(site, TENSORIZE, intrinsic))


def operand_from_registers(func: PrimFunc, loop: Var) -> PrimFunc:
    """Has a tensorized product take its left operand from registers, which then never reaches shared memory.

    Legal when each element is written, and otherwise read, only by the lane that gives it to the instruction.
    """
    site = find_loop(func, loop)
    launch = site.ancestor(0)
    found = left_operand(site.stmt, launch.stmt, site.facts, launch.facts, threads_in(site.loops))
    if isinstance(found, str):
        raise Refusal("keep in registers the operand of", site, found)
    return site.replace(_annotated(site, LEFT_IN_REGISTERS, 1))


def pipeline(func: PrimFunc, loop: Var, stages: int, turns: bool = False) -> PrimFunc:
    """Fills the shared tiles of `loop` up to `stages - 1` iterations ahead of their use.

    Legal when each iteration has tiles of its own, which come from memory that the launch does not write.
    With `turns`, the warpgroups of a loop with two products use the tensor cores one after another (ping-pong).
    """
    site = find_loop(func, loop)
    new = _annotated(site, STAGES, stages)
    if why := why_not_pipelined(new, (site.ancestor(0).stmt,)):
        raise Refusal("pipeline", site, why)
    return site.replace(replace(new, annotations=_flagged(new.annotations, TURNS, turns)))


def swizzle(func: PrimFunc, loop: Var) -> PrimFunc:
    """Permutes the 16-byte pieces in each row of the shared tiles that `loop` fills, against bank conflicts."""
    site = find_loop(func, loop)
    if not any(buffer.scope == "shared" for buffer in footprint(site.stmt).writes):
        raise Refusal("swizzle the tiles of", site, "It writes no shared memory.")
    return site.replace(_annotated(site, SWIZZLE, 1))


def persist(func: PrimFunc, loop: Var, blocks: int, teams: int = 1, mirrored: bool = False) -> PrimFunc:
    """Shares the iterations of a loop on blockIdx.x among at most `blocks` thread blocks.

    In such a persistent kernel TMA loads run on from one iteration into the next. With `teams` copies of its
    threads, which take the iterations in turn, one team's epilogue overlaps the next team's products.
    If `mirrored`, a block follows each iteration with the one as far from the other end, which evens out work
    that grows along the loop.
    """
    site = find_loop(func, loop)
    if site.stmt.thread != "blockIdx.x" or site.parents:
        raise Refusal("persist", site, "It must be the outermost loop, and bound to blockIdx.x.")
    if not all(type(count) is int and count > 0 for count in (blocks, teams)):
        raise Refusal("persist", site, "`blocks` and `teams` must be positive integers.")
    annotations = _flagged(site.stmt.annotations, MIRRORED, mirrored).set(PERSISTENT, blocks).without(TEAMS)
    return site.replace(
        replace(site.stmt, annotations=annotations.set(TEAMS, teams) if teams > 1 else annotations)
    )


def _flagged(annotations: Attrs, key: str, is_set: bool) -> Attrs:
    return annotations.set(key, 1) if is_set else annotations.without(key)


def _annotated(site: Site[Loop], key: str, value: AttrValue) -> Loop:
    return replace(site.stmt, annotations=site.stmt.annotations.set(key, value))
