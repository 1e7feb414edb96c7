"""Writes two rules as plain statements: 16-bit sums round once, and an empty reduction stores its init."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from looprules.tir.build import all_of, as_int, cast, conjuncts, index, negate
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    Alloc,
    Binary,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Expr,
    If,
    Let,
    Load,
    Loop,
    Select,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    bodies,
    loads,
    map_bodies,
    map_operands,
    map_own_exprs,
    statements,
    stores,
    subexprs,
    variables,
)

Path = tuple[Stmt, ...]


def spell_out_reductions(body: Body) -> tuple[Body, dict[Buffer, Buffer]]:
    """The new body, and the float32 buffers that stand in it for 16-bit accumulators."""
    body = _with_empty_inits(body, list(_reductions(body, (), {})))
    sums = _HalfSums(list(_reductions(body, (), {})))
    return (sums.body(body) if sums.storage else body), sums.storage


@dataclass(frozen=True)
class _Reduction:
    """A block with a reduce iterator. `path` leads from its outermost reduce loop down to it."""

    block: Block
    path: Path
    reduce_loops: frozenset[Var]
    sources: dict[Var, frozenset[Var]]

    def follows_reduce_loop(self, expr: Expr) -> bool:
        return not self.reduce_loops.isdisjoint(_loops_behind(expr, self.sources))


def _loops_behind(expr: Expr, sources: dict[Var, frozenset[Var]]) -> frozenset[Var]:
    return frozenset(loop for var in variables(expr) for loop in sources.get(var, ()))


def _reductions(body: Body, path: Path, sources: dict[Var, frozenset[Var]]) -> Iterator[_Reduction]:
    """`sources` gives the loop variables that each variable in scope is computed from."""
    for stmt in body:
        here = (*path, stmt)
        if isinstance(stmt, Let):
            sources = sources | {stmt.var: _loops_behind(stmt.value, sources)}
        elif isinstance(stmt, Loop):
            sources = sources | {stmt.var: frozenset({stmt.var})}
        elif isinstance(stmt, Block):
            sources = sources | {it.var: _loops_behind(it.value, sources) for it in stmt.iters}
            if reduced := [it.var for it in stmt.iters if it.kind == "reduce"]:
                loops = frozenset(loop for var in reduced for loop in sources[var])
                starts = (i for i, outer in enumerate(path) if isinstance(outer, Loop) and outer.var in loops)
                yield _Reduction(stmt, here[next(starts, len(path)) :], loops, sources)
        for inner in bodies(stmt):
            yield from _reductions(inner, here, sources)


def _with_empty_inits(body: Body, reductions: list[_Reduction]) -> Body:
    """Puts the init of each reduction that may be empty in front of its outermost reduce loop."""
    result: list[Stmt] = []
    for stmt in body:
        for reduction in reductions:
            if reduction.path[0] is stmt and reduction.block.init:
                result += _empty_init(reduction)
        result.append(map_bodies(stmt, lambda inner: _with_empty_inits(inner, reductions)))
    return tuple(result)


def _empty_init(reduction: _Reduction) -> Body:
    block, follows = reduction.block, reduction.follows_reduce_loop
    extents = [it.extent for it in block.iters if it.kind == "reduce" and not follows(it.extent)]
    if all((as_int(extent) or 0) > 0 for extent in extents):
        return ()
    body: Body = (If(negate(all_of(extent > 0 for extent in extents)), block.init),)
    below: Stmt | None = None
    for stmt in reversed(reduction.path):
        for inner in bodies(stmt):
            for position in (i for i, other in enumerate(inner) if other is below):
                lets = [s for s in inner[:position] if isinstance(s, Let) and not follows(s.value)]
                body = (*lets, *(s for s in inner[:position] if isinstance(s, Alloc)), *body)
        body = _around(stmt, below, body, reduction)
        below = stmt
    return body


def _around(stmt: Stmt, below: Stmt | None, body: Body, reduction: _Reduction) -> Body:
    """`body` inside as much of `stmt` as has a meaning without the reduce loops."""
    follows = reduction.follows_reduce_loop
    match stmt:
        case Loop() if stmt.var not in reduction.reduce_loops:
            return (Loop(stmt.var, stmt.extent, body),) if not follows(stmt.extent) else _once(stmt.var, body)
        case If() if not follows(stmt.condition):
            taken = any(other is below for other in stmt.then)
            return (If(stmt.condition if taken else negate(stmt.condition), body),)
        case Block():
            for it in stmt.iters:
                if it.kind == "reduce":
                    body = _once(it.var, body)
                elif follows(it.value):  # Its loop was fused with a reduce loop, and is empty too.
                    body = (Loop(it.var, it.extent, body),)
            iters = tuple(it for it in stmt.iters if it.kind != "reduce" and not follows(it.value))
            predicate = all_of(part for part in conjuncts(stmt.predicate) if not follows(part))
            return (Block(stmt.name, iters, body, predicate=predicate),)
    return body


def _once(var: Var, body: Body) -> Body:
    return (Loop(var, index(1), body),)


class _HalfSums:
    """Keeps each buffer that holds a 16-bit sum in float32. Only the sum itself reads it without rounding."""

    def __init__(self, reductions: list[_Reduction]) -> None:
        self.storage: dict[Buffer, Buffer] = {}
        self._targets: dict[int, Load] = {}  # By the identity of the store or local that holds a sum.
        self._locals: dict[Var, Var] = {}
        for reduction in reductions:
            for store in stores(reduction.block.body):
                if store.buffer.dtype.is_half:
                    self._recognise(store, reduction)

    def _recognise(self, store: Store, reduction: _Reduction) -> None:
        block, target = reduction.block, Load(store.buffer, store.indices)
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
