"""The table from ATen operators to their lowerings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from looprules.tir.build import as_int, cast, const
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Expr
from looprules.torch.lowering.builder import Builder, Index, Tensor
from looprules.torch.lowering.sizes import Layout, Unsupported

# A constant reads no tensor, so each region that needs one computes it for itself.
Kind: TypeAlias = Literal["constant", "elementwise", "gather", "reduction", "product"]
# What a graph gives an operator for a number: a Python one, or a symbolic size.
Scalar: TypeAlias = Expr | int | float
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Site:
    """One use of an operator: the FX node, the layout of its first result, and where its blocks go."""

    node: Any
    result: Layout
    builder: Builder

    def tensor(self, at: Callable[[Index], Expr], dtype: DType | None = None) -> Tensor:
        """A result of the traced shape."""
        return Tensor(self.result.shape, dtype or self.result.dtype, at, self.result.order)


@dataclass(frozen=True)
class Lowering:
    """`function` takes a `Site` and the operator's arguments. A keyword that it does not name is refused."""

    kind: Kind
    function: Callable[..., Tensor | tuple[Tensor, ...]]


# By an overload's name, such as "aten.add.Tensor".
LOWERINGS: dict[str, Lowering] = {}


def full_names(names: str) -> list[str]:
    """Spaces part the names. "aten." and ".default" may be left out."""
    qualified = (
        name if name.startswith(("prims.", "looprules.")) else f"aten.{name}" for name in names.split()
    )
    return [name if name.count(".") == 2 else f"{name}.default" for name in qualified]


def lowers(kind: Kind, names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(full_names(names), Lowering(kind, function)))
        return function

    return register


def number(value: Scalar, dtype: DType) -> Expr:
    if not isinstance(value, int | float):
        return cast(dtype, value)
    if isinstance(value, float) and dtype.is_integer and not value.is_integer():
        raise Unsupported(f"{value} is no {dtype}")
    return const(value, dtype)


def static(value: Expr | int) -> int:
    if (known := as_int(value)) is None:
        raise Unsupported("an argument that must be constant is symbolic")
    return known


def wrap_dim(dim: int, rank: int) -> int:
    if not rank:
        raise Unsupported("it works along an axis of a tensor with none")
    return dim % rank


def replaced(indices: Index, dim: int, *values: Expr) -> list[Expr]:
    return [*indices[:dim], *values, *indices[dim + 1 :]]
