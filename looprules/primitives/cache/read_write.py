"""cache_read and cache_write: a cache with the buffer's own shape and indices, of which a box is copied."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from looprules.analysis.memory.accesses import Access, accesses_to
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.memory.regions import span_of
from looprules.primitives.cache.cache import (
    Cache,
    read_through,
    redirect_writes,
    sole_element,
    stores_to,
    whole_nest,
    write_back,
    write_through,
)
from looprules.primitives.support.build_nest import nest_over, new_iterator, outer_variables
from looprules.primitives.support.cleanup import replace_loads
from looprules.primitives.support.def_use import (
    BufferArg,
    block_around,
    buffer_of,
    readers,
    shared_depth,
    writers,
)
from looprules.primitives.support.refusals import refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import index
from looprules.tir.nodes import Block, Buffer, Load, PrimFunc, Scope, Stmt
from looprules.tir.visit import replace_buffers


def cache_read(
    func: PrimFunc, block: str, buffer: BufferArg, scope: Scope, consumer_blocks: Sequence[str] = ()
) -> tuple[PrimFunc, str]:
    """Copies the region of `buffer` that its readers need to a new temporary, which they read instead.

    The readers are `block` and `consumer_blocks`; if none are given and the buffer no longer changes, all
    the blocks that read it. Legal when the buffer does not change between the copy and those reads.
    """
    site = find_block(func, block)
    with refusing("cache a read of", site):
        source = buffer_of(site.stmt, buffer, "read")
        func, cache = _like(func, source, scope)
        names = dict.fromkeys((block, *(consumer_blocks or _fellow_readers(site, source))))
        consumers = sorted((find_block(func, name) for name in names), key=lambda found: found.route)
        place = _outermost_place(consumers, source)
        window = place.siblings[place.position : consumers[-1].route[len(place.parents)][1] + 1]
        found = (access for stmt in window for access in accesses_to(source, stmt))
        reads = [a for a in found if not a.is_write and any(b.name in names for b in a.context.blocks)]
        served = [
            replace_loads(c.stmt, [source], lambda load: cache.at(load.indices), func) for c in consumers
        ]
        return read_through(
            func, place, [_over_box(cache.fill(), reads, place)], cast(list[Block], served)
        ), cache.name


def cache_write(
    func: PrimFunc, block: str, buffer: BufferArg, scope: Scope, consumer_blocks: Sequence[str] = ()
) -> tuple[PrimFunc, str]:
    """Makes `block` write a new temporary, and copies the region written to `buffer` after the block's nest.

    `consumer_blocks` read the temporary too. Legal when the block stores every element of that region.
    """
    site = find_block(func, block)
    with refusing("cache a write of", site):
        target = buffer_of(site.stmt, buffer, "write")
        func, cache = _like(func, target, scope)
        site = find_block(func, block)
        if target in footprint(site.stmt).reads:
            element = sole_element(site, target)
            producer = redirect_writes(site, element, cache.at(element.indices))
        else:
            producer = cast(Block, replace_buffers((site.stmt,), {target: cache.buffer})[0])
        func = write_through(site, cache, producer, consumer_blocks, lambda load: cache.at(load.indices))
        nest = whole_nest(site := find_block(func, block))
        return write_back(
            site, cache, _over_box(cache.drain(), stores_to(cache.buffer, nest.stmt), nest)
        ), cache.name


def _like(func: PrimFunc, buffer: Buffer, scope: Scope) -> tuple[PrimFunc, Cache]:
    axes = [new_iterator(n, "spatial", extent, index(0)) for n, extent in enumerate(buffer.shape)]
    return Cache.declare(func, buffer.name, scope, axes, Load(buffer, tuple(axis.var for axis in axes)))


def _over_box(copy: Block, region: Sequence[Access], beside: Site[Stmt]) -> Stmt:
    """`copy` in a nest over the box around the elements that the accesses of `region` touch."""
    facts, outer = beside.facts, outer_variables(beside)
    spans = [
        span_of(((access.indices[n], access) for access in region), it.extent, facts, outer)
        for n, it in enumerate(copy.iters)
    ]
    return nest_over(copy, spans, facts, preserve_unit_loops=not outer)


def _fellow_readers(site: Site[Block], buffer: Buffer) -> list[str]:
    found = [block_around(read) for read in readers(site.func, buffer)]
    tops = [read.route[0] for read in found]
    if any(write.route[0] >= min(tops) for write in writers(site.func, buffer)):
        return []
    return [read.stmt.name for read in found if isinstance(read.stmt, Block)]


def _outermost_place(consumers: Sequence[Site[Block]], buffer: Buffer) -> Site[Stmt]:
    """The copy goes as far out as it can without leaving a loop in which the buffer is produced."""
    first = consumers[0]
    limit = min(shared_depth(first, consumers), len(first.nest.parents))
    depth = max((shared_depth(first, [write]) for write in writers(first.func, buffer)), default=0)
    depth = min(depth, limit)
    # A nested block's buffers and variables mean nothing outside the block around it.
    depth = max(
        [depth, *(n + 1 for n, parent in enumerate(first.parents[:limit]) if isinstance(parent, Block))]
    )
    return first.ancestor(depth)
