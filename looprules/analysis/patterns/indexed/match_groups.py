"""Recognises groups of rows: a loop between loaded bounds, each of whose iterations has a row of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.dependence import Independent, dependence_between
from looprules.analysis.patterns.assignments import net_updates
from looprules.analysis.patterns.indexed.match_segments import Placement, in_rows, loaded_loop, placement_of
from looprules.analysis.patterns.match_reduction import match_updates
from looprules.tir.build import cast, within_shape
from looprules.tir.nests import guarded, loop_chain, ranges_of, wrap
from looprules.tir.nodes import Block, Body, Buffer, Expr, Load, Loop, Stmt, Var
from looprules.tir.visit import (
    blocks,
    buffers_allocated,
    buffers_read,
    buffers_written,
    declared_variables,
    loads,
    map_exprs,
    rewrite_stmts,
    stores,
    substitute,
    substitute_body,
    swap,
    variables,
)


@dataclass(frozen=True, eq=False)
class Groups:
    """For each point of `groups` and each `step` below `length`, `body` works on `row`, which is `start + step`.

    There are `size` rows in all. If it touches the buffers that it writes only at that row, `axes` says along which.
    Each of `state` is an element of the group's own, which the innermost loop of `body` carries from row to row.
    """

    groups: dict[Var, Expr]
    step: Var
    length: Expr
    start: Expr
    size: Expr
    row: Var
    body: Body
    axes: dict[Buffer, int]
    state: tuple[Load, ...]

    @cached_property
    def term(self) -> Expr | None:
        """What each row adds to the state, if that is all that it does."""
        updates = net_updates(loop_chain(Loop(self.row, self.size, self.body))[1]) or {}
        if len(updates) != 1 or tuple(updates) != self.state or self.state[0].dtype.is_half:
            return None
        found = match_updates(updates, {target: target for target in updates})
        return found.values[0] if found and found.reducer.kinds == ("sum",) else None


def as_groups(nest: Stmt, facts: Facts) -> Groups | str:
    """The top-level `nest` as groups of rows, or why it is none."""
    loops, body = loop_chain(nest)
    if any(loop.thread for loop in loops) or isinstance(loaded := loaded_loop(loops, facts), str):
        return "it is no plain nest with one loaded extent"
    groups = {var: n for var, n in ranges_of(loops).items() if var in variables(loaded.extent)}
    body, step = rewrite_stmts(body, partial(_with_inner_iterators, loaded.var)), loaded.var
    own = buffers_allocated(body)
    targets = [store.target for store in stores(body) if store.buffer not in own]
    written = {target.buffer for target in targets}
    touched = list(dict.fromkeys(e for e in (*targets, *loads(body)) if e.buffer in written))
    if any(
        block.init and any({step, *groups} & set(variables(it.value)) for it in block.iters)
        for block in blocks(body)
    ):
        return "an init goes by its groups"

    inner, known = set(declared_variables((nest,))) - {*groups, step}, facts.with_loops(groups)
    position, placement = next(_positions([*targets, *loads(body)], loaded, inner, known), (None, None))
    if position is None or placement is None:
        return "its rows do not follow one another from a start that each group has"
    if any(written.intersection(buffers_read(bound)) for bound in (loaded.extent, placement.start)):
        return "it changes its own bounds"

    axes = _row_axes(touched, position, groups)
    others = [loop for loop in loops if loop is not loaded and loop.var not in groups]
    passed = [loop.var for loop in loops[: loops.index(loaded)] if loop in others]
    found = accesses(nest)
    if not axes and not isinstance(dependence_between(found, found, passed, facts), Independent):
        return "the loops around its rows cannot go inside them"
    if not axes and any(step in variables(it.value) for block in blocks(body) for it in block.iters):
        return "it reduces over its rows"
    subscripts = {*groups, *(loop.var for loop in others)}
    state = tuple(
        e
        for e in touched
        if groups
        and not any(isinstance(stmt, Loop | Block) for stmt in body)
        and set(e.indices) == subscripts
        and known.with_loops(ranges_of(others)).prove(within_shape(e))
        and sum(other.buffer is e.buffer for other in touched) == 1
    )
    if not 0 < len(state) == len(touched) and not any(step in variables(target) for target in targets):
        return "its steps do not store rows of their own"
    row = Var("row", placement.size.dtype)
    body = map_exprs(body, lambda expr: swap(expr, {position: cast(position.dtype, row)}))
    return Groups(
        groups, step, loaded.extent, placement.start, placement.size, row, wrap(others, body), axes, state
    )


def _positions(
    elements: list[Load], loaded: Loop, inner: set[Var], facts: Facts
) -> Iterator[tuple[Expr, Placement]]:
    """The parts of subscripts that are `start + step`, each with the extent that it walks along."""
    for element in elements:
        for subscript, extent in zip(element.indices, element.buffer.shape, strict=True):
            position, size = in_rows(subscript, extent, loaded.var)
            along = Load(Buffer("rows", (size,), position.dtype), (position,))
            found = placement_of([along], loaded.var, loaded.extent, inner, facts)
            if found and (loads(found.start) or element is elements[0]):
                yield position, found


def _row_axes(touched: list[Load], position: Expr, groups: Mapping[Var, Expr]) -> dict[Buffer, int]:
    axes = {e.buffer: e.indices.index(position) for e in touched if position in e.indices}
    for element in touched:
        rest = [i for axis, i in enumerate(element.indices) if axis != axes.get(element.buffer)]
        is_own = element.buffer in axes and element.indices[axes[element.buffer]] == position
        if not is_own or any(var in groups for subscript in rest for var in variables(subscript)):
            return {}
    return axes


def _with_inner_iterators(step: Var, stmt: Stmt) -> Body:
    """A block keeps only the iterators that it reduces over, but for a `step` that neither starts nor rounds it."""
    if not isinstance(stmt, Block):
        return (stmt,)
    is_plain = not stmt.init and not any(buffer.dtype.is_half for buffer in buffers_written(stmt))
    values = {it.var: it.value for it in stmt.iters if it.kind != "reduce" or (is_plain and it.value is step)}
    steps = tuple(
        replace(it, extent=substitute(it.extent, values)) for it in stmt.iters if it.var not in values
    )
    init, body = substitute_body(stmt.init, values), substitute_body(stmt.body, values)
    return (
        (replace(stmt, iters=steps, init=init, body=body),) if steps else guarded(stmt.predicate, init + body)
    )
