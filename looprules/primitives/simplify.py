"""Tidying the index arithmetic that a substitution leaves behind."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from looprules.analysis.accesses import by_identity, footprint, function_facts
from looprules.analysis.facts import Facts
from looprules.primitives.tree import Obstacle, Site
from looprules.tir.build import all_of, as_int, conjuncts, negate
from looprules.tir.limits import MAX_EXPR_DEPTH, MAX_EXPR_SIZE, measure
from looprules.tir.nodes import (
    TRUE,
    Block,
    Body,
    Buffer,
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
)
from looprules.tir.visit import (
    loads,
    map_bodies,
    map_operands,
    map_own_exprs,
    rewrite,
    substitute,
    substitute_body,
    variables,
)


def block_facts(block: Block, func: PrimFunc, in_init: bool = False) -> Facts:
    """What holds in `block` wherever it stands. The init runs even if the reduce iterators have no values."""
    facts = function_facts(func)
    for it in block.iters:
        if not (in_init and it.kind == "reduce"):
            facts = facts.with_loop(it.var, it.extent)
    return facts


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
    depth, size = measure(expr)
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


def reduce_loops(block: Block, loops: Iterable[Var]) -> list[Var]:
    """Those of `loops` that move a reduce iterator of `block` and no other."""
    moving = {var for it in block.iters if it.kind == "reduce" for var in variables(it.value)}
    moving -= {var for it in block.iters if it.kind != "reduce" for var in variables(it.value)}
    return [var for var in loops if var in moving]


def may_be_empty(block: Block, facts: Facts) -> bool:
    """Whether `block` may have to store its init although none of its instances runs."""
    extents = (it.extent for it in block.iters if it.kind == "reduce")
    return bool(block.init) and not all(facts.prove(extent >= 1) for extent in extents)


def rebind(
    site: Site[Stmt], loops: Sequence[Loop], body: Body, values: Mapping[Var, Expr], guard: Expr
) -> Body:
    """`body` with `values` for some loop variables, run only where `guard` holds.

    It is to go under `loops`, which replace the statement at `site`.
    """
    around = site.loops
    depth = next((n for n, parent in enumerate(site.parents) if around and parent is around[0]), None)
    facts = site.facts if depth is None else site.ancestor(depth).facts
    ranges = {loop.var: loop.extent for loop in (*around, *loops)}
    return _Rebinder(values, facts).body(body, guard, ranges)


@by_identity
def _variables_in(body: Body) -> frozenset[Var]:
    return frozenset(variables(body))


class _Rebinder:
    def __init__(self, values: Mapping[Var, Expr], facts: Facts) -> None:
        self.values = values
        self.facts = facts

    def body(self, body: Body, guard: Expr, ranges: dict[Var, Expr]) -> Body:
        # Only blocks carry a predicate, and a loop's extent is worked out before theirs.
        takes_guard = (isinstance(s, Block) or (isinstance(s, Loop) and not loads(s.extent)) for s in body)
        if guard != TRUE and not all(takes_guard):
            return (If(self.simplify(guard, ranges), self.body(body, TRUE, ranges)),)
        return tuple(self.stmt(stmt, guard, ranges) for stmt in body)

    def stmt(self, stmt: Stmt, guard: Expr, ranges: dict[Var, Expr]) -> Stmt:
        if isinstance(stmt, Block):
            return self.block(stmt, guard, ranges)
        stmt = map_own_exprs(stmt, lambda expr: substitute(expr, self.values))
        inside = {**ranges, stmt.var: stmt.extent} if isinstance(stmt, Loop) else ranges
        return map_bodies(stmt, lambda body: self.body(body, guard, inside))

    def block(self, block: Block, guard: Expr, ranges: dict[Var, Expr]) -> Block:
        raw = cast(Block, map_own_exprs(block, lambda expr: substitute(expr, self.values)))
        # An empty reduction tells its reduce loops, and the conditions to ignore, by what mentions them.
        needed = set(reduce_loops(raw, ranges)) if may_be_empty(raw, self.facts) else set()

        def simplify(expr: Expr) -> Expr:
            simple = self.simplify(expr, ranges)
            if needed and simple != TRUE and needed.isdisjoint(variables(simple)):
                return simple if needed.isdisjoint(variables(expr)) else expr
            return simple

        def binding(value: Expr) -> Expr:
            """An iterator stays tied to its loops even if they all have one iteration."""
            simple = simplify(value)
            return value if ranges.keys().isdisjoint(variables(simple)) else simple

        iters = tuple(
            new if new.value is old.value else replace(new, value=binding(new.value))
            for old, new in zip(block.iters, raw.iters, strict=True)
        )
        before = conjuncts(block.predicate)
        parts = (*conjuncts(guard), *conjuncts(raw.predicate))
        predicate = all_of(part if part in before else simplify(part) for part in parts)
        init, body = (
            part if _variables_in(part).isdisjoint(self.values) else substitute_body(part, self.values)
            for part in (block.init, block.body)
        )
        return replace(block, iters=iters, predicate=predicate, init=init, body=body)

    def simplify(self, expr: Expr, ranges: dict[Var, Expr]) -> Expr:
        """Uses the ranges of the loops that `expr` mentions and no others, which may be empty."""
        facts, used = self.facts, variables(expr)
        for var, extent in ranges.items():
            if var in used:
                if as_int(extent) == 0:
                    return expr
                facts = facts.with_loop(var, extent)
        return facts.simplify_index(expr) if expr.dtype.is_index else facts.simplify(expr)
