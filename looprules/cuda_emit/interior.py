"""Gives the inner chunks of a long row a path with no guards, on which loads can be issued together."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.facts import Facts
from looprules.cuda_emit.kernel import map_bodies_with_facts
from looprules.cuda_emit.lanes import Lanes
from looprules.tir.build import as_int, conjuncts
from looprules.tir.nodes import FALSE, Body, Expr, If, Loop, Stmt

SPLIT_INTERIOR = "split_interior"


def split_off_interior(body: Body, facts: Facts, *, repeated: bool = False) -> Body:
    """Inside a loop annotated "split_interior", tests the guard of an unrolled loop once, for all its iterations."""

    def split(stmt: Stmt) -> Stmt:
        if repeated and isinstance(stmt, Loop) and stmt.kind == "unroll" and (as_int(stmt.extent) or 0) > 1:
            lanes, guards, inner = Lanes(stmt, facts, frozenset()), list[Expr](), stmt.body
            while len(inner) == 1 and isinstance(inner[0], If):
                parts = conjuncts(inner[0].condition)
                if not all(map(lanes.is_monotone, parts)):
                    break
                guards, inner = guards + parts, inner[0].then
            if not all(map(lanes.is_uniform, guards)) and (always := lanes.in_all(guards)) != FALSE:
                return If(always, (replace(stmt, body=inner),), (stmt,))
        inside = repeated or (isinstance(stmt, Loop) and bool(stmt.annotations.get(SPLIT_INTERIOR)))
        return map_bodies_with_facts(
            stmt, facts, lambda b, known: split_off_interior(b, known, repeated=inside)
        )

    return tuple(map(split, body))
