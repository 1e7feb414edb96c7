"""Straight-line code as simultaneous assignments, and back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from looprules.analysis.memo import by_identity
from looprules.tir.build import all_of, cast
from looprules.tir.limits import MAX_EXPR_SIZE, MAX_LOCAL_SIZE
from looprules.tir.nodes import TRUE, Body, Buffer, Expr, If, Let, Load, Select, Stmt, Store, Var
from looprules.tir.visit import (
    buffers_read,
    buffers_written,
    loads,
    map_operands,
    statements,
    substitute,
    substitute_body,
)


class _Unreadable(Exception):
    """The body is not a set of assignments to one element of each buffer."""


def net_updates(body: Body) -> dict[Load, Expr] | None:
    """What `body` leaves in each element that it stores to, in terms of the values from before it ran.

    None unless `body` holds only locals, stores and `if`s, and touches each written buffer at one index.
    """
    updates = _net_updates(body)
    return None if updates is None else dict(updates)


@by_identity
def _net_updates(body: Body) -> dict[Load, Expr] | None:
    try:
        return _Run(body).updates
    except _Unreadable:
        return None


def local_values(stmts: Iterable[Stmt], is_wanted: Callable[[Let], bool] = lambda _: True) -> dict[Var, Expr]:
    """The value of each wanted local in terms of no other, but for those that this would make too large."""
    values: dict[Var, Expr] = {}
    for stmt in stmts:
        if isinstance(stmt, Let) and is_wanted(stmt):
            value = substitute(stmt.value, values)
            if value.summary.size <= MAX_LOCAL_SIZE:
                values[stmt.var] = value
    return values


def written_out(body: Body, *, loaded: bool) -> Body:
    """`body` with its integer locals' values at their uses, so that subscripts show what they depend on.

    Those that are too large stay, and unless `loaded`, so do those that read memory.
    """
    values = local_values(statements(body), lambda s: s.var.dtype.is_index and (loaded or not loads(s.value)))
    return substitute_body(body, values) if values else body


def reads_any(expr: Expr, elements: Collection[Load]) -> bool:
    return any(load in elements for load in loads(expr))


def common_guard(updates: Mapping[Load, Expr], state: Collection[Load]) -> tuple[Expr, dict[Load, Expr]]:
    """The condition, free of `state`, under which alone `updates` change anything, and what they are then."""
    first = next(iter(updates.values()))
    if isinstance(first, Select) and not reads_any(first.condition, state):
        inner = {
            target: new.then
            for target, new in updates.items()
            if isinstance(new, Select) and (new.condition, new.otherwise) == (first.condition, target)
        }
        if len(inner) == len(updates):
            guard, inner = common_guard(inner, state)
            return all_of((first.condition, guard)), inner
    return TRUE, dict(updates)


class _Run:
    """Runs a body on symbols."""

    def __init__(self, body: Body) -> None:
        self._buffers = buffers_written(body)
        self._targets: dict[Buffer, Load] = {}
        self._locals: dict[Var, Expr] = {}
        self._conditions: set[Expr] = set()
        state = self._run(body, {})
        self.updates = {self._targets[buffer]: state[buffer] for buffer in self._buffers}

    def _run(self, body: Body, before: Mapping[Buffer, Expr]) -> dict[Buffer, Expr]:
        state = dict(before)
        for stmt in body:
            match stmt:
                case Let():
                    self._locals[stmt.var] = self._value(stmt.value, state)
                case Store():
                    self._touch(Load(stmt.buffer, tuple(self._value(i, state) for i in stmt.indices)))
                    state[stmt.buffer] = self._value(stmt.value, state)
                case If():
                    condition = self._value(stmt.condition, state)
                    arms = self._run(stmt.then, state), self._run(stmt.otherwise, state)
                    for buffer in arms[0] | arms[1]:
                        a, b = (arm.get(buffer, self._targets[buffer]) for arm in arms)
                        if a is not b and condition in self._conditions:
                            a, b = _given(a, condition, truth=True), _given(b, condition, truth=False)
                        state[buffer] = a if a is b else _limited(Select(condition, a, b))
                    self._conditions.add(condition)
                case _:
                    raise _Unreadable
        return state

    def _touch(self, element: Load) -> None:
        if self._targets.setdefault(element.buffer, element) != element:
            raise _Unreadable

    def _value(self, expr: Expr, state: Mapping[Buffer, Expr]) -> Expr:
        if isinstance(expr, Var) and expr in self._locals:
            return cast(expr.dtype, self._locals[expr])
        if self._locals or expr.summary.loads != ():
            expr = map_operands(expr, lambda part: self._value(part, state))
        if isinstance(expr, Load) and expr.buffer in self._buffers:
            self._touch(expr)
            if expr.buffer in state:
                return state[expr.buffer]
        return _limited(expr)


def _given(expr: Expr, condition: Expr, *, truth: bool) -> Expr:
    """`expr` under an `if` whose `condition` has been tested before."""
    if isinstance(expr, Select) and expr.condition == condition:
        return _given(expr.then if truth else expr.otherwise, condition, truth=truth)
    return map_operands(expr, lambda operand: _given(operand, condition, truth=truth))


def _limited(expr: Expr) -> Expr:
    """Substituting locals can double an expression at each step."""
    if expr.summary.size > MAX_EXPR_SIZE:
        raise _Unreadable
    return expr


def assign_together(targets: Sequence[Load], values: Sequence[Expr]) -> Body:
    """Statements that store all `values` at once: through locals, if one reads an earlier target."""
    pairs = [(target, cast(target.dtype, value)) for target, value in zip(targets, values, strict=True)]
    written = [target.buffer for target in targets]
    if not any(set(buffers_read(value)) & set(written[:n]) for n, (_, value) in enumerate(pairs)):
        return tuple(Store(target.buffer, target.indices, value) for target, value in pairs)
    lets = [Let(Var(f"new_{target.buffer.name}", target.dtype), value) for target, value in pairs]
    return (*lets, *(Store(t.buffer, t.indices, let.var) for t, let in zip(targets, lets, strict=True)))


def always_stored(body: Body) -> list[Load]:
    """The elements that `body` stores to whichever way its `if`s go."""
    found = []
    for stmt in body:
        if isinstance(stmt, Store):
            found.append(stmt.target)
        elif isinstance(stmt, If):
            otherwise = always_stored(stmt.otherwise)
            found += [element for element in always_stored(stmt.then) if element in otherwise]
        elif isinstance(stmt, Let) and stmt.var.dtype.is_integer:
            break  # later subscripts may use it, and it has no meaning outside
    return found
