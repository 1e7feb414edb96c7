"""From a chain to one loop over tiles of rows, with a loop over tiles of keys inside. Nothing is bound yet."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.numerics.float_terms import peel_mask, unwiden
from looprules.analysis.patterns.match_follower import MAXIMA
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.primitives import checks
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names
from looprules.rules.attention.combine import schedule_combination
from looprules.rules.attention.match import Chain, chain_from
from looprules.rules.engine.loop_helpers import lay_out
from looprules.rules.engine.rule import Context, Declined
from looprules.tir.build import flat_index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Block, Buffer, Call, Load
from looprules.tir.visit import blocks, buffers_written, subexprs, variables


@dataclass(frozen=True)
class Rolled:
    """The blocks `before`, `inside` and `after` the loop `step`, all under `tile`, and the buffers private to it."""

    tile: LoopRef
    step: LoopRef
    scores: BlockRef
    mix: BlockRef | None
    before: list[BlockRef]
    inside: list[BlockRef]
    after: list[BlockRef]
    temps: list[Buffer]
    _axes: dict[str, str]

    def axes(self, block: BlockRef) -> str:
        """The block's own loops, in order: `i` for rows, `j` for keys, `k` for the depth and `f` for features."""
        return self._axes[block.name]


class _Group:
    """The blocks of a chain, as primitives add and remove some. Their first `count` iterators are batch and row."""

    def __init__(self, sch: Schedule, chain: Chain) -> None:
        self.sch, self.count, self.first = sch, len(chain.extents), chain.names[0]
        self.others = set(block_names(sch.func)) - set(chain.names)

    @property
    def blocks(self) -> list[Block]:
        return [block for block in blocks(self.sch.func.body) if block.name not in self.others]

    @property
    def reductions(self) -> list[Block]:
        """Those over the keys."""
        return [block for block in self.blocks if block.name != self.first and _reduces(block)]


def _reduces(block: Block) -> bool:
    return any(it.kind == "reduce" for it in block.iters)


def derive(
    sch: Schedule,
    chain: Chain,
    context: Context,
    *,
    rows: int,
    keys: int,
    features: int | None = None,
    share: bool = False,
    splits: int = 1,
) -> Rolled | Declined:
    """Tiles of `rows` by `keys`, with the features padded to `features`. `sch` is of no use after a decline.

    With `share`, the points of the batch that have the same keys become rows of one tile. With `splits`, each
    part of the keys gets tiles of its own, and a second kernel, which is scheduled here, combines them.
    """
    if share:
        regrouped = chain_from(sch.func, chain.names[0], share=True)
        if isinstance(regrouped, Declined):
            return regrouped
        chain = regrouped
    group = _Group(sch, chain)
    if why := _line_up(group, chain) or _simplify(group, chain, context):
        return Declined(why)
    is_modest = all(_is_modest(group, block, chain, context) for block in group.reductions)
    if splits > 1 and (why := _split(group, splits, keys)):
        return Declined(why)

    loops = [sch.get_loops(block.name)[group.count - 1] for block in group.blocks]
    if why := checks.why_not_tile_rows(sch, loops, rows):
        return Declined(why)
    tile = sch.tile_rows(loops, rows, reverse=chain.bounded)
    wide = [block.name for block in group.blocks[1:] if sum(it.kind == "spatial" for it in block.iters) > 2]
    if wide and features is not None:
        loops = [sch.get_loops(name)[2] for name in wide]
        if why := checks.why_not_pad_axis(sch, loops, features):
            return Declined(why)
        sch.pad_axis(loops, features)
    loops = [sch.get_loops(group.first)[2], *(sch.get_loops(block.name)[-1] for block in group.reductions)]
    if why := checks.why_not_roll(sch, loops, keys):
        return Declined(why)
    step = sch.roll(loops, keys)
    if chain.bounded and context.fast_math is not False and checks.why_not_bound_loop(sch, step) is None:
        sch.bound_loop(step)
    sch.unmask_interior(step)
    for block in blocks(sch.get(step)):
        if any(isinstance(expr, Call) and expr.op == "fast_exp" for expr in subexprs(block)):
            has_keys = len(block.iters) > 3
            sch.fold_scale(block.name, shift=has_keys and is_modest)
    return _describe(sch, chain, tile, step)


def _line_up(group: _Group, chain: Chain) -> str | None:
    """Gives all blocks, and the buffers between them, the same leading iterators, and inlines what lies between."""
    sch = group.sch
    for link in chain.links:
        stage, depth = link.stage, list(chain.first.stage.reduce)
        extra = [flat_index(depth, [stage.ranges[var] for var in depth])] if link is chain.links[0] else []
        lay_out(sch, stage, (*link.coordinates, *extra))
        if stage.reduction and any(slot.is_half_sum for slot in stage.reduction.reducer.slots):
            sch.widen_accumulator(stage.name)
    masking = (
        [] if checks.why_not_unmask_product(sch, group.first) else [sch.unmask_product(group.first).name]
    )
    if why := _keep_results(group) or _inline(group, [*masking, *chain.elementwise]):
        return why
    (scores,) = buffers_written(sch.get(group.first))
    for block in group.blocks:
        if not _reduces(block) and scores in footprint(block).reads:
            if why := checks.why_not_gather_by_sum(sch, block.name, scores):
                return why
            sch.gather_by_sum(block.name, scores)
    return None


def _keep_results(group: _Group) -> str | None:
    """Puts what the blocks pass to one another in local buffers, indexed by their iterators."""
    for block in group.blocks:
        for buffer in buffers_written(block):
            readers = [other.name for other in group.blocks if buffer in footprint(other).reads]
            if readers and buffer.scope != "local":
                if why := checks.why_not_reindex_cache_write(group.sch, block.name, buffer, "local", readers):
                    return why
                group.sch.reindex_cache_write(block.name, buffer, "local", readers)
    return None


def _inline(group: _Group, also: Collection[str] = ()) -> str | None:
    """Writes out all that the reductions' terms are made of, so that they show what they read."""
    for block in reversed(group.blocks):
        is_term = footprint(block).writes & joint_footprint(group.reductions).reads
        if not _reduces(block) and (is_term or block.name in also):
            if why := checks.why_not_compute_inline(group.sch, block.name):
                return why
            group.sch.compute_inline(block.name)
    return None


def _simplify(group: _Group, chain: Chain, context: Context) -> str | None:
    """Takes the results of earlier reductions out of later sums where they are mere factors, and tidies a softmax."""
    sch, names = group.sch, [block.name for block in group.reductions]
    if context.fast_math is False:
        return _why_inexact(group, chain)
    for name in names:
        results = [b for block in group.reductions if block.name != name for b in buffers_written(block)]
        for buffer in [b for b in reversed(results) if b in footprint(sch.get(name)).reads]:
            if checks.why_not_hoist_factor(sch, name, buffer) is None:
                sch.hoist_factor(name, buffer)
                if why := _inline(group):
                    return why
    if chain.second and chain.rounds_weights:
        if why := checks.why_not_round_weights(sch, chain.second.stage.name):
            return why
        sch.round_weights(chain.second.stage.name)
    for name in names:
        if chain.bounded and checks.why_not_harden_mask(sch, name) is None:
            sch.harden_mask(name)
        if checks.why_not_hoist_scale(sch, name) is None:
            sch.hoist_scale(name)
    return None


def _why_inexact(group: _Group, chain: Chain) -> str | None:
    """Why rolling would do more than reorder the terms of the reductions."""
    for block in group.reductions:
        others = joint_footprint(other for other in group.reductions if other is not block)
        reduction, row = match_reduction(block), block.iters[group.count - 1].var
        guards = peel_mask(reduction.values[0], 0)[0] if reduction else []
        if others.writes & footprint(block).reads:
            return f"`{block.name}` reads another reduction's result, and fast_math=False allows no rescaling"
        if len(block.iters) > group.count + 1 and any(row in variables(guard) for guard in guards):
            return f"`{block.name}` skips terms, which fast_math=False does not let it multiply by 0"
        if block.name not in chain.names:
            return "fast_math=False does not let a sum pick an element, which would lose the sign of a zero"
    return None


def _is_modest(group: _Group, block: Block, chain: Chain, context: Context) -> bool:
    """Unless `block` is a maximum that may be too large, or too low, to fold into a fused multiply-add.

    A bias or a finite fill may be anything, and so may a dot product that is not of float16.
    """
    reduction = match_reduction(block)
    if reduction is None or reduction.reducer.kinds[0] not in MAXIMA:
        return True
    score = unwiden(peel_mask(reduction.values[0], -math.inf)[1])
    is_dot = isinstance(score, Load) and score.buffer in footprint(group.sch.get(group.first)).writes
    is_narrow = chain.first.terms[0].a.dtype is DType.FLOAT16 or bool(context.fast_math)
    is_capped = isinstance(score, Call) and score.op in ("tanh", "fast_tanh")
    return reduction.init == reduction.reducer.identity and (is_capped or (is_dot and is_narrow))


def _split(group: _Group, splits: int, keys: int) -> str | None:
    """Makes the part of the keys one more iterator of the batch. What needs whole rows leaves the group."""
    sch, count = group.sch, group.count
    loops = [
        sch.get_loops(group.first)[count],
        *(sch.get_loops(block.name)[-1] for block in group.reductions),
    ]
    if why := checks.why_not_rfactor_chain(sch, loops, splits, count - 1, keys):
        return why
    epilogues = {block.name for block in group.blocks if not _reduces(block)}
    late = epilogues | {block.name for block in sch.rfactor_chain(loops, splits, count - 1, keys)}
    group.others, group.count = group.others | late, count + 1
    return schedule_combination(sch, late, count) or _keep_results(group)


def _describe(sch: Schedule, chain: Chain, tile: LoopRef, step: LoopRef) -> Rolled:
    body, loop = sch.get(tile).body, sch.get(step)
    at = next(n for n, stmt in enumerate(body) if stmt is loop)
    before, inside, after = (
        [BlockRef(block.name) for block in blocks(part)] for part in (body[:at], loop.body, body[at + 1 :])
    )
    scores, mix = BlockRef(chain.names[0]), BlockRef(chain.second.stage.name) if chain.second else None
    axes = {}
    for block in (*before, *inside, *after):
        own = sch.get_loops(block)[1 + (block in inside) :]
        axes[block.name] = (
            "ijk" if block == scores else "i" + "".join("j" if x.var.name == "j" else "f" for x in own[1:])
        )
    temps = [
        buffer
        for buffer in sch.func.temps
        if buffer.scope == "local" and footprint(sch.get(tile)).touches(buffer)
    ]
    return Rolled(tile, step, scores, mix, before, inside, after, temps, axes)
