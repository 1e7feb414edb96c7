"""Reads one step of an online softmax that was written by hand: a running maximum, and sums that follow it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from looprules.analysis.numerics.float_terms import is_literal, kept_finite
from looprules.analysis.numerics.repair import EXPONENTIALS, known_repair, scaled, working_dtype
from looprules.tir.build import binary, const
from looprules.tir.nodes import Binary, Buffer, Call, Expr, Load, Select, Var
from looprules.tir.visit import buffers_read, loads, rewrite, subexprs, swap


def is_running_maximum(top: Load, update: Expr, carried: frozenset[Buffer]) -> bool:
    operand = _operand(top, update)
    is_wide = top.dtype is working_dtype(top.dtype)
    return operand is not None and is_wide and carried.isdisjoint(buffers_read(operand))


def _operand(top: Load, update: Expr) -> Expr | None:
    match update:
        case Binary("max", a, b) if top in (a, b):
            return b if a == top else a
        case Select(Binary(">", x, old) | Binary("<", old, x), new, kept) if old == kept == top and new == x:
            return x
    return None


def rescaled_term(
    total: Load, update: Expr, top: Load, new_top: Expr, sums: Mapping[Expr, Expr], carried: frozenset[Buffer]
) -> Expr | None:
    """`g(top)`, if `update` is `total * repair + g(new_top)`, or does as much on both sides of a branch.

    `sums` has the updates of other such sums, with their elements. `total` may be kept divided by one of them.
    """
    if total.dtype is not top.dtype:
        return None
    for new_sum, old_sum in sums.items():
        if new_sum in subexprs(update):
            divisor = Var("divisor", old_sum.dtype)
            term = _term(total, swap(update, {new_sum: divisor}), top, new_top, carried, (old_sum, divisor))
            is_divided = (
                term is not None and _factors(term)[divisor] == -1 and [*subexprs(term)].count(divisor) == 1
            )
            return swap(term, {divisor: old_sum}) if term is not None and is_divided else None
    term = _term(total, update, top, new_top, carried)
    return _branched_term(total, update, top, new_top, carried) if term is None else term


def _term(
    total: Load,
    update: Expr,
    top: Load,
    new_top: Expr,
    carried: frozenset[Buffer],
    ratio: tuple[Expr, Expr] | None = None,
) -> Expr | None:
    kept = (part for part in subexprs(update) if (found := kept_finite(part)) and found[0] == new_top)
    shift, r = next(kept, new_top), Var("r", top.dtype)
    parts = _old_and_new(swap(update, {shift: r}), total)
    if parts is None or not carried.isdisjoint(buffers_read(parts[1])):
        return None
    repaired = _repaired(total, parts[1], r, top, r)
    if repaired is not None and ratio:
        repaired = binary("/", binary("*", repaired, ratio[0]), ratio[1])
    if repaired is None or _factors(parts[0]) != _factors(repaired):
        return None
    return swap(parts[1], {r: swap(shift, {new_top: top})})


def _branched_term(
    total: Load, update: Expr, top: Load, new_top: Expr, carried: frozenset[Buffer]
) -> Expr | None:
    """For a step that rescales only `if x > top`. The weight of that `x` is 1, and may be left out."""
    if not isinstance(new_top, Select):
        return None

    def parts_if(grows: bool) -> tuple[Expr, Expr] | None:
        def choose(e: Expr) -> Expr:
            if isinstance(e, Select) and e.condition == new_top.condition:
                return e.then if grows else e.otherwise
            return e

        return _old_and_new(rewrite(update, choose), total)

    same, grown, r = parts_if(False), parts_if(True), Var("r", top.dtype)
    if same is None or grown is None or same[0] != total:
        return None
    term = swap(same[1], {top: r})
    repaired = (
        _repaired(total, term, r, top, new_top.then) if carried.isdisjoint(buffers_read(term)) else None
    )
    if repaired is None or _factors(grown[0]) != _factors(repaired):
        return None
    first = _factors(rewrite(swap(term, {r: new_top.then}), _without_unit_weight))
    return same[1] if first == _factors(rewrite(grown[1], _without_unit_weight)) else None


def _repaired(total: Load, term: Expr, r: Var, old: Expr, new: Expr) -> Expr | None:
    moving = [(factor, power) for factor, power in _factors(term).items() if r in subexprs(factor)]
    repair = known_repair(moving[0][0], r, total.dtype) if len(moving) == 1 and moving[0][1] == 1 else None
    return None if repair is None else binary("*", total, repair.at(old, new)[0][0])


def _without_unit_weight(expr: Expr) -> Expr:
    if isinstance(expr, Call) and expr.op in EXPONENTIALS:
        gap = scaled(expr.args[0])[0]
        if isinstance(gap, Binary) and gap.op == "-" and gap.a == gap.b:
            return const(1, expr.dtype)
    return expr


def _old_and_new(update: Expr, total: Load) -> tuple[Expr, Expr] | None:
    """The two terms of `update`, first the one that has `total`. A common divisor goes into both."""
    match update:
        case Binary("+", a, b):
            return (a, b) if total in loads(a) else (b, a)
        case Binary("/", above, below) if parts := _old_and_new(above, total):
            return binary("/", parts[0], below), binary("/", parts[1], below)
    return None


def _factors(expr: Expr) -> Counter[Expr]:
    """The power of each factor, however the products and quotients are grouped."""
    if not (isinstance(expr, Binary) and expr.op in ("*", "/")):
        return Counter([] if is_literal(expr, 1) else [expr])
    powers = _factors(expr.a)
    (powers.update if expr.op == "*" else powers.subtract)(_factors(expr.b))
    return powers
