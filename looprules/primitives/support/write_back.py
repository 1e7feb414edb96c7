"""What both write caches share: pointing a block's stores at a cache, and when it may be copied back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looprules.analysis.memory.accesses import accesses_to
from looprules.analysis.memory.dependence import starts_afresh
from looprules.analysis.memory.ownership import owned_loops, provides
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.reduction_loops import reduce_loops
from looprules.primitives.support.build_nest import loops_below
from looprules.primitives.support.cleanup import block_facts
from looprules.primitives.support.def_use import Window, name_of, outside, readers, writers
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.nodes import Block, Body, Buffer, If, Load, Stmt, Store
from looprules.tir.signature import symbols
from looprules.tir.visit import loads, map_accesses, variables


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
