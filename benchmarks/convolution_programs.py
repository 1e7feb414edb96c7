"""A convolution in each of its directions, as loops and in PyTorch. `planar` is NCHW, and else channels come last.

`channels` and `filters` are those of one group. The padding keeps the side, but for the stride.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from looprules.ops.common import f32
from looprules.script import tir as T

HALF = "bfloat16"


@dataclass(frozen=True)
class Layer:
    window: int
    stride: int = 1
    planar: bool = False

    @property
    def pad(self) -> int:
        return 0 if self.window == self.stride else (self.window - 1) // 2

    def out(self, side: int) -> int:
        return (side + 2 * self.pad - self.window) // self.stride + 1

    def at(self, n: Any, c: Any, y: Any, x: Any) -> tuple[Any, ...]:
        return (n, c, y, x) if self.planar else (n, y, x, c)

    def pixel(self, X: Any, side: int, n: Any, c: Any, y: Any, x: Any, r: Any, s: Any) -> Any:
        """The input that tap (r, s) of output (y, x) reads."""
        y, x = y * self.stride + r - self.pad, x * self.stride + s - self.pad
        inside = T.And(T.And(y >= 0, y < side), T.And(x >= 0, x < side))
        return f32(T.if_then_else(inside, X[self.at(n, c, y, x)], T.bfloat16(0)))

    def source(self, G: Any, side: int, n: Any, f: Any, y: Any, x: Any, r: Any, s: Any) -> Any:
        """The output whose tap (r, s) reads input (y, x), if there is one."""
        y, x, step = y + self.pad - r, x + self.pad - s, self.stride
        hits = [T.And(T.And(i >= 0, i < side * step), i % step == 0) for i in (y, x)]
        return f32(T.if_then_else(T.And(*hits), G[self.at(n, f, y // step, x // step)], T.bfloat16(0)))

    def logical(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.planar else tensor.permute(0, 3, 1, 2)

    def stored(self, tensor: torch.Tensor) -> torch.Tensor:
        return (tensor if self.planar else tensor.permute(0, 2, 3, 1)).contiguous()


def forward(layer: Layer, batch: int, side: int, channels: int, filters: int, groups: int) -> Any:
    """With a batch norm's scale and shift, and a ReLU."""
    at, out, size, width = layer.at, layer.out(side), layer.window, groups * filters

    @T.prim_func
    def forward(
        X: T.Buffer(at(batch, groups * channels, side, side), HALF),
        W: T.Buffer(at(width, channels, size, size), HALF),
        Scale: T.Buffer((width,), HALF),
        Shift: T.Buffer((width,), HALF),
        Y: T.Buffer(at(batch, width, out, out), HALF),
    ):
        Sums = T.alloc_buffer(at(batch, width, out, out))
        for n, f, y, x, c, r, s in T.grid(batch, width, out, out, channels, size, size):
            with T.block("conv"):
                vn, vf, vy, vx, vc, vr, vs = T.axis.remap("SSSSRRR", [n, f, y, x, c, r, s])
                with T.init():
                    Sums[at(vn, vf, vy, vx)] = 0.0
                pixel = T.meta_var(layer.pixel(X, side, vn, vf // filters * channels + vc, vy, vx, vr, vs))
                Sums[at(vn, vf, vy, vx)] += pixel * f32(W[at(vf, vc, vr, vs)])
        for n, f, y, x in T.grid(batch, width, out, out):
            with T.block("norm"):
                vn, vf, vy, vx = T.axis.remap("SSSS", [n, f, y, x])
                Y[at(vn, vf, vy, vx)] = T.max(Sums[at(vn, vf, vy, vx)] * f32(Scale[vf]) + f32(Shift[vf]), 0.0)

    return forward


def forward_in_torch(layer: Layer, *tensors: torch.Tensor) -> torch.Tensor:
    x, w, scale, shift = *map(layer.logical, tensors[:2]), *(t[:, None, None] for t in tensors[2:])
    y = F.conv2d(x, w, None, layer.stride, layer.pad, 1, x.shape[1] // w.shape[1])
    return layer.stored(F.relu(y * scale + shift))


def transposed(layer: Layer, batch: int, side: int, channels: int, filters: int, groups: int) -> Any:
    """From `filters` to `channels`, and `stride` times the side, with a bias and a ReLU."""
    at, out, size, width = layer.at, side * layer.stride, layer.window, groups * channels

    @T.prim_func
    def transposed(
        X: T.Buffer(at(batch, groups * filters, side, side), HALF),
        W: T.Buffer(at(groups * filters, channels, size, size), HALF),
        Bias: T.Buffer((width,), HALF),
        Y: T.Buffer(at(batch, width, out, out), HALF),
    ):
        Sums = T.alloc_buffer(at(batch, width, out, out))
        _spread(layer, X, W, Sums, batch, side, out, channels, filters, groups)
        for n, c, y, x in T.grid(batch, width, out, out):
            with T.block("bias"):
                vn, vc, vy, vx = T.axis.remap("SSSS", [n, c, y, x])
                Y[at(vn, vc, vy, vx)] = T.max(Sums[at(vn, vc, vy, vx)] + f32(Bias[vc]), 0.0)

    return transposed


def transposed_in_torch(layer: Layer, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    x, w, extra = layer.logical(x), layer.logical(w), layer.stride + 2 * layer.pad - layer.window
    groups = len(bias) // w.shape[1]
    return layer.stored(F.relu(F.conv_transpose2d(x, w, bias, layer.stride, layer.pad, extra, groups)))


@T.macro
def _spread(layer, G, W, Sums, batch, side, out, channels, filters, groups):
    for n, c, y, x, f, r, s in T.grid(
        batch, groups * channels, out, out, filters, layer.window, layer.window
    ):
        with T.block("spread"):
            vn, vc, vy, vx, vf, vr, vs = T.axis.remap("SSSSRRR", [n, c, y, x, f, r, s])
            with T.init():
                Sums[layer.at(vn, vc, vy, vx)] = 0.0
            own = T.meta_var(vc // channels * filters + vf)
            weight = T.meta_var(f32(W[layer.at(own, vc % channels, vr, vs)]))
            Sums[layer.at(vn, vc, vy, vx)] += layer.source(G, side, vn, own, vy, vx, vr, vs) * weight


@T.macro
def _round(Sums, Y, shape):
    for i, j, k, m in T.grid(*shape):
        with T.block("round"):
            vi, vj, vk, vm = T.axis.remap("SSSS", [i, j, k, m])
            Y[vi, vj, vk, vm] = Sums[vi, vj, vk, vm]


def input_gradient(layer: Layer, batch: int, side: int, channels: int, filters: int, groups: int) -> Any:
    """`X` only gives PyTorch its shape."""
    at, out, size = layer.at, layer.out(side), layer.window
    shape = at(batch, groups * channels, side, side)

    @T.prim_func
    def input_gradient(
        G: T.Buffer(at(batch, groups * filters, out, out), HALF),
        W: T.Buffer(at(groups * filters, channels, size, size), HALF),
        X: T.Buffer(shape, HALF),
        DX: T.Buffer(shape, HALF),
    ):
        Sums = T.alloc_buffer(shape)
        _spread(layer, G, W, Sums, batch, out, side, channels, filters, groups)
        _round(Sums, DX, shape)

    return input_gradient


def weight_gradient(layer: Layer, batch: int, side: int, channels: int, filters: int, groups: int) -> Any:
    """`W` only gives PyTorch its shape."""
    at, out, size = layer.at, layer.out(side), layer.window
    shape = at(groups * filters, channels, size, size)

    @T.prim_func
    def weight_gradient(
        G: T.Buffer(at(batch, groups * filters, out, out), HALF),
        W: T.Buffer(shape, HALF),
        X: T.Buffer(at(batch, groups * channels, side, side), HALF),
        DW: T.Buffer(shape, HALF),
    ):
        Sums = T.alloc_buffer(shape)
        for f, c, r, s, n, y, x in T.grid(groups * filters, channels, size, size, batch, out, out):
            with T.block("weights"):
                vf, vc, vr, vs, vn, vy, vx = T.axis.remap("SSSSRRR", [f, c, r, s, n, y, x])
                with T.init():
                    Sums[at(vf, vc, vr, vs)] = 0.0
                pixel = T.meta_var(layer.pixel(X, side, vn, vf // filters * channels + vc, vy, vx, vr, vs))
                Sums[at(vf, vc, vr, vs)] += f32(G[at(vn, vf, vy, vx)]) * pixel
        _round(Sums, DW, shape)

    return weight_gradient


def gradient_in_torch(layer: Layer, which: int, *tensors: torch.Tensor) -> torch.Tensor:
    """That of the input if `which` is 0, and of the weights if it is 1."""
    g, w, x = map(layer.logical, tensors)
    geometry = ([layer.stride] * 2, [layer.pad] * 2, [1, 1], False, [0, 0], x.shape[1] // w.shape[1])
    wanted = [which == 0, which == 1, False]
    return layer.stored(torch.ops.aten.convolution_backward(g, x, w, None, *geometry, wanted)[which])
