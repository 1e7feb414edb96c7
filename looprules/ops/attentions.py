"""Attention as its definition reads: scores, a softmax of each row, and a weighted sum of the values."""

# TVMScript is not typed Python.
# mypy: disable-error-code="valid-type, no-untyped-def, no-untyped-call"

from collections.abc import Callable
from typing import Any

from looprules.errors import ArgumentError
from looprules.ops.common import (
    check_at_least,
    check_choice,
    check_flags,
    check_float,
    check_multiple,
    check_numbers,
    f32,
    sizes,
    without_unused,
)
from looprules.script import tir as T
from looprules.tir.nodes import PrimFunc


@T.macro
def attend(shape, dtype, query, key, value, score, Max, Sum, Mixed):
    """`shape` is (batch, heads, queries, keys, depth, features). The other arguments give elements."""
    batch, heads, n, m, depth, features = T.meta_var(shape)
    Dot = T.alloc_buffer((batch, heads, n, m))
    Score = T.alloc_buffer((batch, heads, n, m))
    Weight = T.alloc_buffer((batch, heads, n, m), dtype)
    for b, h, i, j, k in T.grid(batch, heads, n, m, depth):
        with T.block("dot"):
            vb, vh, vi, vj, vk = T.axis.remap("SSSSR", [b, h, i, j, k])
            with T.init():
                Dot[vb, vh, vi, vj] = 0.0
            Dot[vb, vh, vi, vj] = Dot[vb, vh, vi, vj] + f32(query(vb, vh, vi, vk)) * f32(key(vb, vh, vj, vk))
    for b, h, i, j in T.grid(batch, heads, n, m):
        with T.block("score"):
            vb, vh, vi, vj = T.axis.remap("SSSS", [b, h, i, j])
            Score[vb, vh, vi, vj] = score(Dot[vb, vh, vi, vj], vb, vh, vi, vj)
    for b, h, i, j in T.grid(batch, heads, n, m):
        with T.block("max"):
            vb, vh, vi, vj = T.axis.remap("SSSR", [b, h, i, j])
            with T.init():
                Max[vb, vh, vi] = T.float32("-inf")
            Max[vb, vh, vi] = T.max(Max[vb, vh, vi], Score[vb, vh, vi, vj])
    for b, h, i, j in T.grid(batch, heads, n, m):
        with T.block("sum"):
            vb, vh, vi, vj = T.axis.remap("SSSR", [b, h, i, j])
            with T.init():
                Sum[vb, vh, vi] = 0.0
            Sum[vb, vh, vi] = Sum[vb, vh, vi] + weight(Score[vb, vh, vi, vj], Max[vb, vh, vi])
    for b, h, i, j in T.grid(batch, heads, n, m):
        with T.block("weight"):
            vb, vh, vi, vj = T.axis.remap("SSSS", [b, h, i, j])
            share = T.meta_var(weight(Score[vb, vh, vi, vj], Max[vb, vh, vi]) / Sum[vb, vh, vi])
            Weight[vb, vh, vi, vj] = T.if_then_else(Sum[vb, vh, vi] == 0.0, 0.0, share)
    for b, h, i, f, j in T.grid(batch, heads, n, features, m):
        with T.block("mix"):
            vb, vh, vi, vf, vj = T.axis.remap("SSSSR", [b, h, i, f, j])
            with T.init():
                Mixed[vb, vh, vi, vf] = 0.0
            Mixed[vb, vh, vi, vf] = Mixed[vb, vh, vi, vf] + f32(Weight[vb, vh, vi, vj]) * f32(
                value(vb, vh, vj, vf)
            )


def weight(score: Any, top: Any) -> Any:
    """A row that sees no key has a maximum of -inf, and weights of 0."""
    return T.exp(score - T.if_then_else(top == T.float32("-inf"), T.float32(0), top))


def attention(
    batch: int | None = None,
    heads: int = 1,
    queries: int | None = None,
    keys: int | None = None,
    head_size: int = 64,
    dtype: str = "float16",
    *,
    key_heads: int | None = None,
    value_size: int | None = None,
    layout: str = "BHSD",
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    lengths: bool = False,
    alibi: bool = False,
    soft_cap: float | None = None,
    lse: bool = False,
) -> PrimFunc:
    """`softmax(Q @ K.T * scale) @ V` for each head. `scale` is `head_size ** -0.5` unless given.

    The last query stands at the last key. `causal` hides later keys, and `window` all but that many up to the
    query's own. With `lengths`, only the first `Lengths[b]` keys exist. `alibi` adds `Slopes[h]` times the key's
    position less the query's, after `soft_cap * tanh(score / soft_cap)`. `lse` also stores each row's
    log-sum-exp. A query that sees no key gives zeros.
    """
    count, n, m = sizes(batch=batch, queries=queries, keys=keys)
    key_heads, value_size = (
        heads if key_heads is None else key_heads,
        head_size if value_size is None else value_size,
    )
    check_at_least(1, head_size=head_size, value_size=value_size, key_heads=key_heads)
    check_multiple(key_heads, heads=heads)
    check_float(dtype)
    check_flags(lengths=lengths, alibi=alibi, lse=lse)
    check_choice("`layout`", layout, ("BHSD", "BSHD"))
    scored, group = _scorer(head_size, scale, causal, window, soft_cap), heads // key_heads

    def at(b: Any, h: Any, i: Any, k: Any) -> tuple[Any, ...]:
        return (b, h, i, k) if layout == "BHSD" else (b, i, h, k)

    @T.prim_func
    def attention(
        Q: T.Buffer(at(count, heads, n, head_size), dtype),
        K: T.Buffer(at(count, key_heads, m, head_size), dtype),
        V: T.Buffer(at(count, key_heads, m, value_size), dtype),
        Lengths: T.Buffer((count,), "int32"),
        Slopes: T.Buffer((heads,), "float32"),
        Out: T.Buffer(at(count, heads, n, value_size), dtype),
        Lse: T.Buffer((count, heads, n), "float32"),
    ):
        Max = T.alloc_buffer((count, heads, n))
        Sum = T.alloc_buffer((count, heads, n))
        Mixed = T.alloc_buffer((count, heads, n, value_size))
        attend(
            (count, heads, n, m, head_size, value_size),
            dtype,
            lambda b, h, i, k: Q[at(b, h, i, k)],
            lambda b, h, j, k: K[at(b, h // group, j, k)],
            lambda b, h, j, f: _if_stored(j < Lengths[b] if lengths else None, V[at(b, h // group, j, f)]),
            lambda dot, b, h, i, j: scored(
                dot,
                j,
                i + (Lengths[b] if lengths else m) - n,
                Lengths[b] if lengths else None,
                Slopes[h] if alibi else None,
            ),
            Max,
            Sum,
            Mixed,
        )
        for b, h, i, f in T.grid(count, heads, n, value_size):
            with T.block("round"):
                vb, vh, vi, vf = T.axis.remap("SSSS", [b, h, i, f])
                Out[at(vb, vh, vi, vf)] = Mixed[vb, vh, vi, vf]
        if lse:
            for b, h, i in T.grid(count, heads, n):
                with T.block("lse"):
                    vb, vh, vi = T.axis.remap("SSS", [b, h, i])
                    Lse[vb, vh, vi] = Max[vb, vh, vi] + T.log(Sum[vb, vh, vi])

    return without_unused(attention)


def paged_attention(
    batch: int | None = None,
    heads: int = 1,
    queries: int = 1,
    pages: int | None = None,
    head_size: int = 64,
    dtype: str = "float16",
    *,
    page_size: int = 16,
    pool: int | None = None,
    key_heads: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
) -> PrimFunc:
    """Causal attention of each sequence's last `queries` positions, over a cache that is kept in pages.

    Sequence `b` has `Lengths[b]` keys, in the pages `Table[b, :pages]` of a pool. `Q` and `Out` are
    (batch, queries, heads, head_size), and `K` and `V` (pool, page_size, key_heads, head_size). What lies past a
    sequence's length, in the table or in a page, is never read.
    """
    count, width, stored = sizes(batch=batch, pages=pages, pool=pool)
    key_heads = heads if key_heads is None else key_heads
    check_at_least(1, queries=queries, head_size=head_size, page_size=page_size, key_heads=key_heads)
    check_multiple(key_heads, heads=heads)
    check_float(dtype)
    scored, group = _scorer(head_size, scale, queries > 1, window, soft_cap), heads // key_heads

    @T.prim_func
    def paged_attention(
        Q: T.Buffer((count, queries, heads, head_size), dtype),
        K: T.Buffer((stored, page_size, key_heads, head_size), dtype),
        V: T.Buffer((stored, page_size, key_heads, head_size), dtype),
        Table: T.Buffer((count, width), "int32"),
        Lengths: T.Buffer((count,), "int32"),
        Out: T.Buffer((count, queries, heads, head_size), dtype),
    ):
        Max = T.alloc_buffer((count, heads, queries))
        Sum = T.alloc_buffer((count, heads, queries))
        Mixed = T.alloc_buffer((count, heads, queries, head_size))
        attend(
            (count, heads, queries, width * page_size, head_size, head_size),
            dtype,
            lambda b, h, i, k: Q[b, i, h, k],
            lambda b, h, j, k: _if_stored(
                j < Lengths[b], K[Table[b, j // page_size], j % page_size, h // group, k]
            ),
            lambda b, h, j, f: _if_stored(
                j < Lengths[b], V[Table[b, j // page_size], j % page_size, h // group, f]
            ),
            lambda dot, b, h, i, j: scored(dot, j, i + Lengths[b] - queries, Lengths[b], None),
            Max,
            Sum,
            Mixed,
        )
        for b, h, i, f in T.grid(count, heads, queries, head_size):
            with T.block("round"):
                vb, vh, vi, vf = T.axis.remap("SSSS", [b, h, i, f])
                Out[vb, vi, vh, vf] = Mixed[vb, vh, vi, vf]

    return paged_attention


def _if_stored(condition: Any, element: Any) -> Any:
    return element if condition is None else T.if_then_else(condition, element, T.Cast(element.dtype, 0.0))


def _scorer(
    head_size: int, scale: float | None, causal: bool, window: int | None, soft_cap: float | None
) -> Callable[..., Any]:
    """Gives the score of key `j`, from its dot product, for the query at `position`."""
    scale = head_size**-0.5 if scale is None else scale
    check_numbers(scale=scale, soft_cap=1 if soft_cap is None else soft_cap)
    check_at_least(1, window=1 if window is None else window)
    check_flags(causal=causal)
    if soft_cap is not None and not soft_cap > 0:
        raise ArgumentError(f"`soft_cap` must be positive, got {soft_cap!r}")

    def score(dot: Any, j: Any, position: Any, length: Any, slope: Any) -> Any:
        value = dot * scale if soft_cap is None else T.tanh(dot * (scale / soft_cap)) * soft_cap
        if slope is not None:
            value = value + slope * f32(j - position)
        seen = [] if length is None else [j < length]
        if causal or window is not None:
            seen.append(j <= position)
        if window is not None:
            seen.append(position - window < j)
        for condition in reversed(seen):
            value = T.if_then_else(condition, value, T.float32("-inf"))
        return value

    return score
