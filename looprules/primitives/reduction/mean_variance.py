"""merge_mean_variance: takes a sum and the squared deviations from its mean in one pass, by Welford's merge.

For any centre `c`, the sum of `(x - c)²` is `M2 + n * (mean - c)²`, where `M2` is that sum about the mean itself.
So the pass need not know `c`, which may be rounded, or be stored by a block between the two.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.numerics.float_terms import canonical, is_literal, masked, peel_mask, uncast
from looprules.analysis.patterns.assignments import assign_together, net_updates
from looprules.analysis.patterns.match_reduction import Reduction, match_reduction
from looprules.analysis.patterns.reducer import Reducer, Slot
from looprules.primitives.support.def_use import new_temp
from looprules.primitives.support.names import new_block_name
from looprules.primitives.support.reduction_nest import ReductionNest, accumulate, require_side_by_side
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import cast, const, product, select
from looprules.tir.dtypes import DType
from looprules.tir.nests import ranges_of, wrap
from looprules.tir.nodes import Binary, Block, Body, Call, Expr, Load, PrimFunc, Store, Var
from looprules.tir.visit import blocks, buffers_read, substitute, variables


@dataclass(frozen=True, slots=True)
class _Deviations:
    """The second sum adds `(x - centre)²` where `guards` hold. All are over the iterators of the first."""

    guards: list[Expr]
    x: Expr
    centre: Expr


def merge_mean_variance(func: PrimFunc, sum_block: str, squares_block: str) -> tuple[PrimFunc, str]:
    """Has the block `S += x` keep a count, a mean and `M2` too, and returns its new name.

    The block `Q += (x - S / n)²` then only works out `Q` from those. Legal when both run over the same domain, in
    float32 or float64, and `x` does not change between them. It changes how `Q` rounds.
    """
    first, second = find_block(func, sum_block), find_block(func, squares_block)
    with refusing(f"merge block `{sum_block}` with", second):
        total, squares = _lone_sum(first), _lone_sum(second)
        require_side_by_side(first, total, second, squares)
        theirs = {a.var: b.var for a, b in zip(first.stmt.iters, second.stmt.iters, strict=True)}
        term = substitute(squares.values[0], {new: old for old, new in theirs.items()})
        found = _deviations(first, total, second, term)

    nest, dtype, (target,) = ReductionNest.around(first), found.x.dtype, squares.targets
    points, terms = nest.iters(reduce=False), product(it.extent for it in nest.iters(reduce=True))
    most = first.nest.facts.bounds(terms)[1]
    counter = DType.INT32 if most is not None and most <= DType.INT32.highest else DType.INT64

    func, count = new_temp(func, f"{target.buffer.name}_count", points, counter)
    func, mean = new_temp(func, f"{target.buffer.name}_mean", points, dtype)
    func, m2 = new_temp(func, f"{target.buffer.name}_m2", points, dtype)
    slots = (Slot("sum", counter), Slot("mean", dtype, 0), Slot("comoment", dtype, 1, other=1))
    # The sum keeps an accumulator of its own, so that it is exact wherever it was.
    reducer, targets = Reducer((*slots, *total.reducer.slots)), (count, mean, m2, *total.targets)
    values = [masked(found.guards, value, 0) for value in (const(1, counter), found.x, const(0, dtype))]
    merged = replace(
        nest.block,
        name=new_block_name(func, f"{sum_block}_{squares_block}"),
        body=accumulate(reducer, targets, [*values, *total.values]),
        init=assign_together(targets, [*reducer.identity[:-1], *(total.init or ())]),
    )

    # With no terms the centre may be 0 / 0.
    gap = mean - found.centre
    result = select(count > 0, m2 + cast(dtype, count) * gap * gap, const(0, dtype))
    (start,) = squares.init or (target,)
    result = substitute(result, theirs)
    finish = Store(target.buffer, target.indices, result if is_literal(start, 0) else start + result)
    site = find_block(func, squares_block)
    func = site.nest.replace(ReductionNest.around(site).for_each_point(squares_block, (finish,)))
    return find_block(func, sum_block).nest.replace(*wrap(nest.loops, (merged,))), merged.name


def _lone_sum(site: Site[Block]) -> Reduction:
    found = match_reduction(site.stmt, site.facts)
    is_sum = found and found.reducer.kinds == ("sum",) and found.init
    if not (found and is_sum and found.targets[0].dtype in (DType.FLOAT32, DType.FLOAT64)):
        raise Obstacle(f"Block `{site.stmt.name}` is not a lone sum in float32 or float64, with an init.")
    return found


def _deviations(first: Site[Block], total: Reduction, second: Site[Block], term: Expr) -> _Deviations:
    facts = first.facts.inside(first.stmt)
    steps = {it.var for it in first.stmt.iters if it.kind == "reduce"}
    between = first.nest.siblings[first.nest.position + 1 : second.nest.position]
    if ranges_of(ReductionNest.around(second).loops).keys() & {*variables(term)}:
        raise Obstacle("It uses a loop variable directly. Use the block's iterators.")
    guards, square = peel_mask(canonical(term, facts), 0)
    summed_guards, summed = peel_mask(canonical(total.values[0], facts), 0)
    match square:
        case Binary("*", Binary("-", a, b) as gap, other) if gap == other:
            pass
        case Call("pow", (Binary("-", a, b), power)) if is_literal(power, 2):
            pass
        case _:
            raise Obstacle("Its term is not the square of a difference, taken in the type of the sum.")
    x, centre = (a, b) if steps.isdisjoint(variables(b)) else (b, a)
    if guards != summed_guards or x not in (summed, *_unscaled(summed, steps)):
        raise Obstacle(f"Block `{first.stmt.name}` does not add up the same terms, `{x}`.")
    # An infinite term then makes the centre infinite, and so the squares NaN, as Welford's merge does.
    is_mean = _is_multiple(centre, total.targets[0], between, steps)
    if not is_mean or not steps.isdisjoint(variables(centre)):
        raise Obstacle(f"`{centre}` is not a multiple of `{total.targets[0]}`, as a mean is.")
    changed = joint_footprint((first.stmt, *between, second.stmt)).writes
    for buffer in changed.intersection(buffers_read(masked(guards, x, 0))):
        raise Obstacle(f"`{buffer.name}` changes between the two.")
    return _Deviations(guards, x, centre)


def _unscaled(value: Expr, steps: set[Var]) -> list[Expr]:
    """Each `x` of which `value` is a multiple, by a factor that is the same at all `steps`."""
    if not (isinstance(value, Binary) and value.op in "*/"):
        return []
    readings = [(value.a, value.b), *([(value.b, value.a)] if value.op == "*" else [])]
    return [x for x, factor in readings if steps.isdisjoint(variables(factor))]


def _is_multiple(value: Expr, total: Load, between: Body, steps: set[Var]) -> bool:
    """Whether `value` is `total`, scaled and rounded, perhaps by the blocks `between`."""
    value = uncast(value)
    if not isinstance(value, Load):
        return any(_is_multiple(x, total, between, steps) for x in _unscaled(value, steps))
    for at, nest in reversed(list(enumerate(between))):
        if value.buffer not in footprint(nest).writes:
            continue
        updates = [net_updates(block.body) or {} for block in blocks(nest) if not block.init]
        for target, stored in updates[0].items() if len(updates) == 1 else ():
            place = {a: b for a, b in zip(target.indices, value.indices, strict=False) if isinstance(a, Var)}
            if substitute(target, place) == value:
                return _is_multiple(substitute(stored, place), total, between[:at], steps)
        return False
    return value == total
