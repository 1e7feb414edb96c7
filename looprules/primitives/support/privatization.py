"""Dependences that do not prevent parallelism: reduction accumulators and privatisable temporaries."""

from __future__ import annotations

from collections.abc import Callable

from looprules.analysis.memory.accesses import accesses, accesses_to
from looprules.analysis.memory.dependence import starts_afresh
from looprules.analysis.memory.ownership import provides
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.indexed.match_atomic import is_atomic
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.primitives.support.def_use import block_around, outside, readers, shared_depth, writers
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.reorder_checks import require_unordered_reduction
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.nodes import Block, Buffer, Loop, Stmt, Var
from looprules.tir.visit import blocks, buffers_read


def accumulators(site: Site[Loop], chosen: Callable[[Block], bool]) -> tuple[dict[Buffer, Block], str]:
    """The targets of the `chosen` blocks in a loop whose updates may come in any order, each with its block.

    Also returns a remark, to end a refusal with, on why another chosen block's may not.
    """
    found: dict[Buffer, Block] = {}
    remark = ""
    for block in filter(chosen, blocks(site.stmt)):
        try:
            require_unordered_reduction(find_block(site.func, block.name), site)
            for access in accesses(site.stmt):
                if access.buffer in footprint(block).writes and access.block is not block:
                    raise Obstacle(
                        f"`{access.buffer.name}` is used while block `{block.name}` still updates it."
                    )
        except Obstacle as obstacle:
            remark = f"\n{obstacle}"
        else:
            found.update(dict.fromkeys(footprint(block).writes, block))
    return found, remark


def atomic_targets(loop: Loop) -> set[Buffer]:
    """The buffers that, in `loop`, only one atomic block touches."""
    return {
        buffer
        for block in filter(is_atomic, blocks(loop))
        for buffer in footprint(block).writes
        if all(access.block is block for access in accesses_to(buffer, loop))
    }


def scratch(site: Site[Loop], loop: Var) -> list[Buffer]:
    """The temporaries that each iteration of `loop`, in or at `site`, fills before it reads them.

    Nothing else reads them, so every iteration might as well have a copy of its own.
    """
    inner = find_loop(site.func, loop)
    written = footprint(inner.stmt).writes
    return [buffer for buffer in site.func.temps if buffer in written and _is_scratch(inner, buffer)]


def _is_scratch(loop: Site[Loop], buffer: Buffer) -> bool:
    reads = readers(loop.func, buffer)
    writes = [write for write in writers(loop.func, buffer) if loop.holds(write)]
    return not outside(loop, reads) and all(
        any(_feeds(w, read, buffer, loop) for w in writes) for read in reads
    )


def _feeds(write: Site[Stmt], read: Site[Stmt], buffer: Buffer, loop: Site[Loop]) -> bool:
    """Whether `write` stores all that `read` loads from `buffer`, earlier in the same iteration of `loop`."""
    if write.route >= read.route:
        return False
    depth = shared_depth(write, [read])
    first, second = write.ancestor(depth), read.ancestor(depth)
    if first.route == second.route:
        return _is_accumulated(write, read, buffer, loop)
    stores = [access for access in accesses_to(buffer, first.stmt) if access.is_write]
    loads = [access for access in accesses_to(buffer, second.stmt) if not access.is_write]
    return all(any(provides(store, load, first.facts) for store in stores) for load in loads)


def _is_accumulated(write: Site[Stmt], read: Site[Stmt], buffer: Buffer, loop: Site[Loop]) -> bool:
    """Whether `write` is the init, and `read` an update, of a reduction that lies wholly inside `loop`."""
    site = block_around(read)
    block = site.stmt
    if not isinstance(block, Block) or not site.holds(write) or buffer in buffers_read(block.init):
        return False
    nest = site.ancestor(len(loop.parents) + 1)
    return match_reduction(block, nest.facts) is not None and starts_afresh(
        nest.stmt, block, buffer, nest.facts
    )
