"""Index narrowing: 32-bit arithmetic where it provably fits, and C's division where it agrees with ours."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.cuda_emit.kernel_ir import Axis, KernelIR, map_bodies_with_facts
from looprules.target import MAX_GRID
from looprules.tir.build import all_of, as_int, binary, cast, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    COMPARISONS,
    Binary,
    Body,
    Cast,
    Const,
    Effect,
    Expr,
    Load,
    Loop,
    Select,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import map_operands, map_own_exprs


def choose_widths(kernel: KernelIR) -> KernelIR:
    """Gives the sizes, the thread axes and the loops new variables, each of the narrowest type that holds it."""
    facts = kernel.facts.assuming(all_of(axis.var < MAX_GRID[0] for axis in kernel.axes.values()))
    widths = _Widths()
    scalars = {var: widths.declare(var, var, facts) for var in kernel.scalars}
    axes = {name: Axis(widths.declare(a.var, a.var, facts), a.extent) for name, a in kernel.axes.items()}
    return replace(kernel, body=widths.body(kernel.body, facts), facts=facts, axes=axes, scalars=scalars)


def _may_wrap(expr: Binary, facts: Facts) -> bool:
    """Whether an operand may be too large for the result to be sure to fit."""
    bits = expr.dtype.bits // 2 if expr.op == "*" else expr.dtype.bits - 1
    ends = (end for operand in (expr.a, expr.b) for end in facts.bounds(operand))
    return expr.op == "<<" or any(end is None or abs(end) >= 1 << (bits - 1) for end in ends)


def _unsigned(value: Expr) -> Expr:
    dtype = DType.UINT32 if value.dtype is DType.INT32 else DType.UINT64
    if isinstance(value, Const):
        return Const(int(value.value) % (1 << dtype.bits), dtype)
    return value.value if isinstance(value, Cast) and value.value.dtype is dtype else Cast(dtype, value)


class _Widths:
    def __init__(self) -> None:
        self.vars: dict[Var, Var] = {}

    def declare(self, var: Var, reach: Expr, facts: Facts) -> Var:
        self.vars[var] = Var(var.name, facts.index_type(reach)) if var.dtype.is_index else var
        return self.vars[var]

    def body(self, body: Body, facts: Facts) -> Body:
        return tuple(self._stmt(stmt, facts) for stmt in body)

    def _stmt(self, stmt: Stmt, facts: Facts) -> Stmt:
        if isinstance(stmt, Store):
            return Store(stmt.buffer, (self._number(stmt.indices[0], facts),), self._value(stmt.value, facts))
        if isinstance(stmt, Loop):
            var, inside = self.declare(stmt.var, stmt.extent, facts), facts.with_loop(stmt.var, stmt.extent)
            return replace(
                stmt, var=var, extent=self._number(stmt.extent, facts), body=self.body(stmt.body, inside)
            )
        if isinstance(stmt, Effect):
            # A helper's integer arguments are positions too, which may pass their declared type.
            return map_own_exprs(stmt, lambda e: (self._number if is_index(e) else self._value)(e, facts))
        return map_own_exprs(map_bodies_with_facts(stmt, facts, self.body), lambda e: self._value(e, facts))

    def _value(self, expr: Expr, facts: Facts) -> Expr:
        """`expr`, of its own type still."""
        match expr:
            case _ if expr.dtype.is_index and facts.is_index(expr):
                return cast(expr.dtype, self._number(expr, facts))
            case Load(buffer, (position,)):
                return Load(buffer, (self._number(position, facts),))
            case Binary(op, a, b) if op in COMPARISONS and a.dtype.is_index:
                return binary(op, self._operand(a, facts), self._operand(b, facts))
            case Cast(dtype, value) if value.dtype is DType.INT64:
                return cast(dtype, self._operand(value, facts))
            case Binary("+" | "-" | "*" | "<<" as op, a, b) if expr.dtype.is_index and _may_wrap(expr, facts):
                # C++ takes a signed overflow never to happen, and would turn `x * 3 > 0` into `x > 0`.
                a, b = (_unsigned(self._value(operand, facts)) for operand in (a, b))
                return Cast(expr.dtype, Binary(op, a, b))
        return map_operands(expr, lambda operand: self._value(operand, facts))

    def _operand(self, expr: Expr, facts: Facts) -> Expr:
        """An integer whose type does not matter, unless it is data, which wraps in it."""
        return self._number(expr, facts) if facts.is_index(expr) else self._value(expr, facts)

    def _number(self, expr: Expr, facts: Facts) -> Expr:
        """`expr`, of whichever integer type holds it."""
        match expr:
            case Var():
                return self.vars.get(expr, expr)
            case Const() if expr.dtype.is_integer:
                return index(int(expr.value))
            case Cast(dtype, value) if dtype.is_index and (is_index(expr) or dtype.bits > value.dtype.bits):
                return (
                    self._number(value, facts)
                    if value.dtype.is_index
                    else cast(dtype, self._value(value, facts))
                )
            case Binary("//" | "%" | "min" | "max", a, b) if expr.dtype.is_index:
                return self._arithmetic(expr, self._operand(a, facts), self._operand(b, facts), facts)
            case Binary("+" | "-" | "*", a, b) if expr.dtype.is_index:
                # An address may pass 2**31 even if its parts, such as a loaded row number, are 32-bit.
                return self._arithmetic(expr, self._number(a, facts), self._number(b, facts), facts)
            case Select(condition, then, otherwise) if is_index(expr):
                both = binary("+", self._number(then, facts), self._number(otherwise, facts))
                return Select(self._value(condition, facts), both.a, both.b)
        return map_operands(expr, lambda operand: self._value(operand, facts))

    def _arithmetic(self, expr: Binary, a: Expr, b: Expr, facts: Facts) -> Expr:
        op, divisor = expr.op, as_int(b)
        if op in ("+", "-", "*"):
            return binary(op, a if DType.INT64 in (a.dtype, b.dtype) else cast(facts.index_type(expr), a), b)
        if op in ("min", "max"):
            return binary(op, a, b)
        if facts.prove(expr.a >= 0) and facts.prove(expr.b >= 0):
            a = cast(facts.index_type(expr.a), a) if a.dtype is DType.INT64 else a
            result = binary("truncdiv" if op == "//" else "truncmod", a, b)
        elif divisor is not None and divisor > 0 and divisor.bit_count() == 1:
            result = binary(">>", a, divisor.bit_length() - 1) if op == "//" else binary("&", a, divisor - 1)
        else:
            result = binary(op, a, b)
        return cast(facts.index_type(expr), result) if result.dtype is DType.INT64 else result
