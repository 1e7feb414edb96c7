"""One value for each row. With one row, they reduce a whole array."""

# TVMScript is not typed Python.
# mypy: disable-error-code="valid-type, no-untyped-def"

from looprules.ops.common import check_float, f32, sizes
from looprules.script import tir as T
from looprules.tir.nodes import PrimFunc


def sum(rows: int | None = None, length: int | None = None, dtype: str = "float16") -> PrimFunc:
    """The sum of each row."""
    n, m = sizes(rows=rows, length=length)
    check_float(dtype)

    @T.prim_func
    def row_sum(X: T.Buffer((n, m), dtype), Y: T.Buffer((n,), dtype)):
        for i, k in T.grid(n, m):
            with T.block("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    Y[vi] = 0.0
                Y[vi] = Y[vi] + X[vi, vk]  # A 16-bit sum accumulates in float32 by itself.

    return row_sum


def argmax(rows: int | None = None, length: int | None = None, dtype: str = "float16") -> PrimFunc:
    """The position of each row's first maximum. The rows must hold no NaN."""
    n, m = sizes(rows=rows, length=length)
    check_float(dtype)

    @T.prim_func
    def argmax(X: T.Buffer((n, m), dtype), At: T.Buffer((n,), "int64")):
        Best = T.alloc_buffer((n,))
        for i, k in T.grid(n, T.int64(m)):
            with T.block("argmax"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    At[vi] = 0
                    Best[vi] = T.float32("-inf")
                x = T.meta_var(f32(X[vi, vk]))
                at = At[vi] if Best[vi] > x or (Best[vi] == x and At[vi] < vk) else vk
                best = Best[vi] if Best[vi] > x else x
                At[vi] = at
                Best[vi] = best

    return argmax
