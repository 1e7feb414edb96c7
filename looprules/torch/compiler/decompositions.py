"""Which operators PyTorch takes apart before the graph reaches us."""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from looprules.torch.lowering.sizes import hint
from looprules.torch.lowering.table import LOWERINGS

# Beyond the core table. All of batch norm's forms go together: eval mode alone would leave a mutation behind.
_ADDED = """
    native_layer_norm native_group_norm _fused_rms_norm _fused_rms_norm_backward
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_with_update_functional
    _batch_norm_no_update batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
    _adaptive_avg_pool2d elu leaky_relu clamp_min clamp_max
"""
# The library's one kernel for each of these beats its pieces, some of which would stay with PyTorch anyway.
_KEPT = """
    _scaled_dot_product_flash_attention_for_cpu embedding_dense_backward index_add index_copy index_fill
    grid_sampler_2d im2col col2im unfold_backward isin max_unpool2d max_unpool3d _unsafe_masked_index_put_accumulate
    multi_margin_loss multilabel_margin_loss_forward upsample_nearest2d_backward _euclidean_dist
"""


def _frozen_batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _: float, eps: float) -> Any:
    """A scale and a shift for each channel, which leaves a convolution's epilogue one multiply-add."""
    wide, channels = torch.promote_types(x.dtype, torch.float32), (-1, *[1] * (x.dim() - 2))
    inverse = torch.rsqrt(variance.to(wide) + eps)
    scale = inverse if weight is None else inverse * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    result = (x.to(wide) * scale.view(channels) + shift.view(channels)).to(x.dtype)
    # The backward pass reads the running statistics. Only on a GPU does eager return them too.
    saved = (mean.to(wide, copy=True), inverse) if x.is_cuda else (x.new_zeros(0), x.new_zeros(0))
    return result, *saved


def _full_like(x: Any, value: Any, *, memory_format: Any = None, **options: Any) -> Any:
    """A constant that does not name `x`, which would otherwise be saved for a backward pass."""
    if not isinstance(value, int | float) or x.layout is not torch.strided or free_unbacked_symbols(x):
        return NotImplemented
    like = torch.empty_like(x, memory_format=memory_format or torch.preserve_format)
    order = sorted(range(x.dim()), key=lambda dim: -hint(like.stride(dim)))
    options = {"dtype": x.dtype, "device": x.device} | {k: v for k, v in options.items() if v is not None}
    dense = torch.full([x.shape[dim] for dim in order], value, **options)
    return dense if order == sorted(order) else dense.permute([order.index(dim) for dim in range(x.dim())])


def _log_softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    """In pieces, a loss saves its 16-bit logits and two values for each row, in place of a float32 result."""
    if not x.dim() or free_unbacked_symbols(x) or hint(x.numel()) == 0:
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result.to(torch.float32 if half_to_float else x.dtype).contiguous()


@cache
def decompositions() -> dict[Any, Any]:
    def packets(names: str) -> list[Any]:
        return [operator.attrgetter(name)(torch.ops.aten) for name in names.split()]

    kept = packets(_KEPT)
    table = dict(core_aten_decompositions()) | get_decompositions(packets(_ADDED))
    table[torch.ops.aten._native_batch_norm_legit_no_training.default] = _frozen_batch_norm
    table[torch.ops.aten.full_like.default] = _full_like
    table[torch.ops.aten._log_softmax.default] = _log_softmax
    return {
        op: how for op, how in table.items() if op.overloadpacket not in kept and str(op) not in LOWERINGS
    }
