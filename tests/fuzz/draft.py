"""A program while it is being written: its sizes, its tensors and its lines."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np

from .values import FLOATS, INTEGERS, Value

Fill = Callable[[np.random.Generator, tuple[int, ...]], Any]
_KINDS = {"S": "spatial", "R": "reduce"}


@dataclass(frozen=True)
class Size:
    text: str
    value: int

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: Size | int) -> Size:
        other = fixed(other) if isinstance(other, int) else other
        return self._with(other, "+", self.value + other.value) if other.text != "0" else self

    def __mul__(self, other: Size | int) -> Size:
        other = fixed(other) if isinstance(other, int) else other
        return self._with(other, "*", self.value * other.value) if other.text != "1" else self

    def _with(self, other: Size, op: str, value: int) -> Size:
        return fixed(value) if self.is_fixed and other.is_fixed else Size(f"({self} {op} {other})", value)

    @property
    def is_fixed(self) -> bool:
        return self.text.isdigit()


def fixed(value: int) -> Size:
    return Size(str(value), value)


def volume(shape: Sequence[Size]) -> int:
    return math.prod(size.value for size in shape)


@dataclass(eq=False)
class Tensor:
    """`element` says what is known of each element.

    `data` is how an input is filled: "small" numbers, "masked" with -inf, "wild" integers, positions
    below a size, or by a function. A tensor that `is_last` may hold what no arithmetic can follow, such as
    infinities. `within` is the relative error that it may have, where its step knows that.
    """

    name: str
    shape: tuple[Size, ...]
    element: Value
    data: str | Size | Fill | None = None
    is_output: bool = False
    is_last: bool = False
    within: float = 0

    def __getitem__(self, at: Sequence[str]) -> Value:
        return replace(self.element, text=f"{self.name}[{', '.join(at) or '()'}]")

    @property
    def dtype(self) -> str:
        return self.element.dtype


def indented(lines: Sequence[str], levels: int = 1) -> list[str]:
    return [textwrap.indent(line, "    " * levels) for line in lines]


class Draft:
    def __init__(self, rng: Random) -> None:
        self.rng = rng
        self.sizes: dict[str, int] = {}
        self.scalars: dict[str, tuple[str, float]] = {}
        self.tensors: list[Tensor] = []
        self.lines: list[str] = []
        self.symbolic = rng.choice([0, 0, 0.4, 1])
        self.index_type = rng.choice(["int32", "int64"])
        self.bare = rng.choice([0, 0, 0, 0, 0.5, 1])
        self.wraps = rng.random() < 0.25
        self.longest_sum = 1
        self.bears_nan = True
        self.edge: Callable[[Draft], Tensor] | None = None  # the program of `edges` that this is
        self._blocks = 0

    def size(self, value: int) -> Size:
        """A size for the shape of an input, from which a call can tell it."""
        if self.rng.random() >= self.symbolic or len(self.sizes) == 4:
            return fixed(value)
        name = "nmpq"[len(self.sizes)]
        factor = self.rng.choice([1, 1, 1, 2, 8])
        factor = 1 if value % factor else factor
        self.sizes[name] = value // factor
        return Size(name, value // factor) * factor

    def input(self, shape: Sequence[Size], dtype: str, data: str | Size | Fill = "small") -> Tensor:
        if data == "small" and dtype in INTEGERS and self.wraps:
            data = "wild"
        bound = (
            2**64 if data == "wild" else data.value if isinstance(data, Size) else 1 if dtype == "bool" else 4
        )
        tensor = self.temporary(shape, Value("", dtype, bound, int(dtype in FLOATS)))
        tensor.data = data
        return tensor

    def scalar(self, dtype: str) -> Value:
        name = f"s{len(self.scalars)}"
        self.scalars[name] = (dtype, self.rng.choice([-3, 0, 1, 2]))
        return Value(name, dtype, 3)

    def temporary(self, shape: Sequence[Size], element: Value) -> Tensor:
        count = len(self.tensors)
        self.tensors.append(
            Tensor("ABCDEFGHJKLMNPQRSUVWXYZ"[count % 23] * (1 + count // 23), tuple(shape), element)
        )
        return self.tensors[-1]

    def extent(self, size: Size) -> str:
        return f"T.int64({size})" if size.is_fixed and self.index_type == "int64" else size.text

    def loops(self, names: Sequence[str], extents: Sequence[Size], body: Sequence[str]) -> list[str]:
        if not names:
            return list(body)
        grid = ", ".join(map(self.extent, extents))
        return [f"for {', '.join(names)} in {'T.grid' if names[1:] else 'range'}({grid}):", *indented(body)]

    def block(self, header: Sequence[str], init: Sequence[str], body: Sequence[str]) -> list[str]:
        self._blocks += 1
        start = ["with T.init():", *indented(init)] if init else []
        return [f'with T.block("b{self._blocks}"):', *indented([*header, *start, *body])]

    def nest(
        self,
        extents: Sequence[Size],
        kinds: str,
        body: Sequence[str],
        init: Sequence[str] = (),
        where: str = "",
    ) -> None:
        """Adds a block whose iterators are `iterators(len(extents))`, under loops of one of the usual styles."""
        rng, names = self.rng, iterators(len(extents))
        axes = list(range(len(extents)))
        self.longest_sum = max(self.longest_sum, volume([extents[a] for a in axes if kinds[a] == "R"]))
        if rng.random() < 0.15:  # Reductions keep their order among themselves.
            reduced = iter([axis for axis in axes if kinds[axis] == "R"])
            axes = [next(reduced) if kinds[axis] == "R" else axis for axis in rng.sample(axes, len(axes))]
        is_bare = not init and "R" not in kinds and rng.random() < self.bare
        if where and (is_bare or rng.random() < 0.5):
            body, where = [f"if {where}:", *indented(body)], ""
        if is_bare:
            self.lines += self.loops([names[a] for a in axes], [extents[a] for a in axes], body)
            return
        loops = {f"i{axis}": extents[axis] for axis in axes}
        bindings = {axis: f"i{axis}" for axis in axes}
        guards = [where.replace("v", "i")] if where else []
        if axes and not where and rng.random() < 0.04 and (last := extents[axes[-1]]).is_fixed:
            loops |= {f"i{axes[-1]}": fixed(-(-last.value // 4)), "inner": fixed(4)}
            bindings[axes[-1]] = f"i{axes[-1]} * 4 + inner"
            guards += [f"{bindings[axes[-1]]} < {last}"] * (last.value % 4 > 0)
        header = [
            f"{names[a]} = T.axis.{_KINDS[kinds[a]]}({self.extent(extents[a])}, {bindings[a]})"
            for a in sorted(axes)
        ]
        header += [f"T.where({guard})" for guard in guards]
        self.lines += self.loops(list(loops), list(loops.values()), self.block(header, init, body))

    def compute(self, shape: Sequence[Size], element: Callable[[list[str]], Value]) -> Tensor:
        at = iterators(len(shape))
        value = element(at)
        result = self.temporary(shape, value)
        body = [f"{result[at]} = {value}"]
        if self.rng.random() < 0.1 and shape:
            body = [f"value = {value}", f"{result[at]} = value"]
        self.nest(shape, "S" * len(shape), body)
        return result

    def script(self, name: str) -> str:
        def shape(tensor: Tensor) -> str:
            return "(" + "".join(f"{self.extent(size)}, " for size in tensor.shape).rstrip() + ")"

        params = [f"{t.name.lower()}_: T.handle" for t in self.params]
        params += [f"{scalar}: T.{dtype}" for scalar, (dtype, _) in self.scalars.items()]
        lines = [f"{size} = T.{self.index_type}()" for size in self.sizes]
        lines += [
            f'{t.name} = T.match_buffer({t.name.lower()}_, {shape(t)}, "{t.dtype}")' for t in self.params
        ]
        lines += [
            f'{t.name} = T.alloc_buffer({shape(t)}, "{t.dtype}")'
            for t in self.tensors
            if t not in self.params
        ]
        return "\n".join(
            ["@T.prim_func", f"def {name}({', '.join(params)}):", *indented(lines + self.lines), ""]
        )

    @property
    def params(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.data is not None or tensor.is_output]


def iterators(count: int) -> list[str]:
    return [f"v{axis}" for axis in range(count)]
