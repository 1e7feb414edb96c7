"""rfactor: splits a reduction into independent partial results and a reduction over them."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.index_maps.iter_map import invert
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.match_reduction import Reduction, match_reduction
from looprules.primitives.reduction.widen_accumulator import widen_accumulator
from looprules.primitives.support.def_use import with_temp
from looprules.primitives.support.names import new_block_name, new_buffer_name
from looprules.primitives.support.reduction_nest import NOT_A_REDUCTION, ReductionNest, accumulate
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block, find_loop
from looprules.tir.build import select
from looprules.tir.nests import ranges_of, wrap
from looprules.tir.nodes import Block, BlockIter, Buffer, Expr, Load, Loop, PrimFunc, Var
from looprules.tir.signature import sizes
from looprules.tir.visit import blocks, substitute, variables


def rfactor(func: PrimFunc, loop: Var, factor_axis: int) -> tuple[PrimFunc, str]:
    """Gives each iteration of the reduce loop `loop` its own partial result, and returns their block's name.

    The partials are global temporaries shaped like the targets, with one more dimension at `factor_axis`.
    They start from the identity; the original block keeps its name and its init, and combines them.
    Legal for a recognised reduction that is alone in its reduce loops and does not depend on their order.
    """
    site = find_loop(func, loop)
    with refusing("rfactor", site):
        nest, reduction = _check(site, factor_axis)
    if any(slot.is_half_sum for slot in reduction.reducer.slots):
        return rfactor(widen_accumulator(func, nest.block.name)[0], loop, factor_axis)

    extent, buffers = site.stmt.extent, []
    for target in reduction.targets:
        shape = _insert(target.buffer.shape, factor_axis, extent)
        buffers.append(Buffer(new_buffer_name(func, f"{target.buffer.name}_rf"), shape, target.dtype))
        func = with_temp(func, buffers[-1])

    def partials(part: Var) -> list[Load]:
        pairs = zip(buffers, reduction.targets, strict=True)
        return [Load(buffer, _insert(target.indices, factor_axis, part)) for buffer, target in pairs]

    steps = {inner.var: Var(f"v{inner.var.name}", inner.var.dtype) for inner in nest.reduce_loops}
    name = new_block_name(func, f"{nest.block.name}_rf")
    first = _partial_block(name, nest, reduction, loop, steps, partials(steps[loop]))

    part_loop = Loop(Var(loop.name, loop.dtype), extent, ())
    part = BlockIter(Var(steps[loop].name, loop.dtype), "reduce", extent, part_loop.var)
    second = nest.for_each_point(
        nest.block.name,
        accumulate(reduction.reducer, reduction.targets, partials(part.var)),
        assign_together(reduction.targets, reduction.init) if reduction.init else (),
        [(part_loop, part)],
    )
    return replace(nest.top, func=func).replace(*wrap(nest.loops, (first,)), second), name


def _check(site: Site[Loop], factor_axis: int) -> tuple[ReductionNest, Reduction]:
    inside = blocks(site.stmt)
    if len(inside) != 1:
        raise Obstacle(f"It holds {len(inside)} blocks, and must hold exactly one.")
    block = find_block(site.func, inside[0].name)
    nest, reduction = ReductionNest.around(block), match_reduction(block.stmt, block.facts)
    if reduction is None:
        raise Obstacle(NOT_A_REDUCTION)
    if reduction.ordered:
        raise Obstacle("The block breaks ties by the order of its updates. Use order_ties first.")
    if not nest.is_alone:
        raise Obstacle("The block is not alone in its reduce loops.")
    if site.stmt.var not in ranges_of(nest.reduce_loops):
        raise Obstacle("It is not a reduce loop.")
    rank = min(len(target.indices) for target in reduction.targets)
    if type(factor_axis) is not int or not -rank - 1 <= factor_axis <= rank:
        raise Obstacle(f"factor_axis must be an integer from {-rank - 1} to {rank}, got {factor_axis!r}.")
    if not set(variables(site.stmt.extent)) <= {*sizes(site.func), *site.func.params}:
        raise Obstacle("Its extent depends on other loops, so the partial results would have no fixed shape.")
    own = ranges_of(nest.loops).keys()
    if any(own & set(variables(inner.extent)) for inner in nest.reduce_loops):
        raise Obstacle("The extent of one of its reduce loops depends on another loop of the nest.")
    nest.require_regular(reduction)
    return nest, reduction


def _insert(items: tuple[Expr, ...], axis: int, item: Expr) -> tuple[Expr, ...]:
    axis %= len(items) + 1
    return (*items[:axis], item, *items[axis:])


def _partial_block(
    name: str,
    nest: ReductionNest,
    reduction: Reduction,
    loop: Var,
    steps: dict[Var, Var],
    partials: list[Load],
) -> Block:
    """The block that fills `partials`, with the iterator `steps[var]` for each reduce loop."""
    points = nest.iters(reduce=False)
    iters = points + [
        BlockIter(steps[inner.var], "spatial" if inner.var is loop else "reduce", inner.extent, inner.var)
        for inner in nest.reduce_loops
    ]
    predicate = nest.guard(reduce=False)
    # A shifted split puts spatial loops into the reduce bindings, and a body should not mention loops.
    spatial = ranges_of(nest.spatial_loops)
    renaming = invert(
        [it.value for it in points], spatial, [it.var for it in points], nest.top.facts, predicate
    )
    renaming |= steps
    bindings = {it.var: it.value for it in nest.iters(reduce=True)}

    # The guard moves into the values: as a predicate it could skip the first step, and with it the init.
    reducer, neutral = reduction.reducer, reduction.reducer.neutral(reduction.init)
    values = [
        substitute(select(nest.guard(reduce=True), substitute(value, bindings), identity), renaming)
        for value, identity in zip(reduction.values, neutral, strict=True)
    ]
    if len(steps) == 1:
        return Block(name, tuple(iters), assign_together(partials, values), predicate=predicate)
    body, init = accumulate(reducer, partials, values), assign_together(partials, neutral)
    return Block(name, tuple(iters), body, init, predicate, nest.block.annotations)
