"""Statements that update a few elements again and again, as an argmax does.

Whatever does not depend on those elements is computed for all instances at once. The rest runs in order, side by
side for instances that update different elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from looprules.errors import EvaluationError
from looprules.tir.build import const
from looprules.tir.evaluator.chains import Step, find_chains
from looprules.tir.evaluator.expressions import Expressions, as_select
from looprules.tir.evaluator.instances import Instances
from looprules.tir.nodes import DIVISIONS, Binary, Body, Call, Cast, Expr, If, Let, Load, Select, Store, Var
from looprules.tir.semantics import Value, as_fold, operation
from looprules.tir.visit import loads, map_operands, operands, rewrite, statements, stores

# Substituting locals can double an expression with each one.
MAX_NODES = 1000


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
        if expr.summary.size > MAX_NODES:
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


def run_recurrence(recurrence: Recurrence, expressions: Expressions, instances: Instances) -> bool:
    """Returns False if the instances do not allow it. The attempt must then be undone."""
    try:
        _run(recurrence, expressions, instances)
    except (EvaluationError, _NoRecurrence):
        # Terms are computed under fewer conditions than in the program, so an error need not be the program's.
        return False
    return True


def _run(recurrence: Recurrence, expressions: Expressions, instances: Instances) -> None:
    places = {cell: expressions.locate(cell, instances) for cell in recurrence.cells}
    chains = find_chains([instances.spread(address) for _, address in places.values()])
    if chains is None:
        raise _NoRecurrence
    heads, state = {}, {}
    for cell, (memory, address) in places.items():
        memory.claim(address, instances)
        heads[cell] = instances.spread(address)[chains.first_instances]
        state[cell] = memory.data[heads[cell]]

    # A running maximum or sum needs no steps of ours, and once known it is a term for the other cells.
    updates, known = dict(zip(recurrence.cells, recurrence.updates, strict=True)), dict[Expr, Expr]()

    def with_known(expr: Expr) -> Expr:
        return rewrite(expr, lambda part: known.get(part, part))

    for cell in recurrence.cells:
        fold = as_fold(cell, with_known(updates[cell]))
        if fold and not cell.dtype.is_half and not any(load in updates for load in loads(fold[1])):
            operand = instances.spread(expressions.value(fold[1], instances))
            known[cell] = before = Var(cell.buffer.name, cell.dtype)
            instances.bind(before, chains.accumulate(fold[0], state[cell], operand))
            del updates[cell]

    steps = _Steps(tuple(updates), expressions, instances)
    compiled = [steps.compile(with_known(update), np.True_) for update in updates.values()]
    needed = len(steps.terms)
    for check in recurrence.checks:
        steps.compile(with_known(check), np.True_)
    if updates:
        chains.run(
            compiled, [state[cell] for cell in updates], list(map(instances.spread, steps.terms[:needed]))
        )
    for cell, (memory, _) in places.items():
        memory.data[heads[cell]] = state[cell]


class _Steps:
    """Splits expressions into `terms`, which no cell affects, and steps that compute the rest from them."""

    def __init__(self, cells: tuple[Load, ...], expressions: Expressions, instances: Instances) -> None:
        self.terms: list[Value] = []
        self._cells, self._expressions, self._instances = cells, expressions, instances
        self._unmasked: dict[Expr, Step] = {cell: itemgetter(i) for i, cell in enumerate(cells)}

    def compile(self, expr: Expr, mask: Value) -> Step:
        """`mask` holds in at least those instances that need the value."""
        if expr in self._unmasked:
            return self._unmasked[expr]
        step = self._term(expr, mask) if self._is_term(expr) else self._step(expr, mask)
        if mask.all():
            self._unmasked[expr] = step
        return step

    def _is_term(self, expr: Expr) -> bool:
        return not any(load in self._cells for load in loads(expr))

    def _term(self, expr: Expr, mask: Value) -> Step:
        self.terms.append(self._expressions.masked(expr, self._instances, mask))
        return itemgetter(len(self._cells) + len(self.terms) - 1)

    def _step(self, expr: Expr, mask: Value) -> Step:
        if (select := as_select(expr)) is not None:
            masks = (mask, mask)
            if self._is_term(select.condition):
                holds = self._expressions.masked(select.condition, self._instances, mask)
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
