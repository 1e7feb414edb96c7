"""Matching a call's arguments to a function's parameters. The evaluator and built kernels share it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from looprules.errors import ArgumentError
from looprules.tir.build import conjuncts, const
from looprules.tir.dtypes import DType
from looprules.tir.host import Values, host_int, host_value, listing, shape_of
from looprules.tir.literals import Number
from looprules.tir.nodes import (
    TRUE,
    Binary,
    Block,
    Body,
    Buffer,
    Cast,
    Const,
    Expr,
    Load,
    Loop,
    PrimFunc,
    Store,
    Var,
)
from looprules.tir.signature import buffer_params, outputs, sizes, stride_symbols
from looprules.tir.visit import always_computed, bodies, operands, own_exprs, variables


@dataclass(frozen=True, slots=True)
class ArrayType:
    """What matching needs to know of an array. `dtype` is a name such as "float32", supported or not."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None  # in elements; None if it is dense


@dataclass(frozen=True, slots=True)
class Match:
    """The value of every size and scalar parameter, and the trailing outputs that the call left out."""

    values: dict[Var, Number]
    missing: tuple[Buffer, ...]


class Parameters:
    """A function's parameters, ready to be matched against many calls."""

    def __init__(self, func: PrimFunc) -> None:
        self.func = func
        self._strides = stride_symbols(func)
        self._sizes = [size for size in sizes(func) if size not in self._strides]

    @cached_property
    def written(self) -> frozenset[int]:
        """The positions of the parameters that the function stores to."""
        stored = outputs(self.func)
        return frozenset(i for i, param in enumerate(self.func.params) if param in stored)

    @cached_property
    def required(self) -> int:
        """How many arguments a call must give. The rest are outputs whose old contents do not matter."""
        first_is_read: dict[Buffer, bool] = {}
        for buffer, is_read in _accesses(self.func.body, certain=True, inner=frozenset()):
            first_is_read.setdefault(buffer, is_read)
        updated = {buffer for buffer, is_read in first_is_read.items() if is_read}
        needed = (i for i, p in enumerate(self.func.params) if i not in self.written or p in updated)
        return max(needed, default=-1) + 1

    def match(self, given: Sequence[object]) -> Match:
        """Checks a call. `given` has an `ArrayType` in place of each array, and anything else as it came."""
        self.check_count(len(given))
        values: dict[Var, Number] = {}
        arrays: dict[Buffer, ArrayType] = {}
        for param, argument in zip(self.func.params, given, strict=False):
            if isinstance(param, Buffer):
                arrays[param] = self.check_array(param, argument)
            else:
                values[param] = self._scalar(param, argument)
        origins = self.solve_sizes(arrays, values)
        for var, origin in origins.items():
            if not 0 <= values[var] <= var.dtype.highest:
                raise ArgumentError(
                    f"{self.func.name}: the shape of `{origin}` makes {var.name} = {values[var]}, but an "
                    f"{var.dtype} size must be from 0 to {var.dtype.highest}"
                )
        for buffer, array in arrays.items():
            if (shape := shape_of(buffer, values)) != array.shape:
                used = [var for extent in buffer.shape for var in variables(extent)]
                expected = f"{_spell(buffer.shape)} = {shape}" if used else f"{shape}"
                why = f" ({listing(used, values, origins)})" if used else ""
                raise self.error(buffer, f"must have shape {expected}, got {array.shape}{why}")
        missing = tuple(p for p in self.func.params[len(given) :] if isinstance(p, Buffer))
        for buffer in missing:
            if min(shape := shape_of(buffer, values), default=0) < 0:
                raise self.error(buffer, f"would have the negative shape {_spell(buffer.shape)} = {shape}")
        if self._strides:
            self._solve_strides(arrays, values)
        check_assumptions(self.func, values)
        return Match(values, missing)

    def check_count(self, count: int) -> None:
        params = self.func.params
        if count == len(params) or self.required <= count < len(params):
            return
        expected = f"{len(params)}" if self.required == len(params) else f"{self.required} to {len(params)}"
        names = ", ".join(param.name for param in params)
        absent = ", ".join(f"`{param.name}`" for param in params[count : self.required])
        hint = f": {absent} must be given" if absent else ""
        if absent and self.required - 1 in self.written:
            hint += f", since the function reads `{params[self.required - 1].name}` before it writes it"
        raise ArgumentError(f"{self.func.name}({names}) takes {expected} arguments, got {count}{hint}")

    def error(self, param: Buffer | Var, problem: str) -> ArgumentError:
        position = self.func.params.index(param)
        return ArgumentError(f"{self.func.name}: `{param.name}` (argument {position + 1}) {problem}")

    def check_array(self, param: Buffer, argument: object) -> ArrayType:
        if not isinstance(argument, ArrayType):
            expected = f"a {param.dtype} array of shape {_spell(param.shape)}"
            raise self.error(param, f"must be {expected}, got {type(argument).__name__}")
        if argument.dtype != param.dtype:
            raise self.error(param, f"must have dtype {param.dtype}, got {argument.dtype}")
        if len(argument.shape) != len(param.shape):
            expected = f"rank {len(param.shape)}, shape {_spell(param.shape)}"
            raise self.error(param, f"must have {expected}, got rank {len(argument.shape)}, {argument.shape}")
        return argument

    def _scalar(self, param: Var, argument: Any) -> Number:
        dtype = param.dtype
        number = argument.item() if isinstance(argument, np.generic) else argument
        if not isinstance(number, numbers.Real if dtype.is_float else numbers.Integral):
            came = "an array" if isinstance(argument, ArrayType) else type(argument).__name__
            kind = "a number" if dtype.is_float else "an integer"
            raise self.error(param, f"must be {kind} ({dtype}), got {came}")
        value: Any = number
        if dtype.is_float:
            too_large = isinstance(value, int) and abs(value) > DType.FLOAT64.highest
            return const((math.inf if value > 0 else -math.inf) if too_large else float(value), dtype).value
        lowest = 0 if param in self._sizes else dtype.lowest
        if not lowest <= value <= dtype.highest:
            raise self.error(param, f"must be from {lowest} to {dtype.highest} ({dtype}), got {value}")
        return int(value)

    def solve_sizes(self, arrays: Mapping[Buffer, ArrayType], values: dict[Var, Number]) -> dict[Var, str]:
        """Gives each size the value of a dimension that is that size, or failing that is linear in it.

        Returns the buffer that each came from. Nothing is checked, so a tracer's symbolic integers will do.
        """
        dimensions: list[tuple[Buffer, Expr, int]] = [
            (buffer, extent, length)
            for buffer, array in arrays.items()
            for extent, length in zip(buffer.shape, array.shape, strict=True)
            if not isinstance(extent, Const)
        ]
        return self._solve(self._sizes, dimensions, values)

    def _solve_strides(self, arrays: Mapping[Buffer, ArrayType], values: dict[Var, Number]) -> None:
        """An output that the call leaves out is made dense."""
        dimensions: list[tuple[Buffer, Expr, int]] = []
        for buffer in buffer_params(self.func):
            shape, given = shape_of(buffer, values), arrays[buffer].strides if buffer in arrays else None
            for axis, stride in enumerate(buffer.strides):
                dimensions.append(
                    (buffer, stride, abs(given[axis]) if given else math.prod(shape[axis + 1 :]))
                )
        self._solve(self._strides, dimensions, values)

    def _solve(
        self, wanted: list[Var], dimensions: list[tuple[Buffer, Expr, int]], values: dict[Var, Number]
    ) -> dict[Var, str]:
        origins: dict[Var, str] = {}
        dimensions.sort(key=lambda dimension: not isinstance(dimension[1], Var))
        while unsolved := [var for var in wanted if var not in values]:
            for buffer, extent, length in dimensions:
                unknown = [var for var in variables(extent) if var not in values]
                if len(unknown) == 1 and _degree(extent, var := unknown[0]) == 1:
                    start = host_int(extent, {**values, var: 0})
                    if (slope := host_int(extent, {**values, var: 1}) - start) != 0:
                        values[var], origins[var] = (length - start) // slope, buffer.name
            if not any(var in values for var in unsolved):
                name = unsolved[0].name
                raise ArgumentError(
                    f"{self.func.name}: the arguments do not determine the size `{name}`: pass every "
                    f"output, or make `{name}` a dimension of an array or a scalar parameter"
                )
        return origins


def check_assumptions(func: PrimFunc, values: Values) -> None:
    for condition in (part for assumption in func.assumptions for part in conjuncts(assumption)):
        if not host_value(condition, values):
            found = listing(variables(condition), values, {})
            way_out = ": build the unscheduled function to take any size" if func.is_scheduled else ""
            raise ArgumentError(f"{func.name} assumes {condition}, but this call has {found}{way_out}")


def _degree(expr: Expr, var: Var) -> float:
    """The degree of `expr` as a polynomial in `var`; infinite if it is none."""
    degrees = [_degree(operand, var) for operand in operands(expr)]
    if isinstance(expr, Binary) and expr.op in ("+", "-", "*"):
        return sum(degrees) if expr.op == "*" else max(degrees)
    if isinstance(expr, Cast) and expr.dtype.is_index:
        return degrees[0]
    return math.inf if any(degrees) else int(expr is var)


def _accesses(body: Body, certain: bool, inner: frozenset[Var]) -> Iterator[tuple[Buffer, bool]]:
    """In order, each store (False), and each load (True) that no condition or `inner` loop may skip."""
    for stmt in body:
        if certain:
            parts = (part for expr in own_exprs(stmt) for part in always_computed(expr))
            yield from ((part.buffer, True) for part in parts if isinstance(part, Load))
        if isinstance(stmt, Store):
            yield stmt.buffer, False
        elif isinstance(stmt, Loop):
            runs = inner.isdisjoint(variables(stmt.extent))
            yield from _accesses(stmt.body, certain and runs, inner | {stmt.var})
        elif isinstance(stmt, Block):
            iterators = {iterator.var for iterator in stmt.iters}
            yield from _accesses(stmt.init + stmt.body, certain and stmt.predicate == TRUE, inner | iterators)
        else:
            for branch in bodies(stmt):
                yield from _accesses(branch, False, inner)


def _spell(shape: Sequence[Expr]) -> str:
    extents = [str(extent.value if isinstance(extent, Const) else extent) for extent in shape]
    return f"({', '.join(extents)}{',' if len(extents) == 1 else ''})"
