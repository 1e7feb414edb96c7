"""What a follower uses for its leader's result while the leader is still running."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from looprules.analysis.patterns.chain.match_follower import Follower, Leader
from looprules.tir.build import binary, cast, const, fold, select
from looprules.tir.nodes import FALSE, TRUE, Binary, Const, Expr, Load
from looprules.tir.visit import swap


@dataclass(frozen=True, slots=True)
class StandIn:
    """Terms use `current`. Where a step has `changed` it, their sum is repaired from `old` to `new`.

    `old`, `new` and `changed` are read before the leader's update. In the end `current` is what the source
    used, except where `undefined` holds: there each term of the source is NaN.
    """

    current: Expr
    old: Expr
    new: Expr
    changed: Expr
    undefined: Expr = FALSE


def stand_in(
    leader: Leader, follower: Follower, part: Expr, counts: tuple[Expr, Expr], carry: Callable[[Expr], Load]
) -> StandIn:
    """`part` is the leader's result over one step. `counts` are the elements up to its end, and in all.

    `carry(value)` gives a variable that takes `value` in each step.
    """
    result, shift = leader.target, follower.shift
    zero, grows = const(0, result.dtype), binary(">", part, result)
    if follower.use == "polynomial":
        # A partial sum is extrapolated, or terms about a mean would cancel. The last step multiplies by 1.
        seen, total = (cast(result.dtype, fold("max", count, 1)) for count in counts)
        new = swap(shift, {result: binary("*", binary("+", result, part), binary("/", total, seen))})
        return StandIn(carry(new), carry(new), new, TRUE)
    if follower.use == "ratio":
        is_positive = binary(">", result, zero)
        current = select(is_positive, result, const(1, result.dtype))
        changed = binary("and", is_positive, grows)
        return StandIn(current, result, part, changed, binary("==", result, zero))
    return exponent_stand_in(leader, follower, part)


def exponent_stand_in(leader: Leader, follower: Follower, part: Expr) -> StandIn:
    result, shift = leader.target, follower.shift
    zero, grows = const(0, result.dtype), binary(">", part, result)
    if isinstance(shift, Binary):  # the source keeps the maximum above a floor
        return StandIn(shift, shift, swap(shift, {result: part}), grows)
    if shift != result:  # the source has a stand-in of its own for -inf
        return StandIn(shift, result, part, grows)
    # Until a row has seen a score, exp(x - max) would be exp(-inf + inf).
    unseen = binary("==", cast(follower.read_as, result), const(-math.inf, follower.read_as))
    is_finite = isinstance(leader.start, Const) and math.isfinite(
        const(leader.start.value, follower.read_as).value
    )
    return StandIn(select(unseen, zero, result), result, part, grows, FALSE if is_finite else unseen)
