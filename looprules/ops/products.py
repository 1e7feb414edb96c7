"""Products with a matrix of weights, which has a row for each output feature as in PyTorch."""

# TVMScript is not typed Python.
# mypy: disable-error-code="valid-type, no-untyped-def"

from looprules.ops.common import (
    activation_named,
    check_flags,
    check_float,
    check_multiple,
    f32,
    sizes,
    without_unused,
)
from looprules.script import tir as T
from looprules.tir.nodes import PrimFunc


@T.macro
def product(X, W, Product, m, n, depth):
    for i, j, k in T.grid(m, n, depth):
        with T.block("product"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                Product[vi, vj] = 0.0
            Product[vi, vj] = Product[vi, vj] + f32(X[vi, vk]) * f32(W[vj, vk])


def linear(
    rows: int | None = None,
    out_features: int | None = None,
    in_features: int | None = None,
    dtype: str = "float16",
    *,
    bias: bool = False,
    activation: str | None = None,
) -> PrimFunc:
    """`activation(X @ W.T + Bias)`. `Bias` is a parameter only if `bias` is set."""
    m, n, depth = sizes(rows=rows, out_features=out_features, in_features=in_features)
    check_float(dtype)
    check_flags(bias=bias)
    activate = activation_named(activation)

    @T.prim_func
    def linear(
        X: T.Buffer((m, depth), dtype),
        W: T.Buffer((n, depth), dtype),
        Bias: T.Buffer((n,), dtype),
        Y: T.Buffer((m, n), dtype),
    ):
        Product = T.alloc_buffer((m, n))
        product(X, W, Product, m, n, depth)
        for i, j in T.grid(m, n):
            with T.block("epilogue"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = activate(Product[vi, vj] + f32(Bias[vj]) if bias else Product[vi, vj])

    return without_unused(linear)


def int4_gemv(
    rows: int | None = 1,
    out_features: int | None = None,
    dtype: str = "float16",
    *,
    in_features: int,
    group: int = 32,
) -> PrimFunc:
    """`X @ W.T` with `W = (code - 8) * Scale`: eight codes to a word, low bits first."""
    m, n = sizes(rows=rows, out_features=out_features)
    check_float(dtype)
    check_multiple(8, group=group)
    check_multiple(group, in_features=in_features)

    @T.prim_func
    def int4_gemv(
        X: T.Buffer((m, in_features), dtype),
        Codes: T.Buffer((n, in_features // 8), "int32"),
        Scale: T.Buffer((n, in_features // group), dtype),
        Y: T.Buffer((m, n), dtype),
    ):
        W = T.alloc_buffer((n, in_features))
        Product = T.alloc_buffer((m, n))
        for j, k in T.grid(n, in_features):
            with T.block("decode"):
                vj, vk = T.axis.remap("SS", [j, k])
                code = T.meta_var((Codes[vj, vk // 8] >> T.int32(vk % 8 * 4)) & 15)
                W[vj, vk] = f32(code - 8) * f32(Scale[vj, vk // group])
        product(X, W, Product, m, n, in_features)
        for i, j in T.grid(m, n):
            with T.block("round"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = Product[vi, vj]

    return int4_gemv
