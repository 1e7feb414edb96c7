"""Reading a float term through its casts and the conditions that hide it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from looprules.analysis.arith.facts import Facts
from looprules.tir.build import all_of, cast, conjuncts, const, negate, or_zero, select, within_shape
from looprules.tir.dtypes import DType, holds_exactly
from looprules.tir.nodes import Binary, Call, Cast, Const, Expr, Load, Select
from looprules.tir.visit import map_operands, rewrite


def under_casts(expr: Expr) -> list[Expr]:
    """`expr`, and the operand of each cast between floats that it starts with."""
    if isinstance(expr, Cast) and expr.dtype.is_float and expr.value.dtype.is_float:
        return [expr, *under_casts(expr.value)]
    return [expr]


def uncast(expr: Expr) -> Expr:
    return under_casts(expr)[-1]


def unwiden(expr: Expr) -> Expr:
    """`expr` without the casts at its top that change no value."""
    while isinstance(expr, Cast) and holds_exactly(expr.dtype, expr.value.dtype):
        expr = expr.value
    return expr


def is_literal(expr: Expr, value: float) -> bool:
    return isinstance(expr, Const) and expr.value == value


def refutation(condition: Expr) -> list[Expr]:
    """Conditions that all hold exactly where `condition` fails."""
    if isinstance(condition, Binary) and condition.op == "or":
        return refutation(condition.a) + refutation(condition.b)
    if isinstance(condition, Call) and condition.op == "not":
        return conjuncts(condition.args[0])
    return [negate(condition)]


def peel_mask(expr: Expr, fill: float) -> tuple[list[Expr], Expr]:
    """Conditions and an expression such that `expr` is that expression where all hold, and else `fill`."""
    match expr:
        case Select() if is_literal(expr.otherwise, fill):
            conditions, inner = peel_mask(expr.then, fill)
            return conjuncts(expr.condition) + conditions, inner
        case Select() if is_literal(expr.then, fill):
            conditions, inner = peel_mask(expr.otherwise, fill)
            return refutation(expr.condition) + conditions, inner
        case Cast() if expr.dtype.is_float and expr.value.dtype.is_float:
            if const(fill, expr.dtype).value == const(fill, expr.value.dtype).value == fill:
                conditions, inner = peel_mask(expr.value, fill)
                return conditions, cast(expr.dtype, inner)
    return [], expr


def masked(conditions: Collection[Expr], value: Expr, fill: float) -> Expr:
    """The inverse of `peel_mask`."""
    return select(all_of(conditions), value, const(fill, value.dtype))


def canonical(expr: Expr, facts: Facts) -> Expr:
    """`expr` with its indices simplified by `facts` alone, and each mask as one choice, outside its casts.

    `Facts.simplify` also uses the conditions around a part, so two copies of it may come out differently.
    """
    if isinstance(expr, Load):
        return map_operands(
            expr, lambda i: facts.simplify_index(i) if facts.is_index(i) else canonical(i, facts)
        )
    if facts.is_index(expr):
        return facts.simplify(expr)
    expr = map_operands(expr, lambda operand: canonical(operand, facts))
    mask, inner = peel_mask(expr, -math.inf) if expr.dtype.is_float else ([], expr)
    return masked(mask, _chosen(inner, mask.__contains__), -math.inf) if mask else expr


def _chosen(expr: Expr, holds: Callable[[Expr], bool]) -> Expr:
    def choose(part: Expr) -> Expr:
        if isinstance(part, Select) and all(map(holds, conjuncts(part.condition))):
            return part.then
        if isinstance(part, Select) and all(map(holds, refutation(part.condition))):
            return part.otherwise
        return part

    return rewrite(expr, choose)


def implies(conditions: Collection[Expr], condition: Expr, facts: Facts) -> bool:
    """Whether `condition` holds where `conditions` do, even if they read memory."""
    rest = all_of(part for part in conjuncts(condition) if part not in conditions)
    return facts.assuming(all_of(conditions)).prove(rest)


def given(expr: Expr, conditions: Collection[Expr], facts: Facts) -> Expr:
    """The canonical form of `expr`, with the choices made that `conditions` decide."""
    known = [part for condition in conditions for part in conjuncts(canonical(condition, facts))]
    return _chosen(canonical(expr, facts), lambda condition: implies(known, condition, facts))


def gate_of(expr: Expr) -> Call | None:
    """The call in `1 + erf(x)` or `1 + tanh(x)`, by which a GELU scales its input, if `expr` is that in float32."""
    match expr:
        case Binary("+", Const(1), Call() as call) | Binary("+", Call() as call, Const(1)):
            return call if call.op in ("erf", "tanh") and expr.dtype is DType.FLOAT32 else None
    return None


def as_written(expr: Expr) -> Expr:
    """One form for an expression and for what `approximate` makes of it."""

    def exact(part: Expr) -> Expr:
        match part:
            case Call("fast_exp" | "fast_tanh"):
                return Call(part.op.removeprefix("fast_"), part.args, part.dtype)
            case Binary("/", a, Const(value=divisor)) if divisor and part.dtype is DType.FLOAT32:
                return Binary("*", a, const(1 / divisor, part.dtype))
            case Binary("*", a, Call("fast_reciprocal", (b,))):
                return Binary("/", a, b)
        return part

    return rewrite(expr, exact)


def with_safe_loads(expr: Expr, facts: Facts) -> Expr:
    """`expr` with zeros for the elements that do not exist, so that it needs no condition around it."""
    return rewrite(expr, lambda e: or_zero(facts.simplify(within_shape(e)), e) if isinstance(e, Load) else e)


def kept_finite(expr: Expr) -> tuple[Expr, float] | None:
    """If `expr` is a value that is kept from being -inf: that value, and the floor up to which it is replaced."""
    match unwiden(expr):
        case Binary("max", value, Const(value=floor)) | Binary("max", Const(value=floor), value):
            return (unwiden(value), floor) if math.isfinite(floor) else None
        case Select(Binary("==", tested, Const(value=bound)), Const(value=stand_in), value) | Select(
            Binary(">" | "!=", tested, Const(value=bound)), value, Const(value=stand_in)
        ) if bound == -math.inf and math.isfinite(stand_in) and uncast(tested) == unwiden(value):
            return unwiden(value), bound
    return None
