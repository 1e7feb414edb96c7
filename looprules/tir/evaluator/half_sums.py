"""Writes out the rule that a 16-bit sum accumulates in float32 and rounds once."""

from __future__ import annotations

from dataclasses import replace

from looprules.tir.build import cast
from looprules.tir.dtypes import DType
from looprules.tir.evaluator.reductions import Reduction, find_reductions
from looprules.tir.nodes import (
    Alloc,
    Binary,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Expr,
    Let,
    Load,
    Select,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    loads,
    map_bodies,
    map_operands,
    map_own_exprs,
    statements,
    stores,
    subexprs,
    variables,
)


def with_float32_sums(body: Body) -> tuple[Body, dict[Buffer, Buffer]]:
    """The new body, and the float32 buffers that stand in it for 16-bit accumulators."""
    sums = _HalfSums(find_reductions(body))
    return (sums.body(body) if sums.storage else body), sums.storage


class _HalfSums:
    """Keeps each buffer that holds a 16-bit sum in float32. Only the sum itself reads it without rounding."""

    def __init__(self, reductions: list[Reduction]) -> None:
        self.storage: dict[Buffer, Buffer] = {}
        self._targets: dict[int, Load] = {}  # By the identity of the store or local that holds a sum.
        self._locals: dict[Var, Var] = {}
        for reduction in reductions:
            for store in stores(reduction.block.body):
                if store.buffer.dtype.is_half:
                    self._recognise(store, reduction)

    def _recognise(self, store: Store, reduction: Reduction) -> None:
        block, target = reduction.block, store.target
        lets = [s for s in statements(block.body) if isinstance(s, Let) and s.var is store.value]
        if lets and sum(expr is store.value for expr in subexprs(block.body)) > 1:
            return
        reads = _sum_reads(lets[0].value if lets else store.value, target)
        others = _touches(reduction.path[:1], store.buffer) - _touches(block.init, store.buffer)
        if reads and others == reads + 1:
            self.storage.setdefault(store.buffer, replace(store.buffer, dtype=DType.FLOAT32))
            self._targets |= {id(stmt): target for stmt in (store, *lets)}
            self._locals |= {let.var: Var(let.var.name, DType.FLOAT32) for let in lets}

    def body(self, body: Body) -> Body:
        return tuple(map(self._stmt, body))

    def _stmt(self, stmt: Stmt) -> Stmt:
        target = self._targets.get(id(stmt))
        match stmt:
            case Let() if target is not None:
                return Let(self._locals[stmt.var], self._sum(stmt.value, target))
            case Store() if stmt.buffer in self.storage:
                value = self._expr(stmt.value) if target is None else self._sum(stmt.value, target)
                indices = tuple(map(self._expr, stmt.indices))
                return Store(self.storage[stmt.buffer], indices, cast(DType.FLOAT32, value))
            case Alloc():
                return Alloc(self.storage.get(stmt.buffer, stmt.buffer))
            case Block() if not stmt.init:
                stmt = replace(stmt, init=self._round_earlier_sums(stmt.body))
        return map_bodies(map_own_exprs(stmt, self._expr), self.body)

    def _round_earlier_sums(self, body: Body) -> Body:
        """A sum without an init may start from another's total, which was rounded when that sum ended."""
        local = {stmt.var for stmt in body if isinstance(stmt, Let)}
        targets = [self._targets[id(s)] for s in body if isinstance(s, Store) and id(s) in self._targets]
        return tuple(Store(t.buffer, t.indices, t) for t in targets if local.isdisjoint(variables(t)))

    def _expr(self, expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer in self.storage:
            return cast(expr.dtype, self._sum(expr, expr))
        return map_operands(expr, self._expr)

    def _sum(self, expr: Expr, target: Load) -> Expr:
        match expr:
            case Var():
                return self._locals[expr]
            case Select():
                arms = (self._sum(arm, target) for arm in (expr.then, expr.otherwise))
                return Select(self._expr(expr.condition), *arms)
            case Cast():
                return self._sum(expr.value, target)
            case Call(args=(a, b, rest)):
                factors = (cast(DType.FLOAT32, self._expr(factor)) for factor in (a, b))
                return Call("fma", (*factors, self._sum(rest, target)), DType.FLOAT32)
            case Binary():
                rest, term = (expr.a, expr.b) if _sum_reads(expr.a, target) else (expr.b, expr.a)
                return Binary(expr.op, self._sum(rest, target), cast(DType.FLOAT32, self._expr(term)))
        return Load(self.storage[target.buffer], tuple(map(self._expr, target.indices)))


def _sum_reads(expr: Expr, target: Load) -> int:
    """How often `expr` names `target` as the running total, if it adds to `target` or leaves it; else 0."""
    match expr:
        case Select():
            arms = (_sum_reads(expr.then, target), _sum_reads(expr.otherwise, target))
            return sum(arms) if all(arms) else 0
        case Binary("+"):
            return _sum_reads(expr.a, target) or _sum_reads(expr.b, target)
        case Binary("-", rest) | Call("fma", (_, _, rest)):
            return _sum_reads(rest, target)
        case Cast() if {expr.dtype, expr.value.dtype} == {target.dtype, DType.FLOAT32}:
            # A float32 term, such as one with a bare literal, makes the addition float32 too.
            return _sum_reads(expr.value, target)
    return int(expr == target)


def _touches(body: Body, buffer: Buffer) -> int:
    accesses: list[Load | Store] = [*loads(body), *stores(body)]
    return sum(access.buffer is buffer for access in accesses)
