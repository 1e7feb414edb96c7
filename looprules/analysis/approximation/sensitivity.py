"""Which errors each value can bear, traced backwards from the outputs; and so what each block may approximate.

An approximation errs in two ways. Its last bits differ, which rounding to 16 bits hides, unless a comparison or
another step comes first. And it flushes subnormals to zero, which shows once something magnifies them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TypeAlias

from looprules.analysis.approximation.definitions import Definitions
from looprules.analysis.approximation.lower_bounds import LowerBounds
from looprules.analysis.approximation.softmax_terms import is_weight
from looprules.analysis.numerics.float_terms import gate_of, uncast
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    COMPARISONS,
    Binary,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Let,
    Load,
    PrimFunc,
    Select,
    Store,
    Var,
)
from looprules.tir.signature import outputs
from looprules.tir.visit import bodies, operands, own_exprs

# fmt: off
# Continuous everywhere, with no edge to their domain. Not `sin` and `cos`: a large angle needs all its bits.
_CONTINUOUS = frozenset({
    "+", "-", "min", "max", "abs", "hypot", "exp", "exp2", "exp10", "erf", "tanh", "sigmoid", "atan",
    "sinh", "cosh", "asinh", "fast_exp", "fast_tanh", "fast_erfc",
})
# fmt: on
_CONTINUOUS_ABOVE_ZERO = frozenset(
    {"log", "log2", "log10", "sqrt", "rsqrt", "fast_reciprocal", "fast_reciprocal_ftz"}
)
# A constant factor up to this leaves a flushed subnormal far below any float16.
_MODEST = 2.0**16

Holder: TypeAlias = Buffer | Var


class _Need(IntEnum):
    ROUNDED = 0  # It ends in 16 bits.
    SCALED = 1  # It ends in 16 bits, after a multiplication by something that may be huge.
    EXACT = 2


@dataclass(frozen=True, slots=True)
class _Use:
    """A value goes `into` a holder, and needs at `least` this. If `absorbed`, it is added to far more."""

    into: Holder | None
    least: _Need = _Need.ROUNDED
    absorbed: bool = False


_EXACTLY = _Use(None, _Need.EXACT)


@dataclass(frozen=True, slots=True)
class Allowance:
    """The options with which `approximate` is harmless in a block."""

    exact_exp: bool = False
    rescale: bool = False
    gates: bool = False


def harmless_approximations(func: PrimFunc) -> dict[str, Allowance]:
    """The blocks whose exponentials, sigmoids and quotients can be approximated with no more than rounding."""
    if not any(buffer.dtype.is_half for buffer in outputs(func)):
        return {}
    flow = _Flow(func)
    allowed = {}
    for name, operations in flow.operations.items():
        needs = [(operation, flow.need(use)) for operation, use in operations if gate_of(operation) is None]
        gates = [
            flow.need(use) is not _Need.EXACT
            for operation, use in operations
            if gate_of(operation) is not None
        ]
        if all(need is not _Need.EXACT for _, need in needs):
            exact_exp = any(need is _Need.SCALED and flow.flush_shows(e) for e, need in needs)
            divisors = (e.b for e, _ in needs if isinstance(e, Binary) and not isinstance(e.b, Const))
            allowed[name] = Allowance(
                exact_exp, not all(map(flow.bounds.is_never_subnormal, divisors)), all(gates or [False])
            )
    return allowed


def is_rounded_away(func: PrimFunc, buffer: Buffer) -> bool:
    """Whether the elements of `buffer` reach only 16-bit outputs, and no comparison, pole or step on their way."""
    return _Flow(func).need(_Use(buffer)) is not _Need.EXACT


class _Flow:
    """`operations` are those that `approximate` rewrites, for each block that has any."""

    def __init__(self, func: PrimFunc) -> None:
        self._definitions = Definitions(func)
        self.bounds = LowerBounds(self._definitions)
        self.operations: dict[str, list[tuple[Expr, _Use]]] = defaultdict(list)
        self._sources: dict[Holder | None, list[tuple[Holder, _Use]]] = defaultdict(list)
        self._add_body(func.body, ())
        self._needs: dict[Holder | None, _Need] = {
            b: _Need.EXACT for b in outputs(func) if not b.dtype.is_half
        }
        pending = list(self._sources)
        while pending:
            for source, use in self._sources.get(pending.pop(), ()):
                if self.need(use) > self._needs.get(source, _Need.ROUNDED):
                    self._needs[source] = self.need(use)
                    pending.append(source)

    def need(self, use: _Use) -> _Need:
        later = self._needs.get(use.into, _Need.ROUNDED)
        return use.least if use.absorbed and later is _Need.SCALED else max(use.least, later)

    def flush_shows(self, expr: Expr) -> bool:
        """Whether `expr` is an exponential whose subnormal results count once they are scaled."""
        is_exp = isinstance(expr, Call) and expr.op == "exp" and expr.dtype is not DType.FLOAT16
        return is_exp and not is_weight(expr, self._definitions)

    def _add_body(self, body: Body, names: tuple[str, ...]) -> None:
        for stmt in body:
            for expr in own_exprs(stmt):
                is_kept = isinstance(stmt, Store | Let) and expr is stmt.value
                into = stmt.buffer if isinstance(stmt, Store) else stmt.var if isinstance(stmt, Let) else None
                self._add(expr, _Use(into) if is_kept else _EXACTLY, names)
            for inner in bodies(stmt):
                self._add_body(inner, (*names, stmt.name) if isinstance(stmt, Block) else names)

    def _add(self, expr: Expr, use: _Use, names: tuple[str, ...]) -> None:
        if isinstance(expr, Var | Load):
            self._sources[use.into].append((expr.buffer if isinstance(expr, Load) else expr, use))
        elif getattr(expr, "op", "") in ("/", "exp", "sigmoid") or gate_of(expr) is not None:
            for name in names:
                self.operations[name].append((expr, use))
        if isinstance(expr, Select) and _compares_only(
            expr.condition, {uncast(expr.then), uncast(expr.otherwise)}
        ):
            expr = Binary("max", expr.then, expr.otherwise)  # or a minimum: as continuous either way
        for operand, its_use in zip(operands(expr), self._uses(expr, use), strict=True):
            self._add(operand, its_use, names)

    def _uses(self, expr: Expr, use: _Use) -> list[_Use]:
        """The use that `expr` makes of each of its operands."""
        scaled, parts = replace(use, least=max(use.least, _Need.SCALED)), operands(expr)
        match expr:
            case Cast() if expr.dtype.is_float:
                return [use]
            case Select() if expr.dtype.is_float:
                return [_EXACTLY, use, use]
            case Binary(op, a, Const(value=0)) if op in COMPARISONS and self.bounds.is_positive(a):
                return [_Use(None), _EXACTLY]
            case Binary(op, _, Const(value=bound)) if op in COMPARISONS and bound == -math.inf:
                return [_Use(None), _EXACTLY]  # No approximation makes a number -inf.
            case Binary() | Call() if not expr.dtype.is_float:
                pass
            case Binary("+") if use.least is not _Need.EXACT and self.bounds.is_positive(expr):
                return [_Use(use.into, absorbed=True)] * 2
            case Binary(op) | Call(op) if op in _CONTINUOUS:
                return [use] * len(parts)
            case Binary("*", a, b):
                return [use if isinstance(x, Const) and abs(x.value) <= _MODEST else scaled for x in (b, a)]
            case Binary("/", _, b):
                is_safe = self.bounds.of(b) >= 1 / _MODEST
                return [use if is_safe else scaled, scaled if self.bounds.is_positive(b) else _EXACTLY]
            case Call("fma"):
                return [scaled, scaled, use]
            case Call("pow", (_, Const(value=power))) if power >= 1 and power % 1 == 0:
                return [use, use]
            case Call(op, (x,)) if op in _CONTINUOUS_ABOVE_ZERO and self.bounds.is_positive(x):
                return [scaled]
            case Call("log1p", (x,)) if self.bounds.of(x) >= 0:
                return [use]
        return [_EXACTLY] * len(parts)


def _compares_only(condition: Expr, arms: set[Expr]) -> bool:
    """Whether `condition` only compares the two `arms`, or tests them for NaN."""
    parts = operands(condition)
    if not isinstance(condition, Binary | Call) or condition.op in ("isinf", "isfinite"):
        return False
    if parts[0].dtype is DType.BOOL:
        return all(_compares_only(part, arms) for part in parts)
    return parts[0].dtype.is_float and arms.issuperset(map(uncast, parts))
