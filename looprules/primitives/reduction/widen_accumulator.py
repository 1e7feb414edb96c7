"""widen_accumulator: gives a 16-bit sum's float32 accumulator a buffer of its own."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.patterns.assignments import assign_together, net_updates
from looprules.analysis.patterns.match_reduction import Reduction, match_reduction
from looprules.primitives.support.def_use import with_temp
from looprules.primitives.support.names import new_block_name, new_buffer_name
from looprules.primitives.support.reduction_nest import ReductionNest
from looprules.primitives.support.refusals import refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import binary, widened
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Block, Buffer, Load, PrimFunc


def widen_accumulator(func: PrimFunc, block: str) -> tuple[PrimFunc, str | None]:
    """Sums into a float32 temporary, and rounds into the 16-bit target in a new block, whose name it returns.

    That is what a 16-bit sum means already; written out, it survives caching and splitting the reduction.
    A block with no such sum is left as it is. Legal when nothing else uses the target meanwhile.
    """
    site = find_block(func, block)
    reduction, updates = _with_half_sum(site), net_updates(site.stmt.body)
    if reduction is None or updates is None:
        return func, None
    nest = ReductionNest.around(site)
    with refusing("widen the accumulator of", site):
        nest.require_regular(reduction)

    wide: dict[Load, Load] = {}
    for slot, target, value in zip(reduction.reducer.slots, reduction.targets, reduction.values, strict=True):
        if slot.is_half_sum:
            old = target.buffer
            buffer = Buffer(new_buffer_name(func, f"{old.name}_acc"), old.shape, DType.FLOAT32, old.scope)
            func, wide[target] = with_temp(func, buffer), Load(buffer, target.indices)
            updates[target] = binary("+", wide[target], widened(value, DType.FLOAT32))
    targets = [wide.get(target, target) for target in reduction.targets]
    changed = replace(
        site.stmt,
        init=assign_together(targets, reduction.init or reduction.targets),
        body=assign_together(targets, list(updates.values())),
    )

    name = new_block_name(func, f"{block}_round")
    rounding = nest.for_each_point(name, assign_together(list(wide), list(wide.values())))
    top = find_block(find_block(func, block).replace(changed), block).ancestor(len(nest.top.parents))
    return top.replace(top.stmt, rounding), name


def _with_half_sum(site: Site[Block]) -> Reduction | None:
    reduction = match_reduction(site.stmt, site.facts)
    return reduction if reduction and any(slot.is_half_sum for slot in reduction.reducer.slots) else None
