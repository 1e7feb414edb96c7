"""Products in the awkward layouts, and with the heavy epilogues, that whole models give them."""

from __future__ import annotations

import math
from typing import Any

from looprules.ops.common import activation_named, f32
from looprules.ops.products import product
from looprules.script import tir as T

HALF = "bfloat16"


def gradients(rows: int, width: int, depth: int) -> Any:
    """Of a linear layer's input and weights, from that of its `width` outputs."""

    @T.prim_func
    def gradients(
        G: T.Buffer((rows, width), HALF),
        W: T.Buffer((width, depth), HALF),
        X: T.Buffer((rows, depth), HALF),
        DX: T.Buffer((rows, depth), HALF),
        DW: T.Buffer((width, depth), HALF),
    ):
        for i, j, k in T.grid(rows, depth, width):
            with T.block("input"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    DX[vi, vj] = 0.0
                DX[vi, vj] += G[vi, vk] * W[vk, vj]
        for i, j, k in T.grid(width, depth, rows):
            with T.block("weights"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    DW[vi, vj] = 0.0
                DW[vi, vj] += G[vk, vi] * X[vk, vj]

    return gradients


def transposed(batch: int, length: int, width: int, depth: int) -> Any:
    @T.prim_func
    def transposed(
        X: T.Buffer((batch * length, depth), HALF),
        W: T.Buffer((width, depth), HALF),
        Y: T.Buffer((batch, width, length), HALF),
    ):
        Sums = T.alloc_buffer((batch * length, width))
        product(X, W, Sums, batch * length, width, depth)
        for b, j, i in T.grid(batch, width, length):
            with T.block("transpose"):
                vb, vj, vi = T.axis.remap("SSS", [b, j, i])
                Y[vb, vj, vi] = Sums[vb * length + vi, vj]

    return transposed


def residual(rows: int, width: int, depth: int) -> Any:
    return _with_second_input(rows, width, depth, lambda sums, skip: sums + skip)


def gelu_gradient(rows: int, width: int, depth: int) -> Any:
    def chained(sums: Any, x: Any) -> Any:
        density = T.exp(x * x * -0.5) / math.sqrt(2 * math.pi)
        return sums * (0.5 * (1.0 + T.erf(x * math.sqrt(0.5))) + x * density)

    return _with_second_input(rows, width, depth, chained)


def _with_second_input(rows: int, width: int, depth: int, combine: Any) -> Any:
    @T.prim_func
    def layer(
        X: T.Buffer((rows, depth), HALF),
        W: T.Buffer((width, depth), HALF),
        Other: T.Buffer((rows, width), HALF),
        Y: T.Buffer((rows, width), HALF),
    ):
        Sums = T.alloc_buffer((rows, width))
        product(X, W, Sums, rows, width, depth)
        for i, j in T.grid(rows, width):
            with T.block("epilogue"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = combine(Sums[vi, vj], f32(Other[vi, vj]))

    return layer


def gelu_and_its_input(rows: int, width: int, depth: int) -> Any:
    """Training keeps both."""
    gelu = activation_named("gelu")

    @T.prim_func
    def layer(
        X: T.Buffer((rows, depth), HALF),
        W: T.Buffer((width, depth), HALF),
        Z: T.Buffer((rows, width), HALF),
        Y: T.Buffer((rows, width), HALF),
    ):
        Sums = T.alloc_buffer((rows, width))
        product(X, W, Sums, rows, width, depth)
        for i, j in T.grid(rows, width):
            with T.block("epilogue"):
                vi, vj = T.axis.remap("SS", [i, j])
                Z[vi, vj] = Sums[vi, vj]
                Y[vi, vj] = gelu(Sums[vi, vj])

    return layer
