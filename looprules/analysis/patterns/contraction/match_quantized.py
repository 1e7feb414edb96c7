"""Recognises the term of a quantised product: two factors that tensor cores can hold, times their scales."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce

from looprules.analysis.arith.facts import Facts
from looprules.analysis.numerics.float_terms import masked, peel_mask, unwiden
from looprules.analysis.patterns.contraction.operand_types import OperandTypes, exact_factors
from looprules.tir.build import as_int, binary, cast, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Cast, Const, Expr, Select, Var
from looprules.tir.visit import loads, substitute, variables

# A scale serves at least this many neighbouring terms.
MIN_GROUP = 16
# Every integer up to this size is a value of the type.
_WHOLE_NUMBERS = {DType.BFLOAT16: 1 << 8, DType.FLOAT16: 1 << 11, DType.FLOAT32: 1 << 24}
# An int32 holds the sum of this many products of any 8-bit integers.
EXACT_TERMS = 1 << 15


@dataclass(frozen=True, slots=True)
class Quantized:
    """Where `conditions` hold, a term of the type `dtype` is `a` times `b` times the `scales`, but for roundings."""

    conditions: tuple[Expr, ...]
    a: Expr
    b: Expr
    scales: tuple[Expr, ...]
    dtype: DType

    @property
    def term(self) -> Expr:
        sums = OperandTypes(self.a.dtype, self.b.dtype).sums
        value = cast(self.dtype, binary("*", cast(sums, self.a), cast(sums, self.b)))
        if self.scales:
            value = binary("*", value, reduce(partial(binary, "*"), self.scales))
        return masked(self.conditions, value, 0)

    def with_rounded_weights(self) -> Quantized | None:
        """With its scale multiplied into the integer factor, if it has one only, of the other factor's 16-bit type."""
        if len(self.scales) != 1 or (scale := unwiden(self.scales[0])).dtype is not self.a.dtype:
            return None
        codes = [x for x in (self.a, self.b) if isinstance(x, Cast) and x.value.dtype.is_integer]
        if not (scale.dtype.is_half and len(codes) == 1 and {*variables(scale)} <= {*variables(codes[0])}):
            return None
        a, b = (binary("*", x, scale) if x is codes[0] else x for x in (self.a, self.b))
        return replace(self, a=a, b=b, scales=())


def match_quantized(
    term: Expr, summed: Mapping[Var, Expr], facts: Facts, float8: bool = True
) -> Quantized | None:
    """None unless a factor is an 8-bit float or a small integer. Without `float8` such floats become float16."""
    conditions, value = peel_mask(term, 0)
    if value.dtype not in (DType.FLOAT32, DType.INT32):
        return None
    factors = list(_factors(value))
    codes = [x for x in factors if loads(x) and all(_changes_fast(x, v, n, facts) for v, n in summed.items())]
    scales = tuple(x for x in factors if x not in codes)
    if len(codes) != 2 or (scales and not value.dtype.is_float):
        return None
    a, b = (_as_code(x) for x in codes)
    if not any(x.dtype.is_float8 or x.dtype.is_integer for x in (a, b)):
        return None
    halves = [x.dtype for x in (a, b) if x.dtype.is_half] or [DType.FLOAT16] * value.dtype.is_float
    eights = [DType.INT8, DType.UINT8, *[DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2] * float8]
    for choices in (eights, halves):
        left, right = (next((t for t in choices if _holds(t, x)), None) for x in (a, b))
        if left and right and OperandTypes(left, right).exist:
            scales = tuple(cast(value.dtype, scale) for scale in scales)
            return Quantized(tuple(conditions), _cast(left, a), _cast(right, b), scales, value.dtype)
    return None


def split_scale(term: Expr) -> tuple[Expr, Expr | None]:
    """For a term as `Quantized` spells it: the product as tensor cores sum it, and the scale, if there is one."""
    readings: list[tuple[Expr, Expr | None]] = [(term, None)]
    if isinstance(term, Binary) and term.op == "*" and term.dtype is DType.FLOAT32:
        readings.append((term.a, term.b))
    for product, scale in readings:
        if isinstance(product, Cast) and (product.dtype, product.value.dtype) == (DType.FLOAT32, DType.INT32):
            product = product.value
        if exact_factors(product):
            return product, scale
    return term, None


def _factors(value: Expr) -> Iterator[Expr]:
    """Products of narrower floats are rounded, and those of integers may wrap, so they stay whole."""
    if isinstance(value, Binary) and value.op == "*":
        for x in (value.a, value.b):
            yield from _factors(x) if value.dtype is DType.FLOAT32 else [x]
    elif isinstance(value, Cast) and value.dtype is DType.FLOAT32 and exact_factors(value.value):
        yield from _factors(value.value)
    else:
        yield value


def _changes_fast(factor: Expr, var: Var, extent: Expr, facts: Facts) -> bool:
    if as_int(extent) == 1:
        return True
    group, member = Var("group", var.dtype), Var("member", var.dtype)
    within = facts.with_loops({group: extent, member: index(MIN_GROUP)})
    return member in variables(within.simplify(substitute(factor, {var: group * MIN_GROUP + member})))


def _as_code(factor: Expr) -> Expr:
    """`factor` without the casts that change no value."""
    conditions, code = peel_mask(unwiden(factor), 0)
    code = unwiden(code)
    if isinstance(code, Cast) and code.value.dtype.is_integer and _holds(code.dtype, code.value):
        code = unwiden(code.value)
    return masked(conditions, code, 0)


def _holds(dtype: DType, code: Expr) -> bool:
    if not code.dtype.is_integer:
        return dtype is code.dtype or (code.dtype.is_float8 and dtype.is_half)
    low, high = code_range(code)
    if dtype.is_float:
        return max(-low, high) <= _WHOLE_NUMBERS.get(dtype, -1)
    return dtype.lowest <= low and high <= dtype.highest


def code_range(code: Expr) -> tuple[float, float]:
    """Bounds on an integer that is cut out of loaded bits."""
    low, high = whole = code.dtype.lowest, code.dtype.highest
    match code:
        case Const(value):
            return value, value
        case Cast() if code.value.dtype.is_integer:
            low, high = code_range(code.value)
        case Select():
            (a, b), (c, d) = code_range(code.then), code_range(code.otherwise)
            low, high = min(a, c), max(b, d)
        case Binary(op):
            (a, b), (c, d) = code_range(code.a), code_range(code.b)
            if op in ("+", "-"):
                low, high = (a + c, b + d) if op == "+" else (a - d, b - c)
            elif op == "&" and max(a, c) >= 0:
                low, high = 0, min(top for bottom, top in ((a, b), (c, d)) if bottom >= 0)
            elif op in ("|", "^") and min(a, c) >= 0:
                low, high = 0, (1 << int(max(b, d)).bit_length()) - 1
            elif op == ">>":
                least = int(min(max(c, 0), code.dtype.bits))
                low, high = min(int(a) >> least, 0), max(int(b) >> least, 0)
            elif op == "%" and c > 0:
                low, high = 0, d - 1
    return (low, high) if whole[0] <= low and high <= whole[1] else whole


def _cast(dtype: DType, code: Expr) -> Expr:
    conditions, inner = peel_mask(code, 0)
    return masked(conditions, cast(dtype, inner), 0)
