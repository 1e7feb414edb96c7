"""TMA stores: the fences that let them see a tile, and the waits before that tile is written again.

Unrolled loops around a store take turns between two copies of its tile, so that one fills while the other drains.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from itertools import takewhile

from looprules.analysis.patterns.intrinsics.match_pipeline import is_bulk_store
from looprules.cuda_emit.kernel_ir import KernelIR, effect
from looprules.cuda_emit.tensor_core.multibuffer import in_replica, replicas
from looprules.cuda_emit.threads.accesses import LoweredAccess, touches
from looprules.cuda_emit.threads.barriers import BLOCK_SYNC, WARP_SYNC
from looprules.errors import EmitError
from looprules.target import WARP
from looprules.tir.build import as_int, eq, flat_index, index, within_shape
from looprules.tir.nests import ranges_of
from looprules.tir.nodes import BLOCK_AXES, Body, Buffer, If, Let, Loop, Stmt, Store
from looprules.tir.visit import buffers_read, buffers_written, divisors, map_bodies, own_exprs, statements

FENCE = effect("lr_fence_async_proxy")
# Until the thread's stores have read their tiles. The end of the launch waits for their writes.
AWAIT_STORES = effect("lr_wait_stores<0>")


def order_bulk_stores(kernel: KernelIR) -> KernelIR:
    """A store runs on until its warp is about to fill the tile again, or until other warps could."""
    if not any(map(is_bulk_store, statements(kernel.body))):
        return kernel
    if kernel.threads("threadIdx.x") != WARP:
        raise EmitError(
            f"the bulk stores of `{kernel.name}` need the {WARP} lanes of a warp on the first thread axes"
        )
    doubled: dict[Buffer, Buffer] = {}

    def order(stmt: Stmt, unrolled: tuple[Loop, ...]) -> Stmt:
        around = (*unrolled, stmt) if isinstance(stmt, Loop) and stmt.kind == "unroll" else ()
        return map_bodies(stmt, lambda body: order_all(body, around))

    def order_all(body: Body, unrolled: tuple[Loop, ...]) -> Body:
        tiles = buffers_read(tuple(filter(is_bulk_store, body)))
        parts: list[Body] = [
            (AWAIT_STORES, stmt) if stmt == BLOCK_SYNC else (order(stmt, unrolled),) for stmt in body
        ]
        if not tiles:
            return sum(parts, ())
        if not _are_filled_first(set(tiles), body, kernel):
            raise EmitError(
                f"the bulk stores of `{kernel.name}` must follow, in one loop, all the code by which "
                "several threads fill their tiles"
            )
        fills = [n for n, stmt in enumerate(body) if set(tiles) & set(buffers_written(stmt))]
        turn = flat_index([loop.var for loop in unrolled], [loop.extent for loop in unrolled])
        wait: Stmt = AWAIT_STORES
        copies = {}
        if math.prod(as_int(loop.extent) or 1 for loop in unrolled) > 1:
            wait, copies = If(eq(turn, 0), (wait,), (effect("lr_wait_stores<1>"),)), replicas(tiles, 2)
        parts[fills[0]] = (wait, WARP_SYNC, *parts[fills[0]])
        parts[fills[-1]] += (FENCE,)
        doubled.update(copies)
        return in_replica((*sum(parts, ()), effect("lr_commit_stores")), copies, turn % 2)

    body = order_all(kernel.body, ())
    return replace(kernel, body=in_replica(body, doubled, index(0)))


def _are_filled_first(tiles: set[Buffer], body: Body, kernel: KernelIR) -> bool:
    """Whether only `body` uses `tiles`, and writes them before the last barrier ahead of its stores."""

    def uses(code: Body) -> list[bool]:
        return [touch.writes for touch in touches(code, kernel.facts) if touch.element.buffer in tiles]

    ahead = tuple(takewhile(lambda stmt: not is_bulk_store(stmt), body))
    barriers = [n for n, stmt in enumerate(ahead) if stmt in (WARP_SYNC, BLOCK_SYNC)]
    return (
        any(uses(ahead))
        and bool(barriers)
        and uses(body) == uses(kernel.body)
        and not any(uses(body[barriers[-1] :]))
    )


def fill_tiles_whole(kernel: KernelIR) -> KernelIR:
    """TMA drops what lies past a tensor's edges, so the code before it need not branch around those elements."""
    if not any(map(is_bulk_store, statements(kernel.body))):
        return kernel

    def unguarded(body: Body, path: tuple[Stmt, ...], is_before_store: bool = False) -> Body:
        is_before_store |= any(map(is_bulk_store, body))
        result: Body = ()
        for stmt in body:
            if is_before_store and isinstance(stmt, If) and _is_harmless(stmt, path, kernel):
                result += stmt.then
            else:
                result += (
                    map_bodies(stmt, partial(unguarded, path=(*path, stmt), is_before_store=is_before_store)),
                )
        return result

    return replace(kernel, body=unguarded(kernel.body, ()))


def _is_harmless(branch: If, path: tuple[Stmt, ...], kernel: KernelIR) -> bool:
    """Whether `branch`, if taken wrongly, would only put garbage in places on the chip that are its own."""
    loops = [stmt for stmt in path if isinstance(stmt, Loop)]
    facts = kernel.facts.with_loops(ranges_of(loop for loop in loops if not loop.thread))

    def is_safe(touch: LoweredAccess) -> bool:
        buffer = touch.element.buffer
        is_own = buffer in kernel.written_once if touch.writes else buffer.scope != "global"
        return (
            is_own
            and all(map(facts.is_index, touch.element.indices))
            and facts.prove(within_shape(touch.element))
        )

    return (
        not branch.otherwise
        and all(kernel.threads(axis) == 1 or any(x.thread == axis for x in loops) for axis in BLOCK_AXES)
        and all(isinstance(stmt, Let | Store) for stmt in branch.then)
        and all(
            divisor.dtype.is_float or as_int(divisor)
            for stmt in branch.then
            for expr in own_exprs(stmt)
            for divisor in divisors(expr)
        )
        and all(map(is_safe, touches(branch.then, facts)))
    )
