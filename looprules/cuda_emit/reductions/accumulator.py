"""A thread's private accumulator for a reduction, and the statements that update it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from looprules.analysis.patterns.reducer import Reducer
from looprules.tir.build import binary, cast, const
from looprules.tir.dtypes import DType
from looprules.tir.nests import wrap
from looprules.tir.nodes import (
    Alloc,
    Binary,
    Body,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Let,
    Load,
    Loop,
    Store,
    Var,
)
from looprules.tir.visit import rewrite


@dataclass(frozen=True)
class Registers:
    """Local buffers that are indexed by `lanes`: the loops that a thread runs with a value for each iteration.

    `loops` are the lanes that `for_each` repeats; it is all of them unless the code is inside some.
    """

    buffers: tuple[Buffer, ...]
    lanes: tuple[Loop, ...]
    loops: tuple[Loop, ...] | None = field(default=None, kw_only=True)

    @staticmethod
    def of(names: Sequence[str], role: str, dtypes: Sequence[DType], lanes: Sequence[Loop]) -> Registers:
        shape = tuple(lane.extent for lane in lanes)
        pairs = zip(names, dtypes, strict=True)
        buffers = (Buffer(f"{name.removesuffix('_local')}_{role}", shape, t, "local") for name, t in pairs)
        return Registers(tuple(buffers), tuple(lanes))

    @property
    def elements(self) -> tuple[Load, ...]:
        return tuple(Load(buffer, tuple(lane.var for lane in self.lanes)) for buffer in self.buffers)

    def for_each(self, body: Body) -> Body:
        return wrap(self.lanes if self.loops is None else self.loops, body)

    def assign(self, values: tuple[Expr, ...]) -> Body:
        """Sets all outputs at once: each new value sees the old ones."""
        lets: Body = ()
        if len(values) > 1 and not all(isinstance(value, Const) for value in values):
            lets, values = self.named("next", values)
        return (*lets, *(store(element, value) for element, value in zip(self.elements, values, strict=True)))

    def named(self, prefix: str, values: tuple[Expr, ...]) -> tuple[Body, tuple[Expr, ...]]:
        """`values` as variables, and the statements that define those."""
        names = (f"{prefix}_{buffer.name.removesuffix('_part')}" for buffer in self.buffers)
        lets = tuple(Let(Var(name, value.dtype), value) for name, value in zip(names, values, strict=True))
        return lets, tuple(let.var for let in lets)


@dataclass(frozen=True)
class Partial(Registers):
    """One local buffer for each output of `reducer`."""

    reducer: Reducer
    init: tuple[Expr, ...] | None

    @property
    def identity(self) -> tuple[Expr, ...]:
        return self.widen(self.reducer.neutral(self.init))

    @property
    def is_exp_pair(self) -> bool:
        """Whether this is a maximum with its sum of exponentials, in that order."""
        return tuple(self.reducer.kinds) == ("exp_max", "exp_sum")

    def widen(self, values: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(cast(buffer.dtype, value) for buffer, value in zip(self.buffers, values, strict=True))

    def include(self, values: tuple[Expr, ...]) -> Body:
        merged = self.reducer.combine(self.elements, values)
        return self.assign(tuple(map(with_plain_shares, merged)) if "mean" in self.reducer.kinds else merged)

    def raising_maximum(self, raise_maximum: Body) -> Body:
        """For an exponential pair: runs `raise_maximum`, then rescales the sum to the new maximum."""
        top, total = self.elements
        before = Load(replace(top.buffer, name=f"{top.buffer.name}_before"), top.indices)
        rescale = store(total, total * self.exp_below_maximum(before))
        return (Alloc(before.buffer), *self.for_each((store(before, top),)), *raise_maximum,
                *self.for_each((rescale,)))  # fmt: skip

    def exp_below_maximum(self, value: Expr) -> Expr:
        # A maximum of -inf would make this exp(NaN); the lowest finite number makes it 0.
        top = binary("max", self.elements[0], const(value.dtype.lowest, value.dtype))
        return Call(self.reducer.exp, (value - top,), value.dtype)

    def in_two_passes(self, values: tuple[Expr, ...], over_chunk: Callable[[Body], Body]) -> Body:
        """For an exponential pair: takes a chunk's maximum first, so an element costs one exponential."""
        (top, total), (value, weight) = self.elements, values
        term = self.exp_below_maximum(value)
        term = term if weight == const(1, weight.dtype) else weight * term
        raise_maximum = over_chunk((store(top, binary("max", top, value)),))
        return (*self.raising_maximum(raise_maximum), *over_chunk((store(total, total + term),)))


def with_plain_shares(value: Expr) -> Expr:
    """`value` with no branch in its quotients of counts. Many merges follow one another, and would wait for each."""

    def plain(expr: Expr) -> Expr:
        match expr:
            case Binary(
                "/",
                (Const(1) | Cast()) as share,
                Cast(DType.FLOAT32, Binary("max", total, Const(1))) as whole,
            ):
                is_count = total.dtype.is_integer and (
                    isinstance(share, Const) or share.value.dtype.is_integer
                )
                return Call("lr_quotient", (share, whole), expr.dtype) if is_count else expr
        return expr

    return rewrite(value, plain)


def store(element: Load, value: Expr) -> Store:
    return Store(element.buffer, element.indices, value)
