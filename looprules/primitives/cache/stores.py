"""cache_stores: a block's results gather in a cache, and are written back together."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.memory.read_write_sets import footprint
from looprules.primitives.cache.at_loop import AtLoop, block_on_loops, nest_like
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.tir.nodes import Let, Load, PrimFunc, Scope, Stmt, Store, Var
from looprules.tir.visit import loads, map_exprs, stores, variables


def cache_stores(func: PrimFunc, block: str, loop: Var, scope: Scope) -> tuple[PrimFunc, tuple[str, ...]]:
    """Holds back a spatial block's stores until its loops end, in each iteration of `loop`.

    Returns the blocks that then make them, under loops like its own. Indirect stores stay in place, as do
    those to a buffer that the block reads or stores twice.
    """
    site = find_block(func, block)
    with refusing("cache the stores of", site):
        at, old = AtLoop(site, loop), site.stmt
        plain = all(isinstance(stmt, Store | Let) for stmt in old.body) and not old.init
        if not plain or any(it.kind != "spatial" for it in old.iters) or loads(old.predicate):
            raise Obstacle(
                "It must be spatial, hold only stores and locals, and load nothing in its predicate."
            )
        if any(len(each.body) > 1 for each in at.inner):
            raise Obstacle(f"It must be alone in its loops inside `{loop.name}`.")
        read, named = footprint(old).reads, {stmt.var for stmt in old.body if isinstance(stmt, Let)}
        written = [store.buffer for store in stores(old)]
        body: list[Stmt] = []
        drains: dict[str, Stmt] = {}
        for stmt in map_exprs(old.body, at.resolve):
            if (
                isinstance(stmt, Store)
                and stmt.buffer not in read
                and written.count(stmt.buffer) == 1
                and all(is_index(i) and named.isdisjoint(variables(i)) for i in stmt.indices)
            ):
                stem = stmt.buffer.name.removesuffix("_shared")
                cache = at.declare(stem, scope, at.loops, Load(stmt.buffer, stmt.indices))
                drains[cache.name] = nest_like(at.inner, replace(cache.drain(), predicate=old.predicate))
                stmt = Store(cache.buffer, tuple(at.vars), stmt.value)
            body.append(stmt)
        new = replace(
            block_on_loops(block, at.loops, tuple(body), old.predicate), annotations=old.annotations
        )
        nest = find_block(find_block(at.func, block).replace(new), block).ancestor(at.depth + 1)
        return nest.replace(nest.stmt, *drains.values()), tuple(drains)
