"""Index arithmetic never overflows. This rewrites it in int64, so that the machine can go by types alone."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from looprules.tir.build import cast
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    Alloc,
    Binary,
    Block,
    BlockIter,
    Body,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Let,
    Load,
    Loop,
    Select,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import map_bodies, map_operands, map_own_exprs, operands


class Widener:
    """Gives index variables, subscripts and extents the type int64. Every other value keeps its type."""

    def __init__(self, parameters: Iterable[Var]) -> None:
        self._indices = {var: Var(var.name, DType.INT64) for var in parameters if var.dtype.is_index}
        self._allocated: dict[Buffer, Buffer] = {}

    def var(self, var: Var) -> Var:
        return self._indices.get(var, var)

    def body(self, body: Body) -> Body:
        return tuple(map(self._stmt, body))

    def _stmt(self, stmt: Stmt) -> Stmt:
        match stmt:
            case Store():
                target = self._load(stmt.target)
                return Store(target.buffer, target.indices, self._value(stmt.value))
            case Let() if stmt.var.dtype.is_index and self._is_index(stmt.value):
                return Let(self._declare(stmt.var), self._index(stmt.value))
            case Let():
                self._indices.pop(stmt.var, None)
            case Alloc():
                shape = tuple(map(self._index, stmt.buffer.shape))
                self._allocated[stmt.buffer] = replace(stmt.buffer, shape=shape)
                return Alloc(self._allocated[stmt.buffer])
            case Loop():
                return Loop(self._declare(stmt.var), self._index(stmt.extent), self.body(stmt.body))
            case Block():
                iters = tuple(
                    BlockIter(self._declare(it.var), it.kind, it.extent, self._index(it.value))
                    for it in stmt.iters
                )
                predicate = self._value(stmt.predicate)
                return Block(stmt.name, iters, self.body(stmt.body), self.body(stmt.init), predicate)
        return map_bodies(map_own_exprs(stmt, self._value), self.body)

    def _declare(self, var: Var) -> Var:
        return self._indices.setdefault(var, Var(var.name, DType.INT64))

    def _is_index(self, expr: Expr) -> bool:
        """Whether `expr` is index arithmetic, or a condition on it."""
        if isinstance(expr, Var):
            return expr in self._indices
        if isinstance(expr, Load | Call) and not (isinstance(expr, Call) and expr.op in ("not", "abs")):
            return False
        return (expr.dtype.is_index or expr.dtype is DType.BOOL) and all(map(self._is_index, operands(expr)))

    def _value(self, expr: Expr) -> Expr:
        if isinstance(expr, Const):
            return expr
        if self._is_index(expr):
            return cast(expr.dtype, self._wide(expr))
        return self._load(expr) if isinstance(expr, Load) else map_operands(expr, self._value)

    def _index(self, expr: Expr) -> Expr:
        return cast(DType.INT64, self._wide(expr) if self._is_index(expr) else self._value(expr))

    def _load(self, load: Load) -> Load:
        return Load(self._allocated.get(load.buffer, load.buffer), tuple(map(self._index, load.indices)))

    def _wide(self, expr: Expr) -> Expr:
        dtype = DType.INT64 if expr.dtype.is_index else expr.dtype
        match expr:
            case Var():
                return self._indices[expr]
            case Const():
                return Const(expr.value, dtype)
            case Cast():
                return cast(dtype, self._wide(expr.value))
            case Call():
                return Call(expr.op, tuple(map(self._wide, expr.args)), dtype)
            case Binary() | Select() | Load():
                return map_operands(expr, self._wide)
