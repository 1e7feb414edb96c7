"""Caches that are indexed by the loops that visit them: the tiles of a product, and its accumulators.

Such a cache has a dimension for each loop around it, so no two iterations share an element, and lowering
keeps only what one block or thread holds at a time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from looprules.analysis.dimensions import dimensions
from looprules.analysis.facts import Facts
from looprules.analysis.footprint import footprint
from looprules.analysis.iter_map import covers
from looprules.analysis.normal_form import is_index
from looprules.analysis.products import Term, match_product, operands_of, or_zero, peel_zeros
from looprules.primitives.flow import with_temp
from looprules.primitives.names import new_block_name, new_buffer_name
from looprules.primitives.refusals import refusal
from looprules.primitives.tree import Site, find_block
from looprules.tir.build import (
    all_of,
    as_int,
    binary,
    cast,
    conjuncts,
    const,
    index,
    select,
    widened,
    within_shape,
)
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    DIVISIONS,
    TRUE,
    Binary,
    Block,
    BlockIter,
    Body,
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
from looprules.tir.visit import (
    buffers_read,
    loads,
    map_exprs,
    rewrite_stmts,
    subexprs,
    substitute,
    substitute_body,
    swap,
    variables,
)


class _Visit:
    """A block seen from `loop`, one of the loops around it."""

    def __init__(self, action: str, func: PrimFunc, block: str, loop: Var) -> None:
        self.action, self.site = action, find_block(func, block)
        self.block, self.loops = self.site.stmt, self.site.loops
        self.vars = [each.var for each in self.loops]
        if loop not in self.vars or len(self.loops) != len(self.site.parents):
            raise self.refuse(f"Loop `{loop.name}` must lie around it, with nothing but loops around both.")
        if any(set(self.vars) & set(variables(each.extent)) or loads(each.extent) for each in self.loops):
            raise self.refuse("The extents of the loops around it must depend on sizes alone.")
        self.depth = self.vars.index(loop)
        self.at: Site[Stmt] = self.site.ancestor(self.depth)
        self.changing = footprint(self.site.ancestor(self.depth + 1).stmt).writes
        self.facts = self.site.facts
        self.bindings = {it.var: it.value for it in self.block.iters}

    def refuse(self, why: str) -> Exception:
        return refusal(self.action, self.site, why)

    def resolve(self, expr: Expr) -> Expr:
        """`expr` in terms of the loops."""
        return self.facts.simplify(substitute(expr, self.bindings))

    def resolve_term(self, expr: Expr, operands: Mapping[Expr, Expr]) -> Expr:
        """Like `resolve`, with `operands` replaced. They learn nothing from conditions, which they may outlive."""
        holes: dict[Expr, Expr] = {x: Load(Buffer("operand", (), x.dtype), ()) for x in operands}
        return swap(self.resolve(swap(expr, holes)), {holes[x]: self.resolve(operands[x]) for x in operands})

    def inner(self, expr: Expr) -> set[Var]:
        return set(variables(expr)) & set(self.vars[self.depth + 1 :])

    def terms(self) -> tuple[Term, ...]:
        # An iterator that the predicate holds at 0 need not show in the subscripts.
        inside = self.facts.assuming(self.block.predicate)
        iters = (
            replace(it, extent=index(1)) if inside.prove(it.value <= 0) else it for it in self.block.iters
        )
        terms = match_product(replace(self.block, iters=tuple(iters)), self.facts)
        if isinstance(terms, str):
            raise self.refuse(f"It must be a sum of products, but {terms}.")
        return terms

    def split_predicate(self) -> tuple[set[Var], list[Expr], list[Expr]]:
        """The reduce loops, and the parts of the predicate that do not depend on them and that do."""
        moved = {
            kind: {v for it in self.block.iters if it.kind == kind for v in variables(it.value)}
            for kind in ("spatial", "reduce")
        }
        summed = {loop.var for loop in self.loops if loop.var not in moved["spatial"]} & moved["reduce"]
        parts = conjuncts(self.block.predicate)
        tail = [part for part in parts if summed & set(variables(part))]
        idle = [var for var in self.vars if var not in moved["spatial"] | moved["reduce"]]
        repeats = not all(self.facts.assuming(self.block.predicate).prove(var <= 0) for var in idle)
        if moved["spatial"] & moved["reduce"] & set(self.vars) or repeats:
            raise self.refuse("Each loop must move either its spatial or its reduce iterators.")
        iters = [it for it in self.block.iters if it.kind == "reduce"]
        ranges = {loop.var: loop.extent for loop in self.loops if loop.var in summed}
        start = dict.fromkeys(summed, index(0))
        first = [*(substitute(it.value, start) <= 0 for it in iters), *(substitute(p, start) for p in tail)]
        if self.block.init and not (
            all(map(self.facts.prove, first))
            and covers([i.value for i in iters], ranges, [i.extent for i in iters], self.facts, all_of(tail))
        ):
            raise self.refuse("Its init might not run first, exactly once.")
        return summed, [part for part in parts if part not in tail], tail


def block_on_loops(
    name: str,
    loops: Sequence[Loop],
    body: Body,
    predicate: Expr = TRUE,
    init: Body = (),
    summed: Sequence[Var] = (),
) -> Block:
    """A block with an iterator for each of `loops`. `body` and `init` come in terms of the loops."""
    iters = tuple(
        BlockIter(Var(f"v{loop.var.name}", loop.var.dtype), kind, loop.extent, loop.var)
        for loop in loops
        for kind in (("reduce",) if loop.var in summed else ("spatial",))
    )
    inside: dict[Var, Expr] = {loop.var: it.var for loop, it in zip(loops, iters, strict=True)}
    return Block(name, iters, substitute_body(body, inside), substitute_body(init, inside), predicate)


def nest_like(loops: Sequence[Loop], block: Block) -> Stmt:
    """`block`, whose iterations must be independent, under fresh loops that are bound and marked alike."""
    fresh: dict[Var, Expr] = {}
    stmt: Stmt = block
    for loop in reversed(loops):
        fresh[loop.var] = var = Var(loop.var.name, loop.var.dtype)
        stmt = Loop(var, loop.extent, (stmt,), loop.kind, loop.thread)
    return substitute_body((stmt,), fresh)[0]


class _Caches:
    """Makes caches as early in the body of a loop as their values are ready, and then points the block at them."""

    def __init__(self, visit: _Visit, scope: Scope) -> None:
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
    visit = _Visit("cache the operands of", func, block, loop)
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
        conditions, load = peel_zeros(value)
        needs_guards = not all(visit.facts.prove(within_shape(x)) for x in loads(all_of(conditions)))
        if guards and not needs_guards and isinstance(load, Load) and all(map(is_index, load.indices)):
            # What no output needs may be anything, so the tensor's own bounds will do.
            guards, value = [*conditions, _inside(load, visit.facts)], load
        guard = visit.facts.simplify(all_of([*tail, *guards]))
        caches.add(operand, or_zero(guard, value), layout)

    targets = [Load(t.target.buffer, tuple(map(visit.resolve, t.target.indices))) for t in terms]
    pairs = list(zip(targets, terms, strict=True))
    values = [t.masked if t.vanishes else or_zero(all_of(tail), t.masked) for t in terms]
    body = tuple(map(_add, targets, (visit.resolve_term(value, caches.elements) for value in values)))
    init = tuple(Store(to.buffer, to.indices, visit.resolve(t.init)) for to, t in pairs if visit.block.init)
    new = block_on_loops(block, visit.loops, body, all_of(edge), init, list(summed))
    return caches.finish(replace(new, annotations=visit.block.annotations))


def _add(total: Load, value: Expr) -> Store:
    """`total += value`, with the conditions outside the addition so that it can be contracted."""
    conditions, value = peel_zeros(value)
    return Store(total.buffer, total.indices, select(all_of(conditions), binary("+", total, value), total))


def cache_loads(
    func: PrimFunc, block: str, loop: Var, source: Scope, scope: Scope
) -> tuple[PrimFunc, tuple[str, ...]]:
    """Makes a spatial block's loads from `source` memory ahead, in each iteration of `loop`.

    Returns the copies, whose loops are like those that each load depends on. A load that is only ever
    narrowed is cached narrow. Loads that data steer, or that the block's nest overwrites, stay in place.
    """
    visit = _Visit("cache the loads of", func, block, loop)
    plain = all(isinstance(stmt, Store | Let) for stmt in visit.block.body) and not visit.block.init
    if not plain or any(it.kind != "spatial" for it in visit.block.iters):
        raise visit.refuse("It must be spatial, and hold only stores and locals: see cache_operands.")
    caches, uses = _Caches(visit, scope), list(subexprs(visit.block.body))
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
        layout = [each.var for each in inner if each.thread or each.var in variables(element)]
        caches.add(written, visit.resolve(written), layout, _inside(element, visit.facts))
    body = map_exprs(visit.block.body, caches.read)
    new = block_on_loops(block, visit.loops, body, visit.block.predicate)
    return caches.finish(replace(new, annotations=visit.block.annotations))


def _inside(element: Load, facts: Facts) -> Expr:
    """The condition that `element` exists."""
    return facts.simplify(
        all_of(bound for axis in dimensions(element, facts, constant=False) for bound in axis.bounds)
    )


def cache_accumulator(func: PrimFunc, block: str, loop: Var) -> tuple[PrimFunc, tuple[str, str]]:
    """Sums products in registers over `loop`, which must be their outermost reduce loop.

    Returns the block before `loop` that clears the registers, and the block after it that stores the result.
    16-bit sums are kept in float32. Sums past the edge of the output are made too, of zeros where their
    operands may not exist, and only the store keeps that part of the predicate. A mask that is the same for
    all the terms of a sum moves to the store likewise.
    """
    visit = _Visit("cache the accumulator of", func, block, loop)
    terms = visit.terms()
    summed, edge, tail = visit.split_predicate()
    if summed & set(visit.vars[: visit.depth]) or not (
        loop in summed or as_int(visit.loops[visit.depth].extent) == 1
    ):
        raise visit.refuse(f"`{loop.name}` must be its outermost reduce loop.")
    others = footprint(Loop(loop, index(1), _without(visit.at.stmt, visit.block)))
    fixed = {buffer for t in terms for expr in (t.init, t.mask) for buffer in buffers_read(expr)}
    if any(others.touches(t.target.buffer) for t in terms) or others.writes & fixed:
        raise visit.refuse(f"Other code in `{loop.name}` uses its result, or changes what it starts from.")

    inner = [each for each in visit.loops[visit.depth + 1 :] if each.var not in summed]
    spatial = [*visit.loops[: visit.depth], *inner]
    # What a mask reads need not exist if the sum is empty.
    has_terms = visit.at.facts.simplify(all_of(each.extent > 0 for each in visit.loops if each.var in summed))
    clears, updates, results = [], [], []
    for term in terms:
        dtype = DType.FLOAT32 if term.target.dtype.is_half else term.target.dtype
        name = new_buffer_name(func, f"{term.target.buffer.name}_local")
        buffer = Buffer(name, tuple(each.extent for each in spatial), dtype, "local")
        func, total = with_temp(func, buffer), Load(buffer, tuple(each.var for each in spatial))
        clears.append(Store(buffer, total.indices, const(0, dtype)))
        conditions, value = peel_zeros(visit.resolve_term(term.value, {x: x for x in (term.a, term.b)}))
        value = or_zero(all_of(conditions), widened(value, dtype))
        if not all(visit.facts.prove(within_shape(load)) for load in loads(value)) or _divides_data(value):
            value = or_zero(all_of(edge), value)
        updates.append(Store(buffer, total.indices, binary("+", total, value)))
        start = cast(dtype, visit.resolve(term.init))
        result = cast(term.target.dtype, total if start == const(0, dtype) else binary("+", start, total))
        if term.mask != TRUE:
            result = select(all_of([has_terms, visit.resolve(term.mask)]), result, visit.resolve(term.init))
        results.append(Store(term.target.buffer, tuple(map(visit.resolve, term.target.indices)), result))

    names = new_block_name(func, f"{block}_init"), new_block_name(func, f"{block}_store")
    update = block_on_loops(block, visit.loops, tuple(updates), all_of(tail), summed=[*summed, loop])
    func = replace(func, body=visit.site.replace(replace(update, annotations=visit.block.annotations)).body)
    at = find_block(func, block).ancestor(visit.depth)
    before = nest_like(inner, block_on_loops(names[0], spatial, tuple(clears)))
    after = nest_like(inner, block_on_loops(names[1], spatial, tuple(results), all_of(edge)))
    return at.replace(before, at.stmt, after), names


def _without(stmt: Stmt, block: Block) -> Body:
    return rewrite_stmts((stmt,), lambda s: () if isinstance(s, Block) and s.name == block.name else (s,))


def _divides_data(value: Expr) -> bool:
    return any(isinstance(e, Binary) and e.op in DIVISIONS and as_int(e.b) is None for e in subexprs(value))
