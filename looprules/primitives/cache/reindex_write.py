"""reindex_cache_write: keeping a block's result in a temporary laid out by its spatial iterators."""

from __future__ import annotations

from collections.abc import Sequence

from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.memory.read_write_sets import footprint
from looprules.primitives.support.build_nest import nest_beside, new_iterators
from looprules.primitives.support.cleanup import replace_loads, tidy_block
from looprules.primitives.support.def_use import (
    BufferArg,
    buffer_of,
    drop_unused,
    new_cache,
    outside,
    readers,
    with_temp,
    writers,
)
from looprules.primitives.support.names import new_block_name
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.primitives.support.write_back import (
    redirect_writes,
    require_alone,
    require_complete,
    require_fed,
    sole_element,
    whole_nest,
)
from looprules.tir.build import as_int, index
from looprules.tir.nodes import Block, Expr, Load, PrimFunc, Scope, Store
from looprules.tir.visit import substitute


def reindex_cache_write(
    func: PrimFunc, block: str, buffer: BufferArg, scope: Scope, consumer_blocks: Sequence[str] = ()
) -> tuple[PrimFunc, str | None]:
    """Makes `block` write a new temporary, indexed by its spatial iterators, which `consumer_blocks` read.

    A block that copies it back to `buffer` follows, and is returned, only if `buffer` is a parameter or
    still has readers. Legal when each spatial point has one element of its own, which is all that it touches.
    """
    site = find_block(func, block)
    with refusing("cache a write of", site):
        return _cached(site, buffer, scope, consumer_blocks)


def _cached(
    site: Site[Block], which: BufferArg, scope: Scope, consumer_blocks: Sequence[str]
) -> tuple[PrimFunc, str | None]:
    func, block = site.func, site.stmt
    buffer = buffer_of(block, which, "write")
    target, nest = sole_element(site, buffer), whole_nest(site)
    spatial = [it for it in block.iters if it.kind != "reduce"]
    inverse = inverse_of(target.indices, {it.var: it.extent for it in spatial}, nest.facts)
    if any(it.var not in inverse.values and as_int(it.extent) != 1 for it in spatial):
        raise Obstacle(f"`{target}` is not proved to be a different element at each spatial point.")
    cache = new_cache(func, buffer, tuple(it.extent for it in spatial), scope)
    consumers = [find_block(func, name) for name in dict.fromkeys(consumer_blocks) if name != block.name]
    consumers = [consumer for consumer in consumers if buffer in footprint(consumer.stmt).reads]
    if buffer not in func.temps or outside(site, writers(func, buffer)):
        require_fed(site, consumers, buffer)

    def cached(load: Load) -> Expr:
        point = inverse.at(load.indices)
        return Load(cache, tuple(point.get(it.var, index(0)) for it in spatial))

    func = site.replace(redirect_writes(site, target, Load(cache, tuple(it.var for it in spatial))))
    for consumer in consumers:
        func = find_block(func, consumer.stmt.name).replace(
            replace_loads(consumer.stmt, [buffer], cached, func)
        )
    func = with_temp(func, cache)
    if buffer in func.temps and not readers(func, buffer):
        return drop_unused(func, [buffer]), None

    site = find_block(func, block.name)
    nest, iters = whole_nest(site), new_iterators(spatial)
    require_alone(site, nest, buffer)
    names = {old.var: new.var for old, new in zip(spatial, iters, strict=True)}
    store = Store(
        buffer,
        tuple(substitute(value, names) for value in target.indices),
        Load(cache, tuple(names.values())),
    )
    back = tidy_block(Block(new_block_name(func, cache.name), iters, (store,)), func)
    back_nest = nest_beside(site, nest, back)
    if any(it.kind == "reduce" for it in block.iters):
        require_complete(nest, back_nest, cache)
    return nest.replace(nest.stmt, back_nest), back.name
