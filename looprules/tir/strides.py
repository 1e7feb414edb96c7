"""Where a buffer's elements lie in memory. Strides, like scopes, never change values."""

from __future__ import annotations

from looprules.tir.build import as_int, ceildiv, flat_index, index, product
from looprules.tir.nodes import Buffer, Expr, Load

PITCH_MULTIPLES = tuple(1 << n for n in range(8))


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


def padded_strides(shape: tuple[Expr, ...], multiple: int) -> tuple[Expr, ...]:
    """The strides with which each row starts at a `multiple` of elements, or none if it does anyway."""
    length = as_int(shape[-1]) if shape else None
    if len(shape) < 2 or multiple == 1 or (length is not None and length % multiple == 0):
        return ()
    pitch = ceildiv(shape[-1], multiple) * multiple
    return (*(product((*shape[axis + 1 : -1], pitch)) for axis in range(len(shape) - 1)), index(1))
