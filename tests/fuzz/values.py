"""Random expressions, with enough known about each to say whether every correct kernel gives the same bits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from random import Random

# Bits of precision.
FLOATS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
HALVES = ("float16", "bfloat16")
# A float is clamped before it grows past this, so that no product of two overflows float16.
LARGE = 200


@dataclass(frozen=True)
class Value:
    """At most `bound` in magnitude, and a whole multiple of 2 ** -`grain`.

    `grain` is None if rounding may differ between correct kernels. Such a value never reaches a comparison
    or an integer, where a small difference would become a large one.
    """

    text: str
    dtype: str
    bound: float
    grain: int | None = 0

    def __str__(self) -> str:
        return self.text

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def is_exact(self) -> bool:
        return self.grain is not None


def random_dtype(rng: Random) -> str:
    return rng.choices([*FLOATS, *INTEGERS, "bool"], [20, 8, 30, 3, 4, 2, 1, 1, 8, 2, 3, 1, 2])[0]


def random_float(rng: Random) -> str:
    return rng.choices(list(FLOATS), [10, 4, 14, 1])[0]


def computed(text: str, dtype: str, bound: float, grain: int | None) -> Value:
    """The result of arithmetic, which is exact if it fits its type. Integers always are: they wrap."""
    if dtype not in FLOATS:
        bits = 1 if dtype == "bool" else int(dtype.lstrip("uint"))
        return Value(text, dtype, bound if bound < 2 ** (bits - 1) else 2**bits)
    fits = grain is not None and grain < 12 and bound * 2**grain <= 2 ** FLOATS[dtype]
    return Value(text, dtype, bound, grain if fits else None)


def literal(number: float, dtype: str) -> Value:
    if dtype == "bool":
        return Value(f"T.bool({bool(number)})", dtype, 1)
    if dtype not in FLOATS:
        number = abs(int(number)) if dtype[0] == "u" else int(number)
    return Value(f"T.{dtype}({number})", dtype, abs(number), 0 if number == int(number) else 1)


def clamped(x: Value, limit: int = 8) -> Value:
    text = f"T.min(T.max({x}, {literal(0 if x.dtype[0] == 'u' else -limit, x.dtype)}), {literal(limit, x.dtype)})"
    return replace(x, text=text, bound=limit)


def tamed(x: Value) -> Value:
    return clamped(x) if x.is_float and x.bound > LARGE else x


def cast(x: Value, dtype: str) -> Value:
    """`x` in `dtype`, or as it is where the conversion would not be reproducible."""
    if x.dtype == dtype or (dtype not in FLOATS and not x.is_exact):
        return x
    if dtype in FLOATS:
        x = clamped(x, 100) if x.bound > 30000 else x
        return Value(f'T.Cast("{dtype}", {x})', dtype, x.bound * (1.01 if x.bound > 8 else 1), x.grain)
    if x.is_float and dtype != "bool":
        x = replace(clamped(x, 100), bound=min(x.bound, 100))  # which also takes out a NaN
        x = replace(x, text=f"T.abs({x})") if dtype[0] == "u" else x
    wraps = dtype[0] == "u" and x.dtype.startswith("int")
    return computed(f'T.Cast("{dtype}", {x})', dtype, 2**64 if wraps else x.bound, 0)


def unified(a: Value, b: Value) -> tuple[Value, Value]:
    b = cast(b, a.dtype)
    return tamed(cast(a, b.dtype)), tamed(b)


def finest(a: Value, b: Value) -> int | None:
    return None if a.grain is None or b.grain is None else max(a.grain, b.grain)


def apply(op: str, a: Value, b: Value) -> Value:
    a, b = unified(a, b)
    if a.dtype == "bool":
        return Value(
            f"({a} {dict(zip('+-*', ('or', '!=', 'and'), strict=True)).get(op, '==')} {b})", "bool", 1
        )
    if op in ("min", "max"):
        return Value(f"T.{op}({a}, {b})", a.dtype, max(a.bound, b.bound), finest(a, b))
    if op == "*":
        grain = None if a.grain is None or b.grain is None else a.grain + b.grain
        return computed(f"({a} * {b})", a.dtype, a.bound * b.bound, grain)
    wraps = op in "&|^" or (op == "-" and a.dtype[0] == "u")
    return computed(f"({a} {op} {b})", a.dtype, 2**64 if wraps else a.bound + b.bound, finest(a, b))


def select(condition: str, a: Value, b: Value, form: str = "T.if_then_else") -> Value:
    a, b = unified(a, b)
    return Value(f"{form}({condition}, {a}, {b})", a.dtype, max(a.bound, b.bound), finest(a, b))


def combined(rng: Random, a: Value, b: Value) -> Value:
    a, b = unified(a, b)
    roll = rng.random()
    if roll < 0.12 and a.is_exact and b.is_exact and a.dtype != "bool":
        condition = f"{a} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {b}"
        if roll < 0.03:
            return Value(f"({condition})", "bool", 1)
        return select(condition, changed(rng, b), a, rng.choice(["T.Select", "T.if_then_else"]))
    if roll < 0.2 and a.is_float:
        return Value(f"({a} / (T.abs({b}) + {literal(1, a.dtype)}))", a.dtype, a.bound, None)
    if roll < 0.35 and a.dtype in INTEGERS:
        return apply(rng.choice("&|^"), a, b)
    return apply(rng.choice(["+", "+", "-", "*", "*", "min", "max"]), a, b)


def changed(rng: Random, x: Value) -> Value:
    """A random function of `x`."""
    x, roll = tamed(x), rng.random()
    if roll < 0.2:
        return cast(x, random_dtype(rng))
    if x.dtype == "bool":
        return replace(x, text=f"(not {x})")
    if roll < 0.55:
        return apply(
            rng.choice(["+", "-", "*", "max"]), x, literal(rng.choice([0, 1, 2, -1, 0.5, 3]), x.dtype)
        )
    if not x.is_float:
        return _changed_integer(rng, x)
    if roll < 0.7:
        steps = ["T.floor", "T.ceil", "T.trunc", "T.round", "T.nearbyint"] if x.is_exact else []
        return replace(
            x, text=f"{rng.choice(['T.abs', '-', *steps[: rng.randrange(6)]])}({x})", bound=x.bound + 1
        )
    positive = f"T.abs({x}) + {literal(1, x.dtype)}"
    text, bound = rng.choice(
        [
            (f"T.exp({clamped(x, 3)})", 21),
            (f"T.exp2({clamped(x, 3)})", 8),
            (f"T.tanh({x})", 1),
            (f"T.sigmoid({x})", 1),
            (f"({x} * T.sigmoid({x}))", x.bound),
            (f"T.erf({x})", 1),
            (f"T.sqrt({positive})", x.bound + 1),
            (f"T.rsqrt({positive})", 1),
            (f"T.log({positive})", 6),
            (f"T.cos({x})", 1),
            (f"({x} / {literal(3, x.dtype)})", x.bound),
        ]
    )
    return Value(text, x.dtype, bound, None)


def _changed_integer(rng: Random, x: Value) -> Value:
    by, negative = literal(rng.choice([2, 3, 4, 7]), x.dtype), literal(-3, x.dtype)
    forms = [f"({x} {op} {by})" for op in ("//", "%", ">>", "<<", "&")]
    forms += [
        f"T.truncdiv({x}, {by})",
        f"T.truncmod({x}, {by})",
        f"({x} // {negative})",
        f"({x} % {negative})",
    ]
    forms += [f"(~{x})", f"T.abs({x})", f"({x} * {literal(101, x.dtype)})"]
    text = rng.choice(forms)
    return computed(text, x.dtype, 2**64 if "~" in text else (x.bound + 1) * 128, 0)
