"""Recognises updates that choose by comparing: argmax, argmin, and a maximum written with `if`.

There are too many spellings to list. Such an update can only tell whether the new element is below, equal
to or above the old one, and whether either is NaN. So we run it on each of those cases, and read its
meaning from the results.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations, product
from typing import Literal, TypeAlias

from looprules.analysis.arith.normal_form import is_index
from looprules.tir.build import INTEGER_OPS, all_of, cast, negate
from looprules.tir.dtypes import DType, holds_exactly
from looprules.tir.nodes import COMPARISONS, Binary, Call, Cast, Const, Expr, Load, Select
from looprules.tir.visit import loads, operands, subexprs

# Each guard doubles the cases to run.
MAX_GUARDS = 4

# Stand-ins. The tens digit says what a number stands for, and only like may be compared with like.
_LOW, _OLD_VALUE, _HIGH, NAN, _OLD_INDEX = 14, 15, 16, 19, 25

# What an update does with a NaN:
# "wins"     it takes one that is offered and never lets go of it, as NumPy's and PyTorch's maximum do;
# "loses"    it passes over one that is offered, and gives up one that it starts from, as `T.max` does;
# "stays"    it passes over one that is offered, and keeps one that it starts from: `if x > best`;
# "forgets"  it takes one and gives it up again: `Select(best > x, best, x)`, which is how TVM writes an
#            argmax. No reducer does that, so the manual leaves the result unspecified.
NanRule: TypeAlias = Literal["wins", "loses", "stays", "forgets"]
# For the old and the new value, whether the update takes the offer if its index is lower, and if it is
# higher. None where it takes one half of it.
_Takes: TypeAlias = Mapping[tuple[int, int], tuple[bool | None, ...]]
_ALWAYS, _NEVER = (True, True), (False, False)


@dataclass(frozen=True, slots=True)
class Choice:
    """Where `guard` holds, an instance offers `value` (and `index`), and the largest or smallest is kept.

    `last` says which index a tie keeps. If `ordered`, that is by order of arrival and not by comparison.
    """

    guard: Expr
    value: Expr
    largest: bool
    nan: NanRule
    index: Expr | None = None
    last: bool = False
    ordered: bool = False


class NotAChoice(Exception):
    """The update does more than compare and choose."""


def match_choice(
    updates: Mapping[Load, Expr], best: Load, at: Load | None = None, *, numbers_only: bool = False
) -> Choice | None:
    """The meaning of the updates of `best` and, if given, of its position `at`; perhaps for no NaN."""
    accumulators = [best] if at is None else [best, at]
    leaves = list(dict.fromkeys(leaf for acc in accumulators for leaf in free_parts(updates[acc], updates)))
    offers = [leaf for leaf in leaves if leaf.dtype is not DType.BOOL and not is_nan(leaf)]
    conditions = (leaf for leaf in leaves if leaf.dtype is DType.BOOL)
    guards = list(dict.fromkeys(guard for condition in conditions for guard in _guards(condition, offers)))
    if len(offers) != len(accumulators) or len(guards) > MAX_GUARDS:
        return None
    for offer in permutations(offers):
        if not all(_fits(new, acc.dtype) for new, acc in zip(offer, accumulators, strict=True)):
            continue
        try:
            return _read_cases({acc: updates[acc] for acc in accumulators}, offer, guards, numbers_only)
        except NotAChoice:
            continue
    return None


def free_parts(expr: Expr, updates: Mapping[Load, Expr]) -> Iterator[Expr]:
    """The largest parts of `expr` that read no accumulator."""
    if not any(load in updates for load in loads(expr)):
        yield bare(expr)
    elif not isinstance(expr, Load):
        for operand in operands(expr):
            yield from free_parts(operand, updates)


def _guards(condition: Expr, offers: list[Expr]) -> Iterator[Expr]:
    """The parts of `condition` that are left once the NaN tests of `offers` are taken out."""
    if not any(_tested_for_nan(part) in offers for part in subexprs(condition)):
        yield condition
    elif all(operand.dtype is DType.BOOL for operand in operands(condition)):
        for operand in operands(condition):
            yield from _guards(operand, offers)
    elif _tested_for_nan(condition) not in offers:
        yield condition


def _tested_for_nan(expr: Expr) -> Expr | None:
    match expr:
        case Call(op="isnan"):
            return bare(expr.args[0])
        case Binary(op="==" | "!=") if bare(expr.a) == bare(expr.b):
            return bare(expr.a)
    return None


def is_nan(expr: Expr) -> bool:
    """Whether `expr` is the literal NaN."""
    return isinstance(expr, Const) and math.isnan(expr.value)


def bare(expr: Expr) -> Expr:
    """`expr` without the casts that leave its value as it is."""
    while isinstance(expr, Cast) and _fits(expr.value, expr.dtype):
        expr = expr.value
    return expr


def _fits(expr: Expr, dtype: DType) -> bool:
    return (dtype.is_index and is_index(expr)) or holds_exactly(dtype, expr.dtype)


def _read_cases(
    updates: Mapping[Load, Expr], offer: tuple[Expr, ...], guards: list[Expr], numbers_only: bool
) -> Choice:
    dtypes = {n // 10: acc.dtype for acc, n in zip(updates, (_OLD_VALUE, _OLD_INDEX), strict=False)}
    nans = [NAN] if dtypes[1].is_float and not numbers_only else []
    pairs = list(product((_OLD_VALUE, *nans), (_LOW, _OLD_VALUE, _HIGH, *nans)))

    def run_case(truths: tuple[int, ...], old: tuple[int, ...], new: tuple[int, ...]) -> bool | None:
        old, new = old[: len(offer)], new[: len(offer)]
        known: dict[Expr, int] = dict(zip((*guards, *updates, *offer), (*truths, *old, *new), strict=True))
        result = tuple(run_on_stand_ins(update, known, dtypes) for update in updates.values())
        return False if result == old else True if result == new else None

    active = []
    for truths in product((1, 0), repeat=len(guards)):
        table = {
            (old, new): tuple(run_case(truths, (old, _OLD_INDEX), (new, _OLD_INDEX + n)) for n in (-1, 1))
            for old, new in pairs
        }
        if set(table.values()) != {_NEVER}:
            active.append((truths, table))
    if len(active) != 1:
        raise NotAChoice
    truths, takes = active[0]
    below, tie, above = (takes[_OLD_VALUE, new] for new in (_LOW, _OLD_VALUE, _HIGH))
    if {below, above} != {_ALWAYS, _NEVER} or None in tie:
        raise NotAChoice
    nan = _nan_rule(takes) if nans else "stays"
    if nan == "forgets" and any(
        _tested_for_nan(e) is not None for u in updates.values() for e in subexprs(u)
    ):
        raise NotAChoice  # Whoever tests for NaN cares what becomes of it.
    guard = all_of(g if truth else negate(g) for g, truth in zip(guards, truths, strict=True))
    values = [cast(acc.dtype, new) for acc, new in zip(updates, offer, strict=True)]
    if len(offer) == 1:
        return Choice(guard, values[0], above == _ALWAYS, nan)
    return Choice(
        guard, values[0], above == _ALWAYS, nan, values[1], last=bool(tie[1]), ordered=tie[0] == tie[1]
    )


def _nan_rule(takes: _Takes) -> NanRule:
    offered, both = takes[_OLD_VALUE, NAN], takes[NAN, NAN]
    held = {takes[NAN, new] for new in (_LOW, _OLD_VALUE, _HIGH)}
    if offered == _NEVER:
        return "stays" if held == {_NEVER} and both == _NEVER else "loses"
    if offered == _ALWAYS and held == {_NEVER} and both == takes[_OLD_VALUE, _OLD_VALUE]:
        return "wins"
    if offered == _ALWAYS and held == {_ALWAYS}:
        return "forgets"
    raise NotAChoice


def run_on_stand_ins(expr: Expr, known: Mapping[Expr, int], dtypes: Mapping[int, DType]) -> int:
    """The value of `expr` if it only compares and chooses. `dtypes` has the type for each tens digit."""
    expr = bare(expr)
    if expr in known:
        return known[expr]
    if isinstance(expr, Select):
        return run_on_stand_ins(
            expr.then if run_on_stand_ins(expr.condition, known, dtypes) else expr.otherwise, known, dtypes
        )
    args = [run_on_stand_ins(operand, known, dtypes) for operand in operands(expr)]
    match expr:
        case Const() if is_nan(expr):
            return NAN
        case Call(op="not"):
            return 1 - args[0]
        case Call(op="isnan"):
            return int(args[0] == NAN)
        case Cast() if dtypes.get(args[0] // 10) is expr.dtype:
            return args[0]
        case Binary(op="and" | "&") if expr.dtype is DType.BOOL:
            return min(args)
        case Binary(op="or" | "|") if expr.dtype is DType.BOOL:
            return max(args)
        case Binary(op="+" | "-" | "*") if NAN in args:
            return NAN
        case Binary(op=op) if (op in COMPARISONS or op in ("min", "max")) and args[0] // 10 == args[1] // 10:
            if NAN not in args:
                return int(INTEGER_OPS[op](*args))
            return int(op == "!=") if op in COMPARISONS else args[args[0] == NAN]
    raise NotAChoice
