"""Scaled dot-product attention as plain loops, from which the `Attention` rule derives the fused kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence

from looprules.tir.build import binary, cast, const, select
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Expr
from looprules.torch.lowering.builder import Index, Tensor, computed_in, in_buffer
from looprules.torch.lowering.elementwise import call
from looprules.torch.lowering.table import Site, lowers, static

ATTENTION = "looprules.attention.default"


@lowers("product", ATTENTION)
def _attention(
    site: Site,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    order: Sequence[int],
) -> Tensor:
    """Tensors are (batch, head, position, feature). A query that sees no key gives zeros, as in PyTorch."""
    builder, wide, keys = site.builder, computed_in(q.dtype), k.shape[2]
    zero, hidden = const(0, wide), const(-math.inf, wide)
    pairs, in_order = (*q.shape[:3], keys), (0, 1, 2, 3)

    def shared(x: Tensor, i: Index, position: Expr, feature: Expr) -> Expr:
        group = 1 if builder.sizes.equal(q.shape[1], x.shape[1]) else static(q.shape[1]) // static(x.shape[1])
        return x.wide([i[0], i[1] // group, position, feature])

    def stored(name: str, value: Tensor) -> Tensor:
        return in_buffer(builder.store(name, value, in_order, value.dtype), in_order)

    def score(i: Index) -> Expr:
        scaled = dot.at(i) * const(scale, wide)
        if mask and mask.dtype is DType.BOOL:
            scaled = select(mask.broadcast(i), scaled, hidden)
        elif mask:
            scaled += cast(wide, mask.broadcast(i))
        return select(i[3] <= i[2], scaled, hidden) if is_causal else scaled

    def weight(i: Index) -> Expr:
        return call("exp", scores.at(i) - select(binary("==", top.at(i[:3]), hidden), zero, top.at(i[:3])))

    def share(i: Index) -> Expr:
        return select(binary("==", total.at(i[:3]), zero), zero, binary("/", weight(i), total.at(i[:3])))

    dot = builder.sum(
        "dot", pairs, in_order, q.shape[3:], lambda i, d: q.wide([*i[:3], *d]) * shared(k, i, i[3], *d), wide
    )
    scores = stored("score", Tensor(pairs, wide, score, in_order))
    top = builder.fold(
        "max",
        pairs[:3],
        in_order[:3],
        (keys,),
        hidden,
        lambda most, i, j: binary("max", most, scores.at([*i, *j])),
    )
    total = builder.sum("sum", pairs[:3], in_order[:3], (keys,), lambda i, j: weight([*i, *j]), wide)
    weights = stored("weight", Tensor(pairs, q.dtype, share, in_order))

    def term(i: Index, j: Index) -> Expr:
        return weights.wide([*i[:3], *j]) * shared(v, i, j[0], i[3])

    return site.tensor(builder.sum("mix", site.result.shape, in_order, (keys,), term, wide).at)
