"""Operators that compute each element on its own."""

# TVMScript is not typed Python.
# mypy: disable-error-code="valid-type, no-untyped-def"

from looprules.ops.common import activation_named, check_flags, check_float, check_multiple, f32, sizes
from looprules.script import tir as T
from looprules.tir.nodes import PrimFunc


def silu_mul(rows: int | None = None, length: int | None = None, dtype: str = "float16") -> PrimFunc:
    """`silu(Gate) * Up`, the middle of a gated feed-forward layer."""
    n, m = sizes(rows=rows, length=length)
    check_float(dtype)

    @T.prim_func
    def silu_mul(Gate: T.Buffer((n, m), dtype), Up: T.Buffer((n, m), dtype), Y: T.Buffer((n, m), dtype)):
        for i, j in T.grid(n, m):
            with T.block("silu_mul"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = f32(Gate[vi, vj]) * T.sigmoid(f32(Gate[vi, vj])) * f32(Up[vi, vj])

    return silu_mul


def gelu(
    rows: int | None = None, length: int | None = None, dtype: str = "float16", *, tanh: bool = False
) -> PrimFunc:
    """GELU, or with `tanh` its usual approximation."""
    n, m = sizes(rows=rows, length=length)
    check_float(dtype)
    check_flags(tanh=tanh)
    activate = activation_named("gelu_tanh" if tanh else "gelu")

    @T.prim_func
    def gelu(X: T.Buffer((n, m), dtype), Y: T.Buffer((n, m), dtype)):
        for i, j in T.grid(n, m):
            with T.block("gelu"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = activate(f32(X[vi, vj]))

    return gelu


def rope(
    tokens: int | None = None, heads: int | None = None, dtype: str = "float16", *, width: int
) -> PrimFunc:
    """Rotary embedding: turns each pair `(j, j + width / 2)` of each head by its token's angle `j`."""
    n, h = sizes(tokens=tokens, heads=heads)
    check_float(dtype)
    check_multiple(2, width=width)
    half = width // 2

    @T.prim_func
    def rope(
        X: T.Buffer((n, h, width), dtype),
        Cos: T.Buffer((n, half)),
        Sin: T.Buffer((n, half)),
        Y: T.Buffer((n, h, width), dtype),
    ):
        for i, k, j in T.grid(n, h, width):
            with T.block("rotate"):
                vi, vk, vj = T.axis.remap("SSS", [i, k, j])
                other = T.meta_var(-f32(X[vi, vk, vj + half]) if vj < half else f32(X[vi, vk, vj - half]))
                Y[vi, vk, vj] = f32(X[vi, vk, vj]) * Cos[vi, vj % half] + other * Sin[vi, vj % half]

    return rope


def embedding(
    tokens: int | None = None, vocabulary: int | None = None, width: int | None = None, dtype: str = "float16"
) -> PrimFunc:
    """The rows of `Table` that `Ids` names. An id outside the table gives zeros."""
    n, v, m = sizes(tokens=tokens, vocabulary=vocabulary, width=width)

    @T.prim_func
    def embedding(Ids: T.Buffer((n,), "int64"), Table: T.Buffer((v, m), dtype), Y: T.Buffer((n, m), dtype)):
        for i, j in T.grid(n, m):
            with T.block("gather"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = Table[Ids[vi], vj] if 0 <= Ids[vi] < v else T.Cast(dtype, 0)

    return embedding


def transpose(rows: int | None = None, columns: int | None = None, dtype: str = "float16") -> PrimFunc:
    """`Y[j, i] = X[i, j]`."""
    n, m = sizes(rows=rows, columns=columns)

    @T.prim_func
    def transpose(X: T.Buffer((n, m), dtype), Y: T.Buffer((m, n), dtype)):
        for j, i in T.grid(m, n):
            with T.block("transpose"):
                vj, vi = T.axis.remap("SS", [j, i])
                Y[vj, vi] = X[vi, vj]

    return transpose
