"""Finds the maxima that only keep exponentials in range. No result depends on one, so it needs no gradient."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from looprules.analysis.numerics.float_terms import is_literal, kept_finite
from looprules.autodiff.equations import Equation, instantiate
from looprules.tir.build import binary
from looprules.tir.nodes import Binary, Buffer, Call, Cast, Const, Expr, Load, Select
from looprules.tir.visit import operands, variables

_BASES = {"exp": 1.0, "fast_exp": 1.0, "exp2": math.log(2), "fast_exp2": math.log(2)}
_LOGARITHMS = {"log": 1.0, "log2": math.log(2)}


@dataclass(frozen=True)
class _Shift:
    """How a value follows the maximum `top`: it has a term `rate * top`, or a factor `exp(rate * top)`."""

    kind: Literal["term", "factor", "other"]
    rate: float = 0.0
    top: Expr | None = None


_OTHER = _Shift("other")


def is_only_a_shift(top: Equation, equations: Sequence[Equation], results: Collection[Buffer]) -> bool:
    """Whether `results` would be the same, in exact arithmetic, if `top` held any other numbers."""
    known = {top.buffer: (top, _Shift("term", 1.0, top.element))}
    read: set[Buffer] = set()
    for equation in equations:
        reads = equation.reads
        read.update(reads)
        follows = equation is not top and not known.keys().isdisjoint(reads)
        if follows and (shift := _of_equation(equation, known)):
            if equation.buffer in read:  # a recurrence
                return False
            known[equation.buffer] = equation, shift
    return known.keys().isdisjoint(results)


def _of_equation(equation: Equation, known: dict[Buffer, tuple[Equation, _Shift]]) -> _Shift | None:
    if not equation.buffer.dtype.is_float:
        return None
    start, fold = _of(equation.value, known), equation.fold
    if fold is None:
        return start if equation.update is None else _OTHER
    term = _of(fold.term, known)
    if term is None:
        return None if start is None else _OTHER
    is_steady = term.top is not None and fold.loops.keys().isdisjoint(variables(term.top))
    is_sum = fold.kind == "sum" and is_literal(equation.value, 0) and not fold.at
    return term if is_sum and is_steady and term.kind == "factor" else _OTHER


def _of(expr: Expr, known: dict[Buffer, tuple[Equation, _Shift]]) -> _Shift | None:
    """None if `expr` does not follow the maximum. Conditions have no derivative, so they do not count."""
    if not expr.dtype.is_float:
        return None
    if (finite := kept_finite(expr)) and finite[1] <= expr.dtype.lowest:
        return _of(finite[0], known)
    match expr:
        case Load(buffer, indices):
            if buffer not in known:
                return None
            equation, shift = known[buffer]
            at = dict(zip(equation.axes, indices, strict=True))
            return shift if shift.top is None else replace(shift, top=instantiate(shift.top, at))
        case Cast(_, value):
            return _of(value, known)
        case Select(_, a, b):
            x, y = _of(a, known), _of(b, known)
            for arm, other in ((x, b), (y, a)):
                if arm and is_literal(other, 0 if arm.kind == "factor" else -math.inf):
                    return arm
            return x if x == y else _OTHER
    parts = [_of(operand, known) for operand in operands(expr)]
    if not any(parts):
        return None
    kinds = {part.kind for part in parts if part}
    match expr, sorted(kinds), parts:
        case (Binary("+" | "-" as op), ["term"], _) | (Binary("*" | "/" as op), ["factor"], _):
            return _combined(parts[0], parts[1], 1 if op in "+*" else -1)
        case Binary("+" | "-"), ["factor"], [x, y] if x == y:
            return x
        case (Binary("*" | "/" as op, _, Const(by)), ["term"], [_Shift() as x, _]) | (
            Binary("*" as op, Const(by), _),
            ["term"],
            [_, _Shift() as x],
        ) if by:
            return replace(x, rate=x.rate * by if op == "*" else x.rate / by)
        case (Binary("*" | "/" as op, _, scale), ["term"], [_Shift(top=top) as x, None]) | (
            Binary("*" as op, scale, _),
            ["term"],
            [None, _Shift(top=top) as x],
        ) if top is not None:
            return replace(x, top=binary(op, top, scale))
        case Call(name), ["term"], [_Shift() as x] if name in _BASES:
            return _Shift("factor", x.rate * _BASES[name], x.top)
        case Call(name), ["factor"], [_Shift() as x] if name in _LOGARITHMS:
            return _Shift("term", x.rate / _LOGARITHMS[name], x.top)
        case Call("fast_reciprocal" | "fast_reciprocal_ftz"), ["factor"], [x]:
            return _combined(None, x, -1)
    return _OTHER


def _combined(a: _Shift | None, b: _Shift | None, sign: int) -> _Shift | None:
    if a is None or b is None:
        return a if b is None else replace(b, rate=sign * b.rate)
    if a.top != b.top:
        return _OTHER
    # A literal such as log2(e) is rounded.
    return (
        None
        if math.isclose(a.rate, -sign * b.rate, rel_tol=2e-7)
        else replace(a, rate=a.rate + sign * b.rate)
    )
