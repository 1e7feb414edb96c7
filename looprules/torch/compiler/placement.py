"""Decides for each node of a graph whether it is lowered, or stays with PyTorch and why."""

from __future__ import annotations

import operator
from typing import Any

import torch

from looprules.torch.compiler.libraries import why_library
from looprules.torch.compiler.recomputing import mark_recomputed
from looprules.torch.compiler.softmax_chains import mark_chains
from looprules.torch.lowering.dataflow import RECOMPUTED, tensors_of
from looprules.torch.lowering.region import kind_of, why_not_lowered
from looprules.torch.lowering.views import is_view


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
    mark_recomputed(reasons)
    return reasons


def _why_not_there(node: Any, has_gpu: bool) -> str | None:
    devices = {tensor.device for one in (node, *node.all_input_nodes) for tensor in tensors_of(one)}
    if len(devices) > 1:
        return "its tensors are on several devices"
    kind = devices.pop().type
    if has_gpu and kind != "cuda":
        return "it runs on the host, in a model on a GPU"
    return None if kind in ("cuda", "cpu", "meta") and not torch.version.hip else f"it runs on {kind}"
