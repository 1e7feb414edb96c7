"""Products and convolutions in the layouts, and with the epilogues, that whole models give them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from looprules.ops.common import f32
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


def normalized(
    batch: int, side: int, channels: int, filters: int, *, window: int, stride: int, planar: bool
) -> Any:
    """A convolution, a batch norm, a residual and a ReLU. `planar` is NCHW, and else channels come last."""
    pad, out = window // 2, (side - 1) // stride + 1

    def at(n: Any, c: Any, y: Any, x: Any) -> tuple[Any, ...]:
        return (n, c, y, x) if planar else (n, y, x, c)

    @T.prim_func
    def normalized(
        X: T.Buffer(at(batch, channels, side, side), HALF),
        W: T.Buffer(at(filters, channels, window, window), HALF),
        Mean: T.Buffer((filters,), HALF),
        Variance: T.Buffer((filters,), HALF),
        Gain: T.Buffer((filters,), HALF),
        Bias: T.Buffer((filters,), HALF),
        Skip: T.Buffer(at(batch, filters, out, out), HALF),
        Y: T.Buffer(at(batch, filters, out, out), HALF),
    ):
        Sums = T.alloc_buffer(at(batch, filters, out, out))
        for n, f, y, x, c, r, s in T.grid(batch, filters, out, out, channels, window, window):
            with T.block("conv"):
                vn, vf, vy, vx, vc, vr, vs = T.axis.remap("SSSSRRR", [n, f, y, x, c, r, s])
                with T.init():
                    Sums[at(vn, vf, vy, vx)] = 0.0
                Sums[at(vn, vf, vy, vx)] += f32(
                    T.if_then_else(
                        0 <= vy * stride + vr - pad < side and 0 <= vx * stride + vs - pad < side,
                        X[at(vn, vc, vy * stride + vr - pad, vx * stride + vs - pad)],
                        T.bfloat16(0),
                    )
                ) * f32(W[at(vf, vc, vr, vs)])
        for n, f, y, x in T.grid(batch, filters, out, out):
            with T.block("norm"):
                vn, vf, vy, vx = T.axis.remap("SSSS", [n, f, y, x])
                Y[at(vn, vf, vy, vx)] = T.max(
                    (Sums[at(vn, vf, vy, vx)] - f32(Mean[vf]))
                    * (1.0 / T.sqrt(f32(Variance[vf]) + 1e-5))
                    * f32(Gain[vf])
                    + f32(Bias[vf])
                    + f32(Skip[at(vn, vf, vy, vx)]),
                    0.0,
                )

    return normalized


def normalized_in_torch(
    *tensors: torch.Tensor, stride: int, planar: bool, alone: bool = False
) -> torch.Tensor:
    x, w, mean, variance, gain, bias, skip = (
        t if planar or t.dim() < 4 else t.permute(0, 3, 1, 2) for t in tensors
    )
    y = F.conv2d(x, w, None, stride, w.shape[-1] // 2)
    y = y if alone else F.relu(F.batch_norm(y, mean, variance, gain, bias) + skip)
    return y if planar else y.permute(0, 2, 3, 1)
