"""merge_max_sum: rolls a maximum and the sum of its weights into one reducer, as online softmax does.

It is `roll` with steps of one element. The result is associative, so that threads can share its terms.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.numerics.float_terms import (
    canonical,
    is_literal,
    kept_finite,
    peel_mask,
    uncast,
    under_casts,
)
from looprules.analysis.numerics.repair import scaled, working_dtype
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.chain.match_follower import Follower, Leader, match_follower
from looprules.analysis.patterns.match_reduction import EXPONENTIALS, Reduction, match_reduction
from looprules.analysis.patterns.reducer import Reducer, Slot
from looprules.primitives.chain.stand_ins import exponent_stand_in
from looprules.primitives.support.def_use import require_no_locals_of, with_temp
from looprules.primitives.support.names import new_block_name, new_buffer_name
from looprules.primitives.support.reduction_nest import ReductionNest, accumulate, require_side_by_side
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import all_of, cast, const, index, or_zero
from looprules.tir.dtypes import DType, holds_exactly
from looprules.tir.nests import ranges_of, wrap
from looprules.tir.nodes import FALSE, TRUE, Block, Buffer, Call, Const, Expr, Load, PrimFunc, Select, Store
from looprules.tir.visit import substitute, swap, variables


@dataclass(frozen=True, slots=True)
class _Pair:
    """A maximum over `x`, and the sum `total` of its weights, over the maximum's iterators.

    `hides_all` says that `x` is -inf where a guard of the sum fails.
    """

    nest: ReductionNest
    leader: Leader
    follower: Follower
    total: Load
    x: Expr
    exp: str
    hides_all: bool


def merge_max_sum(func: PrimFunc, max_block: str, sum_block: str) -> tuple[PrimFunc, str]:
    """Replaces `M = max(M, x)` and `S += exp(x - M)` by one block, whose name it returns.

    That block rescales the sum whenever the maximum grows, in float32 at least. Blocks after it round into
    16-bit targets, and restore the NaN of `exp(-inf + inf)` if the maximum can stay at -inf.
    Legal when both blocks run over the same domain, nothing between them needs to come before the sum,
    and no term is rounded to a narrower type on its way there.
    """
    site = find_block(func, sum_block)
    with refusing(f"merge block `{max_block}` with", site):
        pair = _match(find_block(func, max_block), site)
    nest, dtype = pair.nest, working_dtype(pair.leader.target.dtype)
    func = site.nest.replace()

    def temporary(like: Load, suffix: str, dtype: DType) -> Load:
        nonlocal func
        buffer = Buffer(new_buffer_name(func, like.buffer.name + suffix), like.buffer.shape, dtype)
        func = with_temp(func, buffer)
        return Load(buffer, like.indices)

    leader, guard = pair.leader, all_of(pair.follower.guards)
    is_plain = leader.target.dtype is dtype and leader.kind == "max"
    top = leader.target if is_plain else temporary(leader.target, "_acc", dtype)
    running = (
        replace(leader, target=top),
        replace(pair.follower, shift=swap(pair.follower.shift, {leader.target: top})),
    )
    stuck = exponent_stand_in(*running, top).undefined
    total = (
        pair.total if pair.total.dtype is dtype and stuck == FALSE else temporary(pair.total, "_acc", dtype)
    )
    # Each accumulator, with its slot, what an element brings to it, and its init.
    carried: dict[Load, tuple[Slot, Expr, Expr]] = {
        top: (Slot("exp_max", dtype), cast(dtype, pair.x), leader.start),
        total: (Slot("exp_sum", dtype), or_zero(guard, const(1, dtype)), const(0, dtype)),
    }

    result: Expr = total
    if stuck != FALSE:
        has_terms = all_of(it.extent > 0 for it in nest.iters(reduce=True))
        if pair.hides_all:  # the maximum cannot tell a row of -inf from a row that the guard hides
            has_terms = seen = temporary(pair.total, "_any", DType.BOOL)
            carried[seen] = Slot("or", DType.BOOL), guard, FALSE
        result = Select(all_of([stuck, has_terms]), const(math.nan, dtype), total)
    if leader.kind == "nan_max":  # A NaN reaches the sum through its own term, but not the pair's maximum.
        top = leader.target
        carried[top] = Slot("nan_max", top.dtype), pair.x, leader.start
    targets, (slots, values, init) = list(carried), zip(*carried.values(), strict=True)

    name = new_block_name(func, f"{max_block}_{sum_block}")
    body = accumulate(Reducer(slots, pair.exp), targets, values)
    stmts = list(
        wrap(nest.loops, (replace(nest.block, name=name, body=body, init=assign_together(targets, init)),))
    )
    for old_name, target, value in ((max_block, leader.target, top), (sum_block, pair.total, result)):
        if value != target:
            store = Store(target.buffer, target.indices, cast(target.dtype, value))
            stmts.append(nest.for_each_point(old_name, (store,)))
    return find_block(func, max_block).nest.replace(*stmts), name


def _match(first: Site[Block], second: Site[Block]) -> _Pair:
    maximum, total = (match_reduction(site.stmt, site.facts) for site in (first, second))
    if (
        maximum is None
        or maximum.reducer.kinds not in (("max",), ("nan_max",))
        or not maximum.targets[0].dtype.is_float
    ):
        raise Obstacle(f"Block `{first.stmt.name}` is not a lone maximum of floats.")
    if total is None or total.reducer.kinds != ("sum",) or not total.targets[0].dtype.is_float:
        raise Obstacle(f"Block `{second.stmt.name}` is not a lone sum of floats.")
    if total.init is None or not is_literal(total.init[0], 0):
        raise Obstacle("The sum does not start from 0, and the rescaling would change any other init.")
    require_side_by_side(first, maximum, second, total)
    _require_movable(first, second)

    renaming = {
        theirs.var: ours.var for ours, theirs in zip(first.stmt.iters, second.stmt.iters, strict=True)
    }
    target = Load(total.targets[0].buffer, tuple(substitute(i, renaming) for i in total.targets[0].indices))
    term = substitute(total.values[0], renaming)
    if ranges_of(ReductionNest.around(second).loops).keys() & {*variables(term), *variables(target)}:
        raise Obstacle("The sum uses a loop variable directly. Use the block's iterators.")
    return _match_terms(first, maximum, target, term)


def _require_movable(first: Site[Block], second: Site[Block]) -> None:
    """The second block is to move up into the loops of the first."""
    ours, theirs = first.nest, second.nest
    moved = footprint(theirs.stmt)
    clashes = [buffer for buffer in moved.writes if footprint(ours.stmt).touches(buffer)]
    between = ours.siblings[ours.position + 1 : theirs.position]
    require_no_locals_of(theirs.stmt, between)
    for stmt in between:
        clashes += moved.clashes(footprint(stmt))
    if clashes:
        raise Obstacle(
            f"The sum cannot move up past code that uses `{clashes[0].name}`. Inline that code first."
        )


def _match_terms(site: Site[Block], maximum: Reduction, total: Load, term: Expr) -> _Pair:
    facts = site.facts.inside(site.stmt)
    leader = Leader.of(maximum, facts)
    if leader is None or not _starts_safely(site, maximum):
        raise Obstacle("The maximum must start from a finite constant, from -inf, or from its first element.")
    follower = match_follower(leader, *peel_mask(canonical(term, facts), 0), facts)
    mismatch = f"The sum does not add up `exp(x - {leader.target})`, where `x` is the operand of the maximum."
    if isinstance(follower, str):
        raise Obstacle(f"{mismatch} {follower}")
    exp, working = uncast(follower.term), working_dtype(leader.target.dtype)
    kept = kept_finite(follower.shift)
    # An element is a step of its own, with a repair that a reducer knows.
    if not (follower.is_weight and isinstance(exp, Call) and exp.op in EXPONENTIALS):
        raise Obstacle(mismatch)
    if scaled(exp.args[0])[1] != 1 or (kept and kept[1] > working.lowest):
        raise Obstacle(f"{mismatch} Use roll for other weights.")
    if working is not working_dtype(total.dtype):
        raise Obstacle("Only one of the two is in float64.")
    for step in (*under_casts(follower.term), *under_casts(exp.args[0])):
        if not holds_exactly(step.dtype, working):
            raise Obstacle(
                f"`{follower.fill(step, leader.operand, follower.shift)}` is rounded to {step.dtype}, and a sum "
                f"that is rescaled cannot keep that rounding. Compute the terms in {working}."
            )

    guard = all_of(follower.guards)
    hidden = leader.fill(follower.guards, facts)
    if not hidden < math.inf:
        raise Obstacle(
            f"Where `{guard}` fails, the operand of the maximum must be a finite constant or -inf."
        )
    hides_all = guard != TRUE and hidden == -math.inf
    return _Pair(ReductionNest.around(site), leader, follower, total, maximum.values[0], exp.op, hides_all)


def _starts_safely(site: Site[Block], maximum: Reduction) -> bool:
    """Whether the maximum's init can bring in no NaN or +inf that the sum would not have seen."""
    (start,) = maximum.init or maximum.targets
    if isinstance(start, Const):
        return start.value < math.inf
    first = substitute(maximum.values[0], {it.var: index(0) for it in site.stmt.iters if it.kind == "reduce"})
    return site.facts.equal(start, first)
