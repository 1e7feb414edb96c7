"""Strength reduction for a vector of a flat index, `X[f // n, f % n]`, where rows are no whole number of vectors.

The vector crosses at most one row's end, so its elements can share one division.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from looprules.cuda_emit.vector.alignment import VectorLoop
from looprules.tir.build import cast, select
from looprules.tir.nodes import Binary, Expr, Load, Loop
from looprules.tir.visit import loads, map_accesses, stores, subexprs, swap

# In rows at least this long, few warps meet an end, so a path for those that do not pays.
LONG_ROW = 2048


@dataclass(frozen=True)
class RowEnds:
    """The loop for any vector, and if rows are long, a condition and the loop for one that lies within a row."""

    anywhere: Loop
    within: tuple[Expr, Loop] | None


def row_ends(loop: Loop, vector_loop: VectorLoop) -> RowEnds | None:
    elements = [
        e for e in (*loads(loop.body), *(s.target for s in stores(loop))) if e.buffer.scope == "global"
    ]
    divided = {e: _divisions(e, vector_loop) for e in elements}
    found = {(a.a, a.b) for parts in divided.values() for a in parts for b in parts if a.op != b.op}
    # An operand that is broadcast along or across rows has one of the two, and gains only in long rows.
    halves = {(part.a, part.b) for parts in divided.values() for part in parts}
    found = found or {pair for pair in halves if vector_loop.facts.prove(pair[1] >= LONG_ROW)}
    if len(found) != 1 or vector_loop.count <= 2:
        return None
    ((position, length),), facts = found, vector_loop.inside
    if not (facts.is_index(position // length) and vector_loop.is_uniform(length)):
        return None
    start = facts.simplify_index(position - loop.var)
    if not (vector_loop.is_uniform(start) and vector_loop.facts.prove(length >= vector_loop.count)):
        return None
    row, first = start // length, start % length
    column = first + loop.var

    def at(element: Load, row: Expr, column: Expr) -> Expr:
        ours = [part for part in divided[element] if (part.a, part.b) == (position, length)]
        return swap(element.indices[0], {p: cast(p.dtype, row if p.op == "//" else column) for p in ours})

    def access(may_cross: bool, element: Load) -> Load:
        if not divided.get(element):
            return element
        here, beyond = at(element, row, column), at(element, row + 1, column - length)
        return Load(element.buffer, (select(column < length, here, beyond) if may_cross else here,))

    anywhere, within = (
        replace(loop, body=map_accesses(loop.body, partial(access, each))) for each in (True, False)
    )
    is_long = vector_loop.facts.prove(length >= LONG_ROW)
    return RowEnds(anywhere, (first + vector_loop.count <= length, within) if is_long else None)


def _divisions(element: Load, vector_loop: VectorLoop) -> list[Binary]:
    parts = (e for e in subexprs(element.indices[0]) if isinstance(e, Binary) and e.op in ("//", "%"))
    return [part for part in parts if not vector_loop.is_uniform(part)]
