"""Straight-line code as simultaneous assignments, and back."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from looprules.tir.build import all_of, cast
from looprules.tir.nodes import TRUE, Body, Buffer, Expr, If, Let, Load, Select, Store, Var
from looprules.tir.visit import buffers_read, buffers_written, loads, map_operands

# Substituting locals can double an expression at each step, so past this many nodes we give up.
MAX_NODES = 20_000


class _Unreadable(Exception):
    """The body is not a set of assignments to one element of each buffer."""


def net_updates(body: Body) -> dict[Load, Expr] | None:
    """What `body` leaves in each element that it stores to, in terms of the values from before it ran.

    None unless `body` holds only locals, stores and `if`s, and touches each written buffer at one index.
    """
    try:
        return _Run(body).updates
    except _Unreadable:
        return None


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
    """Runs a body on symbols. Each value is kept with its size as a tree."""

    def __init__(self, body: Body) -> None:
        self._buffers = buffers_written(body)
        self._targets: dict[Buffer, Load] = {}
        self._locals: dict[Var, tuple[Expr, int]] = {}
        state = self._run(body, {})
        self.updates = {self._targets[buffer]: state[buffer][0] for buffer in self._buffers}

    def _run(self, body: Body, before: Mapping[Buffer, tuple[Expr, int]]) -> dict[Buffer, tuple[Expr, int]]:
        state = dict(before)
        for stmt in body:
            match stmt:
                case Let():
                    self._locals[stmt.var] = self._value(stmt.value, state)
                case Store():
                    self._touch(Load(stmt.buffer, tuple(self._value(i, state)[0] for i in stmt.indices)))
                    state[stmt.buffer] = self._value(stmt.value, state)
                case If():
                    condition, size = self._value(stmt.condition, state)
                    arms = self._run(stmt.then, state), self._run(stmt.otherwise, state)
                    for buffer in arms[0] | arms[1]:
                        a, b = (arm.get(buffer, (self._targets[buffer], 1)) for arm in arms)
                        if a is not b:
                            state[buffer] = _limited(Select(condition, a[0], b[0]), size + a[1] + b[1])
                case _:
                    raise _Unreadable
        return state

    def _touch(self, element: Load) -> None:
        if self._targets.setdefault(element.buffer, element) != element:
            raise _Unreadable

    def _value(self, expr: Expr, state: Mapping[Buffer, tuple[Expr, int]]) -> tuple[Expr, int]:
        if isinstance(expr, Var) and expr in self._locals:
            value, size = self._locals[expr]
            return cast(expr.dtype, value), size
        sizes = [1]

        def operand(part: Expr) -> Expr:
            value, size = self._value(part, state)
            sizes.append(size)
            return value

        expr = map_operands(expr, operand)
        if isinstance(expr, Load) and expr.buffer in self._buffers:
            self._touch(expr)
            if expr.buffer in state:
                return state[expr.buffer]
        return _limited(expr, sum(sizes))


def _limited(expr: Expr, size: int) -> tuple[Expr, int]:
    if size > MAX_NODES:
        raise _Unreadable
    return expr, size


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
