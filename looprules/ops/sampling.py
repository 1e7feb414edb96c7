"""What sampling from a vocabulary needs: running totals, and the best few of a row."""

# TVMScript is not typed Python.
# mypy: disable-error-code="valid-type, no-untyped-def"

from typing import Any

from looprules.errors import ArgumentError
from looprules.ops.common import FLOATS, check_at_least, check_choice, check_flags, check_float, f32, sizes
from looprules.script import tir as T
from looprules.tir.nodes import PrimFunc


def cumsum(
    rows: int | None = None,
    length: int | None = None,
    dtype: str = "float32",
    exclusive: bool = False,
    reverse: bool = False,
) -> PrimFunc:
    """The running total of each row: without the element itself if `exclusive`, and from the end if `reverse`."""
    n, m = sizes(rows=rows, length=length)
    check_flags(exclusive=exclusive, reverse=reverse)
    check_choice("the dtype", dtype, (*FLOATS, "int32", "int64"))
    wide = "float32" if dtype in FLOATS else dtype

    @T.prim_func
    def cumsum(X: T.Buffer((n, m), dtype), Y: T.Buffer((n, m), dtype)):
        for i in range(n):
            total = T.Cast(wide, 0)
            for step in range(m):
                j = T.meta_var(m - 1 - step if reverse else step)
                before = total
                total += T.Cast(wide, X[i, j])
                Y[i, j] = before if exclusive else total

    return cumsum


def topk(
    rows: int | None = None,
    length: int | None = None,
    k: int = 8,
    dtype: str = "float32",
    largest: bool = True,
) -> PrimFunc:
    """The `k` largest or smallest of each row, best first, and their positions. Ties go to the first.

    A NaN or an infinity at the wrong end is passed over. A place that is left holds that infinity, and -1.
    """
    n, m = sizes(rows=rows, length=length)
    check_at_least(1, k=k)
    check_flags(largest=largest)
    check_float(dtype)
    if k > 64:
        raise ArgumentError(f"`k` must be at most 64, got {k}")
    worst = float("-inf" if largest else "inf")

    def beats(x: Any, other: Any) -> Any:
        return f32(x) > f32(other) if largest else f32(x) < f32(other)

    @T.prim_func
    def topk(X: T.Buffer((n, m), dtype), Best: T.Buffer((n, k), dtype), At: T.Buffer((n, k), "int64")):
        for i in range(n):
            for place in range(k):
                Best[i, place] = worst
                At[i, place] = -1
            for j in range(m):
                if beats(X[i, j], Best[i, k - 1]):
                    place = k - 1
                    while place > 0 and beats(X[i, j], Best[i, place - 1]):
                        Best[i, place] = Best[i, place - 1]
                        At[i, place] = At[i, place - 1]
                        place -= 1
                    Best[i, place] = X[i, j]
                    At[i, place] = j

    return topk
