"""Where a buffer's elements lie in memory. Strides, like scopes, never change values."""

from __future__ import annotations

from looprules.tir.build import flat_index, index, product
from looprules.tir.nodes import Buffer, Expr, Load


def strides_of(buffer: Buffer) -> tuple[Expr, ...]:
    return buffer.strides or tuple(product(buffer.shape[axis + 1 :]) for axis in range(len(buffer.shape)))


def offset_of(element: Load) -> Expr:
    """How many elements past its buffer's first it lies."""
    if not element.buffer.strides:
        return flat_index(element.indices, element.buffer.shape)
    return sum(
        (i * stride for i, stride in zip(element.indices, element.buffer.strides, strict=True)), index(0)
    )


def span_of(buffer: Buffer) -> Expr:
    """The number of elements from its first to its last, gaps included."""
    if not buffer.strides:
        return product(buffer.shape)
    return offset_of(Load(buffer, tuple(extent - 1 for extent in buffer.shape))) + 1
