"""Arguments that Schedule takes as TVM does, and the values of them that have no meaning here."""

from __future__ import annotations

from looprules.errors import ScheduleError
from looprules.primitives.cache.reindex import without_locals
from looprules.primitives.support.def_use import BufferArg, buffer_of
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.tir.nodes import Expr, Load, PrimFunc
from looprules.tir.visit import loads


def require_unit_iters(preserve_unit_iters: bool) -> None:
    if not preserve_unit_iters:
        raise ScheduleError(
            f"preserve_unit_iters={preserve_unit_iters!r} is not supported: an iterator always stays bound to "
            "its loops, even those of one iteration. Leave the argument out."
        )


def require_default_place(index: int) -> None:
    if index != -1:
        raise ScheduleError(
            f"index={index!r} is not supported: a producer goes just before its first consumer, and a consumer "
            "just after its last producer. Leave the argument out, and use move_before."
        )


def require_no_index_map(consumer_blocks: object) -> None:
    if callable(consumer_blocks):
        raise ScheduleError(
            "a reindexed cache takes no index map: it is indexed by the block's iterators, so give the block "
            "the layout first, with transform_block_layout. The fourth argument is `consumer_blocks`."
        )


def load_of(func: PrimFunc, block: str, read: Expr | BufferArg) -> Expr:
    """A load of `block`, over its iterators. A buffer will do if the block loads one element of it."""
    site = find_block(func, block)
    if isinstance(read, Load):
        return without_locals(site.stmt, read)
    if isinstance(read, Expr):
        return read
    with refusing("cache a read of", site):
        buffer = buffer_of(site.stmt, read, "read")
        found = dict.fromkeys(without_locals(site.stmt, x) for x in loads(site.stmt) if x.buffer is buffer)
        if len(found) > 1:
            listed = ", ".join(f"`{load}`" for load in found)
            raise Obstacle(f"It loads {listed}. Pass one of those loads, or use cache_read.")
    return next(iter(found))
