"""Whole programs for the edges of float arithmetic: NaN tests, exact quotients, subnormals and double rounding.

Each brings data that sits on its edge, and says how close its result must be. A running error analysis would
allow anything here, since it has to assume that a subnormal may be lost.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .draft import Draft, Fill, Size, Tensor, iterators
from .values import FLOATS, HALVES, Value, random_float

AT = iterators(2)


class _Grid:
    """A matrix whose rows run along either axis. In a reduction `v0` is the row, and `v1` the step."""

    def __init__(self, d: Draft) -> None:
        rng = d.rng
        length = rng.choice([rng.randint(1, 40), rng.randint(40, 600), 8 * rng.randint(100, 700)])
        self.d, self.is_turned = d, length < 600 and rng.random() < 0.25
        self.shape = [d.size(rng.randint(4, 9)), d.size(length)]
        self.length = length

    def input(self, dtype: str, fill: Fill) -> Value:
        def turned(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
            return fill(rng, shape[::-1]).T

        order = slice(None, None, -1 if self.is_turned else 1)
        self.last_input = self.d.input(self.shape[order], dtype, turned if self.is_turned else fill)
        return self.last_input[AT[order]]

    def result(self, shape: list[Size], dtype: str, within: float = 0) -> Tensor:
        tensor = self.d.temporary(shape, Value("", dtype, math.inf, None if within else 0))
        tensor.is_last, tensor.within = True, within
        return tensor

    def reduce(self, dtype: str, start: str, update: str, within: float = 0) -> Tensor:
        """`@` stands for the accumulator."""
        here = (total := self.result(self.shape[:1], dtype, within))[AT[:1]].text
        self.d.nest(self.shape, "SR", [update.replace("@", here)], [f"{here} = {start}"])
        return total

    def compute(self, dtype: str, value: str, within: float = 0) -> Tensor:
        result = self.result(self.shape, dtype, within)
        self.d.nest(self.shape, "SS", [f'{result[AT]} = T.Cast("{dtype}", {value})'])
        return result

    def maybe_stored(self, value: str) -> str:
        """`value`, or a float32 temporary that holds it."""
        return self.compute("float32", value)[AT].text if self.d.rng.random() < 0.4 else value


def _two_roundings(dtype: str) -> float:
    return 2.0 ** (2 - FLOATS[dtype])


def _halves(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    return rng.integers(-8, 9, shape) / 2


def _with_holes(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    """Each row has ties, and few or many of one of NaN, the infinities and a subnormal."""
    rate = rng.choice([0, 1.5 / max(shape[1], 1), 0.3, 1], (shape[0], 1))
    special = rng.choice([np.nan, np.nan, np.nan, np.inf, -np.inf, 2.0**-24, 2.0**-130], (shape[0], 1))
    return np.where(rng.random(shape) < rate, special, _halves(rng, shape))


def nan_tests(d: Draft) -> Tensor:
    """A maximum, a minimum or its position, under a random condition that tests for NaN."""
    rng, grid, dtype = d.rng, _Grid(d), random_float(d.rng)
    x, is_largest = grid.input(dtype, _with_holes), rng.random() < 0.6
    beats, loses = "><" if is_largest else "<>"

    def is_nan(value: object) -> str:
        return rng.choice([f"T.isnan({value})", f"{value} != {value}", f"(not {value} == {value})"])

    tie = rng.choice(["", "="])
    compared = rng.choice([f"{x} {beats}{tie} @", f"@ {loses}{tie} {x}", f"(not {x} {loses}{tie} @)"])
    forms = [
        f"{compared} or {is_nan(x)}",
        f"{is_nan('@')} or {compared}",
        f"{compared} and not {is_nan('@')}",
        f"not {is_nan(x)} and ({compared} or {is_nan('@')})",
        f"{compared} or ({is_nan(x)} and not {is_nan('@')})",
        f"not {is_nan('@')} and ({is_nan(x)} or {compared})",
    ]
    takes = rng.choice(forms if "not" in compared else [*forms, compared])
    takes = f"v1 % 3 != 1 and ({takes})" if rng.random() < 0.15 else takes
    first = grid.last_input[["0", "v0"] if grid.is_turned else ["v0", "0"]].text
    worst = f'T.{dtype}("{"-" * is_largest}inf")'
    start = rng.choice([worst, worst, f'T.{dtype}("nan")', f"T.{dtype}(1)", first])
    if start == first:
        d.lines.append(f"T.assume({grid.shape[1]} > 0)")

    if rng.random() < 0.45:
        best, at = (grid.result(grid.shape[:1], kind) for kind in (dtype, "int32"))
        b, i = best[["v0"]].text, at[["v0"]].text
        body = [f"if {takes.replace('@', b)}:", f"    {b} = {x}", f'    {i} = T.Cast("int32", v1)']
        d.nest(grid.shape, "SR", body, [f"{b} = {start}", f"{i} = -1"])
        best.is_output = rng.random() < 0.5
        return at
    update = rng.choice([f"@ = T.Select({takes}, {x}, @)", f"@ = T.Select(not ({takes}), @, {x})"])
    best = grid.reduce(dtype, start, rng.choice([update, f"if {takes}:\n    @ = {x}"]))
    if "nan" not in start and start != first:
        return best
    # The maximum of nothing but NaN may be -inf.
    return grid.compute(dtype, f"T.{'max' if is_largest else 'min'}({best[['v0']]}, {worst})")


def exact_quotients(d: Draft) -> Tensor:
    """Quotients that are exactly 1, or whole, where a step or the edge of a domain would show one ulp."""
    rng, grid, out = d.rng, _Grid(d), d.rng.choice(HALVES)
    x = grid.input(rng.choice(["float32", "float32", "float16"]), lambda r, shape: r.integers(1, 200, shape))
    x = f"T.float32({x})"
    match rng.randrange(3):
        case 0:
            top = grid.reduce("float32", "T.float32(0)", f"@ = T.max(@, {x})")
            quotient = f"{x} / {top[['v0']]}"
        case 1:
            quotient = f"T.min({x}, 41.0) / 41.0"
        case _:
            quotient = f"T.min({x}, 97.0) / T.min({x} + 0.0, 97.0)"
    q = grid.maybe_stored(f"({quotient})")
    stepped = [f"T.Select({q} {op} 1.0, 1.0, 0.0)" for op in (">=", "==", "<")] + [f"T.floor({q})"]
    if rng.random() < 0.7:
        return grid.compute(out, rng.choice(stepped))
    return grid.compute(out, rng.choice([f"T.acos({q})", f"T.sqrt(1.0 - {q})"]), _two_roundings(out))


def subnormals(d: Draft) -> Tensor:
    """Values at the ends of float32's range, on their way to a result of ordinary size."""
    rng, grid, out = d.rng, _Grid(d), d.rng.choice(HALVES)
    x = f"T.float32({grid.input(rng.choice(['float32', 'float16']), _halves)})"
    small = grid.maybe_stored(f"T.exp({x} - 88.0)")
    match rng.randrange(5):
        case 0:
            total = grid.reduce("float32", "T.float32(0)", f"@ += {small}")[["v0"]]
            value = rng.choice([f"{small} / {total}", f"T.log({total})"])
        case 1:
            tiny = grid.input("float32", lambda r, shape: r.integers(1, 999, shape) * 2.0**-136)
            value = rng.choice([f"{small} / {tiny}", f"{x} * 2.0**-130 / {tiny}"])
        case 2:
            value = f"{small} * {rng.choice(['T.float32(2.0**126)', f'T.exp(84.0 - {x})'])}"
        case 3:
            value = rng.choice(
                [f"T.log({small})", f"T.log(T.sigmoid({x} - 88.0))", f"T.sqrt({small}) * 2.0**62"]
            )
        case _:
            value = f"T.exp({x} + 84.5) / (1.0 + T.exp({x} + 84.5))"
    return grid.compute(out, value, _two_roundings(out) + grid.length * 2.0**-23)


def rounded_terms(d: Draft) -> Tensor:
    """A maximum and its sum of exponentials, with a rounding to 16 bits on the way to the sum."""
    rng, grid, half = d.rng, _Grid(d), d.rng.choice(HALVES)

    def peaked(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        """Most of a row is one number, so that its rounding adds up."""
        common = rng.choice([-0.6, -1.3, -2.7, -5.1], (shape[0], 1))
        return np.where(np.arange(shape[1]) == rng.integers(0, shape[1] + 1, (shape[0], 1)) - 1, 0, common)

    x = grid.input("float32", peaked)
    gap = f"{x} - {grid.reduce('float32', 'T.float32(-1e30)', f'@ = T.max(@, {x})')[['v0']]}"
    rounded = f"T.{half}({gap})"
    term = rng.choice([f"T.{half}(T.exp({gap}))", f"T.exp(T.float32({rounded}))", f"T.exp({rounded})"])
    total = f"@ += {grid.maybe_stored(f'T.float32({term})')}"
    return grid.reduce("float32", "T.float32(0)", total, (grid.length + 32) * 2.0**-24)


def casts(d: Draft) -> Tensor:
    """Numbers next to a tie, which two roundings get wrong; and casts around the update of an accumulator."""
    rng, grid, half = d.rng, _Grid(d), d.rng.choice(["bfloat16", "bfloat16", "float16"])
    wide = rng.choice(["int32", "uint32", "int64", "uint64", "float64"])

    def near_ties(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        shift = rng.integers(17, 23 if "32" in wide else 44, shape)
        ties = (rng.integers(128, 256, shape) * 2 + 1) << shift
        return (ties + rng.integers(-1, 2, shape)) * (2.0**-40 if wide == "float64" else 1)

    x = grid.input(wide, near_ties)
    if wide == "float64" or rng.random() < 0.6:
        if rng.random() < 0.6:
            return grid.compute(rng.choice([half, "float32"]), f'T.Cast("{half}", {x})')
        return grid.reduce(half, f"T.{half}(0)", f'@ = T.Cast("{half}", T.max(T.float64(@), T.float64({x})))')
    narrow, op = rng.choice(["int8", "uint8", "int16"]), rng.choice(["{} + {}", "{} ^ {}", "T.max({}, {})"])
    widened = op.format(f'T.Cast("{wide}", @)', x)
    update = rng.choice([f'T.Cast("{narrow}", {widened})', op.format("@", f'T.Cast("{narrow}", {x})')])
    return grid.reduce(narrow, f"T.{narrow}(1)", f"@ = {update}")


PROGRAMS: dict[Callable[[Draft], Tensor], float] = {
    nan_tests: 6,
    exact_quotients: 2,
    subnormals: 3,
    rounded_terms: 2,
    casts: 2,
}
