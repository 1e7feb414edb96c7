"""Which products stay with cuBLAS and cuDNN. Ours win by what they fuse, and where rows are not aligned."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping
from typing import Any

from looprules.target import VECTOR_BYTES
from looprules.torch.compiler.softmax_chains import WEIGHTS
from looprules.torch.lowering.attention import ATTENTION
from looprules.torch.lowering.dataflow import elements, readers, sources
from looprules.torch.lowering.region import kind_of
from looprules.torch.lowering.sizes import hint
from looprules.torch.lowering.views import base_of

_NOTHING_TO_FUSE = "the library is as fast where there is nothing to fuse"
# Fewer channels than these fill no vector; and a depthwise window up to this large stays in registers.
FEW_CHANNELS, _SMALL_WINDOW = 8, 9


def operands_of(product: Any) -> list[Any]:
    """The factors, without a bias or a mask."""
    if str(product.target) == ATTENTION:
        return list(product.args[:3])
    return list(product.args[1:3] if str(product.target) == "aten.addmm.default" else product.args[:2])


def has_aligned_rows(node: Any) -> bool:
    tensor = node.meta["val"]
    strides = [
        hint(stride) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if hint(size) > 1
    ]
    return 1 in strides and all(n == 1 or n * tensor.element_size() % VECTOR_BYTES == 0 for n in strides)


def why_library(node: Any, reasons: Mapping[Any, str | None]) -> str | None:
    """`reasons` has None for each node that can be lowered."""
    result, operands, op = node.meta["val"], operands_of(node), str(node.target)
    if result.element_size() != 2:
        return f"the library is faster in {result.dtype}"
    if WEIGHTS in node.meta:
        return None
    # The library's fast kernels need aligned rows. Ours pack a matrix that has none.
    if op in ("aten.mm.default", "aten.addmm.default") and not all(map(has_aligned_rows, (node, *operands))):
        return None
    if op == "aten.convolution.default":
        return _why_cudnn(node, reasons)
    if not all(map(has_aligned_rows, operands)):
        return "the library is faster where rows are not multiples of 16 bytes"
    if op == ATTENTION or _has_sibling(node) or _has_epilogue(node, reasons):
        return None
    return _NOTHING_TO_FUSE


def _why_cudnn(node: Any, reasons: Mapping[Any, str | None]) -> str | None:
    is_transposed, groups, weight = node.args[6], node.args[-1], node.args[1].meta["val"]
    first, second, *window = map(hint, weight.shape)
    filters, channels = (second, first // groups) if is_transposed else (first // groups, second)
    if groups == 1 and channels < FEW_CHANNELS <= filters and not is_transposed:
        return None  # We unfold a stem's channels, and win with or without an epilogue.
    is_small_depthwise = channels == filters == 1 and math.prod(window) <= _SMALL_WINDOW and not is_transposed
    if min(channels, filters) < 2 * FEW_CHANNELS and not is_small_depthwise:
        return "the library is faster with so few channels in a group"
    return None if _has_epilogue(node, reasons) else _NOTHING_TO_FUSE


def _has_sibling(node: Any) -> bool:
    """Whether another product reads the same rows, as the projections of queries, keys and values do."""
    left = operands_of(node)[0]
    return any(
        other is not node
        and other.target is node.target
        and base_of(operands_of(other)[0]) is base_of(left)
        and all(hint(rows.meta["val"].stride(-1)) == 1 for rows in (left, operands_of(other)[0]))
        for other in readers(base_of(left))
    )


def _has_epilogue(product: Any, reasons: Mapping[Any, str | None]) -> bool:
    """Whether elementwise work on the result gives a value that must be stored, so that fusing it saves a pass.

    Work that only feeds a norm is done by the norm's kernel for nothing.
    """
    size = elements(product)
    # Through the readers in the graph's order, up to the first that needs one of them in memory.
    waiting, met, epilogue = sorted(set(readers(product))), {product}, {product}
    while waiting and reasons.get(waiting[0], "") is None and kind_of(waiting[0]) != "product":
        if (node := heapq.heappop(waiting)) in met:
            continue
        if (
            kind_of(node) == "elementwise"
            and elements(node) == size
            and all(source in epilogue for source in sources(node.all_input_nodes) if source in met)
        ):
            epilogue.add(node)
        met.add(node)
        for reader in readers(node):
            heapq.heappush(waiting, reader)
    return any(not met.issuperset(readers(node)) for node in epilogue - {product})
