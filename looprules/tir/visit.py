"""Walking and rewriting the IR."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from operator import is_
from typing import TypeAlias, TypeVar, assert_never

from looprules.tir.build import cast, operation
from looprules.tir.nodes import (
    DIVISIONS,
    Alloc,
    Assert,
    Binary,
    Block,
    BlockIter,
    Body,
    Buffer,
    Call,
    Cast,
    Effect,
    Expr,
    If,
    Let,
    Load,
    Loop,
    Select,
    Stmt,
    Store,
    Var,
    While,
)
from looprules.tir.operators import Operators

Node: TypeAlias = Expr | Stmt | Body
Part = TypeVar("Part")


def operands(expr: Expr) -> tuple[Expr, ...]:
    return expr.summary.operands


def map_operands(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`expr` with `change` applied to its direct operands, which must keep their types (indices need not)."""
    if type(expr) is Binary:
        a, b = change(expr.a), change(expr.b)
        return expr if a is expr.a and b is expr.b else operation(expr.op, a, b)
    if not (old := expr.summary.operands):
        return expr
    new = tuple(map(change, old))
    if all(map(is_, old, new)):
        return expr
    match expr:
        case Load():
            return Load(expr.buffer, new)
        case Cast():
            return cast(expr.dtype, new[0])
        case Select():
            return Select(*new)
        case Call():
            return Call(expr.op, new, expr.dtype)
    return expr


def rewrite(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Applies `change` to every subexpression, operands first."""

    def rewritten(part: Expr) -> Expr:
        return change(map_operands(part, rewritten) if part.summary.operands else part)

    return rewritten(expr)


def bodies(stmt: Stmt) -> tuple[Body, ...]:
    if type(stmt) is Loop:
        return (stmt.body,)
    if type(stmt) is Store:
        return ()
    if type(stmt) is Block:
        return (stmt.init, stmt.body)
    if type(stmt) is If:
        return (stmt.then, stmt.otherwise)
    return (stmt.body,) if type(stmt) is While else ()


def _kept(old: tuple[Part, ...], new: tuple[Part, ...]) -> tuple[Part, ...]:
    """`old` if `new` has the same objects. What a rewrite leaves alone keeps what is remembered about it."""
    return old if len(old) == len(new) and all(map(is_, old, new)) else new


def map_bodies(stmt: Stmt, change: Callable[[Body], Body]) -> Stmt:
    """`stmt` with `change` applied to the bodies directly inside it."""
    if type(stmt) is Loop:
        if (body := _kept(stmt.body, change(stmt.body))) is not stmt.body:
            return Loop(stmt.var, stmt.extent, body, stmt.kind, stmt.thread, stmt.annotations)
    elif type(stmt) is Block:
        init, body = _kept(stmt.init, change(stmt.init)), _kept(stmt.body, change(stmt.body))
        if init is not stmt.init or body is not stmt.body:
            return Block(stmt.name, stmt.iters, body, init, stmt.predicate, stmt.annotations)
    elif type(stmt) is If:
        then, otherwise = _kept(stmt.then, change(stmt.then)), _kept(stmt.otherwise, change(stmt.otherwise))
        if then is not stmt.then or otherwise is not stmt.otherwise:
            return If(stmt.condition, then, otherwise)
    elif type(stmt) is While:
        return While(stmt.condition, change(stmt.body))
    return stmt


def own_exprs(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions that `stmt` itself holds, without those of its bodies."""
    if isinstance(stmt, Loop):
        return (stmt.extent,)
    if isinstance(stmt, Store):
        return (*stmt.indices, stmt.value)
    match stmt:
        case Block():
            return (stmt.predicate, *[e for it in stmt.iters for e in (it.extent, it.value)])
        case If() | While() | Assert():
            return (stmt.condition,)
        case Let():
            return (stmt.value,)
        case Alloc():
            return stmt.buffer.shape
        case Effect():
            return stmt.call.args
        case _:
            assert_never(stmt)


def map_own_exprs(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """`stmt` with `change` applied to its own expressions. A buffer's shape is left alone."""
    if isinstance(stmt, Loop):
        return stmt if (extent := change(stmt.extent)) is stmt.extent else replace(stmt, extent=extent)
    if isinstance(stmt, Alloc):
        return stmt
    old = own_exprs(stmt)
    new = tuple(map(change, old))
    if all(map(is_, old, new)):
        return stmt
    match stmt:
        case Store():
            return Store(stmt.buffer, new[:-1], new[-1])
        case Block():
            iters = map(_with_range, stmt.iters, new[1::2], new[2::2])
            return Block(stmt.name, tuple(iters), stmt.body, stmt.init, new[0], stmt.annotations)
        case Let():
            return Let(stmt.var, new[0])
        case If() | While() | Assert():
            return replace(stmt, condition=new[0])
        case Effect():
            return Effect(replace(stmt.call, args=new))
        case _:
            assert_never(stmt)


def _with_range(it: BlockIter, extent: Expr, value: Expr) -> BlockIter:
    return it if extent is it.extent and value is it.value else BlockIter(it.var, it.kind, extent, value)


def map_exprs(body: Body, change: Callable[[Expr], Expr]) -> Body:
    """Applies `change` to each whole expression of each statement, at any depth."""

    def mapped(stmts: Body) -> Body:
        return tuple([map_own_exprs(s if type(s) is Store else map_bodies(s, mapped), change) for s in stmts])

    return mapped(body)


def rewrite_stmts(body: Body, change: Callable[[Stmt], Body]) -> Body:
    """Replaces every statement by what `change` gives for it, inner statements first."""

    def rewritten(stmts: Body) -> Body:
        new: list[Stmt] = []
        for stmt in stmts:
            new += change(stmt if type(stmt) is Store else map_bodies(stmt, rewritten))
        return tuple(new)

    return rewritten(body)


def statements(node: Stmt | Body) -> Iterator[Stmt]:
    """Every statement, each before those inside it."""
    found: list[Stmt] = []
    stack = [*node[::-1]] if isinstance(node, tuple) else [node]
    while stack:
        found.append(stmt := stack.pop())
        if type(stmt) is Loop:
            stack += stmt.body[::-1]
        elif type(stmt) is not Store:
            stack += sum(bodies(stmt), ())[::-1]
    return iter(found)


def _whole_exprs(node: Stmt | Body) -> list[Expr]:
    found: list[Expr] = []
    for stmt in statements(node):
        found += (stmt.extent,) if type(stmt) is Loop else own_exprs(stmt)
    return found


def subexprs(node: Node) -> Iterator[Expr]:
    """Every expression, each before its operands."""
    stack = [node] if isinstance(node, Operators) else _whole_exprs(node)[::-1]
    while stack:
        expr = stack.pop()
        yield expr
        if parts := expr.summary.operands:
            stack += parts[::-1]


def applications(node: Node, ops: Collection[str]) -> list[Binary | Call]:
    """The subexpressions whose operator or function is one of `ops`, each before its operands."""
    found: list[Binary | Call] = []
    stack = [node] if isinstance(node, Operators) else _whole_exprs(node)[::-1]
    while stack:
        if not (expr := stack.pop()).summary.ops.isdisjoint(ops):
            if isinstance(expr, Binary | Call) and expr.op in ops:
                found.append(expr)
            stack += expr.summary.operands[::-1]
    return found


def variables(node: Node) -> list[Var]:
    """The variables that `node` uses, in order of first use."""
    if isinstance(node, Operators):
        return list(node.summary.variables)
    return list({var: None for expr in _whole_exprs(node) for var in expr.summary.variables})


def loads(node: Node) -> list[Load]:
    if isinstance(node, Operators):
        return [] if node.summary.loads == () else list(_loads(node))
    return [load for expr in _whole_exprs(node) if expr.summary.loads != () for load in _loads(expr)]


def _loads(expr: Expr) -> tuple[Load, ...]:
    summary = expr.summary
    if summary.loads is None:
        parts = [_loads(part) for part in summary.operands if part.summary.loads != ()]
        summary.loads = sum(parts, (expr,) if type(expr) is Load else ())
    return summary.loads


def divisors(expr: Expr) -> list[Expr]:
    """What `expr` divides by, in whole quotients and remainders."""
    return [e.b for e in applications(expr, DIVISIONS) if isinstance(e, Binary)]


def stores(node: Stmt | Body) -> list[Store]:
    return [stmt for stmt in statements(node) if isinstance(stmt, Store)]


def blocks(node: Stmt | Body) -> list[Block]:
    return [stmt for stmt in statements(node) if isinstance(stmt, Block)]


def buffers_read(node: Node) -> list[Buffer]:
    return list(dict.fromkeys(load.buffer for load in loads(node)))


def buffers_written(node: Stmt | Body) -> list[Buffer]:
    return list(dict.fromkeys(store.buffer for store in stores(node)))


def buffers_allocated(node: Stmt | Body) -> set[Buffer]:
    return {stmt.buffer for stmt in statements(node) if isinstance(stmt, Alloc)}


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """`expr` with variables replaced. Each replacement is cast to the type of its variable."""
    if type(expr) is Var:
        value = values.get(expr, expr)
        return value if value.dtype is expr.dtype else cast(expr.dtype, value)
    if values.keys().isdisjoint(expr.summary.variables):
        return expr
    if type(expr) is Binary:
        return operation(expr.op, substitute(expr.a, values), substitute(expr.b, values))
    return map_operands(expr, lambda operand: substitute(operand, values))


def substitute_body(body: Body, values: Mapping[Var, Expr]) -> Body:
    """The buffers that `body` declares follow, if their shapes use one of the variables."""
    allocs: list[Alloc] = []

    def mapped(stmts: Body) -> Body:
        allocs.extend([stmt for stmt in stmts if type(stmt) is Alloc])
        return tuple([map_own_exprs(s if type(s) is Store else map_bodies(s, mapped), change) for s in stmts])

    def change(expr: Expr) -> Expr:
        return substitute(expr, values)

    body = mapped(body)
    return resized(body, allocs, values) if allocs else body


def resized(body: Body, stmts: Iterable[Stmt], values: Mapping[Var, Expr]) -> Body:
    """`body` with `values` in the shapes of the buffers that those of `stmts` declare."""
    shapes = {
        s.buffer: tuple(substitute(n, values) for n in s.buffer.shape) for s in stmts if type(s) is Alloc
    }
    return replace_buffers(body, {b: replace(b, shape=new) for b, new in shapes.items() if new != b.shape})


def map_accesses(body: Body, change: Callable[[Load], Load]) -> Body:
    """Redirects every access. A store's target is handed to `change` as if it were a load."""

    def in_expr(expr: Expr) -> Expr:
        if expr.summary.loads == ():
            return expr
        expr = map_operands(expr, in_expr)
        return change(expr) if isinstance(expr, Load) else expr

    def in_stmt(stmt: Stmt) -> Body:
        stmt = map_own_exprs(stmt, in_expr)
        if isinstance(stmt, Store) and (target := change(old := stmt.target)) is not old:
            return (Store(target.buffer, target.indices, stmt.value),)
        return (stmt,)

    return rewrite_stmts(body, in_stmt)


def swap(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """`expr` with its outermost parts that are keys of `replacements` replaced."""
    if expr in replacements:
        return replacements[expr]
    return map_operands(expr, lambda operand: swap(operand, replacements))


def always_computed(expr: Expr) -> Iterator[Expr]:
    """`expr` and those of its parts that no condition skips."""
    stack = [expr]
    while stack:
        yield (part := stack.pop())
        if parts := part.summary.operands:
            is_lazy = type(part) is Select or (type(part) is Binary and part.op in ("and", "or"))
            stack += parts[:1] if is_lazy else parts[::-1]


def replace_buffers(
    body: Body, moved: Mapping[Buffer, Buffer], place: Callable[[Load], tuple[Expr, ...]] | None = None
) -> Body:
    """`body` with each element of an old buffer in the new one: at its `place`, or else at the same indices."""

    def access(element: Load) -> Load:
        if element.buffer not in moved:
            return element
        return Load(moved[element.buffer], place(element) if place else element.indices)

    def declare(stmt: Stmt) -> Body:
        return (Alloc(moved.get(stmt.buffer, stmt.buffer)) if isinstance(stmt, Alloc) else stmt,)

    return rewrite_stmts(map_accesses(body, access), declare) if moved else body


def declared_variables(body: Body) -> list[Var]:
    """The variables of the loops, locals and block iterators in `body`."""
    found: list[Var] = []
    for stmt in statements(body):
        if isinstance(stmt, Loop | Let):
            found.append(stmt.var)
        elif isinstance(stmt, Block):
            found += (it.var for it in stmt.iters)
    return found


def replace_variables(body: Body, new: Mapping[Var, Var]) -> Body:
    """`body` with other variables, both where it declares them and where it uses them."""

    def declare(stmt: Stmt) -> Body:
        if isinstance(stmt, Loop | Let):
            return (replace(stmt, var=new.get(stmt.var, stmt.var)),)
        if isinstance(stmt, Block):
            return (replace(stmt, iters=tuple(replace(i, var=new.get(i.var, i.var)) for i in stmt.iters)),)
        return (stmt,)

    return rewrite_stmts(substitute_body(body, new), declare) if new else body
