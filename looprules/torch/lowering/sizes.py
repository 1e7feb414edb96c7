"""PyTorch's symbolic sizes and strided layouts, as IR."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

from looprules.analysis.arith.facts import Facts
from looprules.tir.build import as_int, fold, index, product
from looprules.tir.dtypes import DType
from looprules.tir.nodes import BinaryOp, Expr, Var

# By the name of the sympy class. PyTorch defines its own division, which rounds down as ours does.
_OPERATORS: dict[str, BinaryOp] = {
    "Add": "+",
    "Mul": "*",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Max": "max",
    "Min": "min",
}


class Unsupported(Exception):
    """Why an operator stays with PyTorch."""


@dataclass(frozen=True)
class Layout:
    """Where a traced tensor's elements lie. `order` has its dimensions from the slowest to the fastest."""

    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr
    order: tuple[int, ...]
    dtype: DType
    is_dense: bool

    @property
    def physical_shape(self) -> tuple[Expr, ...]:
        return tuple(self.shape[dim] for dim in self.order)


class Sizes:
    """The symbols of one prim func, named by position so that repeated layers print alike.

    Only a `SymInt`'s expression and its hint are read. Comparing the `SymInt` itself would add a guard.
    """

    def __init__(self, known: Collection[Any]) -> None:
        """`known` are the symbols whose values can be read off the graph's inputs."""
        self._known = known
        self.variables: dict[Any, Var] = {}
        self.assumptions: list[Expr] = []
        self.facts = Facts()

    def of(self, size: Any) -> Expr:
        if isinstance(size, int):
            return index(size)
        converted = self._convert(size.node.expr, size.node.shape_env)
        return self.simplify(converted)

    def simplify(self, size: Expr) -> Expr:
        simple = self.facts.simplify(size)
        return simple if (value := as_int(simple)) is None else index(value)

    def layout(self, tensor: Any) -> Layout:
        shape, strides = tuple(map(self.of, tensor.shape)), tuple(map(self.of, tensor.stride()))
        order = tuple(range(len(shape)))
        if not (is_dense := self._is_dense(shape, strides, order)):
            hints = [hint(stride) for stride in tensor.stride()]
            order = tuple(sorted(order, key=lambda dim: (-hints[dim], as_int(shape[dim]) == 1)))
            is_dense = self._is_dense(shape, strides, order)
        return Layout(
            shape, strides, self.of(tensor.storage_offset()), order, dtype_of(tensor.dtype), is_dense
        )

    def _is_dense(self, shape: tuple[Expr, ...], strides: tuple[Expr, ...], order: tuple[int, ...]) -> bool:
        return all(
            as_int(shape[dim]) == 1 or self.equal(strides[dim], product(shape[d] for d in order[i + 1 :]))
            for i, dim in enumerate(order)
        )

    def shape_under(self, view: Layout, whole: Layout) -> tuple[Expr, ...]:
        """A shape for the dense memory `whole` that has a dimension at each of the view's strides, if there is one."""
        moving = (
            dim for dim in view.order if as_int(view.shape[dim]) != 1 and as_int(view.strides[dim]) != 0
        )
        steps = list(pairwise([product(whole.shape), *(view.strides[dim] for dim in moving), index(1)]))
        shape = [self.simplify(outer // inner) for outer, inner in steps]
        if all(self.equal(n * inner, outer) for n, (outer, inner) in zip(shape, steps, strict=True)):
            return tuple(n for n in shape if as_int(n) != 1)
        return whole.physical_shape

    def equal(self, a: Expr, b: Expr) -> bool:
        x, y = as_int(a), as_int(b)
        return self.facts.equal(a, b) if x is None or y is None else x == y

    def _convert(self, expr: Any, shape_env: Any) -> Expr:
        if expr.is_Integer:
            return index(int(expr))
        if expr.is_Symbol and expr in self._known:
            return self._variable(expr, shape_env)
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return product([self._convert(expr.base, shape_env)] * int(expr.exp))
        if op := _OPERATORS.get(type(expr).__name__):
            return reduce(lambda a, b: fold(op, a, b), [self._convert(arg, shape_env) for arg in expr.args])
        raise Unsupported(f"the size {expr} does not follow from the graph's inputs by integer arithmetic")

    def _variable(self, symbol: Any, shape_env: Any) -> Var:
        if symbol not in self.variables:
            var = self.variables[symbol] = Var(f"n{len(self.variables)}", DType.INT64)
            if (lowest := shape_env.bound_sympy(symbol).lower).is_Integer:
                self.assumptions.append(var >= int(lowest))
                self.facts = self.facts.assuming(self.assumptions[-1])
        return self.variables[symbol]


def hint(size: Any) -> int:
    """The value of a size in the call that was traced."""
    value = size if isinstance(size, int) else size.node.hint
    if value is None:
        raise Unsupported("a size depends on data")
    return int(value)


def dtype_of(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in tuple(DType) or name.startswith("float8"):
        raise Unsupported(f"{dtype} is not lowered")
    return DType(name)
