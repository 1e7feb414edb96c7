"""The `T.` names that build expressions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from looprules.tir import build
from looprules.tir.dtypes import DType
from looprules.tir.functions import DISTINCT, FLOAT_FUNCTIONS, FLOAT_TESTS
from looprules.tir.literals import Number, computable, fits, unify
from looprules.tir.nodes import BinaryOp, Call, Const, Expr, Select, Var
from looprules.tir.parser.expressions.values import (
    Alias,
    Value,
    binary,
    cast,
    condition,
    describe,
    dtype_of,
    integer,
    operand,
    value,
)
from looprules.tir.parser.source import Refusal
from looprules.tir.visit import substitute

# fmt: off
FOLDING: dict[str, BinaryOp] = {
    "min": "min", "max": "max", "floordiv": "//", "floormod": "%", "indexdiv": "//", "indexmod": "%",
    "truncdiv": "truncdiv", "truncmod": "truncmod", "shift_left": "<<", "shift_right": ">>",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "add": "+", "subtract": "-", "multiply": "*",
}
# These build exactly the node that they name, even from two literals.
VERBATIM: dict[str, BinaryOp] = {
    "Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "FloorMod": "%", "Mod": "truncmod",
    "Min": "min", "Max": "max", "And": "and", "Or": "or",
    "LShift": "<<", "RShift": ">>", "BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^",
    "LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NE": "!=",
}
# fmt: on
ROUNDINGS = {"floor", "ceil", "trunc", "round", "nearbyint"}


@dataclass(frozen=True)
class ScalarType:
    """`T.float32`: an annotation. Called, it makes a literal, a cast, or with no argument a symbol."""

    description = "a scalar type"
    dtype: DType

    def __call__(self, x: object = None, *, is_size_var: bool = False) -> Value:
        if x is None:
            return symbol(self.dtype)
        if isinstance(x, str) and self.dtype.is_float:
            x = float(x)
        if self.dtype is DType.BFLOAT16 and isinstance(x, float) and abs(x) == DType.FLOAT32.highest:
            x = math.copysign(self.dtype.highest, x)  # TVM gives bfloat16 the limits of float32.
        number = operand(x)
        if isinstance(number, Number) and not fits(number, self.dtype):
            raise Refusal(f"the number {number} does not fit in {self.dtype}")
        return cast(self.dtype, x)


def symbol(dtype: object = "int32", name: str = "") -> Value:
    """A variable that a parameter's shape gives a value. Without a name, it takes that of its assignment."""
    return Value(Var(str(name), dtype_of(dtype)))


def _binary(op: BinaryOp, fold: bool) -> Callable[..., Value]:
    return lambda a, b, *, dtype=None: binary(op, a, b, fold)


def _float_function(name: str, arity: int) -> Callable[..., Value]:
    def call(*args: object, dtype: object = None) -> Value:
        if len(args) != arity:
            raise Refusal(f"T.{name} takes {arity} operand{'s' * (arity > 1)}, but is given {len(args)}")
        exprs = computable(unify([operand(arg) for arg in args]))
        if not exprs[0].dtype.is_float:
            if name in ROUNDINGS:
                return Value(exprs[0])
            exprs = tuple(build.cast(DType.FLOAT32, expr) for expr in exprs)
        return Value(Call(name, exprs, DType.BOOL if name in FLOAT_TESTS else exprs[0].dtype))

    return call


def _integer_function(name: str) -> Callable[..., Value]:
    def call(x: object, *, dtype: object = None) -> Value:
        expr = integer(x, f"the operand of T.{name}").expr
        return Value(Call(name, (expr,), expr.dtype))

    return call


def _clz(x: object, *, dtype: object = None) -> Value:
    """The count is signed, as in TVM, so that `31 - T.clz(word)` can be negative."""
    count = _integer_function("clz")(x)
    return cast(dtype or (count.dtype if count.expr.dtype.is_index else DType.INT32), count)


def _abs(x: object, *, dtype: object = None) -> Value:
    (expr,) = computable([value(x).expr])
    return Value(expr if expr.dtype is DType.BOOL else Call("abs", (expr,), expr.dtype))


def _divide(a: object, b: object) -> Value:
    is_float = unify([operand(a), operand(b)])[0].dtype.is_float
    return binary("/" if is_float else "truncdiv", a, b)


def _ceildiv(a: object, b: object) -> Value:
    return binary("//", binary("+", a, binary("-", b, 1)), b)


def logical_not(x: object) -> Value:
    return Value(Call("not", (condition(x).expr,), DType.BOOL))


def select(test: object, then: object, otherwise: object, *, dtype: object = None) -> Value:
    arms = unify([operand(then), operand(otherwise)])
    if isinstance(test, Number):
        return Value(arms[0 if test else 1])
    return Value(Select(condition(test).expr, *arms))


def _reinterpret(*args: object, dtype: object = None) -> Value:
    name, x = args if dtype is None else (dtype, *args)
    target, expr = dtype_of(name), value(x).expr
    if target.bits != expr.dtype.bits:
        raise Refusal(f"T.reinterpret needs types of one width, not {expr.dtype} and {target}")
    return Value(expr if target is expr.dtype else Call("reinterpret", (expr,), target))


def _infinity(dtype: object) -> Value:
    if not dtype_of(dtype).is_float or dtype_of(dtype) is DType.FLOAT8_E4M3FN:
        raise Refusal(f"{dtype_of(dtype)} has no infinity: use T.max_value")
    return Value(Const(math.inf, dtype_of(dtype)))


def _let(body: object, where: object) -> Value:
    if not isinstance(where, dict):
        raise Refusal(f"`where` must be a dict from symbols to values, not {describe(where)}")
    values: dict[Var, Expr] = {}
    for name, bound in where.items():
        var = operand(name)
        if not isinstance(var, Var):
            raise Refusal(f"T.Let binds symbols such as `v = T.float32()`, not {describe(name)}")
        values[var] = cast(var.dtype, bound).expr
    return Value(substitute(value(body).expr, values))


def _bind(x: object, type_annotation: object = None) -> Value:
    return value(x) if type_annotation is None else cast(type_annotation, x)


def _const(x: object, dtype: object = None) -> Value:
    return value(x) if dtype is None else ScalarType(dtype_of(dtype))(x)


INTRINSICS: dict[str, object] = {
    **{dtype.value: ScalarType(dtype) for dtype in DType},
    **{name: _binary(op, fold=True) for name, op in FOLDING.items()},
    **{name: _binary(op, fold=False) for name, op in VERBATIM.items()},
    **{name: _float_function(name, arity) for name, arity in (FLOAT_FUNCTIONS | FLOAT_TESTS).items()},
    **{name: _integer_function(name) for name in ("popcount", DISTINCT)},
    "clz": _clz,
    "power": _float_function("pow", 2),
    "abs": _abs,
    "fabs": _abs,
    "bitwise_not": lambda x, *, dtype=None: ~value(x),
    "BitwiseNot": lambda x: ~value(x),
    "Div": _divide,
    "div": _divide,
    "ceildiv": _ceildiv,
    "Not": logical_not,
    "all": lambda *tests: reduce(lambda a, b: binary("and", a, b), map(condition, tests)),
    "any": lambda *tests: reduce(lambda a, b: binary("or", a, b), map(condition, tests)),
    "likely": lambda test, *, dtype=None: condition(test),
    "if_then_else": select,
    "Select": select,
    "Cast": lambda dtype, value: cast(dtype, value),
    "cast": lambda value, dtype: cast(dtype, value),
    "reinterpret": _reinterpret,
    "min_value": lambda dtype: cast(dtype, dtype_of(dtype).lowest),
    "max_value": lambda dtype: cast(dtype, dtype_of(dtype).highest),
    "infinity": _infinity,
    "const": _const,
    "IntImm": lambda dtype, value: _const(value, dtype),
    "FloatImm": lambda dtype, value: _const(value, dtype),
    "var": symbol,
    "Var": lambda name, dtype: symbol(dtype, name),
    "SizeVar": lambda name, dtype: symbol(dtype, name),
    "Let": _let,
    "Bind": _bind,
    "bind": _bind,
    "meta_var": lambda target: Alias(target),
}
