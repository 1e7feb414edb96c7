"""The programs with loaded indices or uneven bounds that `looprules.ops` lacks, as a user would write them."""

# TVMScript is not typed Python.
# mypy: disable-error-code="valid-type, no-untyped-def"

from looprules.ops.common import f32
from looprules.script import tir as T
from looprules.tir.nodes import PrimFunc


def kv_append(tokens: int, slots: int, width: int, distinct: bool = False) -> PrimFunc:
    promise = T.distinct if distinct else lambda slot: slot

    @T.prim_func
    def kv_append(
        Slot: T.Buffer((tokens,), "int64"),
        K: T.Buffer((tokens, width), "float16"),
        Cache: T.Buffer((slots, width), "float16"),
    ):
        for i, j in T.grid(tokens, width):
            Cache[promise(Slot[i]), j] = K[i, j]

    return kv_append


def embedding_bag(items: int, segments: int, rows: int, width: int) -> PrimFunc:
    @T.prim_func
    def embedding_bag(
        Table: T.Buffer((rows, width)),
        Index: T.Buffer((items,), "int32"),
        Offsets: T.Buffer((segments + 1,), "int32"),
        Y: T.Buffer((segments, width)),
    ):
        for s, j in T.grid(segments, width):
            Y[s, j] = 0.0
            for i in range(Offsets[s], Offsets[s + 1]):
                Y[s, j] += Table[Index[i], j]

    return embedding_bag


def sparse_matvec(items: int, segments: int, rows: int) -> PrimFunc:
    @T.prim_func
    def sparse_matvec(
        Offsets: T.Buffer((segments + 1,), "int32"),
        Index: T.Buffer((items,), "int32"),
        Value: T.Buffer((items,)),
        X: T.Buffer((rows,)),
        Y: T.Buffer((segments,)),
    ):
        for s in range(segments):
            Y[s] = 0.0
            for i in range(Offsets[s], Offsets[s + 1]):
                Y[s] += Value[i] * X[Index[i]]

    return sparse_matvec


def causal_row_sum(heads: int, length: int) -> PrimFunc:
    @T.prim_func
    def causal_row_sum(X: T.Buffer((heads, length, length)), Y: T.Buffer((heads, length))):
        for h, i in T.grid(heads, length):
            Y[h, i] = 0.0
            for k in range(i + 1):
                Y[h, i] += X[h, i, k]

    return causal_row_sum


def adaptive_pool(planes: int, side: int, out: int = 7) -> PrimFunc:
    @T.prim_func
    def adaptive_pool(X: T.Buffer((planes, side, side)), Y: T.Buffer((planes, out, out))):
        for c, i, j in T.grid(planes, out, out):
            top, bottom = T.meta_var((i * side // out, ((i + 1) * side + out - 1) // out))
            left, right = T.meta_var((j * side // out, ((j + 1) * side + out - 1) // out))
            total = 0.0
            for y in range(top, bottom):
                for x in range(left, right):
                    total += X[c, y, x]
            Y[c, i, j] = total / f32((bottom - top) * (right - left))

    return adaptive_pool


def grouped_product(items: int, segments: int, columns: int, depth: int) -> PrimFunc:
    @T.prim_func
    def grouped_product(
        X: T.Buffer((items, depth), "bfloat16"),
        W: T.Buffer((segments, columns, depth), "bfloat16"),
        Offsets: T.Buffer((segments + 1,), "int32"),
        Y: T.Buffer((items, columns), "bfloat16"),
    ):
        for e in range(segments):
            for i in range(Offsets[e], Offsets[e + 1]):
                for j in range(columns):
                    total = 0.0
                    for k in range(depth):
                        total += f32(X[i, k]) * f32(W[e, j, k])
                    Y[i, j] = total

    return grouped_product
