"""Finds the blocks that reduce, each with the loops that move its reduction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from looprules.tir.nodes import Block, Body, Expr, Let, Loop, Stmt, Var
from looprules.tir.visit import bodies, variables

Path = tuple[Stmt, ...]


@dataclass(frozen=True)
class Reduction:
    """A block with a reduce iterator. `path` leads from its outermost reduce loop down to it."""

    block: Block
    path: Path
    reduce_loops: frozenset[Var]
    sources: dict[Var, frozenset[Var]]

    def follows_reduce_loop(self, expr: Expr) -> bool:
        return not self.reduce_loops.isdisjoint(_loops_behind(expr, self.sources))


def _loops_behind(expr: Expr, sources: dict[Var, frozenset[Var]]) -> frozenset[Var]:
    return frozenset(loop for var in variables(expr) for loop in sources.get(var, ()))


def find_reductions(body: Body) -> list[Reduction]:
    return list(_reductions(body, (), {}))


def _reductions(body: Body, path: Path, sources: dict[Var, frozenset[Var]]) -> Iterator[Reduction]:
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
                yield Reduction(stmt, here[next(starts, len(path)) :], loops, sources)
        for inner in bodies(stmt):
            yield from _reductions(inner, here, sources)
