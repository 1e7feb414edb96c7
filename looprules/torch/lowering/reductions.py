"""Reductions along dimensions, and the softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from looprules.tir.build import as_int, binary, cast, const, flat_index, negate, product, select
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, BinaryOp, Body, Expr
from looprules.torch.lowering.builder import ZERO, Index, Shape, Tensor, assign, computed_in, in_buffer
from looprules.torch.lowering.elementwise import arithmetic, call, is_nan, maximum, truth
from looprules.torch.lowering.sizes import Unsupported
from looprules.torch.lowering.table import Scalar, Site, lowers, number, wrap_dim

Dims = Sequence[int] | int | None


class _Axes:
    """A tensor's dimensions, parted into those kept and those reduced. Each part stays in memory order."""

    def __init__(self, site: Site, x: Tensor, dims: Dims, keepdim: bool = False) -> None:
        listed = [dims] if isinstance(dims, int) else dims or range(x.rank or 1)
        chosen = {wrap_dim(dim, x.rank) for dim in listed}
        self._site, self._x, self._keepdim = site, x, keepdim
        self._kept = [dim for dim in range(x.rank) if dim not in chosen]
        self._reduced = [dim for dim in x.order if dim in chosen and as_int(x.shape[dim]) != 1] or [
            min(chosen)
        ]
        self._over = tuple(x.shape[dim] for dim in self._reduced)
        # Of the results.
        self.shape: Shape = tuple(x.shape[dim] for dim in self._kept)
        self.order = tuple(self._kept.index(dim) for dim in x.order if dim in self._kept)

    def element(self, row: Index, steps: Index) -> list[Expr]:
        at = dict(zip((*self._kept, *self._reduced), (*row, *steps), strict=True))
        return [at.get(dim, ZERO) for dim in range(self._x.rank)]

    def count(self, dtype: DType) -> Expr:
        return cast(dtype, product(self._over))

    def fold(self, name: str, start: Expr, update: Callable[[Expr, Index], Expr]) -> Tensor:
        """`update` takes the accumulator and the indices of an element."""
        return self.folds(name, [start], lambda totals, i: [update(totals[0], i)])[0]

    def folds(
        self, name: str, starts: Sequence[Expr], update: Callable[[Sequence[Expr], Index], Sequence[Expr]]
    ) -> list[Tensor]:
        return self._site.builder.reduce(
            name,
            self.shape,
            self.order,
            self._over,
            starts,
            lambda totals, i, k: update(totals, self.element(i, k)),
        )

    def sum(self, name: str, dtype: DType, term: Callable[[Index], Expr]) -> Tensor:
        return self.fold(name, const(0, dtype), lambda total, i: arithmetic("+", total, cast(dtype, term(i))))

    def row(self, indices: Index) -> list[Expr]:
        """Which result an element belongs to."""
        return [indices[dim] for dim in self._kept]

    def result(self, at: Callable[[Index], Expr], dtype: DType | None = None) -> Tensor:
        return self._site.tensor(lambda i: at(self.row(i) if self._keepdim else i), dtype)


def _as_result(site: Site, x: Tensor, indices: Index) -> Expr:
    """With `dtype=`, PyTorch converts the elements before it reduces them."""
    dtype, element = site.result.dtype, x.at(indices)
    return truth(element) if dtype is DType.BOOL else cast(computed_in(dtype), cast(dtype, element))


@lowers("reduction", "sum sum.dim_IntList")
def _sum(site: Site, x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    axes = _Axes(site, x, dims, keepdim)
    return axes.result(axes.sum("sum", computed_in(site.result.dtype), partial(_as_result, site, x)).at)


@lowers("reduction", "mean mean.dim")
def _mean(site: Site, x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    axes, wide = _Axes(site, x, dims, keepdim), computed_in(site.result.dtype)
    total = axes.sum("sum", wide, partial(_as_result, site, x))
    return axes.result(lambda i: binary("/", total.at(i), axes.count(wide)))


@lowers("reduction", "prod prod.dim_int")
def _prod(site: Site, x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    axes, one = _Axes(site, x, dim, keepdim), const(1, computed_in(site.result.dtype))
    return axes.result(
        axes.fold("prod", one, lambda total, i: arithmetic("*", total, _as_result(site, x, i))).at
    )


@lowers("reduction", "any any.dim any.dims")
def _any(site: Site, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    if isinstance(dims, Sequence) and not dims:
        raise Unsupported("it reduces over no dimension")
    axes = _Axes(site, x, dims, keepdim)
    return axes.result(axes.sum("any", DType.BOOL, lambda i: truth(x.at(i))).at)


def worst(op: BinaryOp, dtype: DType) -> Expr:
    """Where a search for the greatest (">") or the least ("<") starts."""
    if dtype.is_float:
        return const(-math.inf if op == ">" else math.inf, dtype)
    return const(dtype.lowest if op == ">" else dtype.highest, dtype)


def take_better(op: BinaryOp, at: Expr, best: Expr, position: Expr, x: Expr) -> list[Expr]:
    """A step of argmax or argmin. The first of equal values wins, and the first NaN over all."""
    wins: Expr = binary(op, x, best)
    if x.dtype.is_float:
        wins = Binary("or", wins, Binary("and", is_nan(x), negate(is_nan(best))))
    return [select(wins, cast(at.dtype, position), at), select(wins, x, best)]


def _extreme(op: BinaryOp, site: Site, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    axes, start = _Axes(site, x, dims, keepdim), worst(op, computed_in(x.dtype))
    best = axes.fold("max" if op == ">" else "min", start, lambda total, i: maximum(total, x.wide(i), op))
    return axes.result(best.at)


def _with_position(
    op: BinaryOp, site: Site, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    if x.dtype is DType.BOOL:
        raise Unsupported("it orders bools")
    if dim is None and x.order != tuple(range(x.rank)):
        raise Unsupported("its ties follow an order that is not the memory's")
    axes = _Axes(site, x, dim, keepdim)

    def step(totals: Sequence[Expr], i: Index) -> list[Expr]:
        return take_better(
            op, totals[0], totals[1], flat_index(i, x.shape) if dim is None else i[dim], x.wide(i)
        )

    at, best = axes.folds("best", [const(0, DType.INT64), worst(op, computed_in(x.dtype))], step)
    return axes.result(best.at, x.dtype), axes.result(at.at, DType.INT64)


def _position(op: BinaryOp, site: Site, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _with_position(op, site, x, dim, keepdim)[1]


_ORDERS: dict[str, BinaryOp] = {"max": ">", "min": "<"}
for _name, _op in _ORDERS.items():
    lowers("reduction", f"a{_name} {_name}")(partial(_extreme, _op))
    lowers("reduction", f"{_name}.dim")(partial(_with_position, _op))
    lowers("reduction", f"arg{_name}")(partial(_position, _op))


@lowers("reduction", "var_mean.correction")
def _var_mean(
    site: Site, x: Tensor, dims: Dims = None, *, correction: Scalar | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """Two passes, which stay accurate far from zero."""
    axes, wide = _Axes(site, x, dims, keepdim), computed_in(x.dtype)
    total, count = axes.sum("sum", wide, x.at), axes.count(wide)

    def mean(row: Index) -> Expr:
        return binary("/", total.at(row), count)

    def square(i: Index) -> Expr:
        deviation = x.wide(i) - mean(axes.row(i))
        return deviation * deviation

    squares, lost = axes.sum("squares", wide, square), 1 if correction is None else correction
    freedom = count if lost == 0 else binary("max", count - number(lost, wide), const(0, wide))
    return axes.result(lambda row: binary("/", squares.at(row), freedom)), axes.result(mean)


@lowers("reduction", "var.correction")
def _var(site: Site, x: Tensor, dims: Dims = None, **options: Any) -> Tensor:
    return _var_mean(site, x, dims, **options)[0]


@lowers("reduction", "cumsum")
def _cumsum(site: Site, x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """A sum that also stores its running total, which is what the `Scan` rule looks for."""
    if site.result.dtype is DType.BOOL:
        raise Unsupported("it sums bools")
    axes, wide = _Axes(site, x, dim), computed_in(site.result.dtype)
    total = in_buffer(site.builder.buffer("total", axes.shape, axes.order, wide), axes.order)
    running = in_buffer(
        site.builder.buffer("running", x.shape, site.result.order, site.result.dtype), site.result.order
    )

    def body(i: Index, k: Index) -> tuple[Body, Body]:
        at, so_far = axes.element(i, k), total.at(i)
        step = assign(so_far, so_far + _as_result(site, x, at))
        return (assign(so_far, const(0, wide)),), (step, assign(running.at(at), so_far))

    site.builder.nest("scan", axes.shape, axes.order, (x.shape[dim],), body)
    return running


@lowers("reduction", "_softmax")
def _softmax(site: Site, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    axes, wide = _Axes(site, x, dim), computed_in(x.dtype)
    # This maximum may skip a NaN, since the sum spreads it over the row.
    top = axes.fold("max", worst(">", wide), lambda total, i: binary("max", total, x.wide(i)))

    def shifted(i: Index) -> Expr:
        return x.wide(i) - top.at(axes.row(i))

    total = axes.sum("sum", wide, lambda i: call("exp", shifted(i)))
    return site.tensor(lambda i: binary("/", call("exp", shifted(i)), total.at(axes.row(i))))
