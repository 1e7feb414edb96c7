"""Building loop nests, and what must hold of a block's nest for it to be rebuilt."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from looprules.analysis.accesses import Access, accesses
from looprules.analysis.dependence import Independent, dependence_between, init_comes_first
from looprules.analysis.facts import Facts
from looprules.analysis.iter_map import covers
from looprules.analysis.owners import as_number
from looprules.analysis.reducers import match_reduction
from looprules.analysis.regions import Span
from looprules.primitives.simplify import reduce_loops
from looprules.primitives.tree import Obstacle, Site, find_loop
from looprules.tir.build import all_of, as_int, conjuncts, flat_index, index
from looprules.tir.nodes import Block, BlockIter, Body, Expr, IterKind, Load, Loop, Stmt, Var
from looprules.tir.visit import loads, substitute, variables


def new_loop(name: str, extent: Expr) -> Loop:
    """A serial loop with no body yet. A constant extent is int32 if it fits, and the variable follows it."""
    constant = as_int(extent)
    extent = extent if constant is None else index(constant)
    return Loop(Var(name, extent.dtype), extent, ())


def new_iterator(position: int, kind: IterKind, extent: Expr, value: Expr) -> BlockIter:
    like = new_loop(f"v{position}", extent)
    return BlockIter(like.var, kind, like.extent, value)


def wrap(loops: Sequence[Loop], body: Body) -> Body:
    """`body` under `loops`, outermost first, whose own bodies are dropped."""
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return body


def ranges_of(loops: Iterable[Loop]) -> dict[Var, Expr]:
    return {loop.var: loop.extent for loop in loops}


def loops_below(site: Site[Stmt], outer: Site[Stmt]) -> list[Loop]:
    """The loops from `outer`, itself included, down to `site`."""
    return [parent for parent in site.parents[len(outer.parents) :] if isinstance(parent, Loop)]


def plain_nest(block: Block) -> Stmt:
    """`block` in a nest with one loop for each iterator."""
    loops = [new_loop(f"ax{n}", it.extent) for n, it in enumerate(block.iters)]
    iters = tuple(replace(it, value=loop.var) for it, loop in zip(block.iters, loops, strict=True))
    return wrap(loops, (replace(block, iters=iters),))[0]


def nest_over(block: Block, spans: Sequence[Span], facts: Facts, preserve_unit_loops: bool) -> Stmt:
    """`block` in a nest that takes each iterator through its span, as far as that lies in its domain."""
    loops: list[Loop] = []
    iters, bounds = [], []
    for it, span in zip(block.iters, spans, strict=True):
        value, inside = span.start, facts
        if preserve_unit_loops or as_int(span.extent) != 1:
            loops.append(new_loop(f"ax{len(loops)}", span.extent))
            value, inside = value + loops[-1].var, facts.inside(loops[-1])
        iters.append(replace(it, value=value))
        if as_int(span.start) != 0 or not facts.equal(span.extent, it.extent):
            bounds += [inside.simplify(bound) for bound in (value >= 0, value < it.extent)]
    return wrap(loops, (replace(block, iters=tuple(iters), predicate=all_of(bounds)),))[0]


def outer_variables(site: Site[Stmt]) -> list[Var]:
    """The variables of the loops and blocks around a statement."""
    found = [parent.var for parent in site.parents if isinstance(parent, Loop)]
    return found + [it.var for parent in site.parents if isinstance(parent, Block) for it in parent.iters]


def new_iterators(like: Iterable[BlockIter]) -> tuple[BlockIter, ...]:
    """Spatial iterators `v0`, `v1`, ... with the extents and bindings of `like`."""
    return tuple(new_iterator(n, "spatial", it.extent, it.value) for n, it in enumerate(like))


def nest_beside(site: Site[Block], outer: Site[Stmt], block: Block) -> Stmt:
    """A nest for `block`, whose bindings are some of those at `site`, to stand beside `outer`.

    It has serial copies of the loops that those bindings use, and the part of the predicate that is about them.
    """
    below = loops_below(site, outer)
    used = {var for it in block.iters for var in variables(it.value)}
    for loop in reversed(below):
        if loop.var in used:
            used.update(variables(loop.extent))
    dropped = {loop.var for loop in below} - used
    copies: dict[Var, Expr] = {}
    loops: list[Loop] = []
    for loop in below:
        if loop.var in used:
            loops.append(new_loop(f"ax{len(loops)}", substitute(loop.extent, copies)))
            copies[loop.var] = loops[-1].var
    parts = [part for part in conjuncts(site.stmt.predicate) if dropped.isdisjoint(variables(part))]
    if len(parts) < len(conjuncts(site.stmt.predicate)):
        facts = site.facts.assuming(all_of(parts))
        bounds = (bound for it in block.iters for bound in (it.value >= 0, it.value < it.extent))
        parts += [bound for bound in bounds if not facts.prove(bound)]
    inside = (*(loop.extent for loop in loops), *parts, *(it.value for it in block.iters))
    if any(loads(expr) for expr in inside) or not all(
        isinstance(p, Loop) for p in site.parents[len(outer.parents) :]
    ):
        raise Obstacle("Which of its instances run depends on the data, so no other nest can mirror it.")
    if not dropped.isdisjoint(var for it in block.iters for var in variables(it.extent)):
        raise Obstacle("The extent of one of its iterators depends on a loop.")
    iters = tuple(
        BlockIter(i.var, i.kind, substitute(i.extent, copies), _renamed(i.value, copies)) for i in block.iters
    )
    return wrap(loops, (replace(block, iters=iters, predicate=_renamed(all_of(parts), copies)),))[0]


def _renamed(expr: Expr, copies: dict[Var, Expr]) -> Expr:
    """Like `substitute`, but a bare variable takes the type of its copy."""
    return copies.get(expr, expr) if isinstance(expr, Var) else substitute(expr, copies)


def accesses_over_iterators(block: Block) -> list[Access]:
    """The accesses of `block` as if its iterators were the loops around it."""
    loops = [Loop(it.var, it.extent, ()) for it in block.iters]
    return list(accesses(wrap(loops, (Block(block.name, (), block.init + block.body),))[0]))


def within_shape(load: Load) -> Expr:
    """The condition that the indices of `load` are in bounds."""
    pairs = zip(load.indices, load.buffer.shape, strict=True)
    return all_of(bound for value, extent in pairs for bound in (value >= 0, value < extent))


def visits_domain(iters: Sequence[BlockIter], loops: Sequence[Loop], predicate: Expr, facts: Facts) -> bool:
    """Whether `loops` take `iters` to each point of their domain exactly once."""
    ranges = ranges_of(loops)
    if any(loads(extent) for extent in ranges.values()):
        return False
    values, extents = [it.value for it in iters], [it.extent for it in iters]
    if not conjuncts(predicate) and list(ranges.items()) == list(zip(values, extents, strict=True)):
        return ranges.keys().isdisjoint(var for extent in extents for var in variables(extent))
    return covers(values, ranges, extents, facts, predicate)


def require_self_contained(site: Site[Block], loops: Iterable[Loop]) -> None:
    """Raises an obstacle if the block's statements or extents use `loops` other than through its iterators."""
    block = site.stmt
    used = {*variables(block.init + block.body), *(var for it in block.iters for var in variables(it.extent))}
    for loop in loops:
        if loop.var in used:
            raise Obstacle(
                f"It uses the loop variable `{loop.var.name}` directly. Bind an iterator to that loop."
            )


def require_any_order(site: Site[Block], outer: Site[Stmt], reduce_position: Expr) -> None:
    """Raises an obstacle unless the block may run its spatial points in any order.

    The instances of one point are to run in the order of `reduce_position`, which is over reduce iterators.
    """
    block, facts = site.stmt, outer.facts
    reducing = [it for it in block.iters if it.kind == "reduce"]
    found = accesses_over_iterators(block)
    verdict = dependence_between(found, found, [it.var for it in block.iters if it.kind != "reduce"], facts)
    if not isinstance(verdict, Independent):
        raise Obstacle(f"The order of its instances matters. {verdict.describe()}")
    if all(as_int(it.extent) == 1 for it in reducing):
        return
    bindings = {it.var: it.value for it in block.iters}
    moving = {var for it in reducing for var in variables(it.value)}
    loops = [loop for loop in site.loops if loop.var in moving]
    old_position = flat_index([loop.var for loop in loops], [loop.extent for loop in loops])
    if site.facts.equal(substitute(reduce_position, bindings), old_position):
        return
    require_unordered_reduction(site, outer)


def has_init_first(site: Site[Block]) -> bool:
    """Whether the loops of a recognised reduction run its init at most once, and before any update."""
    moving = {var for it in site.stmt.iters if it.kind == "reduce" for var in variables(it.value)}
    reducing = reduce_loops(site.stmt, (loop.var for loop in site.loops))
    reducing = reducing or [loop.var for loop in site.loops if loop.var in moving]
    if not (reducing and site.stmt.init):
        return True
    outer = find_loop(site.func, reducing[0])
    facts = outer.facts
    is_plain = _starts_at_zero(site.stmt, ranges_of(loops_below(site, outer)), facts)
    return is_plain or init_comes_first(outer.stmt, site.stmt, facts)


def _starts_at_zero(block: Block, ranges: dict[Var, Expr], facts: Facts) -> bool:
    """The quick proof, for bindings as splits leave them: one-to-one, and each reduce iterator first at 0."""
    unbound = [var for var, extent in ranges.items() if as_int(extent) != 1]
    order = list(unbound)
    for it in block.iters:
        number = as_number(it.value, ranges, facts)
        if number is None or not set(number.digits) <= set(unbound):
            return False
        unbound = [var for var in unbound if var not in number.digits]
        if it.kind == "reduce" and as_int(number.offset) != 0:
            # After a shift the iterations before the init are skipped, if they differ in the last digit alone.
            last = max(number.digits, key=order.index, default=None)
            if last is None or number.digits[last] != 1:
                return False
            if not facts.prove(all_of((number.offset <= 0, number.offset + ranges[last] > 0))):
                return False
    return not unbound


def require_unordered_reduction(site: Site[Block], outer: Site[Stmt]) -> None:
    """Raises an obstacle unless the updates that the block makes in `outer` may come in any order."""
    block = site.stmt
    reduction = match_reduction(block, outer.facts)
    if reduction is None:
        raise Obstacle(f"Block `{block.name}` is not a reduction whose order is known not to matter.")
    if reduction.ordered:
        raise Obstacle(f"Block `{block.name}` breaks ties by order of arrival. Use order_ties first.")
    if not has_init_first(site):
        raise Obstacle(f"The init of block `{block.name}` is not proved to run once, before its updates.")
