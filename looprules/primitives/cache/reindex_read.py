"""reindex_cache_read: a copy of what one load reads, laid out by the block's iterators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.memory.accesses import accesses_to
from looprules.analysis.memory.ownership import provides
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.reduction_loops import may_be_empty
from looprules.primitives.support.build_nest import nest_beside, new_iterators
from looprules.primitives.support.cleanup import block_facts, tidy_block
from looprules.primitives.support.def_use import Window, new_cache, with_temp
from looprules.primitives.support.names import new_block_name
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import all_of, as_int, conjuncts, const, index, select, within_shape
from looprules.tir.nodes import Block, Buffer, Expr, Let, Load, PrimFunc, Scope, Store, Var
from looprules.tir.signature import symbols
from looprules.tir.visit import (
    buffers_read,
    loads,
    map_exprs,
    map_operands,
    statements,
    substitute,
    variables,
)


def reindex_cache_read(
    func: PrimFunc, block: str, load: Load, scope: Scope, consumer_blocks: Sequence[str] = ()
) -> tuple[PrimFunc, str]:
    """Copies what `load` reads to a new temporary, in a nest just before the block's own.

    The cache has a dimension for each iterator that `load` depends on, and for each unit iterator, so that
    its nest stays like the block's. `block` reads it instead, and so do `consumer_blocks` wherever they load
    the same function of their iterators in the same positions. Legal when the source does not change first.
    """
    site = find_block(func, block)
    with refusing("cache a read of", site):
        return _cached(site, load, scope, consumer_blocks)


def _cached(
    site: Site[Block], load: Load, scope: Scope, consumer_blocks: Sequence[str]
) -> tuple[PrimFunc, str]:
    func, block = site.func, site.stmt
    if not isinstance(load, Load):
        raise Obstacle(f"{load!r} is not a load. Pass one of the block's own, as `visit.loads` lists them.")
    load = without_locals(block, load)
    used = variables(load)
    visible = {*(it.var for it in block.iters), *symbols(func)}
    for var in used:
        if var not in visible:
            raise Obstacle(
                f"`{load}` depends on `{var.name}`, which is neither one of its iterators nor a size."
            )
    positions = [n for n, it in enumerate(block.iters) if it.var in used or as_int(it.extent) == 1]
    sources = [block.iters[n] for n in positions]
    cache = new_cache(func, load.buffer, tuple(it.extent for it in sources), scope)
    iters = new_iterators(sources)
    copied = substitute(load, {old.var: new.var for old, new in zip(sources, iters, strict=True)})
    copy = Block(new_block_name(func, cache.name), iters, ())
    store = Store(cache, tuple(it.var for it in iters), _guarded(copied, block_facts(copy, func)))
    func = site.nest.replace(
        nest_beside(site, site.nest, tidy_block(replace(copy, body=(store,)), func)), site.nest.stmt
    )

    pattern = _Pattern(load, {n: block.iters[n].var for n in positions}, cache)
    names, before = [], func
    for name in dict.fromkeys((block.name, *consumer_blocks)):
        consumer = find_block(func, name)
        redirected = pattern.redirect(consumer.stmt, func)
        if cache in footprint(redirected).reads:
            func = consumer.replace(redirected)
            names.append(name)
        elif name == block.name:
            raise Obstacle(f"It has no load `{load}`.")
    window = Window.between(find_block(before, copy.name), [find_block(before, name) for name in names])
    window.require_unchanged(buffers_read(load))
    for name in names[1:]:
        _require_filled(find_block(func, copy.name), find_block(func, name), cache)
    return with_temp(func, cache), copy.name


def without_locals(block: Block, load: Load) -> Load:
    """`load` with each local of `block` in its indices replaced by its value."""
    values: dict[Var, Expr] = {}
    for stmt in statements(block):
        if isinstance(stmt, Let):
            values[stmt.var] = substitute(stmt.value, values)
    return Load(load.buffer, tuple(substitute(value, values) for value in load.indices))


def _guarded(load: Expr, facts: Facts) -> Expr:
    """`load`, or 0 where it is out of bounds: the block may only have made it under a condition."""
    # Inner loads come first, as each is checked before the index that it yields.
    bounds = [part for inner in reversed(loads(load)) for part in conjuncts(within_shape(inner))]
    return select(all_of(part for part in bounds if not facts.prove(part)), load, const(0, load.dtype))


class _Pattern:
    """A load as a function of the iterators in some positions, and the cache that holds its values."""

    def __init__(self, load: Load, iterators: dict[int, Var], cache: Buffer) -> None:
        self.load, self.iterators, self.cache = load, iterators, cache

    def redirect(self, block: Block, func: PrimFunc) -> Block:
        indices: list[Expr] = []
        for position, extent in zip(self.iterators, self.cache.shape, strict=True):
            it = block.iters[position] if position < len(block.iters) else None
            if it is not None and (as_int(extent) != 1 or as_int(it.extent) == 1):
                indices.append(it.var)
            elif as_int(extent) == 1:
                indices.append(index(0))
            else:
                return block
        values = dict(zip(self.iterators.values(), indices, strict=True))
        wanted, facts = [substitute(value, values) for value in self.load.indices], block_facts(block, func)

        def matches(expr: Expr) -> bool:
            if not isinstance(expr, Load) or expr.buffer is not self.load.buffer:
                return False
            return all(map(facts.equal, without_locals(block, expr).indices, wanted))

        def change(expr: Expr) -> Expr:
            return Load(self.cache, tuple(indices)) if matches(expr) else map_operands(expr, change)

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
