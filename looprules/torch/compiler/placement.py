"""Decides for each node of a graph whether it is lowered, or stays with PyTorch and why."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from looprules.target import VECTOR_BYTES
from looprules.torch.lowering.attention import ATTENTION
from looprules.torch.lowering.dataflow import RECOMPUTED, readers, sources
from looprules.torch.lowering.region import kind_of, why_not_lowered
from looprules.torch.lowering.sizes import hint
from looprules.torch.lowering.views import base_of, is_view

# A recomputed value is written out at each use, so it may be made of only this many nodes.
MAX_RECOMPUTED = 16


def tensors_of(node: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]


def input_symbols(graph: Any) -> dict[Any, tuple[Any, int | None]]:
    """For each symbol that an input gives away: that input, and which of its sizes it is, if it is a tensor."""
    found: dict[Any, tuple[Any, int | None]] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        for dim, size in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.hint is not None:
                found.setdefault(size.node.expr, (node, dim))
    return found


def place(graph: Any, *, library: bool) -> dict[Any, str | None]:
    """For each operator but the views: None if it is lowered, and else the reason why not."""
    symbols = input_symbols(graph)
    devices = {tensor.device for node in graph.nodes for tensor in tensors_of(node)}
    has_gpu = any(device.type == "cuda" for device in devices)
    reasons: dict[Any, str | None] = {}
    for node in graph.nodes:
        node.meta.pop(RECOMPUTED, None)  # A backward graph copies the forward's.
        if node.op != "call_function" or is_view(node):
            continue
        if node.target is operator.getitem:
            reasons[node] = reasons.get(node.args[0], "it is part of an input")
        else:
            reasons[node] = why_not_lowered(node, symbols) or _why_not_there(node, has_gpu)
    if library:
        products = [node for node, reason in reasons.items() if reason is None and kind_of(node) == "product"]
        reasons |= {node: _why_library(node, reasons) for node in products}
    _mark_recomputed(reasons)
    return reasons


def _mark_recomputed(reasons: dict[Any, str | None]) -> None:
    """Constants, integer arithmetic on them, and masks that are broadcast from smaller tensors.

    The rules then see the loops' own indices, as they must to skip the tiles that a causal mask hides.
    """
    costs: dict[Any, int] = {}
    for node in (node for node, reason in reasons.items() if reason is None):
        if kind_of(node) != "constant":
            if kind_of(node) != "elementwise" or node.meta["val"].is_floating_point():
                continue
            read = [hint(x.numel()) for source in sources(node.all_input_nodes) for x in tensors_of(source)]
            if read and not (
                node.meta["val"].dtype is torch.bool and 8 * max(read) <= hint(node.meta["val"].numel())
            ):
                continue
        if (cost := 1 + sum(costs.get(base_of(arg), 0) for arg in node.all_input_nodes)) <= MAX_RECOMPUTED:
            costs[node], node.meta[RECOMPUTED] = cost, True
    # What PyTorch needs is made in one kernel of ours, not in one of its own for each node.
    for node in reversed(costs):
        if kind_of(node) != "constant" and any(reasons.get(user, "") is not None for user in readers(node)):
            del node.meta[RECOMPUTED]


def _why_not_there(node: Any, has_gpu: bool) -> str | None:
    devices = {tensor.device for one in (node, *node.all_input_nodes) for tensor in tensors_of(one)}
    if len(devices) > 1:
        return "its tensors are on several devices"
    kind = devices.pop().type
    if has_gpu and kind != "cuda":
        return "it runs on the host, in a model on a GPU"
    return None if kind in ("cuda", "cpu", "meta") and not torch.version.hip else f"it runs on {kind}"


def operands_of(product: Any) -> list[Any]:
    """The factors, without a bias or a mask."""
    if str(product.target) == ATTENTION:
        return list(product.args[:3])
    return list(product.args[1:3] if str(product.target) == "aten.addmm.default" else product.args[:2])


def _why_library(node: Any, reasons: dict[Any, str | None]) -> str | None:
    """Our products win by what they fuse, and only where tensor cores get their operands by TMA."""
    result, operands = node.meta["val"], [operand.meta["val"] for operand in operands_of(node)]
    if result.element_size() != 2:
        return f"the library is faster in {result.dtype}"
    if not all(map(_has_aligned_rows, operands)):
        return "the library is faster where rows are not multiples of 16 bytes"
    if str(node.target) == ATTENTION:
        return None
    if str(node.target) == "aten.convolution.default" and (
        hint(operands[0].stride(1)) != 1 or node.args[-1] != 1
    ):
        return "the library is faster but for ungrouped convolutions with channels last"
    has_epilogue = all(
        reasons.get(user, "") is None
        and kind_of(user) == "elementwise"
        and hint(user.meta["val"].numel()) == hint(result.numel())
        for user in readers(node)
    )
    shared = base_of(operands_of(node)[0])
    has_sibling = any(
        other is not node
        and other.target is node.target
        and base_of(operands_of(other)[0]) is shared
        and hint(operands_of(other)[0].meta["val"].stride(-1)) == 1 == hint(operands[0].stride(-1))
        for other in readers(shared)
    )
    # The library's fast kernels need the result's rows aligned too.
    is_odd = not _has_aligned_rows(result)
    return (
        None
        if has_epilogue or has_sibling or is_odd
        else "the library is as fast where there is nothing to fuse"
    )


def _has_aligned_rows(tensor: Any) -> bool:
    strides = [
        hint(stride) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if hint(size) > 1
    ]
    return 1 in strides and all(n == 1 or n * tensor.element_size() % VECTOR_BYTES == 0 for n in strides)
