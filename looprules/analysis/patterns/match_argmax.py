"""Recognises updates that choose by comparing: argmax, argmin, and a maximum written with `if`.

There are too many spellings to list. Such an update can only tell whether the new element is below, equal
to or above the old one, so we run it on each of those cases and read its meaning from the results.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations, product

from looprules.analysis.arith.normal_form import is_index
from looprules.tir.build import INTEGER_OPS, all_of, cast, negate
from looprules.tir.dtypes import DType, holds_exactly
from looprules.tir.nodes import COMPARISONS, Binary, Call, Cast, Expr, Load, Select
from looprules.tir.visit import loads, operands

# Each guard doubles the cases to run.
MAX_GUARDS = 4

# Stand-ins. The tens digit says what a number stands for, and only like may be compared with like.
_OLD_VALUE, _OLD_INDEX = 15, 25


@dataclass(frozen=True, slots=True)
class Choice:
    """Where `guard` holds, an instance offers `value` (and `index`), and the largest or smallest is kept.

    `last` says which index a tie keeps. If `ordered`, that is by order of arrival and not by comparison.
    """

    guard: Expr
    value: Expr
    largest: bool
    index: Expr | None = None
    last: bool = False
    ordered: bool = False


class _NotAChoice(Exception):
    """The update does more than compare and choose."""


def match_choice(updates: Mapping[Load, Expr], best: Load, at: Load | None = None) -> Choice | None:
    """The meaning of the updates of `best` and, if given, of its position `at`."""
    accumulators = [best] if at is None else [best, at]
    leaves = list(dict.fromkeys(leaf for acc in accumulators for leaf in _leaves(updates[acc], updates)))
    guards = [leaf for leaf in leaves if leaf.dtype is DType.BOOL]
    offers = [leaf for leaf in leaves if leaf.dtype is not DType.BOOL]
    if len(offers) != len(accumulators) or len(guards) > MAX_GUARDS:
        return None
    for offer in permutations(offers):
        if not all(_fits(new, acc.dtype) for new, acc in zip(offer, accumulators, strict=True)):
            continue
        try:
            return _read_cases({acc: updates[acc] for acc in accumulators}, offer, guards)
        except _NotAChoice:
            continue
    return None


def _leaves(expr: Expr, updates: Mapping[Load, Expr]) -> Iterator[Expr]:
    """The largest parts of `expr` that read no accumulator."""
    if not any(load in updates for load in loads(expr)):
        yield _bare(expr)
    elif not isinstance(expr, Load):
        for operand in operands(expr):
            yield from _leaves(operand, updates)


def _bare(expr: Expr) -> Expr:
    """`expr` without the casts that leave its value as it is."""
    while isinstance(expr, Cast) and _fits(expr.value, expr.dtype):
        expr = expr.value
    return expr


def _fits(expr: Expr, dtype: DType) -> bool:
    return (dtype.is_index and is_index(expr)) or holds_exactly(dtype, expr.dtype)


def _read_cases(updates: Mapping[Load, Expr], offer: tuple[Expr, ...], guards: list[Expr]) -> Choice:
    old = (_OLD_VALUE, _OLD_INDEX)[: len(offer)]
    cases = list(product((_OLD_VALUE - 1, _OLD_VALUE, _OLD_VALUE + 1), (_OLD_INDEX - 1, _OLD_INDEX + 1)))
    active = []
    for truths in product((1, 0), repeat=len(guards)):
        known: dict[Expr, int] = dict(zip((*guards, *updates), (*truths, *old), strict=True))
        dtypes = {number // 10: acc.dtype for acc, number in zip(updates, old, strict=True)}
        results = [
            tuple(_run(new, known | dict(zip(offer, case, strict=False)), dtypes) for new in updates.values())
            for case in cases
        ]
        if any(result != old for result in results):
            active.append((truths, results))
    if len(active) != 1:
        raise _NotAChoice
    truths, results = active[0]
    offered = [case[: len(offer)] for case in cases]
    largest = results[4:] == offered[4:] and results[:2] == [old, old]
    smallest = results[:2] == offered[:2] and results[4:] == [old, old]
    if not (largest or smallest) or any(result[0] != _OLD_VALUE for result in results[2:4]):
        raise _NotAChoice
    guard = all_of(g if truth else negate(g) for g, truth in zip(guards, truths, strict=True))
    values = [cast(acc.dtype, new) for acc, new in zip(updates, offer, strict=True)]
    if len(offer) == 1:
        return Choice(guard, values[0], largest)
    if any(results[n] not in (old, offered[n]) for n in (2, 3)):
        raise _NotAChoice
    takes_lower, takes_higher = results[2] != old, results[3] != old
    return Choice(
        guard, values[0], largest, values[1], last=takes_higher, ordered=takes_lower == takes_higher
    )


def _run(expr: Expr, known: Mapping[Expr, int], dtypes: Mapping[int, DType]) -> int:
    expr = _bare(expr)
    if expr in known:
        return known[expr]
    args = [_run(operand, known, dtypes) for operand in operands(expr)]
    match expr:
        case Select():
            return args[1] if args[0] else args[2]
        case Call(op="not"):
            return 1 - args[0]
        case Cast() if dtypes.get(args[0] // 10) is expr.dtype:
            return args[0]
        case Binary(op="and" | "&") if expr.dtype is DType.BOOL:
            return min(args)
        case Binary(op="or" | "|") if expr.dtype is DType.BOOL:
            return max(args)
        case Binary(op=op) if (op in COMPARISONS or op in ("min", "max")) and args[0] // 10 == args[1] // 10:
            return int(INTEGER_OPS[op](*args))
    raise _NotAChoice
