"""Writes out the rule that an empty reduction stores its init."""

from __future__ import annotations

from looprules.tir.build import all_of, as_int, conjuncts, index, negate
from looprules.tir.evaluator.reductions import Reduction
from looprules.tir.nodes import Alloc, Block, Body, If, Let, Loop, Stmt, Var
from looprules.tir.visit import bodies, map_bodies


def with_empty_inits(body: Body, reductions: list[Reduction]) -> Body:
    """Puts the init of each reduction that may be empty in front of its outermost reduce loop."""
    result: list[Stmt] = []
    for stmt in body:
        for reduction in reductions:
            if reduction.path[0] is stmt and reduction.block.init:
                result += _empty_init(reduction)
        result.append(map_bodies(stmt, lambda inner: with_empty_inits(inner, reductions)))
    return tuple(result)


def _empty_init(reduction: Reduction) -> Body:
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


def _around(stmt: Stmt, below: Stmt | None, body: Body, reduction: Reduction) -> Body:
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
