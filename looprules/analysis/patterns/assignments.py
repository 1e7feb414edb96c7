"""Straight-line code as simultaneous assignments, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from looprules.tir.build import cast
from looprules.tir.nodes import Body, Buffer, Expr, If, Let, Load, Select, Store, Var
from looprules.tir.visit import buffers_read, buffers_written, map_operands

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
