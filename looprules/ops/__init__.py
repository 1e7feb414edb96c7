"""Common operators as plain TVMScript, to build as they are or to print, copy and change.

Each function returns a `PrimFunc`. A size left as None is symbolic. Arithmetic is in float32.
"""

from looprules.ops.attentions import attention, paged_attention
from looprules.ops.elementwise import embedding, gelu, rope, silu_mul, transpose
from looprules.ops.exponentials import cross_entropy, log_softmax, logsumexp, masked_softmax, softmax
from looprules.ops.indexed import histogram, scatter_add, segment_sum
from looprules.ops.norms import add_rms_norm, group_norm, layer_norm, rms_norm, rms_norm_int8
from looprules.ops.products import int4_gemv, linear
from looprules.ops.reductions import argmax, sum
from looprules.ops.sampling import cumsum, topk
from looprules.ops.windows import avg_pool2d, conv2d, max_pool2d

__all__ = [
    "add_rms_norm",
    "argmax",
    "attention",
    "avg_pool2d",
    "conv2d",
    "cross_entropy",
    "cumsum",
    "embedding",
    "gelu",
    "group_norm",
    "histogram",
    "int4_gemv",
    "layer_norm",
    "linear",
    "log_softmax",
    "logsumexp",
    "masked_softmax",
    "max_pool2d",
    "paged_attention",
    "rms_norm",
    "rms_norm_int8",
    "rope",
    "scatter_add",
    "segment_sum",
    "silu_mul",
    "softmax",
    "sum",
    "topk",
    "transpose",
]
