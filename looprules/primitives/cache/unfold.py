"""unfold and pad_einsum: they give a product with short runs operands that are dense, in whole vectors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.contraction.match_contraction import Term, match_product, peel_zeros
from looprules.analysis.patterns.stage import Stage, is_bound
from looprules.primitives.cache.cache import Cache, read_through
from looprules.primitives.support.build_nest import new_iterator, plain_nest
from looprules.primitives.support.cleanup import block_facts, tidy_block
from looprules.primitives.support.def_use import BufferArg, buffer_of, replace_temp
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.primitives.support.stages import stage_at
from looprules.tir.build import all_of, binary, ceildiv, conjuncts, index, or_zero, within_shape
from looprules.tir.nodes import Block, Buffer, Expr, Load, PrimFunc, Store, Var
from looprules.tir.visit import (
    divisors,
    loads,
    map_exprs,
    map_operands,
    subexprs,
    substitute,
    swap,
    variables,
)


def unfold(func: PrimFunc, block: str, buffer: BufferArg, axes: Sequence[int]) -> tuple[PrimFunc, str]:
    """Copies what `block` reads of `buffer` to a temporary, as im2col does, but only along `axes`.

    Those dimensions give way to one for each iterator that moves along them, which come last. The zeros that
    conditions on these iterators put in place of elements are stored too. Returns the block that copies.
    Legal for a stage that reads one element of `buffer`, at indices that are not loaded.
    """
    site = find_block(func, block)
    with refusing("unfold a read of", site):
        stage, source = _stage(site), buffer_of(site.stmt, buffer, "read")
        load, *others = dict.fromkeys(x for x in loads(site.stmt) if x.buffer is source)
        if others or load not in stage.reads or loads(site.stmt.init) or not all(map(is_index, load.indices)):
            raise Obstacle(f"It must read one element of `{source.name}` in its body, at plain indices.")
        if not all(type(axis) is int and 0 <= axis < len(load.indices) for axis in axes):
            raise Obstacle(f"`{source.name}` has the dimensions 0 to {len(load.indices) - 1}.")
        moved = [var for var in stage.ranges if any(var in variables(load.indices[n]) for n in axes)]
        kept = [n for n in range(len(load.indices)) if n not in axes]
        uses = [peel_zeros(e)[0] for e in subexprs(site.stmt) if peel_zeros(e)[1] == load]
        stored = [
            part
            for part in max(uses, key=len)
            if not loads(part) and {*variables(part)} <= {*moved, *_sizes(part, stage)}
        ]

        extents = [*(source.shape[n] for n in kept), *(stage.ranges[var] for var in moved)]
        iters = [new_iterator(n, "spatial", extent, index(0)) for n, extent in enumerate(extents)]
        values: dict[Var, Expr] = {var: it.var for var, it in zip(moved, iters[len(kept) :], strict=True)}
        places: dict[int, Expr] = {n: it.var for n, it in zip(kept, iters, strict=False)}
        element = Load(
            source, tuple(places.get(n, substitute(i, values)) for n, i in enumerate(load.indices))
        )
        facts = function_facts(func).with_loops({it.var: it.extent for it in iters})
        value = _existing(or_zero(substitute(all_of(stored), values), element), facts)
        func, cache = Cache.declare(func, source.name, "global", iters, value)
        unfolded = cache.at([*(load.indices[n] for n in kept), *moved])

        def served(expr: Expr) -> Expr:
            conditions, inner = peel_zeros(expr)
            if inner != load:
                return map_operands(expr, served)
            if not all(part in conditions for part in stored):
                raise Obstacle(f"It reads `{load}` under unlike conditions.")
            return or_zero(all_of(part for part in conditions if part not in stored), unfolded)

        def safe(expr: Expr) -> Expr:
            return _existing(served(expr), block_facts(site.stmt, func), cache.buffer)

        new = replace(site.stmt, body=map_exprs(site.stmt.body, safe))
        return read_through(func, site.nest, [plain_nest(tidy_block(cache.fill(), func))], [new]), cache.name


def pad_einsum(func: PrimFunc, block: str, padding: Sequence[int]) -> PrimFunc:
    """Rounds the extent of each iterator of a product up to a multiple of its `padding`.

    Past the old end of a sum both operands are zeros. The sums past the old end of a spatial iterator are of no
    use, so they must go to a temporary that has a dimension for that iterator, which grows.
    """
    site = find_block(func, block)
    with refusing("pad", site):
        stage, iters = _stage(site), site.stmt.iters
        if len(padding) != len(iters) or not all(type(n) is int and n > 0 for n in padding):
            raise Obstacle(f"It needs a positive integer for each of its {len(iters)} iterators.")
        terms = match_product(site.stmt, stage.outside)
        if isinstance(terms, str) or len(terms) != 1 or not terms[0].vanishes or not site.stmt.init:
            raise Obstacle("It must be one sum of products, with an init, to which zeros add nothing.")
        (term,) = terms
        wider = {
            it.var: stage.outside.simplify_index(ceildiv(it.extent, multiple) * multiple)
            for it, multiple in zip(iters, padding, strict=True)
            if not stage.outside.divides(multiple, it.extent)
        }
        fixed = (term.init, term.mask, *divisors(term.value))
        if any(var in wider for expr in fixed for var in variables(expr)):
            raise Obstacle("Its init, its mask or a divisor depends on an iterator that would be padded.")
        old, new = term.target.buffer, _grown(func, term, stage, wider)

    padded = replace(site.stmt, iters=tuple(replace(it, extent=wider.get(it.var, it.extent)) for it in iters))
    tail = all_of(var < extent for var, extent in stage.reduce.items() if var in wider)
    value = swap(term.masked, {x: or_zero(tail, x) for x in (term.a, term.b)})
    total = binary("+", term.target, _existing(value, block_facts(padded, func)))
    func = site.nest.replace(plain_nest(replace(padded, body=(Store(old, term.target.indices, total),))))
    return func if new is old else replace_temp(func, old, new)


def _stage(site: Site[Block]) -> Stage:
    stage = stage_at(site)
    if not all(isinstance(stmt, Store) for stmt in site.stmt.body):
        raise Obstacle("Its body must be stores. Use normalize first.")
    return stage


def _sizes(expr: Expr, stage: Stage) -> list[Var]:
    return [var for var in variables(expr) if var not in stage.ranges]


def _grown(func: PrimFunc, term: Term, stage: Stage, wider: dict[Var, Expr]) -> Buffer:
    """The buffer of the sums, with room for the `wider` spatial iterators."""
    buffer, indices = term.target.buffer, term.target.indices
    shape = list(buffer.shape)
    for var in (var for var in stage.spatial if var in wider):
        at = [n for n, i in enumerate(indices) if var in variables(i)]
        is_free = not any(is_bound(nest) and footprint(nest).touches(buffer) for nest in func.body)
        if buffer not in func.temps or buffer.strides or not is_free:
            raise Obstacle(
                f"`{buffer.name}` is no dense temporary that is still free. Use cache_write first."
            )
        if (
            len(at) != 1
            or indices[at[0]] is not var
            or not stage.outside.equal(shape[at[0]], stage.ranges[var])
        ):
            raise Obstacle(f"`{var.name}` is not a whole dimension of `{buffer.name}`.")
        shape[at[0]] = wider[var]
    return buffer if tuple(shape) == buffer.shape else replace(buffer, shape=tuple(shape))


def _existing(expr: Expr, facts: Facts, only: Buffer | None = None) -> Expr:
    """`expr` with zeros for the elements that the conditions around them do not prove to exist."""
    conditions, inner = peel_zeros(expr)
    safe = [
        _existing(part, facts.assuming(all_of(conditions[:n])), only) for n, part in enumerate(conditions)
    ]
    inside = facts.assuming(all_of(conditions))
    inner = map_operands(inner, lambda operand: _existing(operand, inside, only))
    if isinstance(inner, Load) and only in (None, inner.buffer):
        safe += [bound for bound in conjuncts(within_shape(inner)) if not inside.prove(bound)]
    return or_zero(all_of(safe), inner)
