"""The base class of expressions: a summary of the tree, and Python's operators for building indices.

`==` stays structural: use `build.eq`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from looprules.tir.nodes import BinaryOp, Expr, Load, Var

_NO_OPS = frozenset[str]()


@cache
def _builder() -> Callable[[BinaryOp, Any, Any], Expr]:
    # `build` imports the nodes, which import this module.
    from looprules.tir.build import fold

    return fold


def _operator(op: BinaryOp) -> Callable[[Operators, Expr | int], Expr]:
    return lambda self, other: _builder()(op, self, other)


def _reflected(op: BinaryOp) -> Callable[[Operators, int], Expr]:
    return lambda self, other: _builder()(op, other, self)


class Summary:
    """What passes ask at every level of a tree, worked out once from the summaries of the operands.

    Two expressions of one class are equal if their `label`s and `operands` are.
    `variables` are in order of first use. `is_pure` says that the whole tree is arithmetic and logic on
    indices. `size` counts it as a tree, in which an operand that is used twice counts twice.
    `ops` are the operators and functions in it, by which a pass skips the trees that it would not change.
    `loads` may be as long, so if there are any it is None until `visit.loads` lists them.
    """

    __slots__ = ("depth", "hash", "is_pure", "label", "loads", "operands", "ops", "size", "variables")
    depth: int
    hash: int
    is_pure: bool
    loads: tuple[Load, ...] | None
    ops: frozenset[str]
    size: int
    variables: tuple[Var, ...]

    def __init__(self, label: Hashable, operands: tuple[Expr, ...], is_pure: bool, op: str = "") -> None:
        self.label, self.operands = label, operands
        variables: tuple[Var, ...] = ()
        ops = _NO_OPS
        code, depth, size, self.loads = hash(label), 0, 1, ()
        for operand in operands:
            part = operand.summary
            if not variables:
                variables = part.variables
            elif part.variables and part.variables != variables:
                variables = tuple(dict.fromkeys(variables + part.variables))
            if not part.is_pure:
                is_pure = False
                if part.loads != ():
                    self.loads = None
            if not part.ops <= ops:
                ops = ops | part.ops if ops else part.ops
            code = hash((code, part.hash))
            size += part.size
            if part.depth > depth:
                depth = part.depth
        self.hash = code
        self.ops = ops | {op} if op and op not in ops else ops
        self.variables = variables
        self.is_pure = is_pure
        self.depth = depth + 1
        self.size = size


class Operators:
    """The base of the expressions, each of which sets `summary` in its `__post_init__`."""

    __slots__ = ("summary",)
    summary: Summary

    def __hash__(self) -> int:
        return self.summary.hash

    def __eq__(self, other: Any) -> bool:
        if self is other or type(self) is not type(other):
            return self is other
        a, b = self.summary, other.summary
        is_same: bool = a.hash == b.hash and a.label == b.label and a.operands == b.operands
        return is_same

    def __bool__(self) -> bool:
        raise TypeError("an IR expression has no truth value")

    def __str__(self) -> str:
        from looprules.tir.printer import print_expr

        expr: Any = self
        return print_expr(expr)

    __add__, __radd__ = _operator("+"), _reflected("+")
    __sub__, __rsub__ = _operator("-"), _reflected("-")
    __mul__, __rmul__ = _operator("*"), _reflected("*")
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
