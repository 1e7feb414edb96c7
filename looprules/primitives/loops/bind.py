"""Primitives that say how a loop's iterations run: on threads, in a vector, in parallel or unrolled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, TypeAlias, cast, get_args

from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.dependence import Independent, carried_dependence
from looprules.analysis.patterns.match_scan import match_scan
from looprules.analysis.patterns.reduction_loops import reduce_loops
from looprules.primitives.support.cooperative_fetch import require_cooperative
from looprules.primitives.support.privatization import accumulators, atomic_targets, scratch
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.reorder_checks import has_init_first
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.build import as_int
from looprules.tir.nodes import BLOCK_AXES, GRID_AXES, Block, Buffer, Loop, PrimFunc, Scope, ThreadAxis, Var
from looprules.tir.visit import blocks, statements

# A virtual thread is an iteration of a serial loop, here as in the parser.
VirtualAxis: TypeAlias = Literal["vthread", "vthread.x", "vthread.y", "vthread.z"]


def bind(func: PrimFunc, loop: Var, axis: ThreadAxis | VirtualAxis) -> PrimFunc:
    """Spreads a loop over a thread axis. Legal when no iteration touches what another writes.

    Threads, and the blocks of a cluster, may also share a reduction whose order does not matter, or a
    scan that has an associative merge. Inside a loop on the same axis, threads may share the filling of a
    shared tile: see `cooperative_fetch`.
    """
    site = find_loop(func, loop)
    if axis in get_args(VirtualAxis):
        return site.replace(replace(site.stmt, kind="serial", thread=None))
    with refusing("bind", site):
        if axis not in get_args(ThreadAxis):
            raise Obstacle(f"{axis!r} is not a thread axis: use one of {', '.join(get_args(ThreadAxis))}.")
        for other in statements(site.stmt.body):
            if isinstance(other, Loop) and other.thread == axis:
                raise Obstacle(f"Loop `{other.var.name}`, inside it, is already bound to {axis}.")
        outer = [other for other in site.parents if isinstance(other, Loop) and other.thread == axis]
        for other in outer:
            require_cooperative(site, other)
        is_block = axis not in BLOCK_AXES
        private: tuple[Scope, ...] = ("local", "shared") if is_block else ("local",)
        _require_parallel(site, may_reduce=not (outer or axis in GRID_AXES), private=private)
    return site.replace(replace(site.stmt, kind="thread_binding", thread=cast(ThreadAxis, axis)))


def vectorize(func: PrimFunc, loop: Var) -> PrimFunc:
    """Marks a loop of constant extent whose iterations are independent, or the steps of a reduction or a scan."""
    site = find_loop(func, loop)
    with refusing("vectorize", site):
        _require_constant(site.stmt)
        _require_parallel(site, may_reduce=True, private=("local",), in_order=True)
    return site.replace(replace(site.stmt, kind="vectorized", thread=None))


def parallel(func: PrimFunc, loop: Var) -> PrimFunc:
    """Marks a loop whose iterations are independent."""
    site = find_loop(func, loop)
    with refusing("parallelize", site):
        _require_parallel(site, may_reduce=False, private=("local",))
    return site.replace(replace(site.stmt, kind="parallel", thread=None))


def unroll(func: PrimFunc, loop: Var) -> PrimFunc:
    """Marks a loop of constant extent to be written out in full."""
    site = find_loop(func, loop)
    with refusing("unroll", site):
        _require_constant(site.stmt)
    return site.replace(replace(site.stmt, kind="unroll", thread=None))


def _require_constant(loop: Loop) -> None:
    if as_int(loop.extent) is None:
        raise Obstacle(f"Its extent `{loop.extent}` is not a constant. Split it, and mark the inner loop.")


def _require_parallel(
    site: Site[Loop], may_reduce: bool, private: tuple[Scope, ...], in_order: bool = False
) -> None:
    """`private` are the scopes of which each iteration gets its own memory. One thread runs them `in_order`."""
    loop, facts = site.stmt, site.facts
    if as_int(loop.extent) == 1:
        return

    def reduces(block: Block) -> bool:
        return bool(reduce_loops(block, [loop.var]))

    reduced, remark = accumulators(site, reduces) if may_reduce else ({}, "")
    ignored = {
        *reduced,
        *(_scan_states(site, reduces, in_order) if may_reduce else ()),
        *atomic_targets(loop),
    }
    verdict = carried_dependence(loop, facts, ignored)
    if not isinstance(verdict, Independent):
        own = [buffer for buffer in scratch(site, loop.var) if buffer.scope in private]
        verdict = carried_dependence(loop, facts, {*ignored, *own}) if own else verdict
    if not isinstance(verdict, Independent):
        if not may_reduce and any(map(reduces, blocks(loop))):
            remark = (
                f"\n`{loop.var.name}` is a reduce loop: bind it to threadIdx or clusterRank, or use rfactor."
            )
        raise Obstacle(verdict.describe() + remark)


def _scan_states(site: Site[Loop], chosen: Callable[[Block], bool], in_order: bool) -> dict[Buffer, Block]:
    """The state of the `chosen` scans in a loop, which lowering hands from each iteration to the next."""
    found: dict[Buffer, Block] = {}
    for block in filter(chosen, blocks(site.stmt)):
        scan = match_scan(block, site.facts)
        if scan and (scan.merge or in_order) and has_init_first(find_block(site.func, block.name)):
            state = {target.buffer for target in scan.targets}
            if all(access.block is block for access in accesses(site.stmt) if access.buffer in state):
                found |= dict.fromkeys(state, block)
    return found
