"""reindex_cache_read and reindex_cache_write: a cache with a dimension for each of a block's iterators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.memory.accesses import accesses_to
from looprules.analysis.memory.ownership import provides
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.assignments import always_stored, local_values
from looprules.analysis.patterns.match_scan import match_scan
from looprules.analysis.patterns.reduction_loops import may_be_empty
from looprules.primitives.cache.cache import (
    Cache,
    read_through,
    redirect_writes,
    sole_element,
    whole_nest,
    write_back,
    write_through,
)
from looprules.primitives.support.build_nest import nest_beside, new_iterator
from looprules.primitives.support.cleanup import block_facts, tidy_block
from looprules.primitives.support.def_use import BufferArg, Window, buffer_of, drop_unused, readers
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.primitives.support.speculation import hides_a_division
from looprules.tir.build import all_of, as_int, conjuncts, index, or_zero, within_shape
from looprules.tir.nodes import Block, BlockIter, Buffer, Expr, Let, Load, PrimFunc, Scope, Store, Var
from looprules.tir.signature import symbols
from looprules.tir.visit import (
    always_computed,
    buffers_read,
    loads,
    map_exprs,
    map_operands,
    statements,
    substitute,
    variables,
)


def reindex_cache_read(
    func: PrimFunc, block: str, load: Expr, scope: Scope, consumer_blocks: Sequence[str] = ()
) -> tuple[PrimFunc, str]:
    """Copies what `load` reads to a new temporary, in a nest just before the block's own.

    The cache has a dimension for each iterator that `load` depends on, and for each unit iterator, so that
    its nest stays like the block's. `block` reads it instead, and so do `consumer_blocks` wherever they load
    the same function of their iterators in the same positions. Legal when the source does not change first.

    `load` may also be any float that the block always computes, which is then computed once for all of them.
    """
    site = find_block(func, block)
    with refusing("cache a read of", site):
        if not isinstance(load, Load) and load not in computed_values(site.stmt):
            raise Obstacle(
                f"{load!r} is not a load. Pass one of the block's own, as `visit.loads` lists them."
            )
        if hides_a_division(site.stmt, load, block_facts(site.stmt, func)):
            raise Obstacle(f"`{load}` may divide by zero where the block does not make it.")
        load, iters = without_locals(site.stmt, load) if isinstance(load, Load) else load, site.stmt.iters
        used = variables(load)
        for var in (var for var in used if var not in (*(it.var for it in iters), *symbols(func))):
            raise Obstacle(
                f"`{load}` depends on `{var.name}`, which is neither one of its iterators nor a size."
            )
        axes = {n: it for n, it in enumerate(iters) if it.var in used or as_int(it.extent) == 1}
        func, cache = _by_iterators(func, load, scope, list(axes.values()))
        if isinstance(load, Load):
            cache = replace(cache, value=_guarded(cache.value, block_facts(cache.fill(), func)))
        fill = nest_beside(site, site.nest, tidy_block(cache.fill(), func))

        named = (find_block(func, name).stmt for name in dict.fromkeys((block, *consumer_blocks)))
        served = [
            x
            for each in named
            if cache.buffer in footprint(x := _served(each, load, axes, cache, func)).reads
        ]
        if not served or served[0].name != block:
            raise Obstacle(f"It has no load `{load}`.")
        func = read_through(func, site.nest, [fill], served)
        for consumer in served[1:]:
            _require_filled(find_block(func, cache.name), find_block(func, consumer.name), cache.buffer)
        return func, cache.name


def reindex_cache_write(
    func: PrimFunc, block: str, buffer: BufferArg, scope: Scope, consumer_blocks: Sequence[str] = ()
) -> tuple[PrimFunc, str | None]:
    """Makes `block` write a new temporary, indexed by its spatial iterators, which `consumer_blocks` read.

    A block that copies it back to `buffer` follows, and is returned, only if `buffer` is a parameter or
    still has readers. Legal when each spatial point has one element of its own, which is all that it touches.
    An output of a scan has one for each step, and its cache is indexed by all the iterators.
    """
    site = find_block(func, block)
    with refusing("cache a write of", site):
        old, scan = site.stmt, match_scan(site.stmt, site.facts)
        outputs = {output.buffer for output in scan.outputs} if scan else set()
        if buffer_of(old, buffer, "write") in outputs.difference(buffers_read(old.init)):
            steps = replace(old, iters=tuple(replace(it, kind="spatial") for it in old.iters), init=())
            func, copy = reindex_cache_write(
                site.replace(steps), block, buffer_of(old, buffer, "write"), scope, consumer_blocks
            )
            site = find_block(func, block)
            return site.replace(replace(site.stmt, iters=old.iters, init=old.init)), copy
        target = sole_element(site, buffer_of(site.stmt, buffer, "write"))
        spatial = [it for it in site.stmt.iters if it.kind != "reduce"]
        inverse = inverse_of(target.indices, {it.var: it.extent for it in spatial}, whole_nest(site).facts)
        if any(it.var not in inverse.values and as_int(it.extent) != 1 for it in spatial):
            raise Obstacle(f"`{target}` is not proved to be a different element at each spatial point.")
        is_sure = any(e.buffer is target.buffer for e in always_stored(old.init + old.body))
        if not is_sure and not block_facts(old, func, in_init=True).prove(within_shape(target)):
            raise Obstacle(f"`{target}` is stored under a condition, and may not exist where that fails.")
        func, cache = _by_iterators(func, target, scope, spatial)

        def locate(load: Load) -> Load:
            point = inverse.at(load.indices)
            return cache.at([point.get(it.var, index(0)) for it in spatial])

        producer = redirect_writes(site, target, cache.at([it.var for it in spatial]))
        func = write_through(replace(site, func=func), cache, producer, consumer_blocks, locate)
        if target.buffer in func.temps and not readers(func, target.buffer):
            return drop_unused(func, [target.buffer]), None
        site = find_block(func, block)
        back = nest_beside(site, whole_nest(site), tidy_block(cache.drain(), func))
        # With no reduce loop to leave out, that nest has just the producer's instances.
        return write_back(site, cache, back, is_complete=len(spatial) == len(producer.iters)), cache.name


def _by_iterators(
    func: PrimFunc, element: Expr, scope: Scope, iters: Sequence[BlockIter]
) -> tuple[PrimFunc, Cache]:
    axes = [new_iterator(n, "spatial", it.extent, it.value) for n, it in enumerate(iters)]
    value = substitute(element, {it.var: axis.var for it, axis in zip(iters, axes, strict=True)})
    return Cache.declare(
        func, element.buffer.name if isinstance(element, Load) else "value", scope, axes, value
    )


def computed_values(block: Block) -> list[Expr]:
    """The floats that each instance of `block` computes, whatever its conditions, from what the block leaves alone."""
    written = footprint(block).writes
    named = {stmt.var for stmt in statements(block) if isinstance(stmt, Let)}
    values = (stmt.value for stmt in block.body if isinstance(stmt, Store | Let))
    parts = dict.fromkeys(part for value in values for part in always_computed(value) if part.dtype.is_float)
    return [x for x in parts if written.isdisjoint(buffers_read(x)) and named.isdisjoint(variables(x))]


def without_locals(block: Block, load: Load) -> Load:
    """`load` with each local of `block` in its indices replaced by its value."""
    values = local_values(statements(block))
    return Load(load.buffer, tuple(substitute(value, values) for value in load.indices))


def _guarded(load: Expr, facts: Facts) -> Expr:
    """`load`, or 0 where it is out of bounds: the block may only have made it under a condition."""
    # Inner loads come first, as each is checked before the index that it yields.
    bounds = [part for inner in reversed(loads(load)) for part in conjuncts(within_shape(inner))]
    return or_zero(all_of(part for part in bounds if not facts.prove(part)), load)


def _served(block: Block, load: Expr, axes: dict[int, BlockIter], cache: Cache, func: PrimFunc) -> Block:
    """`block` reading `cache` where it loads what `load` does with its own iterators in the positions of `axes`."""
    point: dict[Var, Expr] = {}
    for position, axis in axes.items():
        it = block.iters[position] if position < len(block.iters) else None
        is_unit = as_int(axis.extent) == 1
        if it is None and not is_unit:
            return block
        point[axis.var] = it.var if it and (not is_unit or as_int(it.extent) == 1) else index(0)
    wanted, facts = substitute(load, point), block_facts(block, func)

    def change(expr: Expr) -> Expr:
        if expr == wanted or (
            isinstance(expr, Load)
            and isinstance(wanted, Load)
            and expr.buffer is wanted.buffer
            and all(map(facts.equal, without_locals(block, expr).indices, wanted.indices))
        ):
            return cache.at(list(point.values()))
        return map_operands(expr, change)

    # The init of an empty reduction still runs, though the copy may not have.
    init = block.init if may_be_empty(block, function_facts(func)) else map_exprs(block.init, change)
    return replace(block, init=init, body=map_exprs(block.body, change))


def _require_filled(copy: Site[Block], consumer: Site[Block], cache: Buffer) -> None:
    window = Window.between(copy, [consumer])
    (write,) = accesses_to(cache, window.stmts[0])
    for read in accesses_to(cache, window.stmts[-1]):
        if read.block is consumer.stmt:
            fits = read.in_block(window.facts).prove(within_shape(read.load))
            if not (fits and provides(write, read, window.facts)):
                raise Obstacle(
                    f"{consumer.describe()} is not proved to read only what the cache holds by then."
                )
