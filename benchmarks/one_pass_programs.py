"""Operators that a plain schedule would read more than once: sums both ways, statistics, windows."""

from looprules.ops.common import f32, sizes
from looprules.script import tir as T


def rows_and_columns(rows, length, dtype):
    n, m = sizes(rows=rows, length=length)

    @T.prim_func
    def rows_and_columns(
        G: T.Buffer((n, m), dtype), X: T.Buffer((n, m), dtype), Row: T.Buffer((n,)), Column: T.Buffer((m,))
    ):
        for i, j in T.grid(n, m):
            with T.block("row"):
                vi, vj = T.axis.remap("SR", [i, j])
                with T.init():
                    Row[vi] = 0.0
                Row[vi] += f32(G[vi, vj]) * f32(X[vi, vj])
        for j, i in T.grid(m, n):
            with T.block("column"):
                vj, vi = T.axis.remap("SR", [j, i])
                with T.init():
                    Column[vj] = 0.0
                Column[vj] += f32(G[vi, vj]) * f32(X[vi, vj])

    return rows_and_columns


def norm_backward(rows, length, dtype):
    """Layer norm's gradients: two sums along each row for `DX`, and two down each column for the parameters."""
    n, m = sizes(rows=rows, length=length)

    @T.prim_func
    def norm_backward(
        G: T.Buffer((n, m), dtype),
        X: T.Buffer((n, m), dtype),
        Mean: T.Buffer((n,)),
        Inverse: T.Buffer((n,)),
        W: T.Buffer((m,), dtype),
        DX: T.Buffer((n, m), dtype),
        DW: T.Buffer((m,)),
        DB: T.Buffer((m,)),
    ):
        Normal = T.alloc_buffer((n, m))
        Scaled = T.alloc_buffer((n, m))
        Sum = T.alloc_buffer((n,))
        Dot = T.alloc_buffer((n,))
        for i, j in T.grid(n, m):
            Normal[i, j] = (f32(X[i, j]) - Mean[i]) * Inverse[i]
        for i, j in T.grid(n, m):
            Scaled[i, j] = f32(G[i, j]) * f32(W[j])
        for i, j in T.grid(n, m):
            with T.block("rows"):
                vi, vj = T.axis.remap("SR", [i, j])
                with T.init():
                    Sum[vi] = 0.0
                    Dot[vi] = 0.0
                Sum[vi] += Scaled[vi, vj]
                Dot[vi] += Scaled[vi, vj] * Normal[vi, vj]
        for i, j in T.grid(n, m):
            DX[i, j] = Inverse[i] * (Scaled[i, j] - Sum[i] / f32(m) - Normal[i, j] * (Dot[i] / f32(m)))
        for j, i in T.grid(m, n):
            with T.block("columns"):
                vj, vi = T.axis.remap("SR", [j, i])
                with T.init():
                    DW[vj] = 0.0
                    DB[vj] = 0.0
                DW[vj] += f32(G[vi, vj]) * Normal[vi, vj]
                DB[vj] += f32(G[vi, vj])

    return norm_backward


def bias_gradient(rows, length, dtype):
    """The gradient through a ReLU, which is stored, and its column sums."""
    n, m = sizes(rows=rows, length=length)

    @T.prim_func
    def bias_gradient(
        G: T.Buffer((n, m), dtype),
        Y: T.Buffer((n, m), dtype),
        DX: T.Buffer((n, m), dtype),
        DB: T.Buffer((m,)),
    ):
        for i, j in T.grid(n, m):
            DX[i, j] = G[i, j] if f32(Y[i, j]) > 0.0 else T.Cast(dtype, 0)
        for j, i in T.grid(m, n):
            with T.block("sum"):
                vj, vi = T.axis.remap("SR", [j, i])
                with T.init():
                    DB[vj] = 0.0
                DB[vj] += f32(DX[vi, vj])

    return bias_gradient


def channel_statistics(positions, channels, dtype):
    """Batch norm's sum and sum of squared deviations, with the channels last."""
    n, c = sizes(positions=positions, channels=channels)

    @T.prim_func
    def channel_statistics(X: T.Buffer((n, c), dtype), Sum: T.Buffer((c,)), Squares: T.Buffer((c,))):
        for j, i in T.grid(c, n):
            with T.block("sum"):
                vj, vi = T.axis.remap("SR", [j, i])
                with T.init():
                    Sum[vj] = 0.0
                Sum[vj] += f32(X[vi, vj])
        for j, i in T.grid(c, n):
            with T.block("squares"):
                vj, vi = T.axis.remap("SR", [j, i])
                with T.init():
                    Squares[vj] = 0.0
                deviation = f32(X[vi, vj]) - Sum[vj] / f32(n)
                Squares[vj] += deviation * deviation

    return channel_statistics


def stencil(depth, height, width, dtype):
    """A step of the heat equation on seven points. The faces of the box keep their values."""
    d, h, w = sizes(depth=depth, height=height, width=width)

    @T.prim_func
    def stencil(X: T.Buffer((d, h, w), dtype), Y: T.Buffer((d, h, w), dtype)):
        for i, j, k in T.grid(d, h, w):
            with T.block("step"):
                z, y, x = T.axis.remap("SSS", [i, j, k])
                if 0 < z < d - 1 and 0 < y < h - 1 and 0 < x < w - 1:
                    across = f32(X[z - 1, y, x]) + f32(X[z + 1, y, x]) + f32(X[z, y - 1, x])
                    around = across + f32(X[z, y + 1, x]) + f32(X[z, y, x - 1]) + f32(X[z, y, x + 1])
                    Y[z, y, x] = 0.4 * f32(X[z, y, x]) + 0.1 * around
                else:
                    Y[z, y, x] = X[z, y, x]

    return stencil


def stencil_interior(depth, height, width, dtype):
    """The same with a halo around `X`, so that its rows are not whole vectors."""
    d, h, w = sizes(depth=depth, height=height, width=width)

    @T.prim_func
    def stencil_interior(X: T.Buffer((d + 2, h + 2, w + 2), dtype), Y: T.Buffer((d, h, w), dtype)):
        for i, j, k in T.grid(d, h, w):
            with T.block("step"):
                z, y, x = T.axis.remap("SSS", [i, j, k])
                planes = f32(X[z, y + 1, x + 1]) + f32(X[z + 2, y + 1, x + 1])
                rows = f32(X[z + 1, y, x + 1]) + f32(X[z + 1, y + 2, x + 1])
                columns = f32(X[z + 1, y + 1, x]) + f32(X[z + 1, y + 1, x + 2])
                Y[z, y, x] = 0.4 * f32(X[z + 1, y + 1, x + 1]) + 0.1 * (planes + rows + columns)

    return stencil_interior


def causal_conv(batch, channels, steps, dtype, taps=4):
    """Mamba's depthwise convolution over the past few steps, with a bias and SiLU."""
    n, c, m = sizes(batch=batch, channels=channels, steps=steps)

    @T.prim_func
    def causal_conv(
        X: T.Buffer((n, c, m), dtype),
        W: T.Buffer((c, taps), dtype),
        Bias: T.Buffer((c,), dtype),
        Y: T.Buffer((n, c, m), dtype),
    ):
        Sum = T.alloc_buffer((n, c, m))
        for i, j, t, k in T.grid(n, c, m, taps):
            with T.block("conv"):
                vi, vj, vt, vk = T.axis.remap("SSSR", [i, j, t, k])
                with T.init():
                    Sum[vi, vj, vt] = 0.0
                step = T.meta_var(vt + vk - (taps - 1))
                Sum[vi, vj, vt] += (f32(X[vi, vj, step]) if step >= 0 else 0.0) * f32(W[vj, vk])
        for i, j, t in T.grid(n, c, m):
            with T.block("activate"):
                vi, vj, vt = T.axis.remap("SSS", [i, j, t])
                total = Sum[vi, vj, vt] + f32(Bias[vj])
                Y[vi, vj, vt] = total * T.sigmoid(total)

    return causal_conv


def swiglu_int8(rows, groups, dtype, group=128):
    """`silu(Gate) * Up` as `Q * Scale`, with a scale for each `group` values."""
    n, g = sizes(rows=rows, groups=groups)

    @T.prim_func
    def swiglu_int8(
        Gate: T.Buffer((n, g * group), dtype),
        Up: T.Buffer((n, g * group), dtype),
        Q: T.Buffer((n, g * group), "int8"),
        Scale: T.Buffer((n, g)),
    ):
        Hidden = T.alloc_buffer((n, g * group))
        Peak = T.alloc_buffer((n, g))
        for i, j in T.grid(n, g * group):
            with T.block("swiglu"):
                vi, vj = T.axis.remap("SS", [i, j])
                Hidden[vi, vj] = f32(Gate[vi, vj]) * T.sigmoid(f32(Gate[vi, vj])) * f32(Up[vi, vj])
        for i, j, k in T.grid(n, g, group):
            with T.block("peak"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Peak[vi, vj] = 1e-12
                Peak[vi, vj] = T.max(Peak[vi, vj], T.abs(Hidden[vi, vj * group + vk]))
        for i, j in T.grid(n, g):
            with T.block("scale"):
                vi, vj = T.axis.remap("SS", [i, j])
                Scale[vi, vj] = Peak[vi, vj] / 127.0
        for i, j in T.grid(n, g * group):
            with T.block("quantize"):
                vi, vj = T.axis.remap("SS", [i, j])
                Q[vi, vj] = T.nearbyint(Hidden[vi, vj] / Scale[vi, vj // group])

    return swiglu_int8
