"""Caches that are indexed by the loops that visit them: the tiles of a product, and what its epilogue loads.

Such a cache has a dimension for each loop around it, so no two iterations share an element, and lowering
keeps only what one block or thread holds at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.index_maps.merge_dimensions import dimensions
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.match_contraction import operands_of, peel_zeros
from looprules.primitives.cache.visits import Visit, add_to, block_on_loops, nest_like
from looprules.primitives.support.def_use import with_temp
from looprules.primitives.support.names import new_block_name, new_buffer_name
from looprules.primitives.support.sites import find_block
from looprules.tir.build import all_of, or_zero, within_shape
from looprules.tir.nodes import (
    TRUE,
    Block,
    Buffer,
    Cast,
    Expr,
    Let,
    Load,
    Loop,
    PrimFunc,
    Scope,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import buffers_read, loads, map_exprs, subexprs, swap, variables


class _Caches:
    """Makes caches as early in the body of a loop as their values are ready, and then points the block at them."""

    def __init__(self, visit: Visit, scope: Scope) -> None:
        if scope not in ("shared", "local"):
            raise visit.refuse(f'The scope must be "shared" or "local", not {scope!r}.')
        self.visit, self.scope, self.func = visit, scope, visit.site.func
        self.copies: list[Stmt] = []
        self.names: list[str] = []
        self.elements: dict[Expr, Expr] = {}

    def add(self, written: Expr, value: Expr, layout: Sequence[Var], guard: Expr = TRUE) -> None:
        """Caches `value` where `guard` holds, to be read wherever the block has `written`."""
        visit = self.visit
        inner = visit.vars[visit.depth + 1 :]
        if len(set(layout)) < len(layout) or not visit.inner(value) <= set(layout) <= set(inner):
            needed = ", ".join(f"`{var.name}`" for var in inner if var in visit.inner(value))
            raise visit.refuse(
                f"The layout of `{written}` must list inner loops once each, among them {needed}."
            )
        if visit.changing & set(buffers_read(value)):
            raise visit.refuse(f"`{written}` may change before the block reads it.")
        outer, own = visit.loops[: visit.depth + 1], [visit.loops[visit.vars.index(var)] for var in layout]
        source = max(buffers_read(written), key=lambda buffer: len(buffer.shape)).name
        name = new_buffer_name(
            self.func, f"{source.removesuffix('_shared').removesuffix('_local')}_{self.scope}"
        )
        buffer = Buffer(name, tuple(loop.extent for loop in (*outer, *own)), value.dtype, self.scope)
        self.func = with_temp(self.func, buffer)
        element = Load(buffer, tuple(loop.var for loop in (*outer, *own)))
        self.names.append(new_block_name(self.func, name))
        store = Store(buffer, element.indices, value)
        self.copies.append(nest_like(own, block_on_loops(self.names[-1], [*outer, *own], (store,), guard)))
        self.elements[written] = element

    def read(self, expr: Expr) -> Expr:
        """`expr` in terms of the loops, and reading the caches."""
        return self.visit.resolve(swap(expr, self.elements))

    def finish(self, block: Block) -> tuple[PrimFunc, tuple[str, ...]]:
        func = replace(self.func, body=self.visit.site.replace(block).body)
        child = find_block(func, block.name).ancestor(self.visit.depth + 1)
        body, needed, at = child.siblings, set(buffers_read(tuple(self.copies))), child.position
        while at and not footprint(body[at - 1]).writes & needed and isinstance(body[at - 1], Loop | Block):
            at -= 1
        return child.with_siblings((*body[:at], *self.copies, *body[at:])), tuple(self.names)


def cache_operands(
    func: PrimFunc, block: str, loop: Var, layouts: Sequence[Sequence[Var]], scope: Scope = "shared"
) -> tuple[PrimFunc, tuple[str, ...]]:
    """Computes the operands of a sum of products ahead, in each iteration of `loop`. Returns the copies.

    `layouts` has, for each operand, the loops inside `loop` that become its dimensions. Past the end of
    the sum both operands are zeros, so the block no longer needs that part of its predicate. A term that
    zeros do not cancel keeps it as a condition.
    """
    visit = Visit("cache the operands of", func, block, loop)
    terms, caches = visit.terms(), _Caches(visit, scope)
    summed, edge, tail = visit.split_predicate()
    operands = operands_of(terms)
    if len(layouts) != len(operands):
        raise visit.refuse(f"It has {len(operands)} operands, and each needs a layout.")
    for operand, layout in zip(operands, layouts, strict=True):
        value = visit.resolve(operand)
        guards = [part for part in edge if visit.inner(part) <= set(layout)]
        if any(visit.inner(part) & visit.inner(value) for part in edge if part not in guards):
            raise visit.refuse(f"Its predicate ties the loops of `{operand}` to other loops.")
        caches.add(operand, padded(value, guards, tail, visit.facts), layout)

    targets = [Load(t.target.buffer, tuple(map(visit.resolve, t.target.indices))) for t in terms]
    pairs = list(zip(targets, terms, strict=True))
    values = [t.masked if t.vanishes else or_zero(all_of(tail), t.masked) for t in terms]
    body = tuple(map(add_to, targets, (visit.resolve_term(value, caches.elements) for value in values)))
    init = tuple(Store(to.buffer, to.indices, visit.resolve(t.init)) for to, t in pairs if visit.block.init)
    new = block_on_loops(block, visit.loops, body, all_of(edge), init, list(summed))
    return caches.finish(replace(new, annotations=visit.block.annotations))


def padded(value: Expr, edge: list[Expr], tail: list[Expr], facts: Facts) -> Expr:
    """An operand with zeros past the `tail` of the sum, and safe to compute past the `edge` of the output."""
    conditions, load = peel_zeros(value)
    needs_edge = not all(facts.prove(within_shape(x)) for x in loads(all_of(conditions)))
    if edge and not needs_edge and isinstance(load, Load) and all(map(is_index, load.indices)):
        # What no output needs may be anything, so the tensor's own bounds will do.
        edge, value = [*conditions, _inside(load, facts)], load
    return or_zero(facts.simplify(all_of([*tail, *edge])), value)


def cache_loads(
    func: PrimFunc, block: str, loop: Var, source: Scope, scope: Scope
) -> tuple[PrimFunc, tuple[str, ...]]:
    """Makes a spatial block's loads from `source` memory ahead, in each iteration of `loop`.

    Returns the copies, whose loops are like those that each load depends on. A load that is only ever
    narrowed is cached narrow. Loads that data steer, or that the block's nest overwrites, stay in place.
    """
    visit = Visit("cache the loads of", func, block, loop)
    plain = all(isinstance(stmt, Store | Let) for stmt in visit.block.body) and not visit.block.init
    if not plain or any(it.kind != "spatial" for it in visit.block.iters):
        raise visit.refuse("It must be spatial, and hold only stores and locals: see cache_operands.")
    caches = _Caches(visit, scope)
    for written, element, layout in early_loads(visit, source):
        caches.add(written, visit.resolve(written), [x.var for x in layout], _inside(element, visit.facts))
    body = map_exprs(visit.block.body, caches.read)
    new = block_on_loops(block, visit.loops, body, visit.block.predicate)
    return caches.finish(replace(new, annotations=visit.block.annotations))


def early_loads(visit: Visit, source: Scope) -> Iterator[tuple[Expr, Load, list[Loop]]]:
    """What `cache_loads` caches: each expression as written, the element that it loads, and its loops."""
    uses = list(subexprs(visit.block.body))
    named = {stmt.var for stmt in visit.block.body if isinstance(stmt, Let)}
    for load in dict.fromkeys(loads(visit.block.body)):
        steered = not all(map(is_index, load.indices)) or named & set(variables(load))
        if load.buffer.scope != source or load.buffer in visit.changing or steered:
            continue
        casts = [use for use in uses if isinstance(use, Cast) and use.value == load]
        narrowed = (
            len(set(casts)) == 1 and len(casts) == uses.count(load) and casts[0].dtype.bits < load.dtype.bits
        )
        written: Expr = casts[0] if narrowed else load
        element = Load(load.buffer, tuple(map(visit.resolve, load.indices)))
        inner = visit.loops[visit.depth + 1 :]
        yield written, element, [each for each in inner if each.thread or each.var in variables(element)]


def _inside(element: Load, facts: Facts) -> Expr:
    """The condition that `element` exists."""
    return facts.simplify(
        all_of(bound for axis in dimensions(element, facts, constant=False) for bound in axis.bounds)
    )
