"""The names that a script can use without defining them: `T`, `math` and a few of Python's built-ins."""

from __future__ import annotations

import builtins
import difflib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from looprules.tir.dtypes import DType
from looprules.tir.limits import MAX_ITEMS
from looprules.tir.parser.expressions.builder import BUILDER
from looprules.tir.parser.expressions.constructs import AXES, CONSTRUCTS, Range, serial
from looprules.tir.parser.expressions.intrinsics import INTRINSICS, symbol
from looprules.tir.parser.expressions.values import Value, as_text, describe, static_int
from looprules.tir.parser.source import Refusal

# What TVM has and looprules leaves out, by prefix, with the way out.
# fmt: off
UNSUPPORTED = {
    ("call_", "tvm_stack", "tvm_call", "tvm_struct", "ret"): "a prim func cannot call other code",
    ("tvm_thread", "tvm_warp", "comm_reducer"):
        "write a block with a reduce iterator; barriers and shuffles are made when it is lowered",
    ("tvm_", "ptx", "mma_", "metal", "cuda", "simdgroup", "type_annotation", "address_of", "Ptr"):
        "pointers and hardware intrinsics have no portable meaning; write the loops, and let a rule map them",
    ("allocate", "realize"): "use T.alloc_buffer",
    ("BufferStore", "While", "LetStmt", "Assert"): "write the Python statement instead",
    ("Ramp", "Broadcast", "Shuffle", "ramp", "broadcast", *(f"{dtype}x" for dtype in DType)):
        "there are no vector types; use a T.vectorized loop",
}
# fmt: on


class NoSuchName(Refusal, AttributeError):
    """Also an AttributeError, because Python probes the real module `T` for attributes."""


@dataclass(frozen=True, eq=False)
class Namespace:
    description = "a module"
    name: str
    members: Mapping[str, object]

    def member(self, name: str) -> object:
        if name in self.members:
            return self.members[name]
        reasons = (why for prefixes, why in UNSUPPORTED.items() if name.startswith(prefixes))
        hint = next(reasons, None) if self.name == "T" else None
        if hint is None and (close := difflib.get_close_matches(name[:50], list(self.members), n=1)):
            hint = f"did you mean `{self.name}.{close[0]}`?"
        raise NoSuchName(f"`{self.name}.{name}` is not supported" + (f": {hint}" if hint else ""))


TIR = Namespace("T", INTRINSICS | CONSTRUCTS | BUILDER | {"axis": Namespace("T.axis", AXES)})
# The one name whose meaning changed in 2026: T.round now takes a tie to the even number.
TIRX = Namespace("T", {**TIR.members, "round": INTRINSICS["nearbyint"]})


def items(thing: Any) -> list[Any]:
    """What iterating over `thing` gives, while parsing."""
    if isinstance(thing, Range):
        bounds = (thing.start, thing.stop, thing.step)
        thing = range(*(static_int(bound, "the bound of a loop that runs while parsing") for bound in bounds))
    if not isinstance(thing, tuple | list | range | str | dict):
        raise Refusal(f"cannot iterate over {describe(thing)}")
    if (len(thing[: MAX_ITEMS + 1]) if isinstance(thing, range) else len(thing)) > MAX_ITEMS:
        raise Refusal(f"this sequence is longer than the limit of {MAX_ITEMS:,} items")
    return list(thing)


def _on_constants(name: str, function: Callable[..., object]) -> Callable[..., object]:
    """`function`, wrapped so that the script reaches nothing but the call."""

    def call(*args: Any) -> object:
        try:
            return function(*args)
        except (Refusal, TypeError):
            if not any(isinstance(arg, Value) for arg in args):
                raise
            instead = f"T.{name}" if name in TIR.members else "the `T.` functions"
            raise Refusal(f"Python's `{name}` is for constants: use {instead}") from None

    return call


def _extremum(choose: Callable[..., object]) -> Callable[..., object]:
    return lambda *args: choose(items(args[0]) if len(args) == 1 else args)


# fmt: off
MATH = Namespace("math", {
    "pi": math.pi, "e": math.e, "tau": math.tau, "inf": math.inf, "nan": math.nan,
    **{name: _on_constants(name, getattr(math, name)) for name in (
        "sqrt", "exp", "log", "log2", "log10", "pow", "sin", "cos", "tan", "tanh", "erf",
        "ceil", "floor", "fabs", "gcd", "isqrt",
    )},
})
# fmt: on
NUMPY = Namespace("numpy", {**MATH.members, **{dtype.value: INTRINSICS[dtype] for dtype in DType}})

BUILTINS: dict[str, object] = {
    **{
        name: _on_constants(name, getattr(builtins, name))
        for name in ("abs", "bool", "float", "int", "divmod")
    },
    "min": _on_constants("min", _extremum(min)),
    "max": _on_constants("max", _extremum(max)),
    "round": _on_constants(
        "round", lambda x, digits=None: round(x) if digits is None else round(1.0 * x, digits)
    ),
    "str": as_text,
    "range": serial,
    "len": lambda things: len(items(things)),
    "list": lambda things=(): items(things),
    "tuple": lambda things=(): tuple(items(things)),
    "reversed": lambda things: items(things)[::-1],
    "enumerate": lambda things, start=0: list(enumerate(items(things), start)),
    "zip": lambda *lists, strict=False: list(zip(*map(items, lists), strict=strict)),
    "sum": lambda things, start=0: sum(items(things), start),
    "all": lambda things: all(items(things)),
    "any": lambda things: any(items(things)),
    "TypeVar": lambda name, **options: symbol("int64", name),
    # Printed scripts have their imports commented out.
    "T": TIR,
    "tir": TIR,
    "tirx": TIRX,
    "math": MATH,
}

SCRIPT = Namespace("script", {"tir": TIR, "tirx": TIRX})

# What an import gives, by dotted name. Nothing is really imported.
MODULES: dict[str, Namespace] = {
    "tvm": Namespace("tvm", {"script": SCRIPT, **SCRIPT.members}),
    "looprules": Namespace("looprules", {"script": SCRIPT}),
    **{f"{package}.script": SCRIPT for package in ("tvm", "looprules")},
    **{f"{package}.tir": TIR for package in ("tvm", "tvm.script", "looprules.script")},
    **{f"{package}.tirx": TIRX for package in ("tvm", "tvm.script", "looprules.script")},
    "math": MATH,
    "numpy": NUMPY,
    "typing": Namespace("typing", {"TypeVar": BUILTINS["TypeVar"]}),
}
