"""reindex_cache_write: keeping a block's result in a temporary laid out by its spatial iterators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looprules.analysis.accesses import accesses_to, footprint
from looprules.analysis.dependence import starts_afresh
from looprules.analysis.owners import inverse_of, owned_loops, provides
from looprules.primitives.flow import (
    BufferArg,
    Window,
    buffer_of,
    drop_unused,
    name_of,
    new_cache,
    outside,
    readers,
    writers,
)
from looprules.primitives.nests import loops_below, nest_beside, new_iterators
from looprules.primitives.simplify import block_facts, reduce_loops, replace_loads, tidy_block
from looprules.primitives.tree import (
    Obstacle,
    Site,
    find_block,
    find_loop,
    new_block_name,
    refusing,
    symbols,
    why_not,
    with_temp,
)
from looprules.tir.build import as_int, index
from looprules.tir.nodes import Block, Body, Buffer, Expr, If, Load, PrimFunc, Scope, Stmt, Store
from looprules.tir.visit import loads, map_accesses, substitute, variables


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


def why_not_reindex_cache_write(
    func: PrimFunc, block: str, buffer: BufferArg, scope: Scope = "local", consumer_blocks: Sequence[str] = ()
) -> str | None:
    return why_not(lambda: _cached(find_block(func, block), buffer, scope, consumer_blocks))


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


def whole_nest(site: Site[Block]) -> Site[Stmt]:
    """The block's own nest, widened if need be to hold all its reduce loops."""
    reducing = reduce_loops(site.stmt, (loop.var for loop in site.loops))
    return find_loop(site.func, reducing[0]).nest if reducing else site.nest


def sole_element(site: Site[Block], buffer: Buffer) -> Load:
    """The one element of `buffer` that an instance of the block touches, in terms of its spatial iterators."""
    block = site.stmt
    found = accesses_to(buffer, block)
    target = next(access.load for access in found if access.is_write)
    facts = block_facts(block, site.func)
    for access in found:
        if access.block is not block or not all(map(facts.equal, access.written, target.indices)):
            raise Obstacle(f"It touches `{access.load}` as well as `{target}`, or does so in a nested block.")
    target = Load(buffer, tuple(map(facts.simplify_index, target.indices)))
    known = {*(it.var for it in block.iters if it.kind != "reduce"), *symbols(site.func)}
    if len(loads(target)) > 1 or not known.issuperset(variables(target)):
        raise Obstacle(f"`{target}` depends on more than the block's spatial iterators.")
    return target


def redirect_writes(site: Site[Block], target: Load, cached: Load) -> Block:
    """The block with `cached` for `target`. If it builds on what `target` held, it starts from that."""
    block, nest = site.stmt, whole_nest(site)
    is_reduction = any(it.kind == "reduce" for it in block.iters)
    first = block.init if is_reduction else block.init + block.body
    start, is_stored = _until_stored(first, target.buffer, cached)
    if not is_stored:
        start = (Store(cached.buffer, cached.indices, target), *_redirected(first, target.buffer, cached))
    rest = _redirected(block.body, target.buffer, cached)
    new = replace(block, init=start, body=rest) if is_reduction else replace(block, init=(), body=start)
    if target.buffer in footprint(new).reads:
        # The source is only updated after the nest, so no point may start from it twice.
        changed = site.replace(new)
        moved = whole_nest(find_block(changed, block.name))
        writes = [access for access in accesses_to(cached.buffer, moved.stmt) if access.is_write]
        loops = [loop.var for loop in loops_below(site, nest)]
        if is_reduction:
            is_once = starts_afresh(moved.stmt, new, cached.buffer, nest.facts)
        else:
            is_once = len(owned_loops(writes, loops, nest.facts)) == len(loops)
        if not is_once:
            raise Obstacle(
                f"It builds on `{target}`, and is not proved to start on each element exactly once."
            )
    return new


def _redirected(body: Body, buffer: Buffer, cached: Load) -> Body:
    return map_accesses(body, lambda load: cached if load.buffer is buffer else load)


def _until_stored(body: Body, buffer: Buffer, cached: Load) -> tuple[Body, bool]:
    """`body` writing `cached`, and whether its first store to `buffer` is sure to happen.

    The loads before that store are left to read `buffer`.
    """
    for position, stmt in enumerate(body):
        if buffer not in footprint(stmt).writes:
            continue
        if isinstance(stmt, Store):
            first: Stmt = Store(cached.buffer, cached.indices, stmt.value)
        elif isinstance(stmt, If):
            (then, a), (otherwise, b) = (
                _until_stored(arm, buffer, cached) for arm in (stmt.then, stmt.otherwise)
            )
            if not (a and b):
                break
            first = If(stmt.condition, then, otherwise)
        else:
            break
        return (*body[:position], first, *_redirected(body[position + 1 :], buffer, cached)), True
    return body, False


def require_fed(site: Site[Block], consumers: Sequence[Site[Block]], buffer: Buffer) -> None:
    """Raises an obstacle unless all that `consumers` load from `buffer` is what the block stored."""
    for consumer in consumers:
        window = Window.between(site, [consumer])
        window.require_unchanged([buffer], skip=1)
        writes = [access for access in accesses_to(buffer, window.stmts[0]) if access.is_write]
        if any(write.block is not site.stmt for write in writes):
            raise Obstacle(f"Another statement in its nest writes `{buffer.name}` too.")
        for read in accesses_to(buffer, window.stmts[-1]):
            is_theirs = not read.is_write and any(block is consumer.stmt for block in read.context.blocks)
            if is_theirs and not any(provides(write, read, window.facts) for write in writes):
                raise Obstacle(
                    f"{consumer.describe()} may read an element of `{buffer.name}` that it does not store."
                )


def require_alone(site: Site[Block], nest: Site[Stmt], buffer: Buffer) -> None:
    for other in outside(site, [*readers(site.func, buffer), *writers(site.func, buffer)]):
        if nest.holds(other):
            raise Obstacle(f"`{buffer.name}` would be written back after {name_of(other)}, which uses it.")


def require_complete(nest: Site[Stmt], back: Stmt, cache: Buffer) -> None:
    """Raises an obstacle unless `nest` stores each element of `cache` that `back` copies."""
    writes = [access for access in accesses_to(cache, nest.stmt) if access.is_write]
    for read in accesses_to(cache, back):
        if not any(provides(write, read, nest.facts) for write in writes):
            raise Obstacle("It is not proved to store each element that would be copied back.")
