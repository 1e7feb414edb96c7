"""Keeps attention whole where no gradient is needed.

Left alone, PyTorch would pick one of its own kernels before we see the graph, or else take the operator apart
in float32. So its calls become one operator of ours, which has a lowering.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.functional import scaled_dot_product_attention

from looprules.torch.lowering.sizes import hint

# The head sizes that the `Attention` rule keeps on tensor cores.
HEAD_SIZES = range(32, 257, 8)
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def _empty(q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: float, order: Sequence[int]) -> Any:
    return torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)


def _in_pytorch(
    q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: float, order: Sequence[int]
) -> Any:
    is_grouped = not q.shape[1] == k.shape[1] == v.shape[1]
    result = scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
    )
    return _empty(q, k, v, mask, is_causal, scale, order).copy_(result)


torch.library.custom_op(
    "looprules::attention",
    _in_pytorch,
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float scale, int[] order) -> Tensor",
).register_fake(_empty)


def keep_attention_whole(module: Any) -> None:
    """Rewrites a graph of Dynamo's in place. The result keeps the layout that the code after it was traced with."""
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        traced = torch.fx.node.map_arg(given, lambda arg: arg.meta["example_value"])
        if _is_plain(result := node.meta["example_value"], **traced):
            scale = traced["query"].shape[3] ** -0.5 if given.get("scale") is None else float(given["scale"])
            order = sorted(range(4), key=lambda dim: -hint(result.stride(dim)))
            tensors = map(given.get, _PARAMETERS[:4])
            node.target, node.kwargs = torch.ops.looprules.attention.default, {}
            node.args = (*tensors, given.get("is_causal", False), scale, order)
    module.recompile()


def _is_plain(result: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> bool:
    tensors = (result, query, key, value)
    return (
        all(isinstance(option, bool | int | float | None) for option in options.values())
        and not options.get("dropout_p")
        and not result.requires_grad
        and result.element_size() == 2
        and all(type(x) is FakeTensor and x.dim() == 4 and x.dtype is result.dtype for x in tensors)
        and all(isinstance(x.shape[3], int) and x.shape[3] in HEAD_SIZES for x in tensors)
        and all(str(x.shape[0]) == str(result.shape[0]) for x in tensors)
        and str(query.shape[1]) == str(result.shape[1])
        and (
            attn_mask is None
            or (type(attn_mask) is FakeTensor and attn_mask.dtype in (torch.bool, result.dtype))
        )
    )
