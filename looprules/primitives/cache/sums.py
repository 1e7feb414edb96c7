"""cache_accumulator: keeps a product's sums in registers, indexed by the loops that visit them."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.match_contraction import peel_zeros
from looprules.primitives.cache.visits import Visit, block_on_loops, nest_like
from looprules.primitives.support.def_use import with_temp
from looprules.primitives.support.names import new_block_name, new_buffer_name
from looprules.primitives.support.sites import find_block
from looprules.tir.build import (
    all_of,
    as_int,
    binary,
    cast,
    const,
    index,
    or_zero,
    select,
    widened,
    within_shape,
)
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    TRUE,
    Block,
    Body,
    Buffer,
    Expr,
    Load,
    Loop,
    PrimFunc,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import buffers_read, divisors, loads, rewrite_stmts


def cache_accumulator(func: PrimFunc, block: str, loop: Var) -> tuple[PrimFunc, tuple[str, str]]:
    """Sums products in registers over `loop`, which must be their outermost reduce loop.

    Returns the block before `loop` that clears the registers, and the block after it that stores the result.
    16-bit sums are kept in float32. Sums past the edge of the output are made too, of zeros where their
    operands may not exist, and only the store keeps that part of the predicate. A mask that is the same for
    all the terms of a sum moves to the store likewise.
    """
    visit = Visit("cache the accumulator of", func, block, loop)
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
        if not all(visit.facts.prove(within_shape(load)) for load in loads(value)) or _may_divide_by_zero(
            value, visit.facts
        ):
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


def _may_divide_by_zero(value: Expr, facts: Facts) -> bool:
    """`facts` must hold past the edge of the output too."""
    return not all(as_int(divisor) or facts.prove(divisor > 0) for divisor in divisors(value))
