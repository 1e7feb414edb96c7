"""Normalisations. A variance is a second pass over the row, which stays accurate far from zero."""

# TVMScript is not typed Python.
# mypy: disable-error-code="valid-type, no-untyped-def"

from looprules.ops.common import check_at_least, check_float, check_multiple, check_numbers, f32, sizes
from looprules.script import tir as T
from looprules.tir.nodes import PrimFunc


@T.macro
def inverse_rms(X, Inverse, Squares, n, m, eps):
    for i, k in T.grid(n, m):
        with T.block("squares"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Squares[vi] = 0.0
            Squares[vi] = Squares[vi] + f32(X[vi, vk]) * f32(X[vi, vk])
    for i in range(n):
        with T.block("inverse"):
            vi = T.axis.spatial(n, i)
            Inverse[vi] = T.rsqrt(Squares[vi] / f32(m) + eps)


@T.macro
def scale_rows(X, Inverse, Weight, Y, n, m):
    for i, j in T.grid(n, m):
        with T.block("normalize"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = f32(X[vi, vj]) * Inverse[vi] * f32(Weight[vj])


def rms_norm(
    rows: int | None = None, length: int | None = None, dtype: str = "float16", *, eps: float = 1e-5
) -> PrimFunc:
    """Each row over its root mean square, times `Weight`."""
    n, m = sizes(rows=rows, length=length)
    check_float(dtype)
    check_numbers(eps=eps)

    @T.prim_func
    def rms_norm(X: T.Buffer((n, m), dtype), Weight: T.Buffer((m,), dtype), Y: T.Buffer((n, m), dtype)):
        Squares = T.alloc_buffer((n,))
        Inverse = T.alloc_buffer((n,))
        inverse_rms(X, Inverse, Squares, n, m, eps)
        scale_rows(X, Inverse, Weight, Y, n, m)

    return rms_norm


def add_rms_norm(
    rows: int | None = None, length: int | None = None, dtype: str = "float16", *, eps: float = 1e-5
) -> PrimFunc:
    """`Total = X + Residual`, and its RMS norm `Y`."""
    n, m = sizes(rows=rows, length=length)
    check_float(dtype)
    check_numbers(eps=eps)

    @T.prim_func
    def add_rms_norm(
        X: T.Buffer((n, m), dtype),
        Residual: T.Buffer((n, m), dtype),
        Weight: T.Buffer((m,), dtype),
        Y: T.Buffer((n, m), dtype),
        Total: T.Buffer((n, m), dtype),
    ):
        Squares = T.alloc_buffer((n,))
        Inverse = T.alloc_buffer((n,))
        for i, j in T.grid(n, m):
            with T.block("add"):
                vi, vj = T.axis.remap("SS", [i, j])
                Total[vi, vj] = X[vi, vj] + Residual[vi, vj]
        inverse_rms(Total, Inverse, Squares, n, m, eps)
        scale_rows(Total, Inverse, Weight, Y, n, m)

    return add_rms_norm


def rms_norm_int8(
    rows: int | None = None, length: int | None = None, dtype: str = "float16", *, eps: float = 1e-5
) -> PrimFunc:
    """The RMS norm of each row as `Q * Scale`, with `Q` from -127 to 127."""
    n, m = sizes(rows=rows, length=length)
    check_float(dtype)
    check_numbers(eps=eps)

    @T.prim_func
    def rms_norm_int8(
        X: T.Buffer((n, m), dtype),
        Weight: T.Buffer((m,), dtype),
        Q: T.Buffer((n, m), "int8"),
        Scale: T.Buffer((n,)),
    ):
        Squares = T.alloc_buffer((n,))
        Inverse = T.alloc_buffer((n,))
        Normal = T.alloc_buffer((n, m))
        Peak = T.alloc_buffer((n,))
        Gain = T.alloc_buffer((n,))
        inverse_rms(X, Inverse, Squares, n, m, eps)
        scale_rows(X, Inverse, Weight, Normal, n, m)
        for i, k in T.grid(n, m):
            with T.block("peak"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Peak[vi] = 1e-12  # A row of zeros must not divide by zero.
                Peak[vi] = T.max(Peak[vi], T.abs(Normal[vi, vk]))
        for i in range(n):
            with T.block("scale"):
                vi = T.axis.spatial(n, i)
                Scale[vi] = Peak[vi] / 127.0
        for i in range(n):
            with T.block("gain"):
                vi = T.axis.spatial(n, i)
                Gain[vi] = 127.0 / Peak[vi]
        for i, j in T.grid(n, m):
            with T.block("quantize"):
                vi, vj = T.axis.remap("SS", [i, j])
                Q[vi, vj] = T.nearbyint(Normal[vi, vj] * Gain[vi])

    return rms_norm_int8


def layer_norm(
    rows: int | None = None, length: int | None = None, dtype: str = "float16", *, eps: float = 1e-5
) -> PrimFunc:
    """Each row less its mean, over its standard deviation, times `Weight` plus `Bias`."""
    n, m = sizes(rows=rows, length=length)
    check_float(dtype)
    check_numbers(eps=eps)

    @T.prim_func
    def layer_norm(
        X: T.Buffer((n, m), dtype),
        Weight: T.Buffer((m,), dtype),
        Bias: T.Buffer((m,), dtype),
        Y: T.Buffer((n, m), dtype),
    ):
        Sum = T.alloc_buffer((n,))
        Mean = T.alloc_buffer((n,))
        Centered = T.alloc_buffer((n, m))
        Squares = T.alloc_buffer((n,))
        Inverse = T.alloc_buffer((n,))
        for i, k in T.grid(n, m):
            with T.block("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Sum[vi] = 0.0
                Sum[vi] = Sum[vi] + f32(X[vi, vk])
        for i in range(n):
            with T.block("mean"):
                vi = T.axis.spatial(n, i)
                Mean[vi] = Sum[vi] / f32(m)
        for i, j in T.grid(n, m):
            with T.block("center"):
                vi, vj = T.axis.remap("SS", [i, j])
                Centered[vi, vj] = f32(X[vi, vj]) - Mean[vi]
        inverse_rms(Centered, Inverse, Squares, n, m, eps)
        for i, j in T.grid(n, m):
            with T.block("normalize"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = Centered[vi, vj] * Inverse[vi] * f32(Weight[vj]) + f32(Bias[vj])

    return layer_norm


def group_norm(
    batch: int | None = None,
    positions: int | None = None,
    dtype: str = "float16",
    *,
    channels: int,
    groups: int = 32,
    eps: float = 1e-5,
) -> PrimFunc:
    """Layer norm of each group of `X[batch, channels, positions]`, with a weight a channel."""
    n, m = sizes(batch=batch, positions=positions)
    check_float(dtype)
    check_numbers(eps=eps)
    check_at_least(1, groups=groups)
    check_multiple(groups, channels=channels)
    width = channels // groups

    @T.prim_func
    def group_norm(
        X: T.Buffer((n, channels, m), dtype),
        Weight: T.Buffer((channels,), dtype),
        Bias: T.Buffer((channels,), dtype),
        Y: T.Buffer((n, channels, m), dtype),
    ):
        Sum = T.alloc_buffer((n, groups))
        Mean = T.alloc_buffer((n, groups))
        Centered = T.alloc_buffer((n, groups, width, m))
        Squares = T.alloc_buffer((n, groups))
        Inverse = T.alloc_buffer((n, groups))
        for i, g, c, k in T.grid(n, groups, width, m):
            with T.block("sum"):
                vi, vg, vc, vk = T.axis.remap("SSRR", [i, g, c, k])
                with T.init():
                    Sum[vi, vg] = 0.0
                Sum[vi, vg] = Sum[vi, vg] + f32(X[vi, vg * width + vc, vk])
        for i, g in T.grid(n, groups):
            with T.block("mean"):
                vi, vg = T.axis.remap("SS", [i, g])
                Mean[vi, vg] = Sum[vi, vg] / f32(width * m)
        for i, g, c, j in T.grid(n, groups, width, m):
            with T.block("center"):
                vi, vg, vc, vj = T.axis.remap("SSSS", [i, g, c, j])
                Centered[vi, vg, vc, vj] = f32(X[vi, vg * width + vc, vj]) - Mean[vi, vg]
        for i, g, c, k in T.grid(n, groups, width, m):
            with T.block("squares"):
                vi, vg, vc, vk = T.axis.remap("SSRR", [i, g, c, k])
                with T.init():
                    Squares[vi, vg] = 0.0
                Squares[vi, vg] = Squares[vi, vg] + Centered[vi, vg, vc, vk] * Centered[vi, vg, vc, vk]
        for i, g in T.grid(n, groups):
            with T.block("inverse"):
                vi, vg = T.axis.remap("SS", [i, g])
                Inverse[vi, vg] = T.rsqrt(Squares[vi, vg] / f32(width * m) + eps)
        for i, g, c, j in T.grid(n, groups, width, m):
            with T.block("normalize"):
                vi, vg, vc, vj = T.axis.remap("SSSS", [i, g, c, j])
                channel = T.meta_var(vg * width + vc)
                normal = T.meta_var(Centered[vi, vg, vc, vj] * Inverse[vi, vg])
                Y[vi, channel, vj] = normal * f32(Weight[channel]) + f32(Bias[channel])

    return group_norm
