"""The benchmark's operators that `looprules.ops` does not have."""

from looprules.ops.common import f32, sizes
from looprules.script import tir as T


def soft_threshold(rows, length, dtype):
    """An operator from no library: shrinks a row by half its mean magnitude, then scales it to unit peak."""
    n, m = sizes(rows=rows, length=length)

    @T.prim_func
    def soft_threshold(X: T.Buffer((n, m), dtype), Y: T.Buffer((n, m), dtype)):
        Mass = T.alloc_buffer((n,))
        Cut = T.alloc_buffer((n,))
        Shrunk = T.alloc_buffer((n, m))
        Peak = T.alloc_buffer((n,))
        for i, k in T.grid(n, m):
            with T.block("mass"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Mass[vi] = 0.0
                Mass[vi] = Mass[vi] + T.abs(f32(X[vi, vk]))
        for i in range(n):
            with T.block("cut"):
                vi = T.axis.spatial(n, i)
                Cut[vi] = 0.5 * Mass[vi] / f32(m)
        for i, j in T.grid(n, m):
            with T.block("shrink"):
                vi, vj = T.axis.remap("SS", [i, j])
                Shrunk[vi, vj] = f32(X[vi, vj]) - T.min(T.max(f32(X[vi, vj]), -Cut[vi]), Cut[vi])
        for i, k in T.grid(n, m):
            with T.block("peak"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Peak[vi] = T.min_value("float32")
                Peak[vi] = T.max(Peak[vi], T.abs(Shrunk[vi, vk]))
        for i, j in T.grid(n, m):
            with T.block("scale"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = Shrunk[vi, vj] / Peak[vi]

    return soft_threshold


def mean_squared_error(rows, length, dtype):
    n, m = sizes(rows=rows, length=length)

    @T.prim_func
    def mean_squared_error(X: T.Buffer((n, m), dtype), Target: T.Buffer((n, m), dtype), Loss: T.Buffer((1,))):
        Sum = T.alloc_buffer((1,))
        for z, i, k in T.grid(1, n, m):
            with T.block("sum"):
                vz, vi, vk = T.axis.remap("SRR", [z, i, k])
                with T.init():
                    Sum[vz] = 0.0
                error = T.meta_var(f32(X[vi, vk]) - f32(Target[vi, vk]))
                Sum[vz] = Sum[vz] + error * error
        for z in range(1):
            with T.block("mean"):
                vz = T.axis.spatial(1, z)
                Loss[vz] = Sum[vz] / f32(n * m)

    return mean_squared_error


def column_sum(rows, length, dtype):
    n, m = sizes(rows=rows, length=length)

    @T.prim_func
    def column_sum(X: T.Buffer((n, m), dtype), Y: T.Buffer((m,))):
        for j, k in T.grid(m, n):
            with T.block("sum"):
                vj, vk = T.axis.remap("SR", [j, k])
                with T.init():
                    Y[vj] = 0.0
                Y[vj] = Y[vj] + f32(X[vk, vj])

    return column_sum


def channel_softmax(batch, channels, positions, dtype):
    n, c, m = sizes(batch=batch, channels=channels, positions=positions)

    @T.prim_func
    def channel_softmax(X: T.Buffer((n, c, m), dtype), Y: T.Buffer((n, c, m), dtype)):
        Max = T.alloc_buffer((n, m))
        Sum = T.alloc_buffer((n, m))
        for i, j, k in T.grid(n, m, c):
            with T.block("max"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Max[vi, vj] = T.min_value("float32")
                Max[vi, vj] = T.max(Max[vi, vj], f32(X[vi, vk, vj]))
        for i, j, k in T.grid(n, m, c):
            with T.block("sum"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Sum[vi, vj] = 0.0
                Sum[vi, vj] = Sum[vi, vj] + T.exp(f32(X[vi, vk, vj]) - Max[vi, vj])
        for i, k, j in T.grid(n, c, m):
            with T.block("normalize"):
                vi, vk, vj = T.axis.remap("SSS", [i, k, j])
                Y[vi, vk, vj] = T.exp(f32(X[vi, vk, vj]) - Max[vi, vj]) / Sum[vi, vj]

    return channel_softmax


def batch_norm_statistics(batch, channels, positions, dtype):
    n, c, m = sizes(batch=batch, channels=channels, positions=positions)

    @T.prim_func
    def batch_norm_statistics(X: T.Buffer((n, c, m), dtype), Mean: T.Buffer((c,)), Variance: T.Buffer((c,))):
        Sum = T.alloc_buffer((c,))
        Squares = T.alloc_buffer((c,))
        for j, i, k in T.grid(c, n, m):
            with T.block("moments"):
                vj, vi, vk = T.axis.remap("SRR", [j, i, k])
                with T.init():
                    Sum[vj] = 0.0
                    Squares[vj] = 0.0
                total = Sum[vj] + f32(X[vi, vj, vk])
                squares = Squares[vj] + f32(X[vi, vj, vk]) * f32(X[vi, vj, vk])
                Sum[vj] = total
                Squares[vj] = squares
        for j in range(c):
            with T.block("mean"):
                vj = T.axis.spatial(c, j)
                Mean[vj] = Sum[vj] / f32(n * m)
        for j in range(c):
            with T.block("variance"):
                vj = T.axis.spatial(c, j)
                Variance[vj] = Squares[vj] / f32(n * m) - Mean[vj] * Mean[vj]

    return batch_norm_statistics


def bias_residual(rows, length, dtype):
    n, m = sizes(rows=rows, length=length)

    @T.prim_func
    def bias_residual(
        X: T.Buffer((n, m), dtype),
        Bias: T.Buffer((m,), dtype),
        Residual: T.Buffer((n, m), dtype),
        Y: T.Buffer((n, m), dtype),
    ):
        for i, j in T.grid(n, m):
            with T.block("add"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = f32(X[vi, vj]) + f32(Bias[vj]) + f32(Residual[vi, vj])

    return bias_residual


def concat(rows, left, right, dtype):
    n, a, b = sizes(rows=rows, left=left, right=right)

    @T.prim_func
    def concat(A: T.Buffer((n, a), dtype), B: T.Buffer((n, b), dtype), Y: T.Buffer((n, a + b), dtype)):
        for i, j in T.grid(n, a + b):
            with T.block("concat"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = A[vi, vj] if vj < a else B[vi, vj - a]

    return concat


def gemv_columns(rows, out_features, in_features, dtype):
    """`X @ W`, where an output feature is a column of `W`."""
    m, n, depth = sizes(rows=rows, out_features=out_features, in_features=in_features)

    @T.prim_func
    def gemv_columns(
        X: T.Buffer((m, depth), dtype), W: T.Buffer((depth, n), dtype), Y: T.Buffer((m, n), dtype)
    ):
        Product = T.alloc_buffer((m, n))
        for i, j, k in T.grid(m, n, depth):
            with T.block("product"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Product[vi, vj] = 0.0
                Product[vi, vj] = Product[vi, vj] + f32(X[vi, vk]) * f32(W[vk, vj])
        for i, j in T.grid(m, n):
            with T.block("round"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = Product[vi, vj]

    return gemv_columns
