"""Python operators on expressions, for building indices. `==` stays structural: use `build.eq`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from looprules.tir.nodes import BinaryOp, Expr


def _fold(op: BinaryOp, a: Any, b: Any) -> Expr:
    from looprules.tir.build import fold

    return fold(op, a, b)


class Operators:
    __slots__ = ()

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
