"""Python's operators, on constants by Python's rules but within limits, and on expressions by TVMScript's."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any

from looprules.tir.limits import MAX_INTEGER_BITS, MAX_ITEMS
from looprules.tir.literals import NamedInt
from looprules.tir.nodes import BinaryOp
from looprules.tir.parser.expressions.intrinsics import logical_not
from looprules.tir.parser.expressions.values import Alias, Region, Value, View, binary, operand
from looprules.tir.parser.source import Refusal

# fmt: off
BINARY: dict[type[ast.AST], tuple[BinaryOp | None, Callable[[Any, Any], object]]] = {
    ast.Add: ("+", operator.add), ast.Sub: ("-", operator.sub), ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv), ast.FloorDiv: ("//", operator.floordiv), ast.Mod: ("%", operator.mod),
    ast.LShift: ("<<", operator.lshift), ast.RShift: (">>", operator.rshift),
    ast.BitAnd: ("&", operator.and_), ast.BitOr: ("|", operator.or_), ast.BitXor: ("^", operator.xor),
    ast.Lt: ("<", operator.lt), ast.LtE: ("<=", operator.le), ast.Gt: (">", operator.gt),
    ast.GtE: (">=", operator.ge), ast.Eq: ("==", operator.eq), ast.NotEq: ("!=", operator.ne),
    ast.Pow: (None, operator.pow), ast.Is: (None, operator.is_), ast.IsNot: (None, operator.is_not),
    ast.In: (None, lambda a, b: a in b), ast.NotIn: (None, lambda a, b: a not in b),
}
UNARY: dict[type[ast.AST], Callable[[Any], object]] = {
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Not: lambda x: logical_not(x) if isinstance(x, Value) else not x,
}
# fmt: on
TOO_MANY_BITS = f"this constant is over the limit of {MAX_INTEGER_BITS} bits"
TOO_MANY_ITEMS = f"this constant is over the limit of {MAX_ITEMS:,} items"


def apply(op: ast.AST, a: Any, b: Any) -> object:
    if type(op) not in BINARY:
        raise Refusal("the operator `@` is not supported: write the loops of the product")
    a, b = (x.target if isinstance(x, Alias) else x for x in (a, b))
    symbol, function = BINARY[type(op)]
    if symbol is not None and (isinstance(a, Value | View | Region) or isinstance(b, Value | View | Region)):
        return binary(symbol, a, b)
    if isinstance(op, ast.Mod) and isinstance(a, str):
        raise Refusal("formatting with `%` is not supported: use an f-string")
    _refuse_explosion(op, a, b)
    result = function(a, b)
    if isinstance(result, complex):
        operand(result)
    return _named_like(result, a, b)


def apply_unary(op: ast.AST, x: object) -> object:
    return _named_like(UNARY[type(op)](x), x)


def _named_like(result: object, *operands: object) -> object:
    is_named = type(result) is int and any(isinstance(x, NamedInt) for x in operands)
    return NamedInt(result) if isinstance(result, int) and is_named else result


def _refuse_explosion(op: ast.AST, a: object, b: object) -> None:
    """Refuses in advance the operations whose result can be vastly larger than their operands."""
    if isinstance(a, int) and isinstance(b, int):
        if isinstance(op, ast.Pow) and (a.bit_length() - 1) * b > MAX_INTEGER_BITS and abs(a) > 1:
            raise Refusal(TOO_MANY_BITS)
        if isinstance(op, ast.LShift) and b > MAX_INTEGER_BITS:
            raise Refusal(TOO_MANY_BITS)
    elif isinstance(op, ast.Mult):
        for items, count in ((a, b), (b, a)):
            if (
                isinstance(items, str | tuple | list)
                and isinstance(count, int)
                and len(items) * count > MAX_ITEMS
            ):
                raise Refusal(TOO_MANY_ITEMS)


def weigh(constant: object) -> int:
    """How many items `constant` holds at any depth. Refuses too many, or too large an integer."""
    count, stack = 0, [constant]
    while stack:
        match item := stack.pop():
            case int() if item.bit_length() > MAX_INTEGER_BITS:
                raise Refusal(TOO_MANY_BITS)
            case str():
                count += len(item)
            case tuple() | list():
                count += len(item)
                stack += item
            case dict():
                count += len(item)
                stack += [*item, *item.values()]
            case slice():
                count += 1
                stack += [item.start, item.stop, item.step]
            case Alias():
                count += 1
                stack.append(item.target)
        if count > MAX_ITEMS:
            raise Refusal(TOO_MANY_ITEMS)
    return count
