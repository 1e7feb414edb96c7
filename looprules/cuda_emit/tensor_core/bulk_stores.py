"""TMA stores: the fences that let them see a tile, and the waits before that tile is written again."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from looprules.analysis.patterns.match_pipeline import is_bulk_store
from looprules.cuda_emit.kernel_ir import KernelIR, effect
from looprules.cuda_emit.threads.accesses import touches
from looprules.cuda_emit.threads.barriers import BLOCK_SYNC, WARP_SYNC
from looprules.errors import EmitError
from looprules.target import WARP
from looprules.tir.nodes import Body, Buffer
from looprules.tir.visit import buffers_read, buffers_written, map_bodies, statements

FENCE = effect("lr_fence_async_proxy")
# Until the thread's stores have read their tiles. The end of the launch waits for their writes.
AWAIT_STORES = effect("lr_wait_stores")


def order_bulk_stores(kernel: KernelIR) -> KernelIR:
    """A store runs on until its warp is about to fill the tile again, or until other warps could."""
    if not any(map(is_bulk_store, statements(kernel.body))):
        return kernel
    if kernel.threads("threadIdx.x") != WARP:
        raise EmitError(
            f"the bulk stores of `{kernel.name}` need the {WARP} lanes of a warp on the first thread axes"
        )

    def order(body: Body) -> Body:
        tiles = set(buffers_read(tuple(filter(is_bulk_store, body))))
        fills = [n for n, stmt in enumerate(body) if tiles & set(buffers_written(stmt))]
        if tiles and not _are_filled_first(tiles, body, kernel):
            raise EmitError(
                f"the bulk stores of `{kernel.name}` must follow, in one loop, all the code by which "
                "several threads fill their tiles"
            )
        result: Body = ()
        for n, stmt in enumerate(body):
            result += (AWAIT_STORES, WARP_SYNC) if n in fills[:1] else ()
            result += (AWAIT_STORES,) if stmt == BLOCK_SYNC else ()
            result += (map_bodies(stmt, order), FENCE) if n in fills[-1:] else (map_bodies(stmt, order),)
        return result

    return replace(kernel, body=order(kernel.body))


def _are_filled_first(tiles: set[Buffer], body: Body, kernel: KernelIR) -> bool:
    """Whether all writes to `tiles` come before the last barrier ahead of the stores in `body`."""

    def writes(code: Body) -> int:
        return sum(touch.writes and touch.element.buffer in tiles for touch in touches(code, kernel.facts))

    ahead = tuple(takewhile(lambda stmt: not is_bulk_store(stmt), body))
    barriers = [n for n, stmt in enumerate(ahead) if stmt in (WARP_SYNC, BLOCK_SYNC)]
    return bool(barriers) and writes(ahead[: barriers[-1]]) == writes(kernel.body)
