"""Operators that store at loaded indices, or loop between loaded bounds."""

# TVMScript is not typed Python.
# mypy: disable-error-code="valid-type, no-untyped-def"

from looprules.ops.common import check_choice, check_float, f32, sizes
from looprules.script import tir as T
from looprules.tir.nodes import PrimFunc


def scatter_add(
    items: int | None = None, rows: int | None = None, width: int | None = None, dtype: str = "float16"
) -> PrimFunc:
    """Row `r` of `Y` is the sum of the rows of `X` whose index is `r`: an embedding's gradient."""
    n, m, d = sizes(items=items, rows=rows, width=width)
    check_float(dtype)

    @T.prim_func
    def scatter_add(Index: T.Buffer((n,), "int64"), X: T.Buffer((n, d), dtype), Y: T.Buffer((m, d), dtype)):
        Sum = T.alloc_buffer((m, d))
        for r, j in T.grid(m, d):
            Sum[r, j] = 0.0
        for i, j in T.grid(n, d):
            Sum[Index[i], j] += f32(X[i, j])
        for r, j in T.grid(m, d):
            Y[r, j] = Sum[r, j]

    return scatter_add


def histogram(items: int | None = None, bins: int | None = None, dtype: str = "int32") -> PrimFunc:
    """How often each of `range(bins)` occurs. Other values are not counted."""
    n, m = sizes(items=items, bins=bins)
    check_choice("the dtype", dtype, ("uint8", "int32", "int64"))

    @T.prim_func
    def histogram(X: T.Buffer((n,), dtype), Counts: T.Buffer((m,), "int32")):
        for b in range(m):
            Counts[b] = 0
        for i in range(n):
            value = T.Cast("int64", X[i])
            if value >= 0 and value < m:
                Counts[value] += 1

    return histogram


def segment_sum(
    items: int | None = None, segments: int | None = None, width: int | None = None, dtype: str = "float16"
) -> PrimFunc:
    """Row `s` of `Y` is the sum of the rows of `X` from `Offsets[s]` up to `Offsets[s + 1]`."""
    n, m, d = sizes(items=items, segments=segments, width=width)
    check_float(dtype)

    @T.prim_func
    def segment_sum(
        X: T.Buffer((n, d), dtype), Offsets: T.Buffer((m + 1,), "int32"), Y: T.Buffer((m, d), dtype)
    ):
        for s, j in T.grid(m, d):
            total = 0.0
            for i in range(Offsets[s], Offsets[s + 1]):
                total += f32(X[i, j])
            Y[s, j] = total

    return segment_sum
