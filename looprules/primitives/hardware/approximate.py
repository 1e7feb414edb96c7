"""approximate: lets a block use the hardware's fast exponential, reciprocal and tanh."""

from __future__ import annotations

import math
from dataclasses import replace

from looprules.analysis.numerics.float_terms import gate_of, kept_finite
from looprules.primitives.support.sites import find_block
from looprules.tir.build import binary, cast, const
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Call, Const, Expr, PrimFunc, Select
from looprules.tir.signature import sizes
from looprules.tir.visit import loads, map_exprs, rewrite, subexprs, variables

F32 = DType.FLOAT32
# Between these, a float32 has a reciprocal of full precision.
SMALLEST_DIVISOR, LARGEST_DIVISOR = 2.0**-126, 2.0**126


def approximate(
    func: PrimFunc,
    block: str,
    tanh: bool = False,
    exact_exp: bool = False,
    rescale: bool = False,
    gates: bool = False,
) -> PrimFunc:
    """Rewrites `exp`, `/` and `sigmoid` in the body of `block`, and with `tanh` that function too.

    Always legal, but it changes the last bits of float32 results, and `tanh` half of them. An exponential or
    a sigmoid below 2**-126 becomes 0: `exact_exp` leaves `exp` alone. The reciprocal of a subnormal may
    overflow: with `rescale`, a division avoids that for one more multiplication. Float64 is left alone, and
    so is a division by sizes, so that the mean of equal numbers stays that number.

    With `gates`, a GELU's `1 + tanh(x)` becomes a sigmoid, and its `1 + erf(x)` a fit that errs by 1e-5.
    """
    site, exact = find_block(func, block), set(sizes(func))

    def change(expr: Expr) -> Expr:
        if not (expr.dtype is F32 or expr.dtype.is_half):
            return expr
        if gates and (inner := gate_of(expr)) is not None:
            (x,) = inner.args
            if inner.op == "erf":
                return Call("fast_erfc", (_scaled(x, -1),), F32)
            return binary("*", _logistic(_scaled(x, -2)), const(2, F32))
        match expr:
            case Call("sqrt", (Const(value=value),)) if value > 0:  # So that a scale is a literal.
                return const(math.sqrt(value), expr.dtype)
            case Call(op="exp") if not exact_exp:
                return replace(expr, op="fast_exp")
            case Call(op="tanh") if tanh:
                return replace(expr, op="fast_tanh")
            case Call(op="sigmoid"):
                return cast(expr.dtype, _sigmoid(cast(F32, expr.args[0]), tanh))
            case Binary("/", a, b) if isinstance(b, Const) or loads(b) or not exact.issuperset(variables(b)):
                quotient = _quotient(a, b, rescale)
                return expr if quotient is None else cast(expr.dtype, quotient)
        return expr

    body = map_exprs(site.stmt.body, lambda expr: rewrite(expr, change))
    return func if body == site.stmt.body else site.replace(replace(site.stmt, body=body))


def _scaled(x: Expr, power_of_two: int) -> Expr:
    """The factor joins a modest constant one, which saves a multiplication and changes no rounding."""
    match x:
        case Binary("*", rest, Const(value=c)) | Binary("*", Const(value=c), rest) if abs(c) <= 1:
            return binary("*", rest, const(c * power_of_two, F32))
    return binary("*", x, const(power_of_two, F32))


def _quotient(a: Expr, b: Expr, rescale: bool) -> Expr | None:
    def times(factor: Expr) -> Expr:
        return factor if a == const(1, a.dtype) else binary("*", cast(F32, a), factor)

    match b:
        case Const(value=value):
            return times(const(1 / value, F32)) if SMALLEST_DIVISOR <= abs(value) <= LARGEST_DIVISOR else None
        case Binary("+", Const(1), Call("fast_exp", (x,))) | Binary("+", Call("fast_exp", (x,)), Const(1)):
            if a == const(1, a.dtype) or a in subexprs(x):  # a sigmoid or a SiLU, spelled out
                return times(Call("fast_reciprocal_ftz", (cast(F32, b),), F32))
    divisor = cast(F32, b)
    if not rescale:
        return times(Call("fast_reciprocal", (divisor,), F32))
    if any(isinstance(part, Select) for part in subexprs(b)):
        return None  # The divisor is about to be written three times, so nested ones would grow fast.
    is_tiny = binary("<", Call("abs", (divisor,), F32), const(SMALLEST_DIVISOR, F32))
    scale = Select(is_tiny, const(2.0**32, F32), const(1, F32))
    return binary("*", times(Call("fast_reciprocal", (binary("*", divisor, scale),), F32)), scale)


def _sigmoid(x: Expr, tanh: bool) -> Expr:
    if tanh:
        half = const(0.5, F32)
        return binary("+", binary("*", Call("fast_tanh", (binary("*", x, half),), F32), half), half)
    return _logistic(binary("*", x, const(-1, F32)))


def _logistic(exponent: Expr) -> Expr:
    falling = Call("fast_exp", (exponent,), F32)
    # A reciprocal takes four more instructions to get results below 2**-126 right.
    return Call("fast_reciprocal_ftz", (binary("+", const(1, F32), falling),), F32)


def fold_scale(func: PrimFunc, block: str, shift: bool = False) -> PrimFunc:
    """Rewrites `fast_exp(x * c)` in `block` as `fast_exp2(x * c')`, since the hardware's exponential is to base 2.

    With `shift`, a rolled softmax's `(x - top) * c'` becomes one fused multiply-add. Always legal, but that is no
    longer 0 where `x` is `top`: it errs by `top * c'` times 2**-24, so `top` must be well below 1e8.
    """
    site = find_block(func, block)

    def change(expr: Expr) -> Expr:
        if not (isinstance(expr, Call) and expr.op == "fast_exp" and expr.dtype is F32):
            return expr
        match expr.args[0]:
            case Binary("*", gap, Const(value=factor)):
                rate = const(factor * math.log2(math.e), F32)
            case gap:
                rate = const(math.log2(math.e), F32)
        if shift and isinstance(gap, Binary) and gap.op == "-" and _is_zero_until_seen(gap.b):
            exponent: Expr = Call("fma", (gap.a, rate, binary("*", gap.b, const(-rate.value, F32))), F32)
        else:
            exponent = binary("*", gap, rate)
        return Call("fast_exp2", (exponent,), F32) if math.isfinite(rate.value) else expr

    return site.replace(
        replace(site.stmt, body=map_exprs(site.stmt.body, lambda expr: rewrite(expr, change)))
    )


def _is_zero_until_seen(top: Expr) -> bool:
    """A maximum that is kept above the lowest number instead would overflow, once scaled."""
    kept = kept_finite(top)
    return kept is not None and kept[1] == -math.inf
