"""unmask_product: takes a mask out of a sum, which leaves a plain product for the tensor cores."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.numerics.float_terms import masked, peel_mask, with_safe_loads
from looprules.analysis.patterns.assignments import assign_together
from looprules.primitives.chain.new_nests import new_nest, temporary_like
from looprules.primitives.support.names import new_block_name
from looprules.primitives.support.reduction_nest import accumulate
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.primitives.support.speculation import divides_safely
from looprules.primitives.support.stages import stage_at
from looprules.tir.build import all_of, select, within_shape
from looprules.tir.nodes import Const, Expr, Load, PrimFunc
from looprules.tir.visit import loads, swap, variables


def unmask_product(func: PrimFunc, block: str) -> tuple[PrimFunc, str]:
    """Computes a sum even where a mask that no reduce iterator changes hides all its terms.

    It goes to a temporary, and a new block, which is returned, applies the mask. Loads that may be out of bounds
    there are guarded. Legal unless a term divides by an integer.
    """
    site = find_block(func, block)
    with refusing("unmask", site):
        stage = stage_at(site)
        reduction = stage.reduction
        if reduction is None or reduction.reducer.kinds != ("sum",) or reduction.init is None:
            raise Obstacle("It is not a lone sum with an init.")
        (target,), (start,) = reduction.targets, reduction.init
        conditions, term = peel_mask(reduction.values[0], 0)
        mask = [c for c in conditions if stage.reduce.keys().isdisjoint(variables(c))]
        if not mask or mask != conditions[: len(mask)] or not isinstance(start, Const):
            raise Obstacle("It has no mask outside its terms, or does not start from a constant.")
        if not all(divides_safely(part, stage.facts) for part in (*conditions[len(mask) :], term)):
            raise Obstacle("Its terms divide by an integer that may be 0 where they are hidden.")

    def safe(part: Expr) -> Expr:
        if not isinstance(part, Load):
            return part
        if part.buffer in func.params and stage.facts.prove(within_shape(part)):
            return part
        is_own = {*variables(all_of(mask))} & stage.ranges.keys() <= {*variables(part)}
        if is_own or part.buffer not in func.params:  # a temporary may be unwritten where the mask fails
            return masked(mask, part, 0)
        return with_safe_loads(part, stage.facts)

    spatial = [it for it in site.stmt.iters if it.kind == "spatial"]
    func, total = temporary_like(func, target, "unmasked", spatial, target.dtype)
    term = masked(conditions[len(mask) :], term, 0)
    term = swap(term, {load: safe(load) for load in loads(term)})
    body, init = accumulate(reduction.reducer, [total], [term]), assign_together([total], [start])
    name, site = new_block_name(func, f"{block}_mask"), find_block(func, block)
    masking = new_nest(name, (), spatial, assign_together([target], [select(all_of(mask), total, start)]))
    nest = find_block(site.replace(replace(site.stmt, body=body, init=init)), block).ancestor(0)
    return nest.replace(nest.stmt, masking), name
