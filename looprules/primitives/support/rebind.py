"""Puts a body under new loops: new values for its loop variables, and a guard for the iterations added."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memo import by_identity
from looprules.analysis.patterns.reduction_loops import may_be_empty, reduce_loops
from looprules.primitives.support.sites import Site
from looprules.tir.build import all_of, as_int, conjuncts
from looprules.tir.nodes import TRUE, Block, Body, Expr, If, Loop, Stmt, Var
from looprules.tir.visit import loads, map_bodies, map_own_exprs, substitute, substitute_body, variables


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
