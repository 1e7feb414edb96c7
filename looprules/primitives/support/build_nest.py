"""Puts a block, or a whole body, under new loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memo import by_identity
from looprules.analysis.memory.regions import Span
from looprules.analysis.patterns.reduction_loops import may_be_empty, reduce_loops
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.sites import Site
from looprules.tir.build import all_of, as_int, conjuncts, index
from looprules.tir.nests import wrap
from looprules.tir.nodes import TRUE, Block, BlockIter, Body, Expr, If, IterKind, Loop, Stmt, Var
from looprules.tir.visit import (
    loads,
    map_bodies,
    map_own_exprs,
    resized,
    substitute,
    substitute_body,
    variables,
)


def new_loop(name: str, extent: Expr) -> Loop:
    """A serial loop with no body yet. A constant extent is int32 if it fits, and the variable follows it."""
    constant = as_int(extent)
    extent = extent if constant is None else index(constant)
    return Loop(Var(name, extent.dtype), extent, ())


def new_iterator(position: int, kind: IterKind, extent: Expr, value: Expr) -> BlockIter:
    like = new_loop(f"v{position}", extent)
    return BlockIter(like.var, kind, like.extent, value)


def loops_below(site: Site[Stmt], outer: Site[Stmt]) -> list[Loop]:
    """The loops from `outer`, itself included, down to `site`."""
    return [parent for parent in site.parents[len(outer.parents) :] if isinstance(parent, Loop)]


def plain_nest(block: Block) -> Stmt:
    """`block` in a nest with one loop for each iterator."""
    loops = [new_loop(f"ax{n}", it.extent) for n, it in enumerate(block.iters)]
    iters = tuple(replace(it, value=loop.var) for it, loop in zip(block.iters, loops, strict=True))
    return wrap(loops, (replace(block, iters=iters),))[0]


def nest_over(block: Block, spans: Sequence[Span], facts: Facts, preserve_unit_loops: bool) -> Stmt:
    """`block` in a nest that takes each iterator through its span, as far as that lies in its domain."""
    loops: list[Loop] = []
    iters, bounds = [], []
    for it, span in zip(block.iters, spans, strict=True):
        value, inside = span.start, facts
        if preserve_unit_loops or as_int(span.extent) != 1:
            loops.append(new_loop(f"ax{len(loops)}", span.extent))
            value, inside = value + loops[-1].var, facts.inside(loops[-1])
        iters.append(replace(it, value=value))
        if as_int(span.start) != 0 or not facts.equal(span.extent, it.extent):
            bounds += [inside.simplify(bound) for bound in (value >= 0, value < it.extent)]
    return wrap(loops, (replace(block, iters=tuple(iters), predicate=all_of(bounds)),))[0]


def outer_variables(site: Site[Stmt]) -> list[Var]:
    """The variables of the loops and blocks around a statement."""
    found = [parent.var for parent in site.parents if isinstance(parent, Loop)]
    return found + [it.var for parent in site.parents if isinstance(parent, Block) for it in parent.iters]


def nest_beside(site: Site[Block], outer: Site[Stmt], block: Block) -> Stmt:
    """A nest for `block`, whose bindings are some of those at `site`, to stand beside `outer`.

    It has serial copies of the loops that those bindings use, and the part of the predicate that is about them.
    """
    below = loops_below(site, outer)
    used = {var for it in block.iters for var in variables(it.value)}
    for loop in reversed(below):
        if loop.var in used:
            used.update(variables(loop.extent))
    dropped = {loop.var for loop in below} - used
    copies: dict[Var, Expr] = {}
    loops: list[Loop] = []
    for loop in below:
        if loop.var in used:
            loops.append(new_loop(f"ax{len(loops)}", substitute(loop.extent, copies)))
            copies[loop.var] = loops[-1].var
    parts = [part for part in conjuncts(site.stmt.predicate) if dropped.isdisjoint(variables(part))]
    if len(parts) < len(conjuncts(site.stmt.predicate)):
        facts = site.facts.assuming(all_of(parts))
        bounds = (bound for it in block.iters for bound in (it.value >= 0, it.value < it.extent))
        parts += [bound for bound in bounds if not facts.prove(bound)]
    inside = (*(loop.extent for loop in loops), *parts, *(it.value for it in block.iters))
    if any(loads(expr) for expr in inside) or not all(
        isinstance(p, Loop) for p in site.parents[len(outer.parents) :]
    ):
        raise Obstacle("Which of its instances run depends on the data, so no other nest can mirror it.")
    if not dropped.isdisjoint(var for it in block.iters for var in variables(it.extent)):
        raise Obstacle("The extent of one of its iterators depends on a loop.")
    iters = tuple(
        BlockIter(i.var, i.kind, substitute(i.extent, copies), _renamed(i.value, copies)) for i in block.iters
    )
    return wrap(loops, (replace(block, iters=iters, predicate=_renamed(all_of(parts), copies)),))[0]


def _renamed(expr: Expr, copies: dict[Var, Expr]) -> Expr:
    """Like `substitute`, but a bare variable takes the type of its copy."""
    return copies.get(expr, expr) if isinstance(expr, Var) else substitute(expr, copies)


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
        body = resized(body, body, self.values)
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
