"""Elementwise operators and constants. 16-bit floats are computed in float32, as PyTorch does."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from looprules.tir.build import as_int, binary, cast, const, negate, select
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, BinaryOp, Call, Const, Expr
from looprules.torch.lowering.builder import Index, Tensor, computed_in
from looprules.torch.lowering.sizes import Unsupported, dtype_of
from looprules.torch.lowering.table import Function, Scalar, Site, lowers, number

_ON_BOOLS: dict[BinaryOp, BinaryOp] = {"+": "or", "*": "and", "|": "or", "&": "and", "^": "!="}


def call(name: str, *args: Expr) -> Expr:
    return Call(name, args, args[0].dtype)


def is_nan(x: Expr) -> Expr:
    return Call("isnan", (x,), DType.BOOL) if x.dtype.is_float else const(0, DType.BOOL)


def arithmetic(op: BinaryOp, a: Expr, b: Expr | float) -> Expr:
    if a.dtype is DType.BOOL and op in _ON_BOOLS:
        op = _ON_BOOLS[op]
    return binary(op, a, number(b, a.dtype))


def maximum(a: Expr, b: Expr, op: BinaryOp = ">") -> Expr:
    """Keeps a NaN, which `T.max` would drop."""
    if a.dtype is DType.BOOL:
        return binary("or" if op == ">" else "and", a, b)
    if not a.dtype.is_float:
        return binary("max" if op == ">" else "min", a, b)
    if isinstance(b, Const) and not math.isnan(b.value):
        return select(binary(op, b, a), b, a)
    return select(binary("or", binary(op, a, b), is_nan(a)), a, b)


minimum = partial(maximum, op="<")


def _operand(value: Tensor | Scalar | None, indices: Index, dtype: DType) -> Expr | None:
    """A tensor is promoted to `dtype` first. A number goes straight to the type that is computed in."""
    if not isinstance(value, Tensor):
        return None if value is None else number(value, computed_in(dtype))
    element = value.broadcast(indices)
    return cast(
        computed_in(dtype), cast(dtype, element) if value.rank and value.dtype is not dtype else element
    )


def _elementwise(names: str) -> Callable[[Function], Function]:
    """For a function of expressions in the result's type. Keyword-only arguments are passed as they are."""

    def register(function: Function) -> Function:
        @wraps(function)
        def lower(site: Site, *args: Any, **options: Any) -> Tensor:
            dtype = site.result.dtype
            return site.tensor(lambda i: function(*(_operand(arg, i, dtype) for arg in args), **options))

        lowers("elementwise", names)(lower)
        return function

    return register


def _scaled(x: Expr, alpha: Scalar) -> Expr:
    return x if isinstance(alpha, int | float) and alpha == 1 else arithmetic("*", x, number(alpha, x.dtype))


def _on_floats(name: str, x: Expr) -> Expr:
    return call(name, x) if x.dtype.is_float else x


def _reciprocal(x: Expr) -> Expr:
    return binary("/", const(1, x.dtype), x)


for _name in "exp exp2 log log2 log10 log1p sqrt rsqrt erf tanh sigmoid sin cos tan asin acos atan".split():  # noqa: SIM905
    _elementwise(_name)(partial(call, _name))
for _name in ("sinh", "cosh", "asinh", "acosh", "atanh", "atan2", "hypot"):
    _elementwise(_name)(partial(call, _name))
for _name, _ours in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "nearbyint"}.items():
    _elementwise(_name)(partial(_on_floats, _ours))

_elementwise("add.Tensor add.Scalar")(lambda a, b, *, alpha=1: arithmetic("+", a, _scaled(b, alpha)))
_elementwise("sub.Tensor sub.Scalar")(lambda a, b, *, alpha=1: arithmetic("-", a, _scaled(b, alpha)))
_elementwise("mul.Tensor mul.Scalar")(partial(arithmetic, "*"))
_elementwise("div.Tensor div.Scalar")(partial(arithmetic, "/"))
_elementwise("bitwise_and.Tensor bitwise_and.Scalar")(partial(arithmetic, "&"))
_elementwise("bitwise_or.Tensor bitwise_or.Scalar")(partial(arithmetic, "|"))
_elementwise("bitwise_xor.Tensor bitwise_xor.Scalar")(partial(arithmetic, "^"))
_elementwise("bitwise_not")(lambda x: negate(x) if x.dtype is DType.BOOL else call("bitwise_not", x))
_elementwise("neg")(lambda x: arithmetic("*", x, -1))
_elementwise("abs")(lambda x: x if x.dtype.is_unsigned or x.dtype is DType.BOOL else call("abs", x))
_elementwise("sign")(lambda x: x if x.dtype is DType.BOOL else cast(x.dtype, x > 0) - cast(x.dtype, x < 0))
_elementwise("reciprocal")(_reciprocal)
_elementwise("maximum")(lambda a, b: maximum(a, b))
_elementwise("minimum")(lambda a, b: minimum(a, b))
_elementwise("relu")(lambda x: maximum(x, const(0, x.dtype)))
_elementwise("silu")(lambda x: x * call("sigmoid", x))


@_elementwise("clamp clamp.Tensor hardtanh")
def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    if low is None and high is None:
        raise Unsupported("it has its default bounds")
    raised = x if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


@_elementwise("gelu")
def _gelu(x: Expr, *, approximate: str = "none") -> Expr:
    if approximate == "none":
        return _scaled(x, 0.5) * arithmetic("+", call("erf", _scaled(x, math.sqrt(0.5))), 1)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which costs less and loses no digits where u is negative.
    return x * call("sigmoid", _scaled(x + _scaled(x * x * x, 0.044715), 2 * math.sqrt(2 / math.pi)))


@_elementwise("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _pow(x: Expr, y: Expr) -> Expr:
    exponent = y.value if isinstance(y, Const) and x.dtype is not DType.BOOL else None
    if exponent in (1, 2, 3):
        return reduce(partial(arithmetic, "*"), [x] * int(exponent or 0))
    if not x.dtype.is_float:
        raise Unsupported("it is a power of integers")
    if exponent in (0.5, -0.5):
        return call("sqrt" if exponent == 0.5 else "rsqrt", x)
    return _reciprocal(x if exponent == -1 else x * x) if exponent in (-1, -2) else call("pow", x, y)


@_elementwise("div.Tensor_mode div.Scalar_mode")
def _rounded_quotient(a: Expr, b: Expr, *, rounding_mode: str | None) -> Expr:
    if rounding_mode is None:
        return binary("/", a, b)
    return _by_constant("//" if rounding_mode == "floor" else "truncdiv", a, b)


def _by_constant(op: BinaryOp, a: Expr, b: Expr) -> Expr:
    if (as_int(b) or 0) <= 0:
        raise Unsupported("its divisor is no positive integer constant")
    return binary(op, a, b)


_elementwise("floor_divide")(partial(_by_constant, "//"))
_elementwise("remainder.Scalar remainder.Tensor")(partial(_by_constant, "%"))


def _compare(op: BinaryOp, site: Site, a: Tensor, b: Tensor | Scalar) -> Tensor:
    traced = (arg.meta["val"] if isinstance(arg, torch.fx.Node) else arg for arg in site.node.args)
    dtype = dtype_of(
        elementwise_dtypes(*traced, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]
    )

    def operand(value: Tensor | Scalar, i: Index) -> Expr:
        exact = cast(dtype, value.broadcast(i)) if isinstance(value, Tensor) else number(value, dtype)
        return cast(DType.INT32 if dtype is DType.BOOL else computed_in(dtype), exact)

    return site.tensor(lambda i: binary(op, operand(a, i), operand(b, i)))


_COMPARISONS: dict[str, BinaryOp] = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
for _name, _op in _COMPARISONS.items():
    lowers("elementwise", f"{_name}.Tensor {_name}.Scalar")(partial(_compare, _op))


def truth(x: Expr) -> Expr:
    return x if x.dtype is DType.BOOL else binary("!=", x, const(0, x.dtype))


def _test(function: Callable[..., Expr], site: Site, *tensors: Tensor) -> Tensor:
    return site.tensor(lambda i: function(*(tensor.broadcast(i) for tensor in tensors)))


_TESTS: dict[str, Callable[..., Expr]] = {
    "isnan": is_nan,
    "isinf": lambda x: Call("isinf", (x,), DType.BOOL) if x.dtype.is_float else const(0, DType.BOOL),
    "logical_not": lambda x: negate(truth(x)),
    "logical_and": lambda a, b: Binary("and", truth(a), truth(b)),
    "logical_or": lambda a, b: Binary("or", truth(a), truth(b)),
    "logical_xor": lambda a, b: Binary("!=", truth(a), truth(b)),
}
for _name, _function in _TESTS.items():
    lowers("elementwise", _name)(partial(_test, _function))


@lowers("elementwise", "where.self")
def _where(site: Site, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    def arm(tensor: Tensor, i: Index) -> Expr:
        return (
            tensor.broadcast(i)
            if tensor.dtype is site.result.dtype
            else _converted(site, tensor.broadcast(i))
        )

    return site.tensor(lambda i: select(truth(condition.broadcast(i)), arm(a, i), arm(b, i)))


def _converted(site: Site, x: Expr) -> Expr:
    if (dtype := site.result.dtype) is x.dtype:
        return x
    if dtype is DType.BOOL:
        return truth(x)
    # PyTorch reaches a 16-bit float by way of float32, and a narrow integer by way of int64.
    between = computed_in(dtype) if dtype.is_float else DType.INT64 if x.dtype.is_float else x.dtype
    return cast(dtype, cast(between, x))


def _placed(options: dict[str, Any]) -> None:
    """The result's dtype, device and strides are read from the trace, so these options need no more work."""
    unread = set(options) - {"dtype", "layout", "device", "memory_format", "non_blocking", "pin_memory"}
    if unread or options.get("pin_memory"):
        raise Unsupported(f"it has the options {sorted(unread) or ['pin_memory']}")


@lowers("elementwise", "_to_copy clone")
def _to_copy(site: Site, x: Tensor, **options: Any) -> Tensor:
    _placed(options)
    return site.tensor(lambda i: _converted(site, x.broadcast(i)))


@lowers("elementwise", "prims.convert_element_type")
def _convert_element_type(site: Site, x: Tensor, dtype: Any) -> Tensor:
    return _to_copy(site, x)


@lowers("elementwise", "copy")
def _copy(site: Site, destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if source.rank > destination.rank:
        raise Unsupported("its source has more dimensions than its destination")
    return _to_copy(site, source)


@lowers("constant", "scalar_tensor")
def _scalar_tensor(site: Site, value: Scalar, **options: Any) -> Tensor:
    _placed(options)
    return site.tensor(lambda i: number(value, site.result.dtype))


@lowers("constant", "full")
def _full(site: Site, shape: Any, value: Scalar, **options: Any) -> Tensor:
    return _scalar_tensor(site, value, **options)


@lowers("constant", "arange.start_step")
def _arange(site: Site, start: Scalar, end: Scalar, step: Scalar = 1, **options: Any) -> Tensor:
    _placed(options)
    if any(isinstance(value, float) for value in (start, end, step)):
        raise Unsupported("its steps are not whole")
    first, stride = number(start, DType.INT64), number(step, DType.INT64)
    return site.tensor(lambda i: _converted(site, first + cast(DType.INT64, i[0]) * stride))
