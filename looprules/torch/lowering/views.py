"""Views. None is a block: its index map follows from its traced strides and offset."""

from __future__ import annotations

import operator
from typing import Any

from looprules.tir.build import as_int, cast, index, product
from looprules.tir.dtypes import promote
from looprules.tir.nests import unflatten
from looprules.tir.nodes import Expr
from looprules.torch.lowering.builder import ZERO, Index, Tensor
from looprules.torch.lowering.sizes import Layout
from looprules.torch.lowering.table import full_names

VIEWS = frozenset(
    full_names(
        "view _unsafe_view permute t transpose.int unsqueeze squeeze squeeze.dim squeeze.dims expand slice.Tensor "
        "select.int alias detach diagonal unfold split.Tensor split_with_sizes unbind.int"
    )
)


def is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return str(node.target) in VIEWS


def base_of(node: Any) -> Any:
    """The node that owns the memory of `node`."""
    while is_view(node):
        node = node.args[0]
    return node


def view_of(base: Tensor, offset: Expr, layout: Layout) -> Tensor:
    """The elements at `layout`'s strides, from `offset` on in the dense tensor `base`."""
    dims = [dim for dim in base.order if as_int(base.shape[dim]) != 1]
    extents = [base.shape[dim] for dim in dims]
    wide = product(extents).dtype

    def at(i: Index) -> Expr:
        position = sum(
            (cast(promote(wide, j.dtype), j) * n for j, n in zip(i, layout.strides, strict=True)), offset
        )
        digits = dict(zip(dims, unflatten(position, extents), strict=True))
        return base.at([digits.get(dim, ZERO) for dim in range(base.rank)])

    return Tensor(layout.shape, base.dtype, at, layout.order)


def span(layout: Layout) -> Expr:
    """The elements from the first of a tensor to its last."""
    return sum(((n - 1) * stride for n, stride in zip(layout.shape, layout.strides, strict=True)), index(1))
