"""Caches with a dimension for each loop around a block, so that no two iterations share an element."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.index_maps.merge_dimensions import dimensions
from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.read_write_sets import footprint
from looprules.primitives.cache.cache import Cache, read_through
from looprules.primitives.support.def_use import BufferArg, buffer_of
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.primitives.support.speculation import hides_a_division
from looprules.tir.build import all_of, index, or_zero
from looprules.tir.nests import ranges_of
from looprules.tir.nodes import (
    TRUE,
    Block,
    BlockIter,
    Body,
    Cast,
    Expr,
    If,
    Let,
    Load,
    Loop,
    PrimFunc,
    Scope,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    buffers_read,
    loads,
    map_accesses,
    map_exprs,
    statements,
    subexprs,
    substitute,
    substitute_body,
    swap,
    variables,
)


def cache_loads(
    func: PrimFunc, block: str, loop: Var, source: Scope, scope: Scope, only: BufferArg | None = None
) -> tuple[PrimFunc, tuple[str, ...]]:
    """Prefetches a block's loads from `source` memory, in each iteration of `loop`.

    Returns the copies, whose loops are like those that each load depends on. A load that is only ever
    narrowed is cached narrow. Indirect loads, and those that the block's nest overwrites, stay in place.
    With `only`, just that buffer is cached, and as TMA would: with zeros for the elements that do not exist.
    """
    site = find_block(func, block)
    with refusing("cache the loads of", site):
        at, old = AtLoop(site, loop), site.stmt
        plain = all(isinstance(stmt, Store | Let | If) for stmt in statements(old.body)) and not old.init
        summed = [it.value for it in old.iters if it.kind != "spatial" and isinstance(it.value, Var)]
        if not plain or len(summed) < sum(it.kind != "spatial" for it in old.iters):
            raise Obstacle(
                "It must hold only stores and locals, and have no init and a loop for each reduce iterator: "
                "see cache_operands."
            )
        for written, element, layout in at.early_loads(source):
            if only is None:
                at.prefetch(written, at.resolve(written), layout, scope, exists(element, at.facts))
            elif element.buffer is buffer_of(old, only, "read"):
                at.prefetch(loads(written)[0], or_zero(exists(element, at.facts), element), layout, scope)
        body = map_exprs(old.body, lambda expr: at.resolve(swap(expr, at.elements)))
        # A condition may pin a loop's variable to a constant, which would hide whose element is read.
        own = {read.buffer: read for each in at.elements.values() for read in loads(at.resolve(each))}
        body = map_accesses(body, lambda access: own.get(access.buffer, access))
        return at.finish(block_on_loops(block, at.loops, body, old.predicate, summed=summed))


class AtLoop:
    """A block seen from `loop`, one of the loops around it, and the caches that it is given there."""

    def __init__(self, site: Site[Block], loop: Var) -> None:
        self.site, self.func, self.facts, self.loops = site, site.func, site.facts, site.loops
        self.vars = [each.var for each in self.loops]
        self.depth = depth_of(site, loop)
        self.inner = self.loops[self.depth + 1 :]
        if any(map(self._varies, self.inner)):
            raise Obstacle(f"The extents of the loops inside `{loop.name}` must depend on sizes alone.")
        self.elements: dict[Expr, Expr] = {}
        # By its block's name, each fill and the depth of the loop in which it runs.
        self._fills: dict[str, tuple[Stmt, int]] = {}

    def _varies(self, loop: Loop) -> bool:
        return bool(set(self.vars) & set(variables(loop.extent)) or loads(loop.extent))

    def _most_iterations(self, loop: Loop) -> Expr:
        """A loop whose extent varies cannot run past a dimension that the block always indexes with it."""
        if not self._varies(loop):
            return loop.extent
        for access in accesses(self.site.stmt):
            is_sure = access.context.exact and all(map(self._holds_at_first, access.context.guards))
            if is_sure and loop.var in access.indices:
                return access.buffer.shape[access.indices.index(loop.var)]
        raise Obstacle(f"The extent of `{loop.var.name}` must depend on sizes alone, or index a buffer.")

    def _holds_at_first(self, guard: Expr) -> bool:
        return self.facts.prove(substitute(guard, {each.var: index(0) for each in self.inner}))

    def in_loops(self, expr: Expr) -> Expr:
        """`expr` with the block's iterators replaced by their values."""
        return substitute(expr, self.site.stmt.bindings)

    def resolve(self, expr: Expr, facts: Facts | None = None) -> Expr:
        """`expr` in terms of the loops, and simplified."""
        return (facts or self.facts).simplify(self.in_loops(expr))

    def facts_at(self, depth: int) -> Facts:
        """What holds for a fill in the loop at `depth`. It runs even if the loops between are empty."""
        return self.site.ancestor(depth + 1).facts.with_loops(ranges_of(self.inner))

    def inner_variables(self, expr: Expr) -> set[Var]:
        return set(variables(expr)) & set(self.vars[self.depth + 1 :])

    def declare(self, stem: str, scope: Scope, loops: Sequence[Loop], value: Expr) -> Cache:
        """A cache of `value`, which is in terms of the loops, with a dimension for each of `loops`."""
        if scope not in ("shared", "local"):
            raise Obstacle(f'The scope must be "shared" or "local", not {scope!r}.')
        axes, inside = _iterators(loops)
        shape = tuple(map(self._most_iterations, loops))
        self.func, cache = Cache.declare(self.func, stem, scope, axes, substitute(value, inside), shape)
        return cache

    def prefetch(
        self,
        written: Expr,
        value: Expr,
        layout: Sequence[Loop],
        scope: Scope,
        guard: Expr = TRUE,
        depth: int | None = None,
    ) -> None:
        """Caches `value` where `guard` holds. `elements` then has what to read in place of `written`.

        With a `depth`, it does so in that loop further out.
        """
        depth = self.depth if depth is None else depth
        source = max(buffers_read(written), key=lambda buffer: len(buffer.shape)).name
        loops = [*self.loops[: depth + 1], *layout]
        cache = self.declare(source.removesuffix("_shared").removesuffix("_local"), scope, loops, value)
        self._fills[cache.name] = nest_like(layout, replace(cache.fill(), predicate=guard)), depth
        self.elements[written] = cache.at([loop.var for loop in loops])

    def finish(self, block: Block) -> tuple[PrimFunc, tuple[str, ...]]:
        """Fills the caches as early in the loop as their values are ready, and swaps in `block`, which reads them."""
        func, block = self.func, replace(block, annotations=self.site.stmt.annotations)
        for depth in dict.fromkeys((self.depth, *(depth for _, depth in self._fills.values()))):
            fills = tuple(fill for fill, at in self._fills.values() if at == depth)
            place = find_block(func, block.name).ancestor(depth + 1)
            body, needed, at = place.siblings, set(buffers_read(fills)), place.position
            while (
                at and not footprint(body[at - 1]).writes & needed and isinstance(body[at - 1], Loop | Block)
            ):
                at -= 1
            place = replace(place, stmt=body[at], route=(*place.route[:-1], (0, at)))
            func = read_through(func, place, fills, [block])
        return func, tuple(self._fills)

    def early_loads(self, source: Scope) -> Iterator[tuple[Expr, Load, list[Loop]]]:
        """What `cache_loads` caches: each expression as written, the element that it loads, and its inner loops."""
        body, changing = self.site.stmt.body, footprint(self.site.ancestor(self.depth + 1).stmt).writes
        uses, named = list(subexprs(body)), {stmt.var for stmt in statements(body) if isinstance(stmt, Let)}
        for load in dict.fromkeys(loads(body)):
            is_indirect = not all(map(is_index, load.indices)) or named & set(variables(load))
            if load.buffer.scope != source or load.buffer in changing or is_indirect:
                continue
            if hides_a_division(self.site.stmt, load, self.facts.inside(self.site.stmt)):
                continue
            casts = [use for use in uses if isinstance(use, Cast) and use.value == load]
            is_narrowed = (
                len(set(casts)) == 1
                and len(casts) == uses.count(load)
                and casts[0].dtype.bits < load.dtype.bits
            )
            element = Load(load.buffer, tuple(map(self.resolve, load.indices)))
            layout = [each for each in self.inner if each.thread or each.var in variables(element)]
            yield casts[0] if is_narrowed else load, element, layout


def depth_of(site: Site[Block], loop: Var) -> int:
    around = [each.var for each in site.loops]
    if loop not in around or len(around) != len(site.parents):
        raise Obstacle(f"Loop `{loop.name}` must lie around it, with nothing but loops around both.")
    return around.index(loop)


def block_on_loops(
    name: str,
    loops: Sequence[Loop],
    body: Body,
    predicate: Expr = TRUE,
    init: Body = (),
    summed: Sequence[Var] = (),
) -> Block:
    """A block with an iterator for each of `loops`. `body` and `init` come in terms of the loops."""
    iters, inside = _iterators(loops, summed)
    return Block(name, iters, substitute_body(body, inside), substitute_body(init, inside), predicate)


def _iterators(
    loops: Sequence[Loop], summed: Sequence[Var] = ()
) -> tuple[tuple[BlockIter, ...], Mapping[Var, Expr]]:
    iters = tuple(
        BlockIter(
            Var(f"v{x.var.name}", x.var.dtype), "reduce" if x.var in summed else "spatial", x.extent, x.var
        )
        for x in loops
    )
    return iters, {loop.var: it.var for loop, it in zip(loops, iters, strict=True)}


def nest_like(loops: Sequence[Loop], block: Block) -> Stmt:
    """`block`, whose iterations must be independent, under fresh loops that are bound and marked alike."""
    fresh: dict[Var, Expr] = {}
    stmt: Stmt = block
    for loop in reversed(loops):
        fresh[loop.var] = var = Var(loop.var.name, loop.var.dtype)
        stmt = Loop(var, loop.extent, (stmt,), loop.kind, loop.thread)
    return substitute_body((stmt,), fresh)[0]


def exists(element: Load, facts: Facts) -> Expr:
    """The condition that `element` exists."""
    return facts.simplify(
        all_of(bound for axis in dimensions(element, facts, constant=False) for bound in axis.bounds)
    )
