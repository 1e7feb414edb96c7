"""What a cache is, and how blocks come to read or write through one.

A cache keeps its full logical shape, so the function means the same in any order of threads. Lowering shrinks
it to what one thread or one thread block holds at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from looprules.analysis.memory.accesses import Access, accesses_to
from looprules.analysis.memory.dependence import starts_afresh
from looprules.analysis.memory.ownership import owned_loops, provides
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.reduction_loops import reduce_loops
from looprules.primitives.support import def_use
from looprules.primitives.support.build_nest import loops_below
from looprules.primitives.support.cleanup import block_facts, replace_loads
from looprules.primitives.support.def_use import Window, outside, readers, require_no_locals_of, writers
from looprules.primitives.support.names import new_block_name, new_buffer_name
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.nodes import Block, BlockIter, Body, Buffer, Expr, If, Load, PrimFunc, Scope, Stmt, Store
from looprules.tir.signature import symbols
from looprules.tir.visit import blocks, buffers_read, loads, map_accesses, statements, variables


@dataclass(frozen=True)
class Cache:
    """A temporary that holds `value` at each point of `axes`, the iterators of the block `name` that copies."""

    buffer: Buffer
    axes: tuple[BlockIter, ...]
    value: Expr
    name: str

    @staticmethod
    def declare(
        func: PrimFunc,
        stem: str,
        scope: Scope,
        axes: Sequence[BlockIter],
        value: Expr,
        shape: tuple[Expr, ...] = (),
    ) -> tuple[PrimFunc, Cache]:
        """Adds a cache, named after `stem` and `scope`, to the function's temporaries.

        Its `shape` is the extents of `axes`, or is given as bounds of those.
        """
        def_use.require_scope(scope)
        shape, known = shape or tuple(axis.extent for axis in axes), set(symbols(func))
        if not all(known.issuperset(variables(extent)) and not buffers_read(extent) for extent in shape):
            raise Obstacle("The shape of the cache would depend on more than the function's sizes.")
        buffer = Buffer(new_buffer_name(func, f"{stem}_{scope}"), shape, value.dtype, scope)
        return def_use.with_temp(func, buffer), Cache(
            buffer, tuple(axes), value, new_block_name(func, buffer.name)
        )

    def at(self, point: Sequence[Expr]) -> Load:
        return Load(self.buffer, tuple(point))

    def fill(self) -> Block:
        return Block(self.name, self.axes, (Store(self.buffer, tuple(a.var for a in self.axes), self.value),))

    @property
    def source(self) -> Load:
        """The element that a cache for writing stands for."""
        return loads(self.value)[0]

    def drain(self) -> Block:
        store = Store(self.source.buffer, self.source.indices, self.at([axis.var for axis in self.axes]))
        return Block(self.name, self.axes, (store,))


def read_through(
    func: PrimFunc, place: Site[Stmt], fills: Sequence[Stmt], consumers: Sequence[Block]
) -> PrimFunc:
    """Puts the nests that fill caches before `place`, and swaps in `consumers`, which are rewritten to read those.

    Legal when nothing that the fills load changes before the last consumer would have loaded it.
    """
    func = replace(func, body=place.replace(*fills, place.stmt).body)
    for fill in fills:
        sites = [find_block(func, block.name) for block in (blocks(fill)[0], *consumers)]
        window = Window.between(sites[0], sites[1:])
        require_no_locals_of(fill, statements(window.stmts[1:]))
        window.require_unchanged(buffers_read(fill))
    for block in consumers:
        func = find_block(func, block.name).replace(block)
    return func


def write_through(
    site: Site[Block],
    cache: Cache,
    producer: Block,
    consumer_blocks: Sequence[str],
    locate: Callable[[Load], Load],
) -> PrimFunc:
    """Swaps in `producer`, which is rewritten to store to `cache`, and has consumers load what `locate` gives.

    Legal when all that they load is what the producer stored.
    """
    func, buffer = site.func, cache.source.buffer
    found = (find_block(func, name) for name in dict.fromkeys(consumer_blocks) if name != producer.name)
    consumers = [consumer for consumer in found if buffer in footprint(consumer.stmt).reads]
    # With one writer, a temporary is only being renamed.
    for consumer in consumers if buffer not in func.temps or outside(site, writers(func, buffer)) else ():
        _require_fed(site, consumer, buffer)
    func = site.replace(producer)
    for consumer in consumers:
        consumer = find_block(func, consumer.stmt.name)
        func = consumer.replace(replace_loads(consumer.stmt, [buffer], locate, func))
    return func


def write_back(site: Site[Block], cache: Cache, back: Stmt, *, is_complete: bool = False) -> PrimFunc:
    """Puts the nest that copies `cache` back after that of its producer, at `site`.

    Legal when nothing else in that nest uses the buffer, and the producer stores each element that is copied.
    """
    nest, buffer = whole_nest(site), cache.source.buffer
    for other in outside(site, [*readers(site.func, buffer), *writers(site.func, buffer)]):
        if nest.holds(other):
            raise Obstacle(
                f"`{buffer.name}` would be written back after {def_use.name_of(other)}, which uses it."
            )
    writes = stores_to(cache.buffer, nest.stmt)
    for read in () if is_complete else accesses_to(cache.buffer, back):
        if not any(provides(write, read, nest.facts) for write in writes):
            raise Obstacle("It is not proved to store each element that would be copied back.")
    return nest.replace(nest.stmt, back)


def stores_to(buffer: Buffer, stmt: Stmt) -> list[Access]:
    return [access for access in accesses_to(buffer, stmt) if access.is_write]


def _require_fed(site: Site[Block], consumer: Site[Block], buffer: Buffer) -> None:
    window = Window.between(site, [consumer])
    window.require_unchanged([buffer], skip=1)
    writes = stores_to(buffer, window.stmts[0])
    if any(write.block is not site.stmt for write in writes):
        raise Obstacle(f"Another statement in its nest writes `{buffer.name}` too.")
    for read in accesses_to(buffer, window.stmts[-1]):
        is_theirs = not read.is_write and any(block is consumer.stmt for block in read.context.blocks)
        if is_theirs and not any(provides(write, read, window.facts) for write in writes):
            raise Obstacle(
                f"{consumer.describe()} may read an element of `{buffer.name}` that it does not store."
            )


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
        writes = stores_to(cached.buffer, moved.stmt)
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
