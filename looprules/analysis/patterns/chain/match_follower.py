"""Recognises a sum whose terms read the result of another reduction over the same elements, its leader.

A repair is exact over the reals. Over floats the leader's running value must also keep the terms in range, so
a term may use the leader only to shift or to scale the leader's own operand.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from looprules.analysis.arith.facts import Facts
from looprules.analysis.numerics.float_terms import (
    as_written,
    canonical,
    given,
    implies,
    kept_finite,
    masked,
    peel_mask,
    uncast,
    unwiden,
)
from looprules.analysis.numerics.repair import EXPONENTIALS, scaled
from looprules.analysis.patterns.match_reduction import Reduction
from looprules.tir.build import binary, cast, const
from looprules.tir.dtypes import DType, holds_exactly
from looprules.tir.nodes import Binary, Call, Cast, Const, Expr, Load, Var
from looprules.tir.visit import buffers_read, loads, map_operands, operands, subexprs, swap, variables

MAXIMA = ("max", "nan_max")


@dataclass(frozen=True, slots=True)
class Leader:
    """`target = kind(start, operand...)`, with a float operand."""

    kind: str
    target: Load
    start: Expr
    operand: Expr

    @staticmethod
    def of(reduction: Reduction, facts: Facts) -> Leader | None:
        (kind, *others), target = reduction.reducer.kinds, reduction.targets[0]
        if others or kind not in (*MAXIMA, "sum") or not target.dtype.is_float or reduction.init is None:
            return None
        return Leader(kind, target, reduction.init[0], canonical(reduction.values[0], facts))

    @property
    def mask(self) -> list[Expr]:
        """The operand of a maximum is -inf unless all these hold."""
        return peel_mask(self.operand, -math.inf)[0] if self.kind in MAXIMA else []

    def only_where(self, condition: Expr) -> Expr:
        """The operand, with the reduction's identity where `condition` fails."""
        identity = -math.inf if self.kind in MAXIMA else 0
        conditions, value = peel_mask(self.operand, identity)
        return masked([condition, *conditions], value, identity)

    def fill(self, guards: Collection[Expr], facts: Facts) -> float:
        """The operand of a maximum wherever one of `guards` fails, or inf if that is no constant."""
        operand = canonical(self.operand, facts)
        for fill in (
            -math.inf,
            *(part.value for part in subexprs(operand) if isinstance(part, Const) and part.dtype.is_float),
        ):
            mask = peel_mask(operand, fill)[0]
            if all(implies(mask, guard, facts) for guard in guards):
                return fill
        return math.inf


@dataclass(frozen=True, slots=True)
class Follower:
    """A term that is `term` where `guards` hold, and else 0. There `x` is the leader's operand, and `r` is `shift`.

    `shift` is the leader's result, perhaps kept from -inf or, for a sum, divided into a mean. `use` says where
    `r` stands: in `exp(x - r)`, in `x / r`, or in a polynomial.
    """

    guards: tuple[Expr, ...]
    term: Expr
    x: Var
    r: Var
    shift: Expr
    use: Literal["exponent", "ratio", "polynomial"]

    def at(self, x: Expr, r: Expr) -> Expr:
        return self.fill(self.term, x, r)

    def fill(self, term: Expr, x: Expr, r: Expr) -> Expr:
        return swap(
            term, {Cast(x.dtype, self.x): x, self.x: cast(self.x.dtype, x), self.r: cast(self.r.dtype, r)}
        )

    @property
    def read_as(self) -> DType:
        """The narrowest type that the term rounds `r` to."""
        casts = (
            part.dtype for part in subexprs(self.term) if isinstance(part, Cast) and part.value is self.r
        )
        return min((self.r.dtype, *casts), key=lambda dtype: dtype.bits)

    @property
    def is_weight(self) -> bool:
        """Whether the term is just a softmax's weight, which is at most 1, and 0 where `x` is -inf."""
        return is_weight(self.term, self.x, self.r)


def is_weight(term: Expr, x: Var, r: Var) -> bool:
    call = uncast(term)
    if not (isinstance(call, Call) and call.op in EXPONENTIALS):
        return False
    gap, rate = scaled(call.args[0])
    return 0 < rate < math.inf and _relates(uncast(gap), "-", x, r)


@dataclass(frozen=True, slots=True)
class Weighted:
    """A sum's term, which is `weight * value` where `guards` and `own` hold, and else 0.

    `own` hide just the weight. `value` is None if the term is no such product: then `weight` is all of it.
    """

    guards: tuple[Expr, ...]
    own: tuple[Expr, ...]
    weight: Expr
    value: Expr | None
    product: Expr

    def of(self, weight: Expr, value: Expr | None = None) -> Expr:
        """The term, without `guards`, with other factors. The casts that widen them are kept."""
        if self.value is None:
            return cast(self.product.dtype, weight)
        core = uncast(self.product)
        assert isinstance(core, Binary)
        pair = weight, self.value if value is None else value
        a, b = pair[::-1] if unwiden(core.a) == self.value else pair
        return swap(self.product, {core: Binary("*", cast(core.dtype, a), cast(core.dtype, b))})


def split_weight(term: Expr, features: Collection[Var]) -> Weighted:
    """Reads `term` as a weight, which is the same for all `features`, times a value."""
    guards, inner = peel_mask(term, 0)
    core = uncast(inner)
    if isinstance(core, Binary) and core.op == "*":
        for weight, value in ((core.a, core.b), (core.b, core.a)):
            if not {*features} & {*variables(weight)} and {*features} & {*variables(value)}:
                own, weight = peel_mask(weight, 0)
                return Weighted(tuple(guards), tuple(own), unwiden(weight), unwiden(value), inner)
    return Weighted(tuple(guards), (), inner, None, inner)


def match_follower(leader: Leader, guards: Collection[Expr], term: Expr, facts: Facts) -> Follower | str:
    """`term`, which counts where `guards` hold, as a follower. It is over the same variables as `leader`."""
    name = leader.target.buffer.name
    if any(leader.target.buffer in buffers_read(guard) for guard in guards):
        return f"Which terms count depends on `{name}`."
    term, operand = given(term, guards, facts), unwiden(given(leader.operand, guards, facts))
    target = given(leader.target, guards, facts)
    if any(load != target for load in loads(term) if load.buffer is leader.target.buffer):
        return f"It reads another element of `{name}` than that of its own row."
    x = Var("x", operand.dtype)
    # A block may approximate the operand where its leader, which feeds others too, may not.
    plain = as_written(operand)
    copies = (
        e
        for e in subexprs(term)
        if type(e) is type(operand) and not isinstance(e, Const) and as_written(e) == plain
    )
    term = _common_factors(swap(term, dict.fromkeys(copies, x)))
    shifts = list(dict.fromkeys(_shifts(term, leader, target)))
    if len(shifts) != 1:
        return f"It uses `{name}` in {len(shifts)} ways, where one can be repaired."
    shift, r = shifts[0], Var("r", shifts[0].dtype)
    term = swap(term, {shift: r})
    for part in subexprs(term):
        if isinstance(part, Cast) and part.value is r and not _survives(part.dtype, r, x, leader.start):
            return f"It reads `{name}` rounded to {part.dtype}, which may change it."
    shift = swap(shift, {target: leader.target})

    def only_in(parts: list[Expr]) -> bool:
        return r not in variables(swap(term, {part: Var("part", part.dtype) for part in parts}))

    if leader.kind == "sum":
        return Follower(tuple(guards), term, x, r, shift, "polynomial")
    if only_in([part for part in subexprs(term) if is_weight(part, x, r)]):
        return Follower(tuple(guards), term, x, r, shift, "exponent")
    if isinstance(operand, Call) and operand.op == "abs" and shift == leader.target:
        ratios = [part for part in subexprs(term) if _is_ratio(part, (x, unwiden(operand.args[0])), r)]
        if only_in(ratios):
            return Follower(tuple(guards), term, x, r, shift, "ratio")
    return (
        f"It does not use `{name}` as in `exp(x - {name})`, where `x` is `{leader.operand}`, the operand of "
        f"the maximum, nor as in `x / {name}` for a maximum of `abs(x)`."
    )


def _relates(expr: Expr, op: str, x: Expr, r: Var) -> bool:
    return isinstance(expr, Binary) and expr.op == op and unwiden(expr.a) == x and uncast(expr.b) is r


def _is_ratio(expr: Expr, dividends: tuple[Expr, ...], r: Var) -> bool:
    return any(_relates(as_written(expr), "/", x, r) for x in dividends)


def _common_factors(expr: Expr) -> Expr:
    """`x * c - r * c` as `(x - r) * c`."""
    match expr := map_operands(expr, _common_factors):
        case Binary("-", Binary("*", Var() as x, Const() as c), Binary("*", r, d)) if c == d:
            return binary("*", binary("-", x, r), c)
    return expr


def _shifts(expr: Expr, leader: Leader, target: Expr) -> list[Expr]:
    """The parts of `expr` that stand for the leader's result."""
    if _is_shift(expr, leader, target):
        return [expr]
    return [shift for part in operands(expr) for shift in _shifts(part, leader, target)]


def _is_shift(expr: Expr, leader: Leader, target: Expr) -> bool:
    if expr == target:
        return True
    if leader.kind == "sum":
        return isinstance(expr, Binary) and expr.op in ("*", "/") and expr.a == target and not loads(expr.b)
    kept = kept_finite(expr) if not isinstance(expr, Cast) else None
    return kept is not None and kept[0] == target


def _survives(dtype: DType, r: Var, x: Var, start: Expr) -> bool:
    """Whether rounding a maximum over `x` leaves it as it is, or else turns its init into -inf."""
    if holds_exactly(dtype, r.dtype):
        return True
    return holds_exactly(dtype, x.dtype) and (
        not isinstance(start, Const) or const(start.value, dtype).value in (start.value, -math.inf)
    )
