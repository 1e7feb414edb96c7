"""TVM's builder calls, with which a plain Python helper adds statements to the function that calls it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, Self

from looprules.tir.nodes import Body, If, Load, Stmt, Store
from looprules.tir.parser.expressions.values import Value, View, cast, condition, describe
from looprules.tir.parser.source import Refusal


class Sink(Protocol):
    """A body that is being read."""

    stmts: list[Stmt]

    def emit(self, stmt: Stmt) -> None: ...

    def nested(self) -> Self: ...


_sink: ContextVar[Sink] = ContextVar("sink")
_frame: ContextVar[Frame | None] = ContextVar("frame", default=None)
_SHAPE_OF_IF = "`with T.If(...)` holds a `with T.Then()`, then perhaps a `with T.Else()`, and nothing else"


@contextmanager
def building(body: Sink) -> Iterator[None]:
    """Builder calls add their statements to `body` meanwhile."""
    outer = _sink.set(body)
    try:
        yield
    finally:
        _sink.reset(outer)


def current_body() -> Sink:
    if (body := _sink.get(None)) is None:
        raise Refusal("a builder call makes a statement, so only a prim func or its helpers can use it")
    return body


def buffer_store(buffer: object, value: object, indices: object) -> None:
    if not isinstance(buffer, View):
        raise Refusal(f"only a buffer can be stored to, not {describe(buffer)}")
    place = buffer[indices]
    if not isinstance(place, Value) or not isinstance(place.expr, Load):
        raise Refusal("storing to a slice is not supported: write a loop")
    current_body().emit(Store(buffer.buffer, place.expr.indices, cast(buffer.dtype, value).expr))


class Frame(ABC):
    """What a `with` opens. The statements made inside it go to a body of its own."""

    description = "a builder's frame, which belongs in a `with`"

    def __enter__(self) -> None:
        self._outer, self._parent = current_body(), _frame.get()
        self._inner = self._outer.nested()
        self._tokens = _sink.set(self._inner), _frame.set(self)

    def __exit__(self, error: object, *details: object) -> None:
        _sink.reset(self._tokens[0])
        _frame.reset(self._tokens[1])
        if error is None:
            self._close(tuple(self._inner.stmts))

    @abstractmethod
    def _close(self, body: Body) -> None: ...


class _If(Frame):
    def __init__(self, test: object) -> None:
        self._test = condition(test).expr
        self.arms: list[Body] = []

    def _close(self, body: Body) -> None:
        if body or not self.arms:
            raise Refusal(_SHAPE_OF_IF)
        self._outer.emit(If(self._test, *self.arms))


class _Arm(Frame):
    def __init__(self, position: int) -> None:
        self._position = position

    def _close(self, body: Body) -> None:
        parent = self._parent
        if not (isinstance(parent, _If) and self._outer.stmts is parent._inner.stmts):
            raise Refusal(_SHAPE_OF_IF)
        if len(parent.arms) != self._position:
            raise Refusal(_SHAPE_OF_IF)
        parent.arms.append(body)


BUILDER: dict[str, object] = {
    "buffer_store": buffer_store,
    "If": _If,
    "Then": lambda: _Arm(0),
    "Else": lambda: _Arm(1),
}
