"""Prepares a chain for rolling: its blocks get the same leading iterators, and terms that show what they read."""

from __future__ import annotations

from collections.abc import Collection

from looprules.analysis.approximation.sensitivity import is_rounded_away
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.numerics.float_terms import canonical, peel_mask, uncast
from looprules.analysis.patterns.chain.match_follower import split_weight
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.primitives import checks
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.cleanup import block_facts
from looprules.primitives.support.sites import block_names
from looprules.rules.attention.match import Chain, chain_from, multiplies_halves
from looprules.rules.engine.loop_helpers import lay_out
from looprules.rules.engine.rule import Context, Declined
from looprules.tir.build import flat_index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Block
from looprules.tir.visit import blocks, buffers_written, variables

_PICKS_INEXACTLY = "fast_math=False does not let a sum pick an element, which would lose the sign of a zero"


class Group:
    """The blocks of a chain, as primitives add and remove some. Their first `count` iterators are batch and row."""

    def __init__(self, sch: Schedule, chain: Chain) -> None:
        self.sch, self.chain, self.count, self.first = sch, chain, len(chain.extents), chain.names[0]
        self.others = set(block_names(sch.func)) - set(chain.names)

    @property
    def blocks(self) -> list[Block]:
        return [block for block in blocks(self.sch.func.body) if block.name not in self.others]

    @property
    def reductions(self) -> list[Block]:
        """Those over the keys."""
        return [block for block in self.blocks if block.name != self.first and reduces(block)]

    @property
    def suits_tensor_cores(self) -> bool:
        """Whether the products, once rolled, multiply 16-bit floats of one type."""
        first, second = self.chain.first, self.chain.second
        if second is None or not self.chain.has_half_scores:
            return self.chain.has_half_scores
        block = self.sch.get(second.stage.name)
        reduction, facts = match_reduction(block), block_facts(block, self.sch.func)
        assert reduction is not None
        term = split_weight(canonical(reduction.values[0], facts), [block.iters[self.count].var])
        is_half = term.value is not None and term.weight.dtype is term.value.dtype is first.terms[0].a.dtype
        return is_half and (multiplies_halves(second) or uncast(term.product).dtype is DType.FLOAT32)


def reduces(block: Block) -> bool:
    return any(it.kind == "reduce" for it in block.iters)


def tidy(sch: Schedule, chain: Chain, context: Context) -> Chain | Declined:
    """`chain` with reductions for what other stages pick from it, and without a scale inside its first product."""
    anchor, before = chain.names[0], sch.func
    if context.fast_math is False:
        return Declined(_PICKS_INEXACTLY) if chain.pickers else chain
    for name, buffer in chain.pickers:
        if why := checks.why_not_gather_by_sum(sch, name, buffer):
            return Declined(why)
        sch.gather_by_sum(name, buffer)
    if not chain.has_half_scores and checks.why_not_hoist_factor(sch, anchor) is None:
        sch.hoist_factor(anchor)
    tidied = chain if sch.func is before else chain_from(sch.func, anchor)
    if isinstance(tidied, Chain) and tidied.pickers:
        return Declined(f"`{tidied.pickers[0][0]}` reads `{anchor}`, but does not work on its rows")
    return tidied


def line_up(sch: Schedule, chain: Chain, context: Context, *, share: bool = False) -> Group | Declined:
    """With `share`, the points of the batch that have the same keys become rows. `sch` is of no use after a decline."""
    if share:
        regrouped = chain_from(sch.func, chain.names[0], share=True)
        if isinstance(regrouped, Declined):
            return regrouped
        chain = regrouped
    # A weight's rounding is as harmless as that of the sum, which only the function as it was written shows.
    may_round = chain.second is not None and (
        bool(context.fast_math) or is_rounded_away(sch.func, chain.second.terms[0].target.buffer)
    )
    group = Group(sch, chain)
    why = _line_up(group) or (
        _why_inexact(group) if context.fast_math is False else _simplify(group, may_round)
    )
    return Declined(why) if why else group


def _line_up(group: Group) -> str | None:
    """Gives all blocks, and the buffers between them, the same leading iterators, and inlines what lies between."""
    sch, chain = group.sch, group.chain
    for link in chain.links:
        stage, depth = link.stage, list(chain.first.stage.reduce)
        extra = [flat_index(depth, [stage.ranges[var] for var in depth])] if link is chain.links[0] else []
        lay_out(sch, stage, (*link.coordinates, *extra))
        if stage.reduction and any(slot.is_half_sum for slot in stage.reduction.reducer.slots):
            sch.widen_accumulator(stage.name)
    masking = (
        [] if checks.why_not_unmask_product(sch, group.first) else [sch.unmask_product(group.first).name]
    )
    if why := keep_results(group) or _inline(group, [*masking, *chain.elementwise]):
        return why
    (scores,) = buffers_written(sch.get(group.first))
    for block in group.blocks:
        if not reduces(block) and scores in footprint(block).reads:
            if why := checks.why_not_gather_by_sum(sch, block.name, scores):
                return why
            sch.gather_by_sum(block.name, scores)
    return None


def keep_results(group: Group) -> str | None:
    """Puts what the blocks pass to one another in local buffers, indexed by their iterators."""
    for block in group.blocks:
        for buffer in buffers_written(block):
            readers = [other.name for other in group.blocks if buffer in footprint(other).reads]
            if readers and buffer.scope != "local":
                if why := checks.why_not_reindex_cache_write(group.sch, block.name, buffer, "local", readers):
                    return why
                group.sch.reindex_cache_write(block.name, buffer, "local", readers)
    return None


def _inline(group: Group, also: Collection[str] = ()) -> str | None:
    """Writes out all that the reductions' terms are made of, so that they show what they read."""
    for block in reversed(group.blocks):
        is_term = footprint(block).writes & joint_footprint(group.reductions).reads
        if not reduces(block) and (is_term or block.name in also):
            if why := checks.why_not_compute_inline(group.sch, block.name):
                return why
            group.sch.compute_inline(block.name)
    return None


def _simplify(group: Group, may_round: bool) -> str | None:
    """Takes the results of earlier reductions out of later sums where they are mere factors, and tidies a softmax."""
    sch, chain, names = group.sch, group.chain, [block.name for block in group.reductions]
    for name in names:
        results = [b for block in group.reductions if block.name != name for b in buffers_written(block)]
        for buffer in [b for b in reversed(results) if b in footprint(sch.get(name)).reads]:
            if checks.why_not_hoist_factor(sch, name, buffer) is None:
                sch.hoist_factor(name, buffer)
                if why := _inline(group):
                    return why
    if chain.second and may_round and chain.has_half_scores and not group.suits_tensor_cores:
        mix = chain.second.stage.name
        if checks.why_not_hoist_factor(sch, mix) is None:
            sch.hoist_factor(mix)
        if checks.why_not_round_weights(sch, mix) is None:
            sch.round_weights(mix)
    for name in names:
        if chain.bounded and checks.why_not_harden_mask(sch, name) is None:
            sch.harden_mask(name)
        if checks.why_not_hoist_scale(sch, name) is None:
            sch.hoist_scale(name)
    return None


def _why_inexact(group: Group) -> str | None:
    """Why rolling would do more than reorder the terms of the reductions."""
    for block in group.reductions:
        others = joint_footprint(other for other in group.reductions if other is not block)
        reduction, row = match_reduction(block), block.iters[group.count - 1].var
        guards = peel_mask(reduction.values[0], 0)[0] if reduction else []
        if others.writes & footprint(block).reads:
            return f"`{block.name}` reads another reduction's result, and fast_math=False allows no rescaling"
        if len(block.iters) > group.count + 1 and any(row in variables(guard) for guard in guards):
            return f"`{block.name}` skips terms, which fast_math=False does not let it multiply by 0"
        if block.name not in group.chain.names:
            return _PICKS_INEXACTLY
    return None
