"""Expressions and buffers as a script sees them: objects with Python's operators that build IR.

The interpreter and a user's own Python helpers go through the same operators, so they cannot disagree.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NoReturn, TypeAlias, TypeVar

import numpy as np

from looprules.tir import build
from looprules.tir.dtypes import DType
from looprules.tir.limits import MAX_EXPR_DEPTH, MAX_EXPR_SIZE
from looprules.tir.literals import Number, bit_operand, computable, convert, literal, unify
from looprules.tir.nodes import COMPARISONS, Binary, BinaryOp, Buffer, Call, Const, Expr, Load, Var
from looprules.tir.operators import Operators
from looprules.tir.parser.source import Refusal

BIT_OPERATIONS = {"<<", ">>", "&", "|", "^"}
INTEGERS_ONLY = {"//", "%", "truncdiv", *BIT_OPERATIONS}
ON_BOOLS: dict[BinaryOp, BinaryOp] = {"&": "and", "*": "and", "min": "and", "|": "or", "max": "or", "^": "!="}


def _operator(op: BinaryOp) -> Callable[[Value, object], Value]:
    return lambda self, other: binary(op, self, other)


def _reflected(op: BinaryOp) -> Callable[[Value, object], Value]:
    return lambda self, other: binary(op, other, self)


class Value:
    """An expression whose value is known only when the function runs. It is always within the limits."""

    __slots__ = ("expr",)
    __array_ufunc__ = None  # so that `np.float32(2) * value` comes here

    def __init__(self, expr: Expr) -> None:
        self.expr: Expr = expr
        if expr.summary.depth > MAX_EXPR_DEPTH:
            raise Refusal(f"this expression is nested past the limit of {MAX_EXPR_DEPTH} levels: use a loop")
        if self.size > MAX_EXPR_SIZE:
            raise Refusal(
                f"this expression expands past the limit of {MAX_EXPR_SIZE:,} nodes: "
                "assign the parts that it repeats to locals"
            )

    @property
    def size(self) -> int:
        return self.expr.summary.size

    @property
    def dtype(self) -> str:
        return self.expr.dtype.value

    def astype(self, dtype: object) -> Value:
        return cast(dtype, self)

    def __repr__(self) -> str:
        return str(self.expr)

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> bool:
        if isinstance(self.expr, Const):
            return bool(self.expr.value)
        raise Refusal(
            f"Python cannot branch on {describe(self)}, which is known only when the function runs: "
            "use T.if_then_else, T.And, T.Or, T.Not, T.min or T.max"
        )

    def __index__(self) -> int:
        return static_int(self, "a number that Python itself uses")

    def __neg__(self) -> Value:
        if isinstance(self.expr, Const) and self.expr.dtype is not DType.BOOL:
            return Value(build.const(-self.expr.value, self.expr.dtype))
        # 0 - x would turn -0.0 into 0.0.
        if self.expr.dtype.is_float:
            return binary("*", self, -1)
        return binary("-", cast(self.dtype, 0), self)

    def __pos__(self) -> Value:
        return self

    def __invert__(self) -> Value:
        if self.expr.dtype.is_float:
            raise Refusal(f"`~` needs an integer, not a {self.dtype}")
        op = "not" if self.expr.dtype is DType.BOOL else "bitwise_not"
        return Value(Call(op, (self.expr,), self.expr.dtype))

    def __abs__(self) -> NoReturn:
        raise Refusal("Python's `abs` is for constants: use T.abs")

    def __pow__(self, other: object) -> NoReturn:
        raise Refusal("`**` is for constants: use T.pow(a, b), or multiply")

    __rpow__ = __pow__
    __add__, __radd__ = _operator("+"), _reflected("+")
    __sub__, __rsub__ = _operator("-"), _reflected("-")
    __mul__, __rmul__ = _operator("*"), _reflected("*")
    __truediv__, __rtruediv__ = _operator("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _operator("//"), _reflected("//")
    __mod__, __rmod__ = _operator("%"), _reflected("%")
    __lshift__, __rlshift__ = _operator("<<"), _reflected("<<")
    __rshift__, __rrshift__ = _operator(">>"), _reflected(">>")
    __and__, __rand__ = _operator("&"), _reflected("&")
    __or__, __ror__ = _operator("|"), _reflected("|")
    __xor__, __rxor__ = _operator("^"), _reflected("^")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]


@dataclass(frozen=True)
class Alias:
    """What `T.meta_var` gives: assigning it names the expression itself, not its present value."""

    target: object


@dataclass(frozen=True, eq=False)
class View:
    """A buffer, or a window on one. `place` turns indices into the window into indices into `buffer`."""

    name: str
    buffer: Buffer
    extents: tuple[Expr, ...]
    place: Callable[[list[Value]], list[Value]] = list

    @staticmethod
    def of(buffer: Buffer) -> View:
        return View(buffer.name, buffer, buffer.shape)

    @property
    def dtype(self) -> str:
        return self.buffer.dtype.value

    @property
    def shape(self) -> tuple[Value, ...]:
        return tuple(map(Value, self.extents))

    def __iter__(self) -> NoReturn:
        raise Refusal(f"cannot iterate over the buffer `{self.name}`: loop over its indices")

    def __getitem__(self, key: object) -> Value | Region:
        keys = list(key) if isinstance(key, tuple | list) else [key]
        if len(keys) != len(self.extents):
            raise Refusal(f"`{self.name}` has rank {len(self.extents)}, but is given {len(keys)} indices")
        if any(isinstance(part, slice) for part in keys):
            return Region(self, tuple(keys))
        indices = self.place([integer(part, "an index") for part in keys])
        return Value(Load(self.buffer, tuple(index.expr for index in indices)))


@dataclass(frozen=True, eq=False)
class Region:
    """`X[i, 0:8]`"""

    view: View
    keys: tuple[object, ...]


Operand: TypeAlias = Expr | Number


def describe(thing: object) -> str:
    """A short phrase for an error message."""
    match thing:
        case View():
            return f"the buffer `{thing.name}`"
        case Region():
            return f"a slice of `{thing.view.name}`"
        case Value() | str() | int() | float() | None:
            text = repr(thing)
            return f"`{text if len(text) <= 40 else text[:37] + '...'}`"
    return getattr(
        type(thing), "description", "a function" if callable(thing) else f"a Python {type(thing).__name__}"
    )


def operand(thing: object) -> Operand:
    match thing:
        case Value():
            return thing.expr
        case np.generic() if isinstance(thing.item(), Number):
            return operand(thing.item())
        case int() | float():
            return thing
        case Alias():
            return operand(thing.target)
        case TypeVar():
            return _symbol_for(thing)
        case Operators():
            return thing  # type: ignore[return-value]
    hint = ": index it, with `[()]` if its rank is 0" if isinstance(thing, View) else ""
    raise Refusal(f"expected a number or an expression, got {describe(thing)}{hint}")


@lru_cache(maxsize=1024)
def _symbol_for(variable: TypeVar) -> Var:
    return Var(variable.__name__, DType.INT64)


def as_text(thing: object) -> str:
    """What `str` and f-strings give. Only messages and names need it, so it does not spell out much."""
    return str(thing) if isinstance(thing, str | Number) else describe(thing).strip("`")


def value(thing: object) -> Value:
    if isinstance(thing, Value):
        return thing
    x = operand(thing)
    return Value(literal(x) if isinstance(x, Number) else x)


def integer(thing: object, role: str) -> Value:
    result = value(thing)
    if result.expr.dtype is DType.BOOL:
        return cast(DType.INT32, result)
    if not result.expr.dtype.is_integer:
        raise Refusal(f"{role} must be an integer, but {describe(result)} is a {result.dtype}")
    return result


def index_typed(thing: object, role: str) -> Value:
    """An integer as an int32 or an int64, the types of extents and of the variables that range over them."""
    result = integer(thing, role)
    dtype = result.expr.dtype
    return result if dtype.is_index else cast(DType.INT32 if dtype.bits < 32 else DType.INT64, result)


def static_int(thing: object, role: str) -> int:
    number = build.as_int(integer(thing, role).expr)
    if number is None:
        raise Refusal(f"{role} must be a constant, but is {describe(thing)}")
    return number


def condition(thing: object) -> Value:
    result = value(thing)
    return result if result.expr.dtype is DType.BOOL else binary("!=", result, 0)


def dtype_of(thing: object) -> DType:
    """The type that a string, `T.float32` and the like, or a NumPy dtype names."""
    name = getattr(thing, "dtype", thing) if callable(thing) else thing
    if isinstance(thing, np.dtype) or (isinstance(thing, type) and issubclass(thing, np.generic)):
        name = np.dtype(thing).name
    if isinstance(name, str):
        name = {"uint1": "bool", "float": "float32", "int": "int32"}.get(name, name)
        if name in tuple(DType):
            return DType(name)
    raise Refusal(f"unsupported dtype {describe(thing)}: use one of {', '.join(DType)}")


def cast(dtype: object, thing: object) -> Value:
    return Value(convert(dtype_of(dtype), operand(thing)))


def binary(op: BinaryOp, a: object, b: object, fold: bool = True) -> Value:
    if op in ("and", "or"):
        a, b = condition(a), condition(b)
    left, right = operand(a), operand(b)
    if op in BIT_OPERATIONS:
        left, right = bit_operand(left, right), bit_operand(right, left, is_count=op in ("<<", ">>"))
    x, y = computable(unify([left, right], compared=op in COMPARISONS))
    if x.dtype is DType.BOOL:
        op = ON_BOOLS.get(op, op)
        if op not in COMPARISONS and op not in ("and", "or"):
            raise Refusal(f"`{op}` is not defined on two bools: cast one to an integer type")
    elif op == "/" and not x.dtype.is_float:
        raise Refusal("`/` on two integers is ambiguous: use `//`, or cast one to a float type")
    elif op == "truncmod" and x.dtype.is_float:
        return Value(Call("fmod", (x, y), x.dtype))
    elif op in INTEGERS_ONLY and x.dtype.is_float:
        hint = {"//": ": use T.floor(a / b)", "%": ": use T.fmod"}.get(op, "")
        raise Refusal(f"`{op}` needs integers, not {x.dtype}{hint}")
    return Value(build.fold(op, x, y) if fold else Binary(op, x, y))
