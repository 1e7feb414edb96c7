"""The chain rule within one expression."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeAlias

from looprules.analysis.numerics.float_terms import refutation
from looprules.analysis.numerics.repair import working_dtype
from looprules.tir.build import binary, cast, conjuncts, const, select
from looprules.tir.dtypes import DType
from looprules.tir.functions import TF32
from looprules.tir.nodes import Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var

Leaf: TypeAlias = Load | Var
Source: TypeAlias = Buffer | Var


@dataclass(frozen=True)
class Factor:
    """`scale * prod(above) / prod(below)` where all of `guards` hold. Elsewhere it is 0, and is not computed."""

    scale: float = 1.0
    above: tuple[Expr, ...] = ()
    below: tuple[Expr, ...] = ()
    guards: tuple[Expr, ...] = ()

    def __mul__(self, other: Factor) -> Factor:
        guards = tuple(dict.fromkeys(self.guards + other.guards))
        return Factor(self.scale * other.scale, self.above + other.above, self.below + other.below, guards)

    def map(self, change: Callable[[Expr], Expr]) -> Factor:
        return Factor(
            self.scale, *(tuple(map(change, part)) for part in (self.above, self.below, self.guards))
        )

    def value(self, dtype: DType) -> Expr:
        """Where the guards hold."""
        factors = [cast(dtype, factor) for factor in self.above]
        value = reduce(_times, factors) if factors else const(self.scale, dtype)
        for divisor in self.below:
            value = binary("/", value, cast(dtype, divisor))
        return value if self.scale == 1 or not factors else _times(value, const(self.scale, dtype))


def partials(expr: Expr, is_active: Callable[[Leaf], bool]) -> list[tuple[Leaf, Factor]]:
    """The derivative of `expr` by each active load or scalar, in one part for each set of guards."""
    return [(leaf, factor) for (leaf, _), factor in _by_leaf(_paths(expr, is_active)).items()]


def _by_leaf(paths: Iterable[tuple[Leaf, Factor]]) -> dict[tuple[Leaf, tuple[Expr, ...]], Factor]:
    found: dict[tuple[Leaf, tuple[Expr, ...]], list[Factor]] = defaultdict(list)
    for leaf, factor in paths:
        found[leaf, factor.guards].append(factor)
    return {key: _sum(factors) for key, factors in found.items()}


def source_of(leaf: Leaf) -> Source:
    return leaf.buffer if isinstance(leaf, Load) else leaf


def _paths(expr: Expr, is_active: Callable[[Leaf], bool]) -> list[tuple[Leaf, Factor]]:
    if not expr.dtype.is_float:
        return []
    if isinstance(expr, Load | Var):
        return [(expr, Factor())] if is_active(expr) else []
    steps = [(outer, _paths(operand, is_active)) for operand, outer in _steps(expr)]
    if not isinstance(expr, Select):
        return [(leaf, outer * factor) for outer, paths in steps for leaf, factor in paths]
    # A load that both arms have gets one factor, which keeps a masked recurrence linear.
    then, otherwise = arms = [_by_leaf(paths) for _, paths in steps]
    found = []
    for leaf, guards in [key for key in then if key in otherwise]:
        a, b = then.pop((leaf, guards)), otherwise.pop((leaf, guards))
        either = select(expr.condition, a.value(_dtype_of([a, b], expr)), b.value(_dtype_of([a, b], expr)))
        found.append((leaf, a if a == b else Factor(above=(either,), guards=guards)))
    return found + [
        (leaf, outer * f) for (outer, _), arm in zip(steps, arms, strict=True) for (leaf, _), f in arm.items()
    ]


def _dtype_of(factors: Iterable[Factor], *others: Expr) -> DType:
    parts = (*others, *(part for factor in factors for part in factor.above + factor.below))
    return DType.FLOAT64 if any(part.dtype is DType.FLOAT64 for part in parts) else DType.FLOAT32


def _sum(factors: list[Factor]) -> Factor:
    """By Horner's scheme: what several start with, which is the derivative of what stands around them, comes once."""
    scales: dict[Factor, float] = defaultdict(float)
    for factor in factors:
        scales[replace(factor, scale=1.0)] += factor.scale
    groups: dict[tuple[Expr, ...], list[Factor]] = defaultdict(list)
    for factor, scale in scales.items():
        groups[factor.above[:1]].append(replace(factor, scale=scale, above=factor.above[1:]))
    terms = groups.pop((), []) + [Factor(above=start) * _sum(rest) for start, rest in groups.items()]
    if len(terms) == 1:
        return terms[0]
    total = reduce(plus, (term.value(_dtype_of(terms)) for term in terms))
    return Factor(above=(total,), guards=factors[0].guards)


def plus(a: Expr, b: Expr) -> Expr:
    if isinstance(b, Binary) and b.op == "*" and b.b == const(-1, b.dtype):
        return binary("-", a, b.a)
    return binary("+", a, b)


def _times(a: Expr, b: Expr) -> Expr:
    return binary("*", a, b)


def _by(*above: Expr | float, over: tuple[Expr, ...] = (), where: tuple[Expr, ...] = ()) -> Factor:
    literals = [x.value if isinstance(x, Const) else x for x in above if isinstance(x, Const | float | int)]
    scale = math.prod(literals) / math.prod(x.value for x in over if isinstance(x, Const) and x.value)
    return Factor(
        scale,
        tuple(x for x in above if not isinstance(x, Const | float | int)),
        tuple(x for x in over if not (isinstance(x, Const) and x.value)),
        tuple(part for condition in where for part in conjuncts(condition)),
    )


def _steps(expr: Expr) -> list[tuple[Expr, Factor]]:
    """Each operand, with the derivative by it."""
    match expr:
        case Cast(_, value):
            return [(value, _by())]
        case Select(condition, then, otherwise):
            return [(then, _by(where=(condition,))), (otherwise, _by(where=tuple(refutation(condition))))]
        case Binary("+" | "-" as op, a, b):
            return [(a, _by()), (b, _by(1 if op == "+" else -1))]
        case Binary("*", a, b):
            return [(a, _by(b)), (b, _by(a))]
        case Binary("/", a, b):
            return [(a, _by(over=(b,))), (b, _by(-1, a, over=(b, b)))]
        case Binary("min" | "max", a, b):
            return [(a, _chosen(expr, a, b)), (b, _chosen(expr, b, a))]
        case Call(op, args) if op not in _STEPS:
            wide = (cast(working_dtype(expr.dtype), arg) for arg in args)
            return list(zip(args, _FUNCTIONS[op](*wide), strict=True))
    return []


def _chosen(extreme: Binary, own: Expr, other: Expr) -> Factor:
    """Ties are shared, but a literal takes them, as in a ReLU. A NaN is passed over."""
    if isinstance(other, Const) and not math.isnan(other.value):
        return _by(where=(binary(">" if extreme.op == "max" else "<", own, other),))
    wins = Binary("or", binary(">=" if extreme.op == "max" else "<=", own, other), binary("!=", other, other))
    dtype = working_dtype(own.dtype)
    return _by(select(binary("==", own, other), const(0.5, dtype), const(1, dtype)), where=(wins,))


def _call(op: str, *args: Expr) -> Expr:
    return Call(op, args, args[0].dtype)


def _one_and(op: str, x: Expr) -> Expr:
    return binary("+" if op == "+" else "-", const(1, x.dtype), x)


def _square(x: Expr) -> Expr:
    return _times(x, x)


def _nonzero(x: Expr) -> tuple[Expr, ...]:
    return () if isinstance(x, Const) and x.value else (binary("!=", x, const(0, x.dtype)),)


def _power(base: Expr, exponent: Expr) -> tuple[Factor, Factor]:
    lower: Expr = _call("pow", base, binary("-", exponent, const(1, base.dtype)))
    if isinstance(exponent, Const):
        known = {1.0: const(1, base.dtype), 2.0: base, 3.0: _square(base)}
        lower = known.get(exponent.value, _call("pow", base, const(exponent.value - 1, base.dtype)))
    by_exponent = _by(_call("pow", base, exponent), _call("log", base), where=_nonzero(base))
    return _by(exponent, lower, where=_nonzero(exponent)), by_exponent


def _bell(x: Expr) -> Expr:
    return _call("exp", _times(_square(x), const(-1, x.dtype)))


def _sign(x: Expr) -> Expr:
    return _call("copysign", const(1, x.dtype), x)


def _norm(a: Expr, b: Expr) -> Expr:
    return _call("hypot", a, b)


_STEPS = ("floor", "ceil", "trunc", "round", "nearbyint", "reinterpret")
_FUNCTIONS: dict[str, Callable[..., tuple[Factor, ...]]] = {
    "abs": lambda x: (_by(_sign(x), where=_nonzero(x)),),
    "exp": lambda x: (_by(_call("exp", x)),),
    "exp2": lambda x: (_by(_call("exp2", x), math.log(2)),),
    "exp10": lambda x: (_by(_call("exp10", x), math.log(10)),),
    "log": lambda x: (_by(over=(x,)),),
    "log2": lambda x: (_by(1 / math.log(2), over=(x,)),),
    "log10": lambda x: (_by(1 / math.log(10), over=(x,)),),
    "log1p": lambda x: (_by(over=(_one_and("+", x),)),),
    "sqrt": lambda x: (_by(0.5, over=(_call("sqrt", x),)),),
    "rsqrt": lambda x: (_by(-0.5, _call("rsqrt", x), over=(x,)),),
    "erf": lambda x: (_by(2 / math.sqrt(math.pi), _bell(x)),),
    "fast_erfc": lambda x: (_by(-2 / math.sqrt(math.pi), _bell(x)),),
    TF32: lambda x: (_by(),),
    "tanh": lambda x: (_by(_one_and("-", _square(_call("tanh", x)))),),
    "sigmoid": lambda x: (_by(_call("sigmoid", x), _one_and("-", _call("sigmoid", x))),),
    "sin": lambda x: (_by(_call("cos", x)),),
    "cos": lambda x: (_by(-1, _call("sin", x)),),
    "tan": lambda x: (_by(_one_and("+", _square(_call("tan", x)))),),
    "asin": lambda x: (_by(_call("rsqrt", _one_and("-", _square(x)))),),
    "acos": lambda x: (_by(-1, _call("rsqrt", _one_and("-", _square(x)))),),
    "atan": lambda x: (_by(over=(_one_and("+", _square(x)),)),),
    "sinh": lambda x: (_by(_call("cosh", x)),),
    "cosh": lambda x: (_by(_call("sinh", x)),),
    "asinh": lambda x: (_by(over=(_norm(x, const(1, x.dtype)),)),),
    "acosh": lambda x: (_by(_call("rsqrt", binary("-", _square(x), const(1, x.dtype)))),),
    "atanh": lambda x: (_by(over=(_one_and("-", _square(x)),)),),
    "fast_reciprocal": lambda x: (_by(-1, over=(x, x)),),
    "pow": _power,
    "fmod": lambda a, b: (_by(), _by(-1, _call("trunc", binary("/", a, b)))),
    "atan2": lambda y, x: (_by(x, over=(_norm(y, x),) * 2), _by(-1, y, over=(_norm(y, x),) * 2)),
    "copysign": lambda x, y: (_by(_sign(x), _sign(y), where=_nonzero(x)), _by(0)),
    "hypot": lambda a, b: tuple(_by(x, over=(_norm(a, b),), where=_nonzero(x)) for x in (a, b)),
    "fma": lambda a, b, c: (_by(b), _by(a), _by()),
}
_FUNCTIONS |= {f"fast_{op}": _FUNCTIONS[op] for op in ("exp", "exp2", "tanh")}
_FUNCTIONS["fast_reciprocal_ftz"] = _FUNCTIONS["fast_reciprocal"]
