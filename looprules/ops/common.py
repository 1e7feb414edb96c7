"""What the operators share: symbolic sizes, activations, and checks of their options."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from looprules.errors import ArgumentError
from looprules.script import tir as T
from looprules.tir.dtypes import DType
from looprules.tir.nodes import PrimFunc, Var
from looprules.tir.visit import buffers_read, buffers_written

FLOATS = ("float16", "bfloat16", "float32")

ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": lambda x: T.max(x, 0.0),
    "sigmoid": lambda x: T.sigmoid(x),
    "silu": lambda x: x * T.sigmoid(x),
    "hardswish": lambda x: x * T.min(T.max(x + 3.0, 0.0), 6.0) * (1 / 6),
    "gelu": lambda x: 0.5 * x * (1.0 + T.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: 0.5 * x * (1.0 + T.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
}


def f32(value: Any) -> Any:
    return T.Cast("float32", value)


def sizes(**given: int | None) -> list[Any]:
    """Each size as it was given, or a symbol with its name in place of None."""
    check_at_least(0, **{name: size for name, size in given.items() if size is not None})
    return [Var(name, DType.INT64) if size is None else int(size) for name, size in given.items()]


def check_at_least(lowest: int, **given: int) -> None:
    for name, value in given.items():
        if not isinstance(value, Integral) or isinstance(value, bool) or value < lowest:
            raise ArgumentError(f"`{name}` must be an integer of at least {lowest}, got {value!r}")


def check_multiple(factor: int, **given: int) -> None:
    check_at_least(1, **given)
    for name, value in given.items():
        if value % factor:
            raise ArgumentError(f"`{name}` must be a multiple of {factor}, got {value}")


def check_numbers(**given: float) -> None:
    for name, value in given.items():
        if not isinstance(value, Real):
            raise ArgumentError(f"`{name}` must be a number, got {value!r}")


def check_flags(**given: bool) -> None:
    for name, value in given.items():
        if not isinstance(value, bool):
            raise ArgumentError(f"`{name}` must be True or False, got {value!r}")


def check_choice(what: str, value: object, choices: Iterable[str | None]) -> None:
    if value not in (choices := tuple(choices)):
        raise ArgumentError(f"{what} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_float(*dtypes: str) -> None:
    for dtype in dtypes:
        check_choice("the dtype", dtype, FLOATS)


def activation_named(name: str | None) -> Callable[[Any], Any]:
    check_choice("`activation`", name, ACTIVATIONS)
    return ACTIVATIONS[name]


def without_unused(func: PrimFunc) -> PrimFunc:
    """Drops the buffers that an option left unused. TVMScript has no optional parameters."""
    used = {*buffers_read(func.body), *buffers_written(func.body)}
    return replace(func, params=tuple(param for param in func.params if param in used))
