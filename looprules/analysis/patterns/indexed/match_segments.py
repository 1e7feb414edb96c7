"""Recognises segmented updates: each result takes a number of steps that is loaded, as a row of CSR does."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import tells_apart
from looprules.analysis.patterns.assignments import net_updates
from looprules.analysis.patterns.match_reduction import Reduction, match_reduction
from looprules.tir.build import as_int, flat_index, index, or_zero, product, summands, within_shape
from looprules.tir.nests import lone_block, ranges_of
from looprules.tir.nodes import TRUE, Binary, Block, Body, Const, Expr, Load, Loop, Select, Stmt, Var
from looprules.tir.visit import (
    always_computed,
    buffers_read,
    loads,
    substitute,
    substitute_body,
    variables,
)


@dataclass(frozen=True)
class Placement:
    """Step `k` of a segment reads position `start + k` of an array with `size` positions."""

    start: Expr
    size: Expr


@dataclass(frozen=True, eq=False)
class Segments:
    """Each point of `rows` and `columns` runs `body` for each of `steps`. All is in terms of the nest's loops.

    The first of `steps` has the loaded extent, which depends on `rows` alone. The points have `targets` of their
    own, which begin at `init`, if there is one. With no `reduction`, the order of the steps matters.
    """

    block: Block
    outside: Facts
    rows: dict[Var, Expr]
    columns: dict[Var, Expr]
    steps: dict[Var, Expr]
    body: Body
    targets: tuple[Load, ...]
    init: tuple[Expr, ...] | None
    reduction: Reduction | None

    @property
    def guard(self) -> Expr:
        """A segment for which this fails has no steps, and stores no init either."""
        return self.block.predicate

    @property
    def step(self) -> Var:
        return next(iter(self.steps))

    @property
    def length(self) -> Expr:
        return self.steps[self.step]

    @property
    def points(self) -> dict[Var, Expr]:
        return self.rows | self.columns

    @cached_property
    def placement(self) -> Placement | None:
        if self.guard != TRUE:
            return None
        terms = self.reduction.values if self.reduction else (net_updates(self.body) or {}).values()
        elements = [part for term in terms for part in always_computed(term) if isinstance(part, Load)]
        others = {*self.columns, *self.steps} - {self.step}
        return placement_of(elements, self.step, self.length, others, self.outside.with_loops(self.rows))


def placement_of(
    elements: list[Load], step: Var, length: Expr, others: set[Var], facts: Facts
) -> Placement | None:
    """Where the first of `elements` that `step` walks along has it, by subscripts without the loops `others`.

    Its start can be computed wherever `length` is, even for an empty segment.
    """
    known = set(always_computed(length))
    for element in elements:
        for axis in range(len(element.indices)):
            subscript, extent = in_rows(element.indices[axis], element.buffer.shape[axis], step)
            rest = [term for term in summands(subscript) if term is not step]
            indices, shape = (
                [*element.indices[:axis], sum(rest, index(0))],
                [*element.buffer.shape[:axis], extent],
            )
            used = {var for value in indices for var in variables(value)}
            if len(rest) + 1 != len(summands(subscript)) or used & {step, *others}:
                continue
            if all(e in known or facts.prove(within_shape(e)) for value in indices for e in loads(value)):
                return Placement(flat_index(indices, shape), facts.simplify_index(product(shape)))
    return None


def in_rows(subscript: Expr, extent: Expr, step: Var) -> tuple[Expr, Expr]:
    """For a flat `row * 64 + j`, where `step` moves the row: that row, and how many there are."""
    match [term for term in summands(subscript) if step in variables(term)]:
        case [Binary("*", row, Const(value=int(stride)))] if stride > 0:
            return in_rows(row, extent // stride, step)
    return subscript, extent


def as_segments(nest: Stmt, facts: Facts) -> Segments | str:
    """The top-level `nest` as segments, or why it is none."""
    loops, block = lone_block(nest)
    if block is None:
        return "it is not alone in a plain loop nest"
    if isinstance(loaded := loaded_loop(loops, facts), str):
        return loaded
    bindings = block.bindings
    body = substitute_body(block.body, bindings)
    updates = net_updates(body)
    is_skipped = isinstance(loaded.extent, Select) and loaded.extent == or_zero(
        block.predicate, loaded.extent.then
    )
    if not updates or not (block.predicate == TRUE or is_skipped):
        return "it does more than update one element of each buffer"
    if {e.buffer for e in updates} & {
        b for e in (loaded.extent, *bindings.values()) for b in buffers_read(e)
    }:
        return "it changes its own bounds"
    ranges = ranges_of(loops)
    points = {var: n for var, n in ranges.items() if any(var in variables(target) for target in updates)}
    points |= {var: n for var, n in ranges.items() if as_int(n) == 1}
    steps = {var: n for var, n in ranges.items() if var not in points}
    if next(iter(steps), None) is not loaded.var:
        return "the loop with the loaded extent is not the outermost of those that update one result"
    moving = {var for var, n in points.items() if as_int(n) != 1}
    for target in updates:
        exists = not any(map(loads, target.indices)) and facts.with_loops(points).prove(within_shape(target))
        if not exists or not tells_apart(target.indices, points, facts):
            return f"its points are not proved to have an element of `{target.buffer.name}` each"

    reducing = [it.value for it in block.iters if it.kind == "reduce"]
    reduction = match_reduction(block, facts)
    is_plain = reduction is not None and set(steps) <= set(reducing) <= set(ranges) - moving
    # Whether an init runs with no steps goes by the extents that the block declares.
    declared = {it.value: substitute(it.extent, bindings) for it in block.iters}
    is_plain &= not block.init or all(
        var in declared and facts.equal(declared[var], n) for var, n in steps.items()
    )
    if not is_plain and (block.init or (reducing and any(target.dtype.is_half for target in updates))):
        return "its init, or where its 16-bit sum rounds, goes by other axes than its steps"
    if reduction is not None:
        values = tuple(substitute(value, bindings) for value in reduction.values)
        starts = reduction.init and tuple(substitute(value, bindings) for value in reduction.init)
        reduction = replace(reduction, targets=tuple(updates), values=values, init=starts)
    init = reduction.init if reduction else None
    # A 16-bit sum that no reduce axis declares rounds at each step.
    if reduction and (reduction.ordered or not is_plain):
        if is_plain and any(slot.is_half_sum for slot in reduction.reducer.slots):
            return "it has both a 16-bit sum and a result that depends on the order of its steps"
        reduction = None
    rows = {var: n for var, n in points.items() if var in variables(loaded.extent)}
    columns = {var: n for var, n in points.items() if var not in rows}
    return Segments(block, facts, rows, columns, steps, body, tuple(updates), init, reduction)


def loaded_loop(loops: list[Loop], facts: Facts) -> Loop | str:
    """The one of `loops` whose extent is loaded, if those of the others are fixed."""
    loaded, own = [loop for loop in loops if loads(loop.extent)], ranges_of(loops).keys()
    if len(loaded) != 1:
        return f"{len(loaded) or 'none'} of its loops have a loaded extent"
    fixed = (loop.extent for loop in loops if loop is not loaded[0])
    if any(own & set(variables(extent)) or not facts.prove(extent >= 0) for extent in fixed):
        return "its other loops do not have fixed extents"
    return loaded[0]
