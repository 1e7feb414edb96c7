"""Convolution and pooling over square windows of images laid out as (batch, height, width, channels)."""

# TVMScript is not typed Python.
# mypy: disable-error-code="valid-type, no-untyped-def"

from typing import Any

from looprules.errors import ArgumentError
from looprules.ops.common import (
    activation_named,
    check_at_least,
    check_flags,
    check_float,
    f32,
    sizes,
    without_unused,
)
from looprules.script import tir as T
from looprules.tir.nodes import PrimFunc


@T.macro
def pad(X, Padded, padding, border, n, h, w, c):
    for b, y, x, k in T.grid(n, h + 2 * padding, w + 2 * padding, c):
        with T.block("pad"):
            vb, vy, vx, vk = T.axis.remap("SSSS", [b, y, x, k])
            inside = T.meta_var(padding <= vy < h + padding and padding <= vx < w + padding)
            Padded[vb, vy, vx, vk] = X[vb, vy - padding, vx - padding, vk] if inside else border


def _positions(size: Any, window: int, stride: int, padding: int, dilation: int = 1) -> Any:
    """How many windows fit along one side."""
    check_at_least(1, window=window, stride=stride, dilation=dilation)
    check_at_least(0, padding=padding)
    span = dilation * (window - 1) + 1
    if isinstance(size, int) and size + 2 * padding < span:
        raise ArgumentError(f"a window that spans {span} does not fit in {size} with a padding of {padding}")
    return (size + (2 * padding - span + stride)) // stride


def conv2d(
    batch: int | None = None,
    height: int | None = None,
    width: int | None = None,
    in_channels: int | None = None,
    out_channels: int | None = None,
    dtype: str = "float16",
    *,
    window: int = 3,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    bias: bool = False,
    activation: str | None = None,
    residual: bool = False,
) -> PrimFunc:
    """`activation(conv(X, W) + Bias) + Residual`. `Bias` and `Residual` are parameters only if asked for."""
    n, h, w = sizes(batch=batch, height=height, width=width)
    c, f = sizes(in_channels=in_channels, out_channels=out_channels)
    check_float(dtype)
    p, q = (_positions(size, window, stride, padding, dilation) for size in (h, w))
    check_flags(bias=bias, residual=residual)
    activate = activation_named(activation)

    @T.prim_func
    def conv2d(
        X: T.Buffer((n, h, w, c), dtype),
        W: T.Buffer((f, window, window, c), dtype),
        Bias: T.Buffer((f,), dtype),
        Residual: T.Buffer((n, p, q, f), dtype),
        Y: T.Buffer((n, p, q, f), dtype),
    ):
        Padded = T.alloc_buffer((n, h + 2 * padding, w + 2 * padding, c), dtype)
        Conv = T.alloc_buffer((n, p, q, f))
        pad(X, Padded, padding, T.Cast(dtype, 0), n, h, w, c)
        for b, y, x, j, r, s, k in T.grid(n, p, q, f, window, window, c):
            with T.block("conv"):
                vb, vy, vx, vj, vr, vs, vk = T.axis.remap("SSSSRRR", [b, y, x, j, r, s, k])
                with T.init():
                    Conv[vb, vy, vx, vj] = 0.0
                pixel = T.meta_var(Padded[vb, vy * stride + vr * dilation, vx * stride + vs * dilation, vk])
                Conv[vb, vy, vx, vj] = Conv[vb, vy, vx, vj] + f32(pixel) * f32(W[vj, vr, vs, vk])
        for b, y, x, j in T.grid(n, p, q, f):
            with T.block("epilogue"):
                vb, vy, vx, vj = T.axis.remap("SSSS", [b, y, x, j])
                total = T.meta_var(Conv[vb, vy, vx, vj] + f32(Bias[vj]) if bias else Conv[vb, vy, vx, vj])
                result = T.meta_var(activate(total))
                Y[vb, vy, vx, vj] = result + f32(Residual[vb, vy, vx, vj]) if residual else result

    return without_unused(conv2d)


def max_pool2d(
    batch: int | None = None,
    height: int | None = None,
    width: int | None = None,
    channels: int | None = None,
    dtype: str = "float16",
    *,
    window: int = 2,
    stride: int | None = None,
    padding: int = 0,
) -> PrimFunc:
    """The maximum of each window. `stride` is `window` unless given."""
    n, h, w, c = sizes(batch=batch, height=height, width=width, channels=channels)
    check_float(dtype)
    step = window if stride is None else stride
    p, q = (_positions(size, window, step, padding) for size in (h, w))

    @T.prim_func
    def max_pool2d(X: T.Buffer((n, h, w, c), dtype), Y: T.Buffer((n, p, q, c), dtype)):
        Padded = T.alloc_buffer((n, h + 2 * padding, w + 2 * padding, c), dtype)
        pad(X, Padded, padding, T.Cast(dtype, T.float32("-inf")), n, h, w, c)
        for b, y, x, k, r, s in T.grid(n, p, q, c, window, window):
            with T.block("max"):
                vb, vy, vx, vk, vr, vs = T.axis.remap("SSSSRR", [b, y, x, k, r, s])
                with T.init():
                    Y[vb, vy, vx, vk] = T.float32("-inf")
                Y[vb, vy, vx, vk] = T.max(Y[vb, vy, vx, vk], Padded[vb, vy * step + vr, vx * step + vs, vk])

    return max_pool2d


def avg_pool2d(
    batch: int | None = None,
    height: int | None = None,
    width: int | None = None,
    channels: int | None = None,
    dtype: str = "float16",
    *,
    window: int = 2,
    stride: int | None = None,
    padding: int = 0,
) -> PrimFunc:
    """The mean of each window, its padding counted as zeros. `stride` is `window` unless given."""
    n, h, w, c = sizes(batch=batch, height=height, width=width, channels=channels)
    check_float(dtype)
    step = window if stride is None else stride
    p, q = (_positions(size, window, step, padding) for size in (h, w))

    @T.prim_func
    def avg_pool2d(X: T.Buffer((n, h, w, c), dtype), Y: T.Buffer((n, p, q, c), dtype)):
        Padded = T.alloc_buffer((n, h + 2 * padding, w + 2 * padding, c), dtype)
        Sum = T.alloc_buffer((n, p, q, c))
        pad(X, Padded, padding, T.Cast(dtype, 0), n, h, w, c)
        for b, y, x, k, r, s in T.grid(n, p, q, c, window, window):
            with T.block("sum"):
                vb, vy, vx, vk, vr, vs = T.axis.remap("SSSSRR", [b, y, x, k, r, s])
                with T.init():
                    Sum[vb, vy, vx, vk] = 0.0
                Sum[vb, vy, vx, vk] = Sum[vb, vy, vx, vk] + f32(
                    Padded[vb, vy * step + vr, vx * step + vs, vk]
                )
        for b, y, x, k in T.grid(n, p, q, c):
            with T.block("mean"):
                vb, vy, vx, vk = T.axis.remap("SSSS", [b, y, x, k])
                Y[vb, vy, vx, vk] = Sum[vb, vy, vx, vk] * (1 / (window * window))

    return avg_pool2d
