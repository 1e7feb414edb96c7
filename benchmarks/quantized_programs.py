"""Linear layers with quantised weights, activations or both."""

# TVMScript is not typed Python.
# mypy: disable-error-code="valid-type, no-untyped-def"

from __future__ import annotations

from typing import Any

from looprules.ops.common import f32, sizes
from looprules.script import tir as T


def scaled(rows: int | None, width: int, depth: int, dtype: str, by_row: bool = True) -> Any:
    """8-bit operands with a scale for each row, or for each tensor, and a bias."""
    (m,) = sizes(rows=rows)
    sums = "int32" if dtype == "int8" else "float32"

    @T.prim_func
    def scaled(
        X: T.Buffer((m, depth), dtype),
        W: T.Buffer((width, depth), dtype),
        XScale: T.Buffer((m if by_row else 1,), "float32"),
        WScale: T.Buffer((width if by_row else 1,), "float32"),
        Bias: T.Buffer((width,), "bfloat16"),
        Y: T.Buffer((m, width), "bfloat16"),
    ):
        Sums = T.alloc_buffer((m, width), sums)
        for i, j, k in T.grid(m, width, depth):
            with T.block("product"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Sums[vi, vj] = 0
                Sums[vi, vj] += T.Cast(sums, X[vi, vk]) * T.Cast(sums, W[vj, vk])
        for i, j in T.grid(m, width):
            with T.block("scale"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = (
                    f32(Sums[vi, vj]) * XScale[vi if by_row else 0] * WScale[vj if by_row else 0] + Bias[vj]
                )

    return scaled


def block_scaled(rows: int | None, width: int, depth: int, dtype: str, block: int = 128) -> Any:
    """A scale for each `block` activations of a row, and for each `block` by `block` weights."""
    (m,) = sizes(rows=rows)

    @T.prim_func
    def block_scaled(
        X: T.Buffer((m, depth), dtype),
        W: T.Buffer((width, depth), dtype),
        XScale: T.Buffer((m, depth // block), "float32"),
        WScale: T.Buffer((-(-width // block), depth // block), "float32"),
        Y: T.Buffer((m, width), "bfloat16"),
    ):
        for i, j, k in T.grid(m, width, depth):
            with T.block("product"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Y[vi, vj] = 0
                x = f32(X[vi, vk]) * XScale[vi, vk // block]
                w = f32(W[vj, vk]) * WScale[vj // block, vk // block]
                Y[vi, vj] += x * w

    return block_scaled


def int8_weights(rows: int | None, width: int, depth: int, dtype: str = "float16") -> Any:
    """16-bit activations, and a scale for each row of weights."""
    (m,) = sizes(rows=rows)

    @T.prim_func
    def int8_weights(
        X: T.Buffer((m, depth), dtype),
        W: T.Buffer((width, depth), "int8"),
        Scale: T.Buffer((width,), dtype),
        Y: T.Buffer((m, width), dtype),
    ):
        for i, j, k in T.grid(m, width, depth):
            with T.block("product"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Y[vi, vj] = 0
                Y[vi, vj] += f32(X[vi, vk]) * (f32(W[vj, vk]) * f32(Scale[vj]))

    return int8_weights


def int4_weights(rows: int | None, width: int, depth: int, dtype: str = "float16", group: int = 128) -> Any:
    """Eight codes to a word, and a scale for each `group`. Each weight is rounded to the activations' type."""
    (m,) = sizes(rows=rows)

    @T.prim_func
    def int4_weights(
        X: T.Buffer((m, depth), dtype),
        Codes: T.Buffer((width, depth // 8), "int32"),
        Scale: T.Buffer((width, depth // group), dtype),
        Y: T.Buffer((m, width), dtype),
    ):
        for i, j, k in T.grid(m, width, depth):
            with T.block("product"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Y[vi, vj] = 0
                code = Codes[vj, vk // 8] >> T.int32(vk % 8 * 4) & 15
                Y[vi, vj] += X[vi, vk] * (T.Cast(dtype, code - 8) * Scale[vj, vk // group])

    return int4_weights
