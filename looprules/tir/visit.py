"""Walking and rewriting the IR."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from operator import is_
from typing import TypeAlias, assert_never

from looprules.tir.build import cast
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
    Const,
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
from looprules.tir.operators import Operators, remembered

Node: TypeAlias = Expr | Stmt | Body


def operands(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Binary():
            return (expr.a, expr.b)
        case Var() | Const():
            return ()
        case Load():
            return expr.indices
        case Cast():
            return (expr.value,)
        case Select():
            return (expr.condition, expr.then, expr.otherwise)
        case Call():
            return expr.args
        case _:
            assert_never(expr)


def map_operands(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`expr` with `change` applied to its direct operands, which must keep their types (indices need not)."""
    if not (old := operands(expr)):
        return expr
    new = tuple(map(change, old))
    if all(map(is_, old, new)):
        return expr
    match expr:
        case Binary():
            return Binary(expr.op, *new)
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
    return change(map_operands(expr, lambda operand: rewrite(operand, change)))


def bodies(stmt: Stmt) -> tuple[Body, ...]:
    match stmt:
        case Loop() | While():
            return (stmt.body,)
        case If():
            return (stmt.then, stmt.otherwise)
        case Block():
            return (stmt.init, stmt.body)
    return ()


def map_bodies(stmt: Stmt, change: Callable[[Body], Body]) -> Stmt:
    """`stmt` with `change` applied to the bodies directly inside it."""
    match stmt:
        case Loop() | While():
            return replace(stmt, body=change(stmt.body))
        case If():
            return If(stmt.condition, change(stmt.then), change(stmt.otherwise))
        case Block():
            return replace(stmt, init=change(stmt.init), body=change(stmt.body))
    return stmt


def own_exprs(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions that `stmt` itself holds, without those of its bodies."""
    match stmt:
        case Store():
            return (*stmt.indices, stmt.value)
        case Let():
            return (stmt.value,)
        case Alloc():
            return stmt.buffer.shape
        case Loop():
            return (stmt.extent,)
        case If() | While() | Assert():
            return (stmt.condition,)
        case Effect():
            return stmt.call.args
        case Block():
            return (stmt.predicate, *(e for it in stmt.iters for e in (it.extent, it.value)))
        case _:
            assert_never(stmt)


def map_own_exprs(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """`stmt` with `change` applied to its own expressions. A buffer's shape is left alone."""
    match stmt:
        case Store():
            return Store(stmt.buffer, tuple(map(change, stmt.indices)), change(stmt.value))
        case Let():
            return Let(stmt.var, change(stmt.value))
        case Alloc():
            return stmt
        case Loop():
            return replace(stmt, extent=change(stmt.extent))
        case If() | While() | Assert():
            return replace(stmt, condition=change(stmt.condition))
        case Effect():
            return Effect(replace(stmt.call, args=tuple(map(change, stmt.call.args))))
        case Block():
            iters = tuple(BlockIter(i.var, i.kind, change(i.extent), change(i.value)) for i in stmt.iters)
            return replace(stmt, iters=iters, predicate=change(stmt.predicate))
        case _:
            assert_never(stmt)


def map_exprs(body: Body, change: Callable[[Expr], Expr]) -> Body:
    """Applies `change` to each whole expression of each statement, at any depth."""
    return rewrite_stmts(body, lambda stmt: (map_own_exprs(stmt, change),))


def rewrite_stmts(body: Body, change: Callable[[Stmt], Body]) -> Body:
    """Replaces every statement by what `change` gives for it, inner statements first."""
    return tuple(
        new for stmt in body for new in change(map_bodies(stmt, lambda inner: rewrite_stmts(inner, change)))
    )


def statements(node: Stmt | Body) -> Iterator[Stmt]:
    """Every statement, each before those inside it."""
    stack = list(reversed(node)) if isinstance(node, tuple) else [node]
    while stack:
        stmt = stack.pop()
        yield stmt
        for body in reversed(bodies(stmt)):
            stack.extend(reversed(body))


def _whole_exprs(node: Node) -> list[Expr]:
    return (
        [node] if isinstance(node, Operators) else [e for stmt in statements(node) for e in own_exprs(stmt)]
    )


def subexprs(node: Node) -> Iterator[Expr]:
    """Every expression, each before its operands."""
    stack = _whole_exprs(node)[::-1]
    while stack:
        expr = stack.pop()
        yield expr
        stack.extend(reversed(operands(expr)))


def variables(node: Node) -> list[Var]:
    """The variables that `node` uses, in order of first use."""
    if isinstance(node, Operators):
        return list(_variables(node))
    return list(dict.fromkeys(var for expr in _whole_exprs(node) for var in _variables(expr)))


@remembered("_variables")
def _variables(expr: Expr) -> tuple[Var, ...]:
    return (
        (expr,) if isinstance(expr, Var) else tuple(dict.fromkeys(sum(map(_variables, operands(expr)), ())))
    )


def loads(node: Node) -> list[Load]:
    return [load for expr in _whole_exprs(node) for load in _loads(expr)]


@remembered("_loads")
def _loads(expr: Expr) -> tuple[Load, ...]:
    return sum(map(_loads, operands(expr)), (expr,) if isinstance(expr, Load) else ())


def divisors(expr: Expr) -> list[Expr]:
    """What `expr` divides by, in whole quotients and remainders."""
    return [e.b for e in subexprs(expr) if isinstance(e, Binary) and e.op in DIVISIONS]


def stores(node: Stmt | Body) -> list[Store]:
    return [stmt for stmt in statements(node) if isinstance(stmt, Store)]


def blocks(node: Stmt | Body) -> list[Block]:
    return [stmt for stmt in statements(node) if isinstance(stmt, Block)]


def buffers_read(node: Node) -> list[Buffer]:
    return list(dict.fromkeys(load.buffer for load in loads(node)))


def buffers_written(node: Stmt | Body) -> list[Buffer]:
    return list(dict.fromkeys(store.buffer for store in stores(node)))


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """`expr` with variables replaced. Each replacement is cast to the type of its variable."""
    if isinstance(expr, Var):
        return cast(expr.dtype, values[expr]) if expr in values else expr
    if values.keys().isdisjoint(_variables(expr)):
        return expr
    return map_operands(expr, lambda operand: substitute(operand, values))


def substitute_body(body: Body, values: Mapping[Var, Expr]) -> Body:
    return map_exprs(body, lambda expr: substitute(expr, values))


def map_accesses(body: Body, change: Callable[[Load], Load]) -> Body:
    """Redirects every access. A store's target is handed to `change` as if it were a load."""

    def in_expr(expr: Expr) -> Expr:
        if not _loads(expr):
            return expr
        expr = map_operands(expr, in_expr)
        return change(expr) if isinstance(expr, Load) else expr

    def in_stmt(stmt: Stmt) -> Body:
        stmt = map_own_exprs(stmt, in_expr)
        if isinstance(stmt, Store):
            target = change(stmt.target)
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
    yield expr
    lazy = isinstance(expr, Select) or (isinstance(expr, Binary) and expr.op in ("and", "or"))
    for operand in operands(expr)[: 1 if lazy else None]:
        yield from always_computed(operand)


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

    shapes = {
        stmt.buffer: replace(stmt.buffer, shape=tuple(substitute(n, new) for n in stmt.buffer.shape))
        for stmt in statements(body)
        if isinstance(stmt, Alloc) and any(var in new for n in stmt.buffer.shape for var in variables(n))
    }
    return rewrite_stmts(substitute_body(replace_buffers(body, shapes), new), declare) if new else body
