"""Rewrites of a softmax that make it cheaper to roll: of its mask, of its scale, and of its weights' type."""

from __future__ import annotations

import math
from dataclasses import replace

from looprules.analysis.arith.projection import exists
from looprules.analysis.numerics.float_terms import (
    canonical,
    implies,
    is_literal,
    kept_finite,
    masked,
    peel_mask,
    unwiden,
)
from looprules.analysis.numerics.repair import scaled
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.chain.match_follower import Leader, is_weight, split_weight
from looprules.analysis.patterns.stage import Stage
from looprules.primitives.chain.new_nests import new_nest, temporary_like
from looprules.primitives.chain.softmax_weights import is_bounded_weight, softmax_of, with_term
from looprules.primitives.support.def_use import drop_unused, readers
from looprules.primitives.support.names import new_block_name
from looprules.primitives.support.reduction_nest import accumulate
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block
from looprules.primitives.support.stages import stage_at
from looprules.tir.build import all_of, binary, cast, const, negate, select
from looprules.tir.nodes import Binary, Block, Call, Cast, Const, Expr, Load, PrimFunc, Select
from looprules.tir.visit import subexprs, substitute, swap

# A fill this low is meant to hide: it is about the lowest float16, and weighs nothing beside any likely score.
HIDING_FILL = -6e4


def harden_mask(func: PrimFunc, block: str) -> PrimFunc:
    """Makes the mask in the operand of the maximum `block`, and of the sums of its weights, a choice of -inf.

    It was a choice of a finite fill, or a term added to the score. If the sums leave out hidden keys anyway, the
    fill moves into the maximum's init, which is exact. Otherwise it takes the scores to be finite and far above
    the fill, and is legal for a finite one only if that is very low, and each row is proved to see a key.
    """
    site = find_block(func, block)
    with refusing("harden the mask of", site):
        maximum, leader, sums = softmax_of(site)
        conditions, inner = peel_mask(leader.operand, -math.inf)
        mask, score, fill, is_added = _soft_mask(inner)
        start, facts = leader.start, maximum.outside.with_loops(maximum.spatial)
        seen, hidden = (exists(all_of([*conditions, c]), maximum.reduce, facts) for c in (mask, negate(mask)))
        are_guarded = all(implies(x.follower.guards, substitute(mask, x.pairs), x.stage.facts) for x in sums)
        if are_guarded and hidden is not None and not is_added and fill < math.inf:
            start = select(hidden, binary("max", start, const(fill, start.dtype)), start)
        elif not fill <= HIDING_FILL:
            raise Obstacle(f"Its fill is above {HIDING_FILL:g}, so hidden keys may count.")
        elif fill > -math.inf and not (seen is not None and facts.prove(seen)):
            raise Obstacle(f"A row may see no key, and then its weights are those of a row of {fill:g}.")
    operand = masked([*conditions, mask], score, -math.inf)
    func = site.replace(_with_operand(maximum, leader.target, start, operand))
    for each in sums:
        func = each.with_weight(func, each.follower.at(substitute(operand, each.pairs), each.follower.shift))
    return func


def _soft_mask(operand: Expr) -> tuple[Expr, Expr, float, bool]:
    """The condition that a score is visible, the score there, the fill elsewhere, and whether that is added."""

    def choice(expr: Expr) -> tuple[Expr, Expr, float] | None:
        match unwiden(expr):
            case Select(condition, Const(value=fill), shown) if (
                not isinstance(shown, Const) or fill < shown.value
            ):
                return negate(condition), cast(expr.dtype, shown), fill
            case Select(condition, shown, Const(value=fill)):
                return condition, cast(expr.dtype, shown), fill
        return None

    if found := choice(operand):
        return *found, False
    if isinstance(total := unwiden(operand), Cast) and total.value.dtype.is_float:
        mask, score, fill, is_added = _soft_mask(total.value)
        return mask, cast(operand.dtype, cast(total.dtype, score)), const(fill, total.dtype).value, is_added
    if isinstance(total, Binary) and total.op == "+":
        for score, term in ((total.a, total.b), (total.b, total.a)):
            if (found := choice(term)) and found[2] <= HIDING_FILL:
                score = score if is_literal(found[1], 0) else binary("+", score, found[1])
                return found[0], cast(operand.dtype, score), found[2], True
    raise Obstacle("Its operand neither chooses a constant, nor adds a choice of a very low one.")


def _with_operand(maximum: Stage, target: Load, start: Expr, operand: Expr) -> Block:
    assert maximum.reduction is not None
    body = accumulate(maximum.reduction.reducer, [target], [operand])
    return replace(maximum.block, body=body, init=assign_together([target], [start]))


def hoist_scale(func: PrimFunc, block: str) -> PrimFunc:
    """Takes the maximum `block` of scores before their scale, and scales their distance to it in each weight.

    `exp(s * c - max(s * c))` becomes `exp((s - max(s)) * c)`. Legal when `c` is a positive literal, and the
    maximum starts from -inf or from the lowest number. Other readers get the scaled maximum from a new block.
    """
    site = find_block(func, block)
    with refusing("hoist the scale out of", site):
        maximum, leader, sums = softmax_of(site)
        operand, scale = _unscaled(leader)
        floors = [kept[1] for each in sums if (kept := kept_finite(each.follower.shift))]
        lowest = leader.target.dtype.lowest
        if not isinstance(leader.start, Const) or max([leader.start.value, *floors]) > lowest:
            raise Obstacle("The maximum starts from, or is kept above, a number that scaling would move.")
        if any(each.follower.read_as is not leader.target.dtype for each in sums):
            raise Obstacle("A sum reads the maximum rounded.")
    spatial = [it for it in maximum.block.iters if it.kind == "spatial"]
    func, raw = temporary_like(func, leader.target, "unscaled", spatial, operand.dtype)
    for each in sums:
        follower, top = each.follower, substitute(raw, each.pairs)
        # Lowest times a scale could overflow, so a row that has seen nothing subtracts 0.
        if leader.start.value > -math.inf or follower.shift != substitute(leader.target, each.pairs):
            top = select(binary("==", top, const(-math.inf, top.dtype)), const(0, top.dtype), top)
        x, weights = substitute(operand, each.pairs), dict[Expr, Expr]()
        for call in subexprs(follower.term):
            if isinstance(call, Call) and is_weight(call, follower.x, follower.r):
                rate = const(scaled(call.args[0])[1] * scale.value, x.dtype)
                weights[call] = cast(
                    call.dtype, Call(call.op, (binary("*", binary("-", x, top), rate),), x.dtype)
                )
        func = each.with_weight(func, swap(follower.term, {**weights, follower.x: binary("*", x, scale)}))

    site = find_block(func, block)
    func = site.replace(_with_operand(maximum, raw, const(-math.inf, raw.dtype), operand))
    if leader.target.buffer in func.temps and not readers(func, leader.target.buffer):
        return drop_unused(func, [leader.target.buffer])
    assert maximum.reduction is not None
    value = maximum.reduction.reducer.fold_init([leader.start], [binary("*", raw, scale)])
    nest = find_block(func, block).ancestor(0)
    rescaled = new_nest(
        new_block_name(func, f"{block}_scale"), (), spatial, assign_together([leader.target], value)
    )
    return nest.replace(nest.stmt, rescaled)


def _unscaled(leader: Leader) -> tuple[Expr, Const]:
    conditions, inner = peel_mask(leader.operand, -math.inf)
    match inner:
        case Binary("/", score, Const(value=divisor)) if divisor:
            inner = Binary("*", score, const(1 / divisor, inner.dtype))
    match inner:
        case Binary("*", score, Const() as scale) | Binary("*", Const() as scale, score):
            if 0 < scale.value < math.inf and not inner.dtype.is_half:
                return masked(conditions, score, -math.inf), scale
    raise Obstacle("Its operand is no product with a positive literal, in float32 or float64.")


def round_weights(func: PrimFunc, block: str) -> PrimFunc:
    """Rounds the weights of a softmax to the 16-bit type of the values that `block` multiplies them with.

    Tensor cores need that. Legal when the weights are `exp(x - max(x))`, and so in range. Each then errs by
    as much as a value of that type does.
    """
    site = find_block(func, block)
    with refusing("round the weights of", site):
        stage = stage_at(site)
        if stage.reduction is None or stage.reduction.reducer.kinds != ("sum",) or not stage.spatial:
            raise Obstacle("It is not a lone sum.")
        term = split_weight(canonical(stage.reduction.values[0], stage.facts), list(stage.spatial)[-1:])
        if term.value is None or not term.value.dtype.is_half or term.weight.dtype.is_half:
            raise Obstacle(
                "Its terms are no wider weights times 16-bit values that follow its last spatial iterator."
            )
        if not is_bounded_weight(func, stage, (*term.guards, *term.own), term.weight):
            raise Obstacle(f"`{term.weight}` is not proved to be a softmax's weight before its division.")
    weight = masked(term.own, cast(term.value.dtype, term.weight), 0)
    return with_term(func, stage, masked(term.guards, term.of(weight), 0))
