"""cache_read and cache_write: a copy of a region of a buffer, with the buffer's own shape and indices."""

from __future__ import annotations

from collections.abc import Sequence

from looprules.analysis.memory.accesses import Access, accesses_to
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.memory.regions import span_of
from looprules.primitives.support.build_nest import nest_over, new_iterator, outer_variables
from looprules.primitives.support.cleanup import replace_loads
from looprules.primitives.support.def_use import (
    BufferArg,
    Window,
    block_around,
    buffer_of,
    new_cache,
    readers,
    shared_depth,
    with_temp,
    writers,
)
from looprules.primitives.support.names import new_block_name
from looprules.primitives.support.refusals import refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.primitives.support.write_back import (
    redirect_writes,
    require_alone,
    require_complete,
    require_fed,
    sole_element,
    whole_nest,
)
from looprules.tir.build import index
from looprules.tir.nodes import Block, Buffer, Load, PrimFunc, Scope, Stmt, Store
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
        cache = new_cache(func, source, source.shape, scope)
        names = dict.fromkeys((block, *(consumer_blocks or _fellow_readers(site, source))))
        consumers = sorted((find_block(func, name) for name in names), key=lambda found: found.route)
        window = _window(consumers, source)
        window.require_unchanged([source])
        found = (access for stmt in window.stmts for access in accesses_to(source, stmt))
        reads = [a for a in found if not a.is_write and any(b.name in names for b in a.context.blocks)]
        name = new_block_name(func, cache.name)
        func = window.first.replace(_copy(name, source, cache, reads, window.first), window.first.stmt)
        return with_temp(_read_instead(func, list(names), source, cache), cache), name


def _fellow_readers(site: Site[Block], buffer: Buffer) -> list[str]:
    found = [block_around(read) for read in readers(site.func, buffer)]
    tops = [read.route[0] for read in found]
    if any(write.route[0] >= min(tops) for write in writers(site.func, buffer)):
        return []
    return [read.stmt.name for read in found if isinstance(read.stmt, Block)]


def _window(consumers: Sequence[Site[Block]], buffer: Buffer) -> Window:
    """The copy goes as far out as it can without leaving a loop in which the buffer is produced."""
    first = consumers[0]
    limit = min(shared_depth(first, consumers), len(first.nest.parents))
    depth = max((shared_depth(first, [write]) for write in writers(first.func, buffer)), default=0)
    depth = min(depth, limit)
    # A nested block's buffers and variables mean nothing outside the block around it.
    depth = max(
        [depth, *(n + 1 for n, parent in enumerate(first.parents[:limit]) if isinstance(parent, Block))]
    )
    start = first.ancestor(depth)
    return Window(start, start.siblings[start.position : consumers[-1].route[depth][1] + 1])


def cache_write(
    func: PrimFunc, block: str, buffer: BufferArg, scope: Scope, consumer_blocks: Sequence[str] = ()
) -> tuple[PrimFunc, str]:
    """Makes `block` write a new temporary, and copies the region written to `buffer` after the block's nest.

    `consumer_blocks` read the temporary too. Legal when the block stores every element of that region.
    """
    site = find_block(func, block)
    with refusing("cache a write of", site):
        target = buffer_of(site.stmt, buffer, "write")
        cache, nest = new_cache(func, target, target.shape, scope), whole_nest(site)
        require_alone(site, nest, target)
        names = [name for name in consumer_blocks if name != block]
        require_fed(site, [find_block(func, name) for name in names], target)
        if target in footprint(site.stmt).reads:
            element = sole_element(site, target)
            func = site.replace(redirect_writes(site, element, Load(cache, element.indices)))
        else:
            func = site.replace(*replace_buffers((site.stmt,), {target: cache}))
        nest, name = whole_nest(find_block(func, block)), new_block_name(func, cache.name)
        writes = [access for access in accesses_to(cache, nest.stmt) if access.is_write]
        back = _copy(name, cache, target, writes, nest)
        require_complete(nest, back, cache)
        return with_temp(_read_instead(nest.replace(nest.stmt, back), names, target, cache), cache), name


def _copy(name: str, source: Buffer, target: Buffer, region: Sequence[Access], beside: Site[Stmt]) -> Stmt:
    """A nest that copies the box around the elements that the accesses of `region` touch."""
    facts, outer = beside.facts, outer_variables(beside)
    spans = [
        span_of(((access.indices[n], access) for access in region), extent, facts, outer)
        for n, extent in enumerate(source.shape)
    ]
    iters = tuple(new_iterator(n, "spatial", e, index(0)) for n, e in enumerate(source.shape))
    element = tuple(it.var for it in iters)
    block = Block(name, iters, (Store(target, element, Load(source, element)),))
    return nest_over(block, spans, facts, preserve_unit_loops=not outer)


def _read_instead(func: PrimFunc, names: Sequence[str], source: Buffer, cache: Buffer) -> PrimFunc:
    for name in names:
        site = find_block(func, name)
        func = site.replace(replace_loads(site.stmt, [source], lambda load: Load(cache, load.indices), func))
    return func
