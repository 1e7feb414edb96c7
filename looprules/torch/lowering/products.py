"""Matrix products, convolutions and pooling. Sums of 16-bit floats are kept in float32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from looprules.tir.build import (
    all_of,
    as_int,
    binary,
    cast,
    const,
    eq,
    flat_index,
    in_range,
    index,
    or_zero,
    product,
    select,
)
from looprules.tir.dtypes import DType
from looprules.tir.nests import unflatten
from looprules.tir.nodes import Expr
from looprules.torch.lowering.builder import ZERO, Index, Shape, Tensor, computed_in
from looprules.torch.lowering.elementwise import arithmetic, maximum
from looprules.torch.lowering.reductions import take_better, worst
from looprules.torch.lowering.sizes import Unsupported
from looprules.torch.lowering.table import Scalar, Site, lowers, number, static


def _sum(site: Site, name: str, over: Shape, term: Callable[[Index, Index], Expr]) -> Tensor:
    """A sum for each element of the result."""
    return site.builder.sum(
        name, site.result.shape, site.result.order, over, term, computed_in(site.result.dtype)
    )


def _operand(x: Tensor, indices: Index) -> Expr:
    """Rounded to its own type, which tensor cores need."""
    return cast(computed_in(x.dtype), cast(x.dtype, x.at(indices)))


@lowers("product", "mm bmm")
def _mm(site: Site, a: Tensor, b: Tensor) -> Tensor:
    def term(i: Index, k: Index) -> Expr:
        return _operand(a, [*i[:-1], *k]) * _operand(b, [*i[:-2], *k, i[-1]])

    return site.tensor(_sum(site, "product", a.shape[-1:], term).at)


@lowers("product", "addmm")
def _addmm(site: Site, bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    sums, wide = _mm(site, a, b), computed_in(site.result.dtype)

    def scaled(x: Expr, factor: Scalar) -> Expr:
        return x if factor == 1 else arithmetic("*", x, number(factor, wide))

    if beta == 0:  # Then a NaN in the bias is not passed on.
        return site.tensor(lambda i: scaled(sums.at(i), alpha))
    return site.tensor(lambda i: scaled(sums.at(i), alpha) + scaled(cast(wide, bias.broadcast(i)), beta))


@dataclass(frozen=True)
class _Window:
    """A window that slides over the last dimensions of `x`. A list with one item holds for all of them."""

    x: Tensor
    size: Shape
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int] = (1,)

    def pixel(self, i: Index, k: Index) -> list[Expr]:
        return [i[axis - len(k)] * _along(self.stride, axis) + tap for axis, tap in enumerate(self._taps(k))]

    def _taps(self, k: Index) -> list[Expr]:
        return [
            step * _along(self.dilation, axis) - _along(self.padding, axis) for axis, step in enumerate(k)
        ]

    def spread(self, leading: Index, i: Index, k: Index) -> Expr:
        """Transposed: the element of `x` whose tap `k` falls on `i`, or zero if there is none."""
        spots = [
            (i[axis - len(k)] - tap, _along(self.stride, axis)) for axis, tap in enumerate(self._taps(k))
        ]
        pixel = [spot // stride for spot, stride in spots]
        hits = all_of([*(eq(spot % stride, 0) for spot, stride in spots if stride > 1), self.holds(pixel)])
        return cast(
            computed_in(self.x.dtype), or_zero(hits, cast(self.x.dtype, self.x.at([*leading, *pixel])))
        )

    def holds(self, pixel: Index) -> Expr:
        return all_of(map(in_range, pixel, self.x.shape[-len(pixel) :]))

    def at(self, leading: Index, i: Index, k: Index, border: Expr) -> Expr:
        pixel = self.pixel(i, k)
        element = cast(self.x.dtype, self.x.at([*leading, *pixel]))
        return cast(border.dtype, select(self.holds(pixel), element, cast(self.x.dtype, border)))


def _along(values: Sequence[int], axis: int) -> int:
    return static(values[axis % len(values)])


@lowers("product", "convolution")
def _convolution(
    site: Site,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    window, wide = _Window(x, weight.shape[2:], stride, padding, dilation), computed_in(x.dtype)
    # The dimension of the weights that is summed, and its extent within a group.
    summed, width = (0, weight.shape[0] // groups) if transposed else (1, weight.shape[1])
    dims = [dim for dim in weight.order if dim == summed or (dim > 1 and as_int(weight.shape[dim]) != 1)]

    def term(i: Index, k: Index) -> Expr:
        known, filters = dict(zip(dims, k, strict=True)), site.result.shape[1] // groups
        taps = [known.get(dim, ZERO) for dim in range(2, weight.rank)]
        group, own = (i[1] // filters, i[1] % filters) if static(groups) > 1 else (ZERO, i[1])
        channel = group * width + known[summed]
        if transposed:
            return window.spread([i[0], channel], i, taps) * _operand(weight, [channel, own, *taps])
        pixel = window.at([i[0], channel], i, taps, const(0, wide))
        return pixel * _operand(weight, [i[1], known[summed], *taps])

    sums = _sum(
        site, "convolution", tuple(width if dim == summed else weight.shape[dim] for dim in dims), term
    )
    return site.tensor(sums.at if bias is None else lambda i: sums.at(i) + bias.wide([i[1]]))


def _pool_window(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1,),
) -> _Window:
    if not x.dtype.is_float:
        raise Unsupported("it pools integers")
    return _Window(x, (index(size[0]), index(size[-1])), stride or size, padding, dilation)


@lowers("reduction", "max_pool2d_with_indices")
def _max_pool(
    site: Site,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """The indices have a reduction of their own, which is dead code in inference."""
    window, lowest = _pool_window(x, size, stride, padding, dilation), worst(">", computed_in(x.dtype))
    result = site.result
    best = site.builder.fold(
        "max",
        result.shape,
        result.order,
        window.size,
        lowest,
        lambda top, i, k: maximum(top, window.at(i[:-2], i, k, lowest)),
    )

    def step(totals: Sequence[Expr], i: Index, k: Index) -> list[Expr]:
        # The border is one below every element, -inf included, so that it is never the first of equals.
        taps = unflatten(k[0], window.size)
        value = window.at(i[:-2], i, taps, lowest)
        is_best = binary("or", binary("==", value, best.at(i)), binary("!=", value, value))
        rank = cast(DType.INT32, binary("and", window.holds(window.pixel(i, taps)), is_best))
        return take_better(">", totals[0], totals[1], k[0], rank)

    tap, _ = site.builder.reduce(
        "tap", result.shape, result.order, (product(window.size),), [ZERO, ZERO], step
    )

    def position(i: Index) -> Expr:
        return flat_index(window.pixel(i, unflatten(tap.at(i), window.size)), x.shape[-2:])

    return site.tensor(best.at), site.tensor(position, DType.INT64)


@lowers("reduction", "avg_pool2d")
def _avg_pool(
    site: Site,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    window, wide = _pool_window(x, size, stride, padding), computed_in(x.dtype)
    if divisor is None and (ceil_mode or (any(padding) and not count_include_pad)):
        raise Unsupported("its windows differ in size")
    sums = _sum(site, "sum", window.size, lambda i, k: window.at(i[:-2], i, k, const(0, wide)))
    count = number(product(window.size) if divisor is None else divisor, wide)
    return site.tensor(lambda i: binary("/", sums.at(i), count))
