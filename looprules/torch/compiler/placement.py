"""Decides for each node of a graph whether it is lowered, or stays with PyTorch and why."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from looprules.torch.compiler.libraries import why_library
from looprules.torch.compiler.softmax_chains import WEIGHTS, mark_chains
from looprules.torch.lowering.attention import ATTENTION
from looprules.torch.lowering.dataflow import RECOMPUTED, is_recomputed, readers, sources
from looprules.torch.lowering.region import kind_of, why_not_lowered
from looprules.torch.lowering.sizes import hint
from looprules.torch.lowering.views import base_of, is_view

# A recomputed value is written out at each use, so it may be made of only this many nodes.
MAX_RECOMPUTED = 32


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
    mark_chains(reasons)
    if library:
        products = [node for node, reason in reasons.items() if reason is None and kind_of(node) == "product"]
        reasons |= {node: why_library(node, reasons) for node in products}
    _mark_recomputed(reasons)
    return reasons


def _is_best_recomputed(node: Any) -> bool:
    """Constants, integer arithmetic on them, masks broadcast from smaller tensors, and repeated key heads.

    The rules then see the loops' own indices, as they must to skip the tiles that a causal mask hides.
    """
    if kind_of(node) == "gather":
        return not (node.meta["val"].is_floating_point() or any(sources(node.all_input_nodes)))
    if kind_of(node) != "elementwise":
        return kind_of(node) == "constant"
    if (value := node.meta["val"]).is_floating_point():
        if str(node.target) == "aten.where.self":
            return not any(sources(node.args[1:])) and is_recomputed(base_of(node.args[0]))
        if str(node.target) == "aten.clone.default" and all(WEIGHTS in user.meta for user in readers(node)):
            return all(user.meta[WEIGHTS] is not node for user in readers(node))
        return (
            str(node.target) == "aten.clone.default"
            and 0 in map(hint, node.args[0].meta["val"].stride())
            and all(str(user.target) == ATTENTION for user in readers(node))
        )
    read = [hint(x.numel()) for source in sources(node.all_input_nodes) for x in tensors_of(source)]
    return not read or (value.dtype is torch.bool and 8 * max(read) <= hint(value.numel()))


def _mark_recomputed(reasons: dict[Any, str | None]) -> None:
    costs: dict[Any, int] = {}
    for node, reason in reasons.items():
        if reason is not None or not _is_best_recomputed(node):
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
