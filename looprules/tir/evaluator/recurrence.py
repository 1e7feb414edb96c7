"""Statements that update a few elements again and again, as an argmax does.

Whatever does not depend on those elements is computed for all lanes at once. The rest runs in order, side by
side for lanes that update different elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import TypeAlias

import numpy as np

from looprules.errors import EvaluationError
from looprules.tir.build import const
from looprules.tir.evaluator.expressions import Expressions, as_select
from looprules.tir.evaluator.lanes import Lanes
from looprules.tir.evaluator.operations import DIVISIONS, Array, Value, operation
from looprules.tir.nodes import Binary, Body, Call, Cast, Expr, If, Let, Load, Select, Store, Var
from looprules.tir.visit import loads, map_operands, operands, statements, stores, subexprs

# Substituting locals can double an expression with each one.
MAX_NODES = 1000
# Arithmetic on fewer elements than this is quicker one scalar at a time.
MIN_ARRAY = 8
# How many scalar steps to take before looking whether they changed anything.
STRETCH = 64

# From the cells' values, followed by the terms' values in one lane, to a value.
Step: TypeAlias = Callable[[Sequence[Value]], Value]


@dataclass(frozen=True)
class Recurrence:
    """Each of `cells` takes the value of its update, all at once. `checks` only have to be computable."""

    cells: tuple[Load, ...]
    updates: tuple[Expr, ...]
    checks: tuple[Expr, ...]


class _NoRecurrence(Exception):
    pass


def as_recurrence(body: Body) -> Recurrence | None:
    """`body` as a recurrence, if it has no loops and uses only one element of each buffer that it writes."""
    if not all(isinstance(stmt, Let | Store | If) for stmt in statements(body)):
        return None
    written = {store.buffer for store in stores(body)}
    state: dict[Load, Expr] = {}
    local: dict[Var, Expr] = {}

    def resolve(expr: Expr) -> Expr:
        expr = local.get(expr, expr) if isinstance(expr, Var) else map_operands(expr, resolve)
        if next(islice(subexprs(expr), MAX_NODES, None), None) is not None:
            raise _NoRecurrence
        return expr

    def current(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer in written:
            cell = cell_of(expr)
            return state.get(cell, cell)
        return resolve(expr) if isinstance(expr, Var) else resolve(map_operands(expr, current))

    def cell_of(access: Load | Store) -> Load:
        return Load(access.buffer, tuple(map(current, access.indices)))

    def trace(body: Body) -> list[Expr]:
        """Updates `state`, and returns every value that `body` computes."""
        computed = []
        for stmt in body:
            if isinstance(stmt, Let):
                local[stmt.var] = current(stmt.value)
                computed.append(local[stmt.var])
            elif isinstance(stmt, Store):
                computed.append(current(stmt.value))
                state[cell_of(stmt)] = computed[-1]
            elif isinstance(stmt, If):
                test, before = current(stmt.condition), dict(state)
                computed += [test, *(Select(test, e, const(0, e.dtype)) for e in trace(stmt.then))]
                then = dict(state)
                state.clear()
                state.update(before)
                computed += [Select(test, const(0, e.dtype), e) for e in trace(stmt.otherwise)]
                for cell in then | state:
                    state[cell] = resolve(Select(test, then.get(cell, cell), state.get(cell, cell)))
        return computed

    try:
        checks = trace(body)
    except _NoRecurrence:
        return None
    accesses = [load for expr in (*checks, *state) for load in loads(expr)]
    if len(state) != len(written) or any(load.buffer in written and load not in state for load in accesses):
        return None
    if any(inner.buffer in written for load in accesses for inner in loads(load)[1:]):
        return None
    return Recurrence(tuple(state), tuple(state.values()), tuple(checks)) if state else None


def run_recurrence(recurrence: Recurrence, expressions: Expressions, lanes: Lanes) -> bool:
    """Returns False, having stored nothing, if the lanes do not allow it."""
    steps = _Steps(recurrence.cells, expressions, lanes)
    try:
        # These run under fewer conditions than in the program, so an error here need not be the program's.
        places = [expressions.locate(cell, lanes) for cell in recurrence.cells]
        updates = [steps.compile(update, np.True_) for update in recurrence.updates]
        for check in recurrence.checks:
            steps.compile(check, np.True_)
    except (EvaluationError, _NoRecurrence):
        return False

    # A chain is the lanes that share their cells. The longest chains come first.
    addresses = [lanes.spread(address) for _, address in places]
    order = np.argsort(addresses[0], kind="stable")
    changes = [np.diff(address[order], prepend=-1) != 0 for address in addresses]
    starts = np.flatnonzero(changes[0])
    lengths = np.diff(starts, append=lanes.count)
    by_length = np.argsort(-lengths, kind="stable")
    starts, lengths = starts[by_length], lengths[by_length]
    heads = [address[order[starts]] for address in addresses]
    if any((c != changes[0]).any() for c in changes) or any(len(np.unique(h)) < len(h) for h in heads):
        return False

    for memory, address in places:
        memory.claim(address, lanes)
    state = [memory.data[head] for (memory, _), head in zip(places, heads, strict=True)]
    _run_chains(updates, state, [lanes.spread(term)[order] for term in steps.terms], starts, lengths)
    for (memory, _), head, values in zip(places, heads, state, strict=True):
        memory.data[head] = values
    return True


def _run_chains(
    updates: list[Step], state: list[Array], terms: list[Array], starts: Array, lengths: Array
) -> None:
    together = int(lengths[MIN_ARRAY]) if len(lengths) > MIN_ARRAY else 0
    for rank, active in enumerate(np.searchsorted(-lengths, -np.arange(together))):
        at = starts[:active] + rank
        inputs = [values[:active].copy() for values in state] + [term[at] for term in terms]
        for values, update in zip(state, updates, strict=True):
            values[:active] = update(inputs)
    for chain in np.flatnonzero(lengths > together):
        rest = slice(starts[chain] + together, starts[chain] + lengths[chain])
        scalars = [values[chain] for values in state]
        scalars = _run_chain(updates, scalars, [term[rest] for term in terms], rest.stop - rest.start)
        for values, scalar in zip(state, scalars, strict=True):
            values[chain] = scalar


def _run_chain(updates: list[Step], state: list[Value], terms: list[Array], length: int) -> list[Value]:
    done = 0
    while done < length:
        before, stop = state, min(done + STRETCH, length)
        for row in zip(*(term[done:stop] for term in terms), range(done, stop), strict=True):
            inputs = [*state, *row]
            state = [update(inputs) for update in updates]
        done, ahead = stop, STRETCH
        # A state that has settled, like the best so far of a long search, can skip to its next change.
        settled = not np.any(_differs(state, before))
        while settled and done < length:
            ahead = min(4 * ahead, length - done)
            inputs = [*state, *(term[done : done + ahead] for term in terms)]
            changes = np.flatnonzero(_differs([update(inputs) for update in updates], state))
            settled = not len(changes)
            done += ahead if settled else int(changes[0])
    return state


def _differs(new: list[Value], old: list[Value]) -> Value:
    """Compares bits, which tell 0.0 from -0.0 and find a NaN equal to itself."""
    differs = np.False_
    for a, b in zip(new, old, strict=True):
        differs = differs | (np.asarray(a).view(f"u{a.itemsize}") != np.asarray(b).view(f"u{b.itemsize}"))
    return differs


class _Steps:
    """Splits expressions into `terms`, which no cell affects, and steps that compute the rest from them."""

    def __init__(self, cells: tuple[Load, ...], expressions: Expressions, lanes: Lanes) -> None:
        self.terms: list[Value] = []
        self._cells, self._expressions, self._lanes = cells, expressions, lanes
        self._unmasked: dict[Expr, Step] = {cell: itemgetter(i) for i, cell in enumerate(cells)}

    def compile(self, expr: Expr, mask: Value) -> Step:
        """`mask` holds in at least those lanes that need the value."""
        if expr in self._unmasked:
            return self._unmasked[expr]
        step = self._term(expr, mask) if self._is_term(expr) else self._step(expr, mask)
        if mask.all():
            self._unmasked[expr] = step
        return step

    def _is_term(self, expr: Expr) -> bool:
        return not any(load in self._cells for load in loads(expr))

    def _term(self, expr: Expr, mask: Value) -> Step:
        self.terms.append(self._expressions.masked(expr, self._lanes, mask))
        return itemgetter(len(self._cells) + len(self.terms) - 1)

    def _step(self, expr: Expr, mask: Value) -> Step:
        if (select := as_select(expr)) is not None:
            masks = (mask, mask)
            if self._is_term(select.condition):
                holds = self._expressions.masked(select.condition, self._lanes, mask)
                masks = (mask & holds, mask & ~holds)
            arms = map(self.compile, (select.then, select.otherwise), masks)
            return _choice(self.compile(select.condition, mask), *arms)
        if not isinstance(expr, Binary | Cast | Call) or (isinstance(expr, Binary) and expr.op in DIVISIONS):
            raise _NoRecurrence  # A step must not fail: `_choice` may take both arms.
        apply, steps = operation(expr), [self.compile(operand, mask) for operand in operands(expr)]
        if len(steps) == 2:
            a, b = steps
            return lambda inputs: apply(a(inputs), b(inputs))
        return lambda inputs: apply(*[step(inputs) for step in steps])


def _choice(condition: Step, then: Step, otherwise: Step) -> Step:
    def choose(inputs: Sequence[Value]) -> Value:
        holds = condition(inputs)
        if holds.ndim:
            return np.where(holds, then(inputs), otherwise(inputs))
        return then(inputs) if holds else otherwise(inputs)

    return choose
