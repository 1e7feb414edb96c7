"""Top-k by insertion: each step puts its element into a sorted list, and the worst one drops out.

A step only compares and copies, so it can tell no more than where its element belongs in the list. We run it
once for each such place, and once for a NaN, on a list of symbols.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.match_argmax import bare
from looprules.analysis.patterns.top_k.partial_evaluation import Join, Machine, NotFollowed, Oracle, compared
from looprules.analysis.patterns.top_k.top_k import MAX_K, TopK, filled_with, rows_are_apart
from looprules.tir.build import all_of, as_int, cast, const, eq, index, negate, select
from looprules.tir.dtypes import DType, holds_exactly
from looprules.tir.nodes import (
    COMPARISONS,
    TRUE,
    Binary,
    Block,
    Body,
    Buffer,
    Const,
    Expr,
    If,
    Load,
    Loop,
    Select,
    Store,
    Var,
)
from looprules.tir.visit import (
    buffers_allocated,
    buffers_read,
    buffers_written,
    map_exprs,
    rewrite,
    substitute,
    variables,
)

# Each condition on the element alone doubles the runs.
MAX_GUARDS = 3


def match_insertion(block: Block, earlier: Body, facts: Facts) -> TopK | None:
    """`block`, whose iterators are its loops in their order, as a top-k. `earlier` are the nests before it."""
    private = buffers_allocated(block)
    state = [buffer for buffer in buffers_written(block.body) if buffer not in private]
    body = map_exprs(block.body, lambda expr: rewrite(expr, partial(_as_choice, state)))
    step = _Step(body, facts.inside(block), {*state, *private}, state)
    for largest, last_ties, descending in product((True, False), (False, True), (True, False)):
        with suppress(NotFollowed):
            order = _Order(largest, last_ties, descending)
            lists, guard = step.discover(order)
            if top_k := _described(block, lists, guard, order, earlier, facts):
                step.check(order, lists, guard, range(top_k.k + 1))
                with suppress(NotFollowed):
                    step.check(order, lists, guard, [None] if top_k.value.dtype.is_float else [])
                    return replace(top_k, numbers_only=body != block.body)
                return replace(top_k, numbers_only=True)
    return None


def _as_choice(state: Sequence[Buffer], expr: Expr) -> Expr:
    """A maximum or a minimum of the state by a comparison, which is the same but for NaN."""
    if isinstance(expr, Binary) and expr.op in ("min", "max") and set(state) & set(buffers_read(expr)):
        return Select(Binary(">" if expr.op == "max" else "<", expr.a, expr.b), expr.a, expr.b)
    return expr


@dataclass(frozen=True)
class _Order:
    """A guess at the order of the list. If `descending`, the best element lies first in memory."""

    largest: bool
    last_ties: bool
    descending: bool


@dataclass(frozen=True)
class _List:
    """Elements, best first, and what a step offers to them. The first list is compared, and others follow it."""

    cells: tuple[Load, ...]
    offer: Expr


@dataclass
class _Step:
    body: Body
    facts: Facts
    written: set[Buffer]
    state: Sequence[Buffer]

    def discover(self, order: _Order) -> tuple[list[_List], Mapping[Expr, bool]]:
        """An element that beats all moves each cell to the next, which shows the lists. Also finds the guards."""
        offers: list[Expr] = []
        guards: list[Expr] = []

        def rank(element: Expr) -> tuple[int, ...]:
            if not isinstance(element, Load) or element.buffer not in self.state:
                offers.append(element)
                return (-1,)
            constants = (self.facts.terms(i)[1] for i in element.indices)
            return (self.state.index(element.buffer), *(n if order.descending else -n for n in constants))

        def oracle(truths: Sequence[bool], condition: Expr) -> Expr:
            if self.is_free(condition):
                guards.extend({condition} - set(guards))
                return const(truths[min(guards.index(condition), MAX_GUARDS - 1)], DType.BOOL)
            if not isinstance(condition, Binary) or condition.op not in COMPARISONS:
                raise NotFollowed
            a, b = bare(condition.a), bare(condition.b)
            sign = ((rank(a) < rank(b)) - (rank(a) > rank(b))) * (1 if order.largest else -1)
            if (truth := compared(condition.op, [sign])) is None:
                raise NotFollowed
            return truth

        for truths in product((True, False), repeat=MAX_GUARDS):
            moved = self._run(partial(oracle, truths))
            if moved and len(set(offers)) == 1 and len(guards) <= MAX_GUARDS:
                return _lists(moved, offers[0], self), dict(zip(guards, truths, strict=False))
            if moved or not guards:
                break
        raise NotFollowed

    def check(
        self, order: _Order, lists: Sequence[_List], guard: Mapping[Expr, bool], places: Sequence[int | None]
    ) -> None:
        """Raises `NotFollowed` unless the step inserts at each of `places`, and only where `guard` holds."""
        for truths, place in product(product((True, False), repeat=len(guard)), places):
            known = dict(zip(guard, truths, strict=True))
            wanted = {
                cell: before
                for each in lists
                if known == guard and place is not None
                for cell, before in zip(each.cells[place:], (each.offer, *each.cells[place:]), strict=False)
            }
            case = _Case(order, lists[0], place, known, has_followers=len(lists) > 1)
            if self._run(case.decide, case.join) != wanted:
                raise NotFollowed

    def is_free(self, expr: Expr) -> bool:
        return self.written.isdisjoint(buffers_read(expr))

    def _run(self, oracle: Oracle, join: Join = Select) -> dict[Load, Expr]:
        """What the step changes of the state."""
        machine = Machine(self.facts, self.written, oracle, join=join)
        machine.run(self.body)
        changed = ((cell, bare(new)) for cell, new in machine.memory.items())
        return {cell: new for cell, new in changed if cell.buffer in self.state and new != cell}


def _lists(moved: Mapping[Load, Expr], compared_offer: Expr, step: _Step) -> list[_List]:
    follower = {old: cell for cell, old in moved.items()}
    lists = []
    for head, offer in moved.items():
        if step.is_free(offer):
            cells = [head]
            while cells[-1] in follower and len(cells) <= MAX_K:
                cells.append(follower[cells[-1]])
            lists.append(_List(tuple(cells), offer))
    lists.sort(key=lambda each: each.offer != compared_offer)
    if not lists or lists[0].offer != compared_offer or len({len(each.cells) for each in lists}) > 1:
        raise NotFollowed
    if len(lists) * len(lists[0].cells) != len(moved) or len(lists[0].cells) > MAX_K:
        raise NotFollowed
    return lists


@dataclass(frozen=True)
class _Case:
    """A sorted list, with any ties, and an element that belongs at `place`, or is NaN if that is None."""

    order: _Order
    values: _List
    place: int | None
    guards: Mapping[Expr, bool]
    has_followers: bool

    def decide(self, condition: Expr) -> Expr:
        if condition in self.guards:
            return const(self.guards[condition], DType.BOOL)
        if not isinstance(condition, Binary) or condition.op not in COMPARISONS:
            raise NotFollowed
        a, b = bare(condition.a), bare(condition.b)
        truth = compared(condition.op, self._signs(a, b))
        return condition if truth is None else truth

    def join(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        """A test that only a tie leaves open is harmless, if a tie makes its two outcomes the same."""
        if not isinstance(condition, Binary) or condition.op not in COMPARISONS or self.has_followers:
            raise NotFollowed
        a, b = bare(condition.a), bare(condition.b)
        if {bare(then), bare(otherwise)} != {a, b}:
            raise NotFollowed
        strictly = compared(condition.op, [sign for sign in self._signs(a, b) if sign])
        return then if strictly == TRUE else otherwise

    def _signs(self, a: Expr, b: Expr) -> list[float]:
        """What the sign of `a - b` may be."""
        cells, offer = self.values.cells, self.values.offer
        if not all(e == offer or e in cells for e in (a, b)):
            raise NotFollowed
        if self.place is None and offer in (a, b):
            return [math.nan]
        place = -1 if self.place is None else self.place
        first, second = (place - 0.5 if e == offer else cells.index(e) for e in (a, b))
        if first == second:
            return [0]
        # The offer ties with the cells ahead of it if ties go to the first, and else with those behind it.
        edge = place - (0.75 if self.order.last_ties else 0.25)
        sign = 1 if (first < second) == self.order.largest else -1
        return [sign] if min(first, second) < edge < max(first, second) else [sign, 0]


def _described(
    block: Block,
    lists: Sequence[_List],
    guard: Mapping[Expr, bool],
    order: _Order,
    earlier: Body,
    facts: Facts,
) -> TopK | None:
    addressing = {var for each in lists for cell in each.cells for var in variables(cell)}
    rows = {it.var: it.extent for it in block.iters if it.var in addressing or as_int(it.extent) == 1}
    steps = {it.var: it.extent for it in block.iters if it.var not in rows}
    init = Machine(facts.inside(block), buffers_written(block.init))
    init.run(block.init)
    if not init.memory.keys() <= {cell for each in lists for cell in each.cells}:
        return None
    starts = [_start(each.cells, init, earlier, facts) for each in lists]
    value, floor = lists[0].offer, starts[0]
    if not steps or floor is None or math.isnan(floor.value) or not holds_exactly(floor.dtype, value.dtype):
        return None
    rank, found, winner = Var("rank"), Var("found", DType.BOOL), Var("winner", floor.dtype)
    store: Body = ()
    for each, start in zip(lists, starts, strict=True):
        if start is None:
            return None
        new = select(found, cast(start.dtype, winner if each is lists[0] else each.offer), start)
        store += _store_at(each.cells, rank, new, facts.inside(block))
    # A step touches only the lists. Their results show where those lie, though its subscripts may not.
    if not rows_are_apart(rows, (Loop(rank, index(len(lists[0].cells)), store),), facts):
        return None
    mask = all_of(condition if truth else negate(condition) for condition, truth in guard.items())
    k, value = len(lists[0].cells), cast(floor.dtype, value)
    return TopK(
        rows, steps, k, value, mask, floor, order.largest, order.last_ties, False, rank, found, winner, store
    )


def _start(cells: Sequence[Load], machine: Machine, earlier: Body, facts: Facts) -> Const | None:
    """The literal that all `cells` start from, if there is one. `machine` has run the init."""
    starts: set[Expr] = set()
    for cell in cells:
        fill = None if cell.buffer in machine.written else filled_with(cell.buffer, earlier, facts)
        starts.add(fill[1] if fill else machine.load(cell))
    start = starts.pop()
    return start if isinstance(start, Const) and not starts else None


def _store_at(cells: Sequence[Load], rank: Var, value: Expr, facts: Facts) -> Body:
    """Stores `value` to the cell of that `rank`."""
    first, second = cells[0], cells[:2][-1]
    if all(cell.buffer is first.buffer for cell in cells):
        pairs = zip(first.indices, second.indices, strict=True)
        indices = tuple(facts.simplify_index(a + rank * (b - a)) for a, b in pairs)
        wanted = (
            (substitute(i, {rank: index(n)}), j)
            for n, e in enumerate(cells)
            for i, j in zip(indices, e.indices, strict=True)
        )
        if all(facts.equal(a, b) for a, b in wanted):
            return (Store(first.buffer, indices, value),)
    return tuple(If(eq(rank, n), (Store(cell.buffer, cell.indices, value),)) for n, cell in enumerate(cells))
