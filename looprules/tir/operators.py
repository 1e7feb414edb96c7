"""Python operators on expressions, for building indices. `==` stays structural: use `build.eq`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from looprules.tir.nodes import BinaryOp, Expr

Node = TypeVar("Node")
Answer = TypeVar("Answer")


@cache
def _builder() -> Callable[[BinaryOp, Any, Any], Expr]:
    # `build` imports the nodes, which import this module.
    from looprules.tir.build import fold

    return fold


def _fold(op: BinaryOp, a: Any, b: Any) -> Expr:
    return _builder()(op, a, b)


def remembered(slot: str) -> Callable[[Callable[[Node], Answer]], Callable[[Node], Answer]]:
    """Keeps a function's answer in a slot of the expression, which is asked again at every level of its tree."""

    def decorate(compute: Callable[[Node], Answer]) -> Callable[[Node], Answer]:
        @wraps(compute)
        def ask(node: Node) -> Answer:
            answer: Answer | None = getattr(node, slot, None)
            if answer is None:
                object.__setattr__(node, slot, answer := compute(node))
            return answer

        return ask

    return decorate


class Operators:
    __slots__ = ("_hash", "_is_pure", "_loads", "_variables")

    def __bool__(self) -> bool:
        raise TypeError("an IR expression has no truth value")

    def __str__(self) -> str:
        from looprules.tir.printer import print_expr

        expr: Any = self
        return print_expr(expr)

    def __add__(self, other: Expr | int) -> Expr:
        return _fold("+", self, other)

    def __radd__(self, other: int) -> Expr:
        return _fold("+", other, self)

    def __sub__(self, other: Expr | int) -> Expr:
        return _fold("-", self, other)

    def __rsub__(self, other: int) -> Expr:
        return _fold("-", other, self)

    def __mul__(self, other: Expr | int) -> Expr:
        return _fold("*", self, other)

    def __rmul__(self, other: int) -> Expr:
        return _fold("*", other, self)

    def __floordiv__(self, other: Expr | int) -> Expr:
        return _fold("//", self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return _fold("%", self, other)

    def __lt__(self, other: Expr | int) -> Expr:
        return _fold("<", self, other)

    def __le__(self, other: Expr | int) -> Expr:
        return _fold("<=", self, other)

    def __gt__(self, other: Expr | int) -> Expr:
        return _fold(">", self, other)

    def __ge__(self, other: Expr | int) -> Expr:
        return _fold(">=", self, other)
