"""Clean-up after a substitution: simplifies index arithmetic, and removes dead locals."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.assignments import written_out
from looprules.primitives.support.refusals import Obstacle
from looprules.tir.build import negate
from looprules.tir.limits import MAX_EXPR_DEPTH, MAX_EXPR_SIZE
from looprules.tir.nodes import (
    Block,
    Body,
    Buffer,
    Const,
    Expr,
    If,
    Let,
    Load,
    PrimFunc,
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
    rewrite,
    rewrite_stmts,
    variables,
)


def block_facts(block: Block, func: PrimFunc, in_init: bool = False) -> Facts:
    """What holds in `block` wherever it stands. The init runs even if the reduce iterators have no values."""
    ranges = {it.var: it.extent for it in block.iters if not (in_init and it.kind == "reduce")}
    return function_facts(func).with_loops(ranges)


def tidy_block(block: Block, func: PrimFunc) -> Block:
    """Simplifies the indices in `block` by its iterators' ranges alone, so that it stays free to move."""
    init = _tidy_body(block.init, block_facts(block, func, in_init=True)) if block.init else ()
    return replace(block, init=init, body=_tidy_body(block.body, block_facts(block, func)))


def replace_loads(
    stmt: Stmt, buffers: Collection[Buffer], change: Callable[[Load], Expr], func: PrimFunc
) -> Stmt:
    """Applies `change` to each load of `buffers` in `stmt`, and tidies the blocks that had one."""
    if footprint(stmt).reads.isdisjoint(buffers):
        return stmt

    def in_expr(expr: Expr) -> Expr:
        return change(expr) if isinstance(expr, Load) and expr.buffer in buffers else expr

    stmt = map_own_exprs(stmt, lambda expr: within_limits(rewrite(expr, in_expr)))
    stmt = map_bodies(stmt, lambda body: tuple(replace_loads(inner, buffers, change, func) for inner in body))
    return tidy_block(stmt, func) if isinstance(stmt, Block) else stmt


def within_limits(expr: Expr) -> Expr:
    """Each inlining can double an expression, so it has to stop while the result can still be parsed."""
    depth, size = expr.summary.depth, expr.summary.size
    if depth > MAX_EXPR_DEPTH or size > MAX_EXPR_SIZE:
        raise Obstacle(
            f"That would make an expression of {size} nodes and depth {depth}, which is too large."
        )
    return expr


def _tidy_body(body: Body, facts: Facts) -> Body:
    tidied: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, Store):
            indices = tuple(_tidy_index(value, facts) for value in stmt.indices)
            tidied.append(Store(stmt.buffer, indices, _tidy(stmt.value, facts)))
        elif isinstance(stmt, Block):
            tidied.append(stmt)
        else:
            inside = facts.inside(stmt)
            stmt = map_own_exprs(stmt, partial(_tidy, facts=facts))
            tidied.append(map_bodies(stmt, partial(_tidy_body, facts=inside)))
            facts = inside if isinstance(stmt, Let) else facts
    return tuple(tidied)


def _tidy_index(value: Expr, facts: Facts) -> Expr:
    return facts.simplify_index(value) if facts.is_index(value) else _tidy(value, facts)


def _tidy(expr: Expr, facts: Facts) -> Expr:
    """Unlike `Facts.simplify`, this keeps the shape of the conditions that it cannot decide."""
    if isinstance(expr, Const):
        return expr
    if isinstance(expr, Load):
        return map_operands(expr, lambda value: _tidy_index(value, facts))
    if expr.dtype.is_index and facts.is_index(expr):
        return facts.simplify(expr)
    if isinstance(expr, Select) and not loads(expr.condition):
        if facts.prove(expr.condition):
            return _tidy(expr.then, facts)
        if facts.prove(negate(expr.condition)):
            return _tidy(expr.otherwise, facts)
    return map_operands(expr, lambda operand: _tidy(operand, facts))


def without_unused_locals(body: Body) -> Body:
    kept: list[Stmt] = []
    used: set[Var] = set()
    for stmt in reversed(body):
        if isinstance(stmt, If):
            then, otherwise = without_unused_locals(stmt.then), without_unused_locals(stmt.otherwise)
            if not then and not otherwise:
                continue
            stmt = If(stmt.condition, then, otherwise) if then else If(negate(stmt.condition), otherwise)
        if not isinstance(stmt, Let) or stmt.var in used:
            kept.append(stmt)
            used.update(variables(stmt))
    return tuple(reversed(kept))


def with_indices_written_out(body: Body) -> Body:
    """`body` without the locals that only name index arithmetic, so that subscripts can be compared."""
    body = written_out(body, loaded=False)
    used = set(variables(body))
    return rewrite_stmts(body, lambda s: () if isinstance(s, Let) and s.var not in used else (s,))
