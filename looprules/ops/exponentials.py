"""Softmax and its relatives. Each subtracts the row's maximum, so that no exponential overflows."""

# TVMScript is not typed Python.
# mypy: disable-error-code="valid-type, no-untyped-def"

from looprules.ops.common import check_float, check_numbers, f32, sizes
from looprules.script import tir as T
from looprules.tir.nodes import PrimFunc


@T.macro
def max_and_sum(X, Max, Sum, n, m):
    for i, k in T.grid(n, m):
        with T.block("max"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Max[vi] = T.min_value("float32")
            Max[vi] = T.max(Max[vi], f32(X[vi, vk]))
    for i, k in T.grid(n, m):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Sum[vi] = 0.0
            Sum[vi] = Sum[vi] + T.exp(f32(X[vi, vk]) - Max[vi])


def softmax(
    rows: int | None = None,
    length: int | None = None,
    dtype: str = "float16",
    *,
    out_dtype: str | None = None,
) -> PrimFunc:
    """The softmax of each row."""
    n, m = sizes(rows=rows, length=length)
    check_float(dtype, out_dtype := out_dtype or dtype)

    @T.prim_func
    def softmax(X: T.Buffer((n, m), dtype), Y: T.Buffer((n, m), out_dtype)):
        Max = T.alloc_buffer((n,))
        Sum = T.alloc_buffer((n,))
        max_and_sum(X, Max, Sum, n, m)
        for i, j in T.grid(n, m):
            with T.block("normalize"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = T.exp(f32(X[vi, vj]) - Max[vi]) / Sum[vi]

    return softmax


def log_softmax(rows: int | None = None, length: int | None = None, dtype: str = "float16") -> PrimFunc:
    """The logarithm of the softmax of each row."""
    n, m = sizes(rows=rows, length=length)
    check_float(dtype)

    @T.prim_func
    def log_softmax(X: T.Buffer((n, m), dtype), Y: T.Buffer((n, m), dtype)):
        Max = T.alloc_buffer((n,))
        Sum = T.alloc_buffer((n,))
        LogSum = T.alloc_buffer((n,))
        max_and_sum(X, Max, Sum, n, m)
        for i in range(n):
            with T.block("log"):
                vi = T.axis.spatial(n, i)
                LogSum[vi] = T.log(Sum[vi])
        for i, j in T.grid(n, m):
            with T.block("normalize"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = f32(X[vi, vj]) - Max[vi] - LogSum[vi]

    return log_softmax


def logsumexp(rows: int | None = None, length: int | None = None, dtype: str = "float16") -> PrimFunc:
    """The logarithm of the sum of the exponentials of each row."""
    n, m = sizes(rows=rows, length=length)
    check_float(dtype)

    @T.prim_func
    def logsumexp(X: T.Buffer((n, m), dtype), Y: T.Buffer((n,), dtype)):
        Max = T.alloc_buffer((n,))
        Sum = T.alloc_buffer((n,))
        max_and_sum(X, Max, Sum, n, m)
        for i in range(n):
            with T.block("log"):
                vi = T.axis.spatial(n, i)
                Y[vi] = Max[vi] + T.log(Sum[vi])

    return logsumexp


def cross_entropy(rows: int | None = None, classes: int | None = None, dtype: str = "float16") -> PrimFunc:
    """Each row's loss, from its logits and its label. A label that is no class, such as -100, gives 0."""
    n, m = sizes(rows=rows, classes=classes)
    check_float(dtype)

    @T.prim_func
    def cross_entropy(X: T.Buffer((n, m), dtype), Label: T.Buffer((n,), "int64"), Loss: T.Buffer((n,))):
        Max = T.alloc_buffer((n,))
        Sum = T.alloc_buffer((n,))
        max_and_sum(X, Max, Sum, n, m)
        for i in range(n):
            with T.block("loss"):
                vi = T.axis.spatial(n, i)
                Loss[vi] = Max[vi] - f32(X[vi, Label[vi]]) + T.log(Sum[vi]) if 0 <= Label[vi] < m else 0.0

    return cross_entropy


def masked_softmax(
    heads: int | None = None,
    rows: int | None = None,
    length: int | None = None,
    dtype: str = "float16",
    *,
    out_dtype: str | None = None,
    scale: float = 1.0,
) -> PrimFunc:
    """The softmax of `scale * X` over the columns where `Mask` is true. It adds -inf to the others."""
    h, n, m = sizes(heads=heads, rows=rows, length=length)
    check_float(dtype, out_dtype := out_dtype or dtype)
    check_numbers(scale=scale)

    @T.prim_func
    def masked_softmax(
        X: T.Buffer((h, n, m), dtype), Mask: T.Buffer((n, m), "bool"), Y: T.Buffer((h, n, m), out_dtype)
    ):
        Score = T.alloc_buffer((h, n, m))
        Max = T.alloc_buffer((h, n))
        Sum = T.alloc_buffer((h, n))
        for b, i, j in T.grid(h, n, m):
            with T.block("score"):
                vb, vi, vj = T.axis.remap("SSS", [b, i, j])
                Score[vb, vi, vj] = f32(X[vb, vi, vj]) * scale + (0.0 if Mask[vi, vj] else T.float32("-inf"))
        for b, i, k in T.grid(h, n, m):
            with T.block("max"):
                vb, vi, vk = T.axis.remap("SSR", [b, i, k])
                with T.init():
                    Max[vb, vi] = T.min_value("float32")
                Max[vb, vi] = T.max(Max[vb, vi], Score[vb, vi, vk])
        for b, i, k in T.grid(h, n, m):
            with T.block("sum"):
                vb, vi, vk = T.axis.remap("SSR", [b, i, k])
                with T.init():
                    Sum[vb, vi] = 0.0
                Sum[vb, vi] = Sum[vb, vi] + T.exp(Score[vb, vi, vk] - Max[vb, vi])
        for b, i, j in T.grid(h, n, m):
            with T.block("normalize"):
                vb, vi, vj = T.axis.remap("SSS", [b, i, j])
                Y[vb, vi, vj] = T.exp(Score[vb, vi, vj] - Max[vb, vi]) / Sum[vb, vi]

    return masked_softmax
