"""How far a correct kernel may be from the evaluator, element by element.

The function is run again in float64, and beside each float it carries a bound on the rounding error that the
value would have in its own type: a running error analysis, to first order.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

import looprules as lr
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    Alloc,
    Binary,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    If,
    Let,
    Load,
    Loop,
    PrimFunc,
    Select,
    Stmt,
    Store,
    Var,
    While,
)
from looprules.tir.visit import rewrite

from .values import FLOATS

REAL = DType.FLOAT64
# A library function or one of the GPU's approximations is within this many roundings.
FUNCTION_ROUNDINGS = 8
# The error of the GPU's `tanh` instruction, which `fast_math=True` allows, also in a sigmoid.
FAST_TANH = 2.0**-10


def tolerances(func: PrimFunc, args: list[Any], terms: int, *, fast_math: bool | None) -> list[Any]:
    """An array for each float buffer in `args`, and None for the others. No sum has more than `terms` terms."""
    shadow = _Shadow(terms, fast_math)
    floats = [p for p in func.params if isinstance(p, Buffer) and p.dtype.is_float]
    params = [shadow.pair(p)[0] if p in floats else p for p in func.params]
    temps = [made for t in func.temps for made in (shadow.pair(t) if t.dtype.is_float else (t,))]
    twin = replace(
        func,
        params=(*params, *(shadow.pair(p)[1] for p in floats)),
        temps=tuple(temps),
        body=shadow.body(func.body),
    )
    given = dict(zip(func.params, args, strict=True))
    errors = {p: np.zeros(given[p].shape) for p in floats}
    values = {p: given[p].astype(np.float64) if p in floats else given[p] for p in func.params}
    lr.evaluate(twin, *values.values(), *errors.values())
    # Both sides err, and a 16-bit sum is rounded once more at its end.
    return [
        2 * (errors[p] + _rounding(p.dtype, abs(values[p]))) if p in floats else None for p in func.params
    ]


def _rounding(dtype: DType, magnitude: Any) -> Any:
    subnormal = 2.0**-24 if dtype is DType.FLOAT16 else 2.0**-125
    return magnitude * _real(2.0 ** -FLOATS[dtype.value], magnitude) + _real(subnormal, magnitude)


def _real(number: float, like: object = None) -> Any:
    return number if isinstance(like, np.ndarray | np.generic) else Const(number, REAL)


def _call(op: str, x: Expr) -> Expr:
    return Call(op, (x,), REAL)


def _over(a: Expr, b: Expr) -> Expr:
    return Binary("/", a, b)


def _size(x: Expr) -> Expr:
    """The magnitude of `x`. An infinity is a mask, which has no error."""
    return Select(_call("abs", x) < _real(1e30), _call("abs", x), _real(0))


class _Shadow:
    def __init__(self, terms: int, fast_math: bool | None) -> None:
        # Whatever its order, a sum's partial results are on average at most half of the total.
        self.sum_roundings, self.fast_math = 2 + terms / 2, fast_math
        self.pairs: dict[Any, tuple[Any, Any]] = {}
        self.lets: list[Stmt] = []

    def pair(self, holder: Any) -> tuple[Any, Any]:
        """The float64 buffers or variables for the value of `holder` and for its error."""
        if holder not in self.pairs:
            self.pairs[holder] = (replace(holder, dtype=REAL), replace(holder, dtype=REAL))
        return self.pairs[holder]

    def body(self, body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            outer, self.lets = self.lets, []
            made = self._stmt(stmt)
            result += [*self.lets, *made]
            self.lets = outer
        return tuple(result)

    def _stmt(self, stmt: Stmt) -> list[Stmt]:
        match stmt:
            case Store() if stmt.buffer.dtype.is_float:
                values, errors = self.pair(stmt.buffer)
                value, error = self._update(stmt) or self.float(stmt.value)
                return [Store(errors, stmt.indices, error), Store(values, stmt.indices, value)]
            case Let() if stmt.var.dtype.is_float:
                return [Let(*pair) for pair in zip(self.pair(stmt.var), self.float(stmt.value), strict=True)]
            case Alloc() if stmt.buffer.dtype.is_float:
                return list(map(Alloc, self.pair(stmt.buffer)))
            case Store() | Let():
                return [replace(stmt, value=self.exact(stmt.value))]
            case If():
                return [If(self.exact(stmt.condition), self.body(stmt.then), self.body(stmt.otherwise))]
            case Block():
                return [replace(stmt, init=self.body(stmt.init), body=self.body(stmt.body))]
            case Loop() | While():
                return [replace(stmt, body=self.body(stmt.body))]
        return [stmt]

    def _update(self, store: Store) -> tuple[Expr, Expr] | None:
        """A step of a sum or of a maximum, whose error must not depend on the order of the steps."""
        own, update = Load(store.buffer, store.indices), store.value
        if (
            not isinstance(update, Binary)
            or update.op not in ("+", "min", "max")
            or own not in (update.a, update.b)
        ):
            return None
        term, error = self.float(update.b if update.a == own else update.a)
        total, so_far = (Load(buffer, store.indices) for buffer in self.pair(store.buffer))
        if update.op != "+":
            return Binary(update.op, total, term), Binary("max", so_far, error)
        kept_in = DType.FLOAT32 if own.dtype.is_half else own.dtype
        return total + term, so_far + (error + _rounding(kept_in, _size(term) * _real(self.sum_roundings)))

    def exact(self, expr: Expr) -> Expr:
        """An integer or a condition. Any floats in it are exact, so they are taken back to their own types."""
        return rewrite(
            expr,
            lambda e: (
                Cast(e.dtype, Load(self.pair(e.buffer)[0], e.indices))
                if isinstance(e, Load) and e.dtype.is_float
                else Cast(e.dtype, self.pairs[e][0])
                if isinstance(e, Var) and e in self.pairs
                else e
            ),
        )

    def float(self, expr: Expr) -> tuple[Expr, Expr]:
        """The value of `expr` and its error. The value is rounded to its type, so that exact ones stay equal."""
        match expr:
            case Load():
                value, error = (Load(buffer, expr.indices) for buffer in self.pair(expr.buffer))
                if not expr.dtype.is_half:
                    return value, error
                return _rounded(expr.dtype, value), error + _rounding(expr.dtype, _size(value))
            case Var() if expr in self.pairs:
                return self.pairs[expr]
            case Select():
                (a, da), (b, db) = self.float(expr.then), self.float(expr.otherwise)
                return Select(condition := self.exact(expr.condition), a, b), Select(condition, da, db)
            case Cast() if expr.value.dtype.is_float:
                value, error = self.float(expr.value)
            case Binary():
                value, error = self._binary(expr)
            case Call():
                value, error = self._function(expr)
            case _:
                return Cast(REAL, self.exact(expr)), _real(0)
        return _rounded(expr.dtype, value), error + _rounding(expr.dtype, _size(value))

    def _binary(self, expr: Binary) -> tuple[Expr, Expr]:
        (a, da), (b, db) = self.float(expr.a), self.float(expr.b)
        value = Binary(expr.op, a, b)
        if expr.op == "*":
            return value, _size(a) * db + _size(b) * da + da * db
        if expr.op == "/":
            return value, _over(da + _size(value) * db, _call("abs", b)) + self._inexact(expr, _size(value))
        return value, da + db

    def _function(self, expr: Call) -> tuple[Expr, Expr]:
        x, dx = self.float(expr.args[0])
        value = _call(expr.op, x)
        if expr.op in ("exp", "exp2"):
            # The argument is scaled, and so rounded, before the power is taken.
            dx = Binary("min", dx + self._inexact(expr, _size(x)), _real(10))
            return value, _size(value) * (_call("exp", dx) - _real(1)) + self._inexact(expr, _size(value))
        slope = {
            "log": _over(_real(1), x),
            "sqrt": _over(_real(0.5), value),
            "rsqrt": _over(value, x),
            "erf": _real(1.2),
        }
        error = _size(slope.get(expr.op, _real(1))) * dx + self._inexact(expr, _size(value))
        if expr.op in ("tanh", "sigmoid", "erf", "log"):
            error += (
                _real(FAST_TANH)
                if self.fast_math and expr.op in ("tanh", "sigmoid")
                else self._inexact(expr, _real(1))
            )
        return value, error

    def _inexact(self, expr: Expr, magnitude: Expr) -> Expr:
        return _rounding(
            DType.FLOAT32 if expr.dtype.is_half else expr.dtype, magnitude * _real(FUNCTION_ROUNDINGS)
        )


def _rounded(dtype: DType, value: Expr) -> Expr:
    return value if dtype is REAL else Cast(REAL, Cast(dtype, value))
