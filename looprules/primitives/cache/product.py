"""cache_operands and cache_accumulator: the tiles and the sums of a product, padded with zeros."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.numerics.float_terms import with_safe_loads
from looprules.analysis.patterns.contraction.match_contraction import (
    Term,
    match_product,
    operands_of,
    peel_zeros,
)
from looprules.analysis.patterns.contraction.match_quantized import EXACT_TERMS, split_scale
from looprules.primitives.cache.at_loop import AtLoop, block_on_loops, depth_of, exists, nest_like
from looprules.primitives.cache.sliding import over_spans, span_of
from looprules.primitives.support.names import new_block_name
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.primitives.support.speculation import divides_safely, is_safe, loads_safely
from looprules.tir.build import (
    all_of,
    as_int,
    binary,
    cast,
    conjuncts,
    const,
    flat_index,
    index,
    or_zero,
    product,
    select,
    widened,
)
from looprules.tir.dtypes import DType
from looprules.tir.nests import ranges_of
from looprules.tir.nodes import TRUE, Block, Buffer, Expr, Load, PrimFunc, Scope, Store, Var
from looprules.tir.visit import buffers_read, substitute, swap, variables


def cache_operands(
    func: PrimFunc,
    block: str,
    loop: Var | Sequence[Var],
    layouts: Sequence[Sequence[Var | Sequence[Var]] | None],
    scope: Scope = "shared",
) -> tuple[PrimFunc, tuple[str, ...]]:
    """Computes the operands of a sum of products ahead, in each iteration of `loop`. Returns the copies.

    `layouts` has, for each operand, the loops inside `loop` that become its dimensions, or None to leave it
    where it is. A pair of loops that slide along one subscript, as a pixel and a tap do, shares a dimension.
    `loop` may also be a list with one for each operand. Past the end of the sum both operands are zeros, so the
    block no longer needs that part of its predicate. A term that zeros do not cancel keeps it as a condition.
    """
    site = find_block(func, block)
    with refusing("cache the operands of", site):
        loops = loop if isinstance(loop, Sequence) else [loop] * len(layouts)
        depths = [depth_of(site, each) for each in loops]
        if not depths:
            raise Obstacle("Each operand needs a layout.")
        at = AtLoop(site, loops[depths.index(max(depths))])
        terms, (summed, edge, tail) = _terms(at), _split_predicate(at)
        operands = operands_of(terms)
        if not len(operands) == len(layouts) == len(loops):
            raise Obstacle(f"It has {len(operands)} operands, and each needs a layout.")
        for operand, layout, depth in zip(operands, layouts, depths, strict=True):
            if layout is not None:
                _cache_operand(at, operand, layout, depth, scope, edge, tail)
            elif tail:
                raise Obstacle(f"`{operand}` needs a cache, for the zeros past the end of the sum.")
            else:
                at.elements[operand] = at.resolve(operand, at.facts_at(depth))

        updates, init = [], []
        for term in terms:
            total = Load(term.target.buffer, tuple(map(at.resolve, term.target.indices)))
            value = term.masked if term.vanishes else or_zero(all_of(tail), term.masked)
            # With the conditions outside it, the addition can be contracted into a multiply-add.
            conditions, value = peel_zeros(_resolve_term(at, value, at.elements))
            updates.append(
                Store(
                    total.buffer,
                    total.indices,
                    select(all_of(conditions), cast(total.dtype, binary("+", total, value)), total),
                )
            )
            init += [Store(total.buffer, total.indices, at.resolve(term.init))] if site.stmt.init else []
        return at.finish(
            block_on_loops(block, at.loops, tuple(updates), all_of(edge), tuple(init), list(summed))
        )


def _cache_operand(
    at: AtLoop,
    operand: Expr,
    layout: Sequence[Var | Sequence[Var]],
    depth: int,
    scope: Scope,
    edge: list[Expr],
    tail: list[Expr],
) -> None:
    facts, inside = at.facts_at(depth), set(at.vars[depth + 1 :])
    value, inner = at.resolve(operand, facts), {each.var: each for each in at.inner}
    groups = [tuple(each) if isinstance(each, Sequence) else (each,) for each in layout]
    listed = [var for group in groups for var in group]
    guards = [part for part in edge if inside & set(variables(part)) <= set(listed)]
    if any(inside & set(variables(part)) & set(variables(value)) for part in edge if part not in guards):
        raise Obstacle(f"Its predicate ties the loops of `{operand}` to other loops.")
    whole = padded(value, guards, tail, facts)
    if len(set(listed)) < len(listed) or not inside & set(variables(whole)) <= set(listed) <= set(inner):
        needed = ", ".join(f"`{var.name}`" for var in at.vars[depth + 1 :] if var in variables(whole))
        raise Obstacle(f"The layout of `{operand}` must list inner loops once each, among them {needed}.")
    spans = {
        group: span_of([inner[var] for var in group], value, facts) for group in groups if len(group) != 1
    }
    if spans:
        facts = facts.with_loops(ranges_of(span.loop for span in spans.values()))
        value = over_spans(or_zero(all_of(tail), at.in_loops(operand)), list(spans.values()), facts)
        # An element of a span serves several outputs or none, so only the tensor's bounds can guard it.
        if not divides_safely(value, facts):
            raise Obstacle(f"`{operand}` divides by an integer that may be zero.")
        conditions, value = peel_zeros(facts.simplify(with_safe_loads(value, facts)))
        whole = or_zero(all_of(conditions), value)
    loops = [spans[group].loop if group in spans else inner[group[0]] for group in groups]
    at.prefetch(operand, whole, loops, scope, depth=depth)
    at.elements[operand] = substitute(at.elements[operand], {x.loop.var: x.position for x in spans.values()})


def padded(value: Expr, edge: list[Expr], tail: list[Expr], facts: Facts) -> Expr:
    """An operand with zeros past the `tail` of the sum, and safe to compute past the `edge` of the output."""
    conditions, load = peel_zeros(value)
    needs_edge = not loads_safely(all_of(conditions), facts)
    if edge and not needs_edge and isinstance(load, Load) and all(map(is_index, load.indices)):
        # What no output needs may be anything, so the tensor's own bounds will do.
        edge, value = [*conditions, exists(load, facts)], load
    return or_zero(facts.simplify(all_of([*tail, *edge])), value)


def cache_accumulator(func: PrimFunc, block: str, loop: Var) -> tuple[PrimFunc, tuple[str, str]]:
    """Sums products in registers over `loop`, which must be their outermost reduce loop.

    Returns the block before `loop` that clears the registers, and the block after it that stores the result.
    16-bit sums are kept in float32, and float32 sums of few enough products of 8-bit integers in int32. Sums past
    the edge of the output are made too, of zeros where their operands may not exist, and only the store keeps that
    part of the predicate. A mask that is the same for all the terms of a sum moves to the store likewise.
    """
    site = find_block(func, block)
    with refusing("cache the accumulator of", site):
        at = AtLoop(site, loop)
        terms, (summed, edge, tail) = _terms(at), _split_predicate(at)
        if summed & set(at.vars[: at.depth]) or not (
            loop in summed or as_int(at.loops[at.depth].extent) == 1
        ):
            raise Obstacle(f"`{loop.name}` must be its outermost reduce loop.")
        others = footprint(find_block(site.replace(Block(block, (), ())), block).parents[at.depth])
        fixed = {buffer for t in terms for expr in (t.init, t.mask) for buffer in buffers_read(expr)}
        if any(others.touches(t.target.buffer) for t in terms) or others.writes & fixed:
            raise Obstacle(f"Other code in `{loop.name}` uses its result, or changes what it starts from.")

    inner = [each for each in at.inner if each.var not in summed]
    spatial = [*at.loops[: at.depth], *inner]
    # What a mask reads need not exist if the sum is empty.
    has_terms = site.ancestor(at.depth).facts.simplify(
        all_of(x.extent > 0 for x in at.loops if x.var in summed)
    )
    count = product(x.extent for x in at.loops if x.var in summed)
    clears, updates, results = [], [], []
    for term in terms:
        conditions, value = peel_zeros(_resolve_term(at, term.value, {x: x for x in (term.a, term.b)}))
        wide, (core, scale) = (
            DType.FLOAT32 if term.target.dtype.is_half else term.target.dtype,
            split_scale(value),
        )
        zero = const(0, wide)
        scale = None if scale is None or not divides_safely(scale, at.facts) else scale
        if scale is not None:
            value = binary("*", cast(value.dtype, core), with_safe_loads(scale, at.facts))
        elif value == cast(wide, core) and at.facts.prove(count <= EXACT_TERMS):
            value, zero = core, const(0, core.dtype)
        total = at.declare(term.target.buffer.name, "local", spatial, zero).at([each.var for each in spatial])
        clears.append(Store(total.buffer, total.indices, zero))
        value = or_zero(all_of(conditions), widened(value, zero.dtype))
        value = value if is_safe(value if scale is None else core, at.facts) else or_zero(all_of(edge), value)
        updates.append(Store(total.buffer, total.indices, binary("+", total, value)))
        start, gained = cast(wide, at.resolve(term.init)), cast(wide, total)
        result = cast(term.target.dtype, gained if start == const(0, wide) else binary("+", start, gained))
        if term.mask != TRUE:
            result = select(all_of([has_terms, at.resolve(term.mask)]), result, at.resolve(term.init))
        results.append(Store(term.target.buffer, tuple(map(at.resolve, term.target.indices)), result))

    names = new_block_name(func, f"{block}_init"), new_block_name(func, f"{block}_store")
    func, _ = at.finish(block_on_loops(block, at.loops, tuple(updates), all_of(tail), summed=[*summed, loop]))
    place = find_block(func, block).ancestor(at.depth)
    before = nest_like(inner, block_on_loops(names[0], spatial, tuple(clears)))
    after = nest_like(inner, block_on_loops(names[1], spatial, tuple(results), all_of(edge)))
    return place.replace(before, place.stmt, after), names


def _resolve_term(at: AtLoop, expr: Expr, operands: Mapping[Expr, Expr]) -> Expr:
    """Like `resolve`, with `operands` replaced. They learn nothing from conditions, which they may outlive."""
    holes: dict[Expr, Expr] = {x: Load(Buffer("operand", (), x.dtype), ()) for x in operands}
    return swap(at.resolve(swap(expr, holes)), {holes[x]: at.resolve(operands[x]) for x in operands})


def _terms(at: AtLoop) -> tuple[Term, ...]:
    # An iterator that the predicate holds at 0 need not show in the subscripts.
    inside = at.facts.assuming(at.site.stmt.predicate)
    iters = (replace(it, extent=index(1)) if inside.prove(it.value <= 0) else it for it in at.site.stmt.iters)
    terms = match_product(replace(at.site.stmt, iters=tuple(iters)), at.facts)
    if isinstance(terms, str):
        raise Obstacle(f"It must be a sum of products, but {terms}.")
    return terms


def _split_predicate(at: AtLoop) -> tuple[set[Var], list[Expr], list[Expr]]:
    """The reduce loops, and the parts of the predicate that do not depend on them and that do."""
    moved = {
        kind: {v for it in at.site.stmt.iters if it.kind == kind for v in variables(it.value)}
        for kind in ("spatial", "reduce")
    }
    summed = {loop.var for loop in at.loops if loop.var not in moved["spatial"]} & moved["reduce"]
    parts = conjuncts(at.site.stmt.predicate)
    tail = [part for part in parts if summed & set(variables(part))]
    idle = [var for var in at.vars if var not in moved["spatial"] | moved["reduce"]]
    repeats = not all(at.facts.assuming(at.site.stmt.predicate).prove(var <= 0) for var in idle)
    if moved["spatial"] & moved["reduce"] & set(at.vars) or repeats:
        raise Obstacle("Each loop must move either its spatial or its reduce iterators.")
    iters = [it for it in at.site.stmt.iters if it.kind == "reduce"]
    ranges = {loop.var: loop.extent for loop in at.loops if loop.var in summed}
    start = dict.fromkeys(summed, index(0))
    first = [*(substitute(it.value, start) <= 0 for it in iters), *(substitute(p, start) for p in tail)]
    values, extents = [it.value for it in iters], [it.extent for it in iters]
    # Simplifying may have cut fused digits at unlike places, which only their sum puts right.
    forms = [(values, extents), ([flat_index(values, extents)], [product(extents)])]
    if at.site.stmt.init and not (
        all(map(at.facts.prove, first))
        and any(covers(indices, ranges, box, at.facts, all_of(tail)) for indices, box in forms)
    ):
        raise Obstacle("Its init might not run first, exactly once.")
    return summed, [part for part in parts if part not in tail], tail
