"""Recognises groups of rows: a loop between loaded bounds, each of whose iterations stores a row of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.indexed.match_scatter import summands
from looprules.analysis.indexed.match_segments import loaded_loop, placement_of
from looprules.analysis.memory.read_write_sets import footprint
from looprules.tir.build import cast
from looprules.tir.nests import guarded, loop_chain, ranges_of, wrap
from looprules.tir.nodes import Alloc, Block, Body, Buffer, Expr, Load, Stmt, Var
from looprules.tir.visit import (
    blocks,
    buffers_read,
    declared_variables,
    loads,
    map_exprs,
    rewrite_stmts,
    statements,
    stores,
    substitute,
    substitute_body,
    swap,
    variables,
)


@dataclass(frozen=True, eq=False)
class Groups:
    """For each point of `groups` and each `step` below `length`, `body` works on `row`, which is `start + step`.

    It touches the buffers that it writes only at that row, along their `axes`. There are `size` rows in all.
    """

    groups: dict[Var, Expr]
    step: Var
    length: Expr
    start: Expr
    size: Expr
    row: Var
    body: Body
    axes: dict[Buffer, int]


def as_groups(nest: Stmt, facts: Facts) -> Groups | str:
    """The top-level `nest` as groups of rows, or why it is none."""
    loops, body = loop_chain(nest)
    if any(loop.thread for loop in loops) or isinstance(loaded := loaded_loop(loops, facts), str):
        return "it is no plain nest with one loaded extent"
    groups = {var: n for var, n in ranges_of(loops).items() if var in variables(loaded.extent)}
    body = rewrite_stmts(body, _without_spatial_iterators)
    own = {stmt.buffer for stmt in statements(body) if isinstance(stmt, Alloc)}
    targets = [store.target for store in stores(body) if store.buffer not in own]
    position = next((i for target in targets for i in target.indices if loaded.var in variables(i)), None)
    if position is None or not footprint(nest).writes.isdisjoint(buffers_read(loaded.extent)):
        return "its steps do not store rows of their own, between bounds that stay as they are"
    axes = {e.buffer: e.indices.index(position) for e in targets if position in e.indices}
    written = {target.buffer for target in targets}
    for element in (e for e in (*targets, *loads(body)) if e.buffer in written):
        rest = [i for axis, i in enumerate(element.indices) if axis != axes.get(element.buffer)]
        is_own = element.buffer in axes and element.indices[axes[element.buffer]] == position
        if not is_own or any(var in groups for subscript in rest for var in variables(subscript)):
            return f"it touches `{element.buffer.name}` elsewhere than at the row of its step"
    size, inner = (
        targets[0].buffer.shape[axes[targets[0].buffer]],
        set(declared_variables((nest,))) - {*groups, loaded.var},
    )
    along = Load(Buffer("rows", (size,), position.dtype), (position,))
    placement = placement_of([along], loaded.var, loaded.extent, inner, facts.with_loops(groups))
    if (
        placement is None
        or loaded.var not in summands(position)
        or written.intersection(buffers_read(placement.start))
    ):
        return "its rows do not follow one another from a start that each group has"
    if any(
        block.init
        and any(
            loaded.var in variables(it.value) or groups.keys() & set(variables(it.value))
            for it in block.iters
        )
        for block in blocks(body)
    ):
        return "an init goes by its groups"
    row = Var("row", size.dtype)
    others = [loop for loop in loops if loop is not loaded and loop.var not in groups]
    body = wrap(others, map_exprs(body, lambda expr: swap(expr, {position: cast(position.dtype, row)})))
    return Groups(groups, loaded.var, loaded.extent, placement.start, size, row, body, axes)


def _without_spatial_iterators(stmt: Stmt) -> Body:
    if not isinstance(stmt, Block):
        return (stmt,)
    values = {it.var: it.value for it in stmt.iters if it.kind != "reduce"}
    steps = tuple(
        replace(it, extent=substitute(it.extent, values)) for it in stmt.iters if it.kind == "reduce"
    )
    init, body = substitute_body(stmt.init, values), substitute_body(stmt.body, values)
    return (
        (replace(stmt, iters=steps, init=init, body=body),) if steps else guarded(stmt.predicate, init + body)
    )
