"""Top-k by repeated argmax: each round finds the best element among those that have not won before.

We run the rounds with symbols for their winners. Whatever keeps an earlier winner out, be it a test of its index,
a mask, or the order itself, then shows in the condition under which a round looks at an element.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, permutations
from typing import Literal, TypeAlias

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.patterns.match_argmax import Choice, bare, match_choice
from looprules.analysis.patterns.top_k.first_element import first_and_later, takes_any, without_seed, worst
from looprules.analysis.patterns.top_k.partial_evaluation import Machine, NotFollowed, compared
from looprules.analysis.patterns.top_k.top_k import MAX_K, TopK, filled_with, rows_are_apart
from looprules.tir.build import as_int, cast, const, eq
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    COMPARISONS,
    FALSE,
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
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import (
    buffers_allocated,
    buffers_written,
    declared_variables,
    loads,
    map_exprs,
    stores,
    subexprs,
    substitute,
    substitute_body,
    swap,
    variables,
)

# How a round keeps earlier winners out: by their positions, by coming after the last in the order, or by a
# strictly worse value.
Exclusion: TypeAlias = Literal["position", "order", "value"]
# For some pairs, what the sign of their difference may be.
_Signs: TypeAlias = Mapping[tuple[Expr, Expr], Sequence[float]]


def match_rounds(block: Block, earlier: Body, facts: Facts) -> TopK | None:
    """`block`, whose iterators are its loops in their order, as a top-k. `earlier` are the nests before it."""
    *rows, rank = block.iters
    body = tuple(_opened(block.body))
    at = next((n for n, stmt in enumerate(body) if isinstance(stmt, Loop)), None)
    k = as_int(rank.extent) or 0
    if at is None or block.init or not 2 <= k <= MAX_K or not isinstance(search := body[at], Loop):
        return None
    if loads(search.extent) or {it.var for it in block.iters} & set(variables(search.extent)):
        return None
    if seeded := without_seed(body[:at], search, facts.inside(block)):
        body, search = (*seeded[0], seeded[1], *body[at + 1 :]), seeded[1]
    with suppress(NotFollowed):
        machine = _Rounds(facts.inside(block).inside(search), buffers_written(body), search=search)
        machine.starts = {b: fill[1] for b in machine.written if (fill := filled_with(b, earlier, facts))}
        rounds = []
        for number in range(k):
            machine.names[rank.var] = const(number, rank.var.dtype)
            rounds.append(machine.round(body[:at], body[at + 1 :]))
        first, choice = rounds[0], rounds[0].choice
        exclusion = _exclusion(rounds, machine)
        # A round that finds nothing leaves no winner for the next one to come after.
        is_full = choice.guard == TRUE and facts.prove(search.extent >= k)
        if first.floorless and not (exclusion == "position" or (exclusion == "order" and is_full)):
            return None
        found, winner = Var("found", DType.BOOL), Var("winner", first.floor.dtype)
        results = zip(first.targets, (winner, choice.index), strict=False)
        take = tuple(Store(e.buffer, e.indices, cast(e.dtype, v)) for e, v in results if v is not None)
        store = (*body[:at], If(found, take), *body[at + 1 :])
        reach = (*body[: at + 1], *_for_each_winner(body[at + 1 :], first, search))
        if not rows_are_apart(
            {it.var: it.extent for it in rows}, (Loop(rank.var, rank.extent, reach),), facts
        ):
            return None
        return TopK(
            {it.var: it.extent for it in rows},
            {search.var: search.extent},
            k,
            choice.value,
            choice.guard,
            first.floor,
            choice.largest,
            choice.last,
            exclusion == "value",
            rank.var,
            found,
            winner,
            store,
            first.floorless,
            first.floorless or bool(seeded),
        )
    return None


def _for_each_winner(after: Body, first: _Round, search: Loop) -> Body:
    """`after` once for each position that a round can leave, so that its subscripts show what it touches."""
    at, step = first.targets[-1], Var("at", search.var.dtype)
    if (
        first.choice.index is None
        or bare(first.choice.index) != search.var
        or at.buffer in buffers_written(after)
    ):
        return after
    if not isinstance(first.no_position, Const):
        return after
    won, lost = (
        map_exprs(after, partial(swap, replacements={at: cast(at.dtype, value)}))
        for value in (step, first.no_position)
    )
    return Loop(step, search.extent, won), *lost


def _opened(body: Body) -> Iterator[Stmt]:
    """The statements without their blocks. A reduction's init goes before its loop."""
    for stmt in body:
        match stmt:
            case Block(init=()) if stmt.predicate == TRUE:
                yield from _opened(substitute_body(stmt.body, stmt.bindings))
            case Loop(body=(Block(init=(_, *_)) as inner,)) if inner.predicate == TRUE and [
                it.value for it in inner.iters if it.kind == "reduce"
            ] == [stmt.var]:
                bindings = inner.bindings
                init = substitute_body(inner.init, bindings)
                yield from (
                    (stmt,)
                    if stmt.var in variables(init)
                    else (*init, replace(stmt, body=substitute_body(inner.body, bindings)))
                )
            case Loop(body=(Block(init=()),)):
                yield replace(stmt, body=tuple(_opened(stmt.body)))
            case _:
                yield stmt


@dataclass(frozen=True)
class _Round:
    """An argmax from `floor`, into `targets`, which later rounds know as `value` and `position`.

    `before` is the memory that it starts from. If `floorless`, it takes the first element whatever that is.
    """

    choice: Choice
    floor: Const
    targets: tuple[Load, ...]
    value: Var
    position: Var
    before: Mapping[Load, Expr]
    floorless: bool
    no_position: Expr


@dataclass
class _Rounds(Machine):
    """A store at a winner's position is kept in `marks`. `starts` are the buffers that hold one literal at first."""

    search: Loop = field(kw_only=True)
    starts: Mapping[Buffer, Const] = field(default_factory=dict)
    marks: list[tuple[Load, Expr]] = field(default_factory=list)
    positions: list[Var] = field(default_factory=list)

    def store(self, element: Load, value: Expr) -> None:
        if set(self.positions).isdisjoint(variables(element)):
            super().store(element, value)
        else:
            self.marks.append((element, value))

    def load(self, element: Load) -> Expr:
        value = super().load(element)
        value = value if element in self.memory else self.starts.get(element.buffer, value)
        for mark, stored in self.marks:
            if mark.buffer is element.buffer:
                at = next(at for at in self.positions if at in variables(mark))
                here = [substitute(i, {at: self.search.var}) for i in mark.indices]
                is_own = (
                    len(loads(mark)) == 1
                    and self.search.var in inverse_of(here, self._steps, self.facts).values
                )
                if (
                    not is_own
                    or element in self.memory
                    or not all(map(self.facts.equal, here, element.indices))
                ):
                    return Var("unknown", element.dtype)
                value = Select(eq(self.search.var, at), stored, value)
        return value

    def branch(self, condition: Expr, then: Body, otherwise: Body) -> None:
        """A mark may depend on whether there is a winner: once a round has none, no later one has."""
        marks, won = len(self.marks), dict.fromkeys(self.positions, self.search.extent)
        super().branch(condition, then, otherwise)
        if len(self.marks) == marks or isinstance(condition, Const):
            return
        if otherwise or not self.facts.with_loops(won).prove(condition):
            raise NotFollowed

    @property
    def _steps(self) -> dict[Var, Expr]:
        return {self.search.var: self.search.extent}

    def round(self, before: Body, after: Body) -> _Round:
        """Runs the statements around the search, and in its place takes symbols for what it finds."""
        memory = dict(self.memory)
        self.run(before)
        own = buffers_allocated(self.search)
        targets = list(
            dict.fromkeys(store.target for store in stores(self.search) if store.buffer not in own)
        )
        inside = set(declared_variables((self.search,)))
        if not 1 <= len(targets) <= 2 or any(
            inside.intersection(variables(e)) or loads(e)[1:] for e in targets
        ):
            raise NotFollowed

        step, running = self.fork(), {e: Load(Buffer(e.buffer.name, (), e.dtype), ()) for e in targets}
        step.memory |= {self.locate(target): so_far for target, so_far in running.items()}
        step.run(self.search.body)
        updates = {so_far: step.memory[self.locate(target)] for target, so_far in running.items()}
        starts = {so_far: self.load(self.locate(target)) for target, so_far in running.items()}
        at_first, later = first_and_later(updates, starts, self.search.var, self.facts)
        choices = (
            (order, match_choice(later, *map(running.__getitem__, order))) for order in permutations(targets)
        )
        order, choice = next(((order, choice) for order, choice in choices if choice), ((), None))
        if choice is None or choice.nan == "wins":
            raise NotFollowed
        # Ties that go to the lower position go by arrival, if the search starts below all positions.
        if choice.index is not None and not choice.ordered:
            is_below = self.facts.prove(starts[running[order[1]]] <= 0)
            if choice.last or not is_below or bare(choice.index) != self.search.var:
                raise NotFollowed
        floor, floorless = starts[running[order[0]]], later != updates
        if floorless:
            floor = worst(choice)
            if not takes_any(choice, [running[e] for e in order], at_first, self.search.var, self.facts):
                raise NotFollowed
        if not isinstance(floor, Const) or math.isnan(floor.value):
            raise NotFollowed

        # The best may be stored in the narrower type that it was loaded in, and still be the same.
        narrow = _loaded_type(choice.value)
        narrow = narrow if abs(floor.value) >= narrow.highest else floor.dtype
        value, position = Var("value", narrow), Var("position", self.search.var.dtype)
        is_position = choice.index is not None and bare(choice.index) == self.search.var
        for target, result in zip(order, (value, position if is_position else Var("index")), strict=False):
            self.store(self.locate(target), cast(target.dtype, result))
        self.positions.append(position)
        self.run(after)
        return _Round(choice, floor, order, value, position, memory, floorless, starts[running[order[-1]]])


def _loaded_type(value: Expr) -> DType:
    """The type that holds `value` wherever that is no literal."""
    value = bare(value)
    if isinstance(value, Select):
        arms = {_loaded_type(arm) for arm in (value.then, value.otherwise) if not isinstance(arm, Const)}
        return arms.pop() if len(arms) == 1 else value.dtype
    return value.dtype


def _exclusion(rounds: Sequence[_Round], machine: _Rounds) -> Exclusion:
    """Raises `NotFollowed` unless each round is the first one, without the winners before it."""
    first, second = rounds[:2]
    if len({(r.floor, r.floorless, r.choice.largest, r.choice.last, r.choice.index) for r in rounds}) > 1:
        raise NotFollowed
    step, any_order = machine.search.var, (-1, 1)

    def given(each: _Round, signs: _Signs) -> tuple[Expr, Expr] | None:
        """The guard and the value that `signs` leave, or None if they rule the element out."""

        def oracle(condition: Expr) -> Expr:
            if isinstance(condition, Binary) and condition.op in COMPARISONS:
                a, b = bare(condition.a), bare(condition.b)
                known = signs.get((a, b)) or [-sign for sign in signs.get((b, a), ())]
                if (truth := compared(condition.op, known)) is not None:
                    return truth
            return condition

        guard, value = map(Machine(machine.facts, (), oracle).value, (each.choice.guard, each.choice.value))
        if isinstance(value, Const) and not each.floorless:
            gain = (value.value - each.floor.value) * (1 if each.choice.largest else -1)
            guard = guard if gain > 0 or (value == each.floor and each.choice.last) else FALSE
        return None if guard == FALSE else (guard, value)

    wanted = given(first, {})
    if all(
        given(each, {(step, won.position): any_order for won in rounds[:n]}) == wanted
        and not any(given(each, {(step, won.position): [0]}) for won in rounds[:n])
        for n, each in enumerate(rounds)
    ):
        return "position"

    tests = (e for part in (second.choice.guard, second.choice.value) for e in subexprs(part))
    pairs = ({bare(e.a), bare(e.b)} for e in tests if isinstance(e, Binary) and e.op in COMPARISONS)
    x = next(
        (next(iter(pair - {first.value})) for pair in pairs if first.value in pair and len(pair) == 2), None
    )
    if x is None or first.choice.last:
        raise NotFollowed
    better = 1 if first.choice.largest else -1
    below = given(second, {(x, first.value): [-better]})
    if below is None or bare(below[1]) != x or not (below == wanted or _starts_above(first, second, machine)):
        raise NotFollowed
    ties = set()
    for won, each in pairwise(rounds):
        cases = [given(each, {(x, won.value): [sign]}) for sign in (-better, better)]
        tied = [given(each, {(x, won.value): [0], (step, won.position): signs}) for signs in ([1], [-1], [0])]
        if cases != [below, None] or tied not in ([below, None, None], [None] * 3):
            raise NotFollowed
        ties.add(tied[0])
    if len(ties) > 1:
        raise NotFollowed
    return "value" if None in ties else "order"


def _starts_above(first: _Round, second: _Round, machine: _Rounds) -> bool:
    """Whether the first round is like the second, with literals in the place of a winner: `last = inf`."""
    literals: dict[Var, Expr] = {}
    for element, held in second.before.items():
        start = machine.starts.get(element.buffer)
        if start is not None and held in (first.value, first.position) and isinstance(held, Var):
            literals[held] = start
    ours, theirs = ((each.choice.guard, each.choice.value) for each in (first, second))
    return ours == tuple(Machine(machine.facts, (), names=literals).value(part) for part in theirs)
