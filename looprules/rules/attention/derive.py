"""From a chain to one loop over tiles of rows, with a loop over tiles of keys inside. Nothing is bound yet."""

from __future__ import annotations

import math
from dataclasses import dataclass

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.numerics.float_terms import peel_mask, unwiden
from looprules.analysis.patterns.chain.match_follower import MAXIMA
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.primitives import checks
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.schedule import Schedule
from looprules.rules.attention.combine import schedule_combination
from looprules.rules.attention.line_up import Group, keep_results, reduces
from looprules.rules.attention.match import Chain
from looprules.rules.engine.inlining import is_costly
from looprules.rules.engine.rule import Context, Declined
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Block, Buffer, Call, Expr, Load, Store
from looprules.tir.visit import blocks, buffers_read, stores, subexprs, variables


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


def derive(
    group: Group,
    context: Context,
    *,
    rows: int,
    keys: int,
    features: int | None = None,
    splits: int = 1,
    align: bool = False,
) -> Rolled | Declined:
    """Tiles of `rows` by `keys`, with the features padded to `features`. The schedule is of no use after a decline.

    With `splits`, each part of the keys gets tiles of its own, and a second kernel, which is scheduled here,
    combines them. With `align`, the steps end where a loaded length does, if they can.
    """
    sch, chain = group.sch, group.chain
    is_modest = all(_is_modest(group, block, context) for block in group.reductions)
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
    align = align and context.fast_math is not False and not checks.why_not_roll(sch, loops, keys, True)
    step = sch.roll(loops, keys, align)
    if chain.bounded and context.fast_math is not False and checks.why_not_bound_loop(sch, step) is None:
        sch.bound_loop(step)
    sch.unmask_interior(step)
    if chain.has_half_scores and context.fast_math is not False:
        _approximate_weights(sch, step)
    for block in blocks(sch.get(step)):
        if any(isinstance(expr, Call) and expr.op == "fast_exp" for expr in subexprs(block)):
            has_keys = len(block.iters) > 3
            sch.fold_scale(block.name, shift=has_keys and is_modest)
    return _describe(sch, chain, tile, step)


def _approximate_weights(sch: Schedule, step: LoopRef) -> None:
    """Tensor cores round a score by more than `ex2.approx` adds to its weight, so even float32 results can have it.

    The same goes for the reciprocal of a constant that the scores are divided by.
    """
    inside = blocks(sch.get(step))
    updates = (store for block in inside for store in stores(block.body) if _is_running_maximum(store))
    maxima = {store.buffer for store in updates}

    def is_harmless(expr: Expr) -> bool:
        if isinstance(expr, Call) and expr.op == "exp":
            return not maxima.isdisjoint(buffers_read(expr))
        scale = expr.b if isinstance(expr, Binary) else expr
        return not (variables(scale) or buffers_read(scale))

    for block in inside if maxima else ():
        costly = [expr for expr in subexprs(block.body) if is_costly(expr)]
        if costly and all(map(is_harmless, costly)):
            sch.approximate(block.name)


def _is_running_maximum(store: Store) -> bool:
    return isinstance(store.value, Binary) and store.value.op == "max" and store.value.a == store.target


def _is_modest(group: Group, block: Block, context: Context) -> bool:
    """Unless `block` is a maximum that may be too large, or too low, to fold into a fused multiply-add.

    A bias or a finite fill may be anything, and so may a dot product that is not of float16.
    """
    reduction = match_reduction(block)
    if reduction is None or reduction.reducer.kinds[0] not in MAXIMA:
        return True
    score = unwiden(peel_mask(reduction.values[0], -math.inf)[1])
    is_dot = isinstance(score, Load) and score.buffer in footprint(group.sch.get(group.first)).writes
    is_narrow = group.chain.first.terms[0].a.dtype is DType.FLOAT16 or bool(context.fast_math)
    is_capped = isinstance(score, Call) and score.op in ("tanh", "fast_tanh")
    return reduction.init == reduction.reducer.identity and (is_capped or (is_dot and is_narrow))


def _split(group: Group, splits: int, keys: int) -> str | None:
    """Makes the part of the keys one more iterator of the batch. What needs whole rows leaves the group."""
    sch, count = group.sch, group.count
    loops = [
        sch.get_loops(group.first)[count],
        *(sch.get_loops(block.name)[-1] for block in group.reductions),
    ]
    if why := checks.why_not_rfactor_chain(sch, loops, splits, count - 1, keys):
        return why
    epilogues = {block.name for block in group.blocks if not reduces(block)}
    late = epilogues | {block.name for block in sch.rfactor_chain(loops, splits, count - 1, keys)}
    group.others, group.count = group.others | late, count + 1
    return schedule_combination(sch, late, count) or keep_results(group)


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
