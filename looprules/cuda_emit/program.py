"""What the emitter hands to a back end."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from looprules.target import Target
from looprules.tir.build import as_int
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Buffer, Expr, PrimFunc

# A plain integer where it is constant, else an expression of the function's sizes and scalar parameters.
Size: TypeAlias = int | Expr


@dataclass(frozen=True, slots=True)
class ScalarArg:
    """A number that the host computes from sizes and scalar parameters, and passes as `dtype`."""

    value: Expr
    dtype: DType


@dataclass(frozen=True, slots=True)
class TensorMapArg:
    """A tensor map over `buffer`, passed by value. Dimensions run from the innermost outwards.

    `strides` are the byte strides of all dimensions but the innermost. Elements out of bounds read as zero.
    In im2col mode, `edges` has the two ends of the bounding box along each side of an image, counted from its
    first and its last pixel, and `box` is a number of channels and one of pixels.
    """

    buffer: Buffer
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle_bytes: int
    edges: tuple[tuple[int, Size], ...] = ()


# A buffer is passed as a pointer to its first element.
Argument: TypeAlias = Buffer | ScalarArg | TensorMapArg


@dataclass(frozen=True, slots=True)
class Launch:
    """One `extern "C"` kernel and how to start it. A grid with no blocks is not started.

    All shared memory is dynamic. `grid[0]` counts the `cluster` blocks of each cluster.
    """

    name: str
    grid: tuple[Size, Size, Size]
    block: tuple[int, int, int]
    shared_bytes: Size
    args: tuple[Argument, ...]
    cluster: int = 1


@dataclass(frozen=True, slots=True)
class Program:
    """Self-contained CUDA for the scheduled `func`, and the launches that run it, in order.

    `workspace` lists the temporaries that live in global memory. `alignment` gives, for each buffer that is
    accessed in vectors, the bytes that its address must be a multiple of. `arch` is what to compile for:
    the target's, or "sm_90a" when the source uses instructions that only that chip has.
    """

    func: PrimFunc
    target: Target
    arch: str
    source: str
    launches: tuple[Launch, ...]
    workspace: tuple[Buffer, ...]
    alignment: Mapping[Buffer, int]


def as_size(extent: Expr) -> Size:
    return extent if (value := as_int(extent)) is None else value
