"""Constant folding of the integer and boolean tensors that no input changes, and whose elements are all equal.

A model that allows for packed sequences numbers them by a running sum over its positions. With the default positions
all the numbers are 0, and once that is known, what is left of its mask is causal.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from looprules.torch.lowering.region import kind_of
from looprules.torch.lowering.views import is_view

# Tensors are computed on the host while compiling, up to this many elements.
MAX_ELEMENTS = 1 << 25


def fold_uniform(graph: Any) -> None:
    """Rewrites `graph` in place."""
    values: dict[Any, torch.Tensor] = {}
    with _disable_current_modes():
        for node in graph.nodes:
            if _is_foldable(node) and all(source in values for source in node.all_input_nodes):
                args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                try:
                    values[node] = node.target(*args, **kwargs | dict.fromkeys({"device"} & {*kwargs}, "cpu"))
                except (RuntimeError, IndexError):
                    continue  # It fails again when the model runs, as it would in eager.
        for node, value in reversed(values.items()):
            traced = node.meta["val"]
            is_computed = node.all_input_nodes and not is_view(node) and traced.is_contiguous()
            if not node.users:
                graph.erase_node(node)
            elif is_computed and (first := value.min().item()) == value.max().item():
                node.target, node.args = torch.ops.aten.full.default, (list(traced.shape), first)
                node.kwargs = {"dtype": traced.dtype, "device": traced.device}


def _is_foldable(node: Any) -> bool:
    traced = node.meta.get("val")
    return (
        isinstance(node.target, torch._ops.OpOverload)
        and (is_view(node) or kind_of(node) is not None)
        and "empty" not in str(node.target)
        and torch.Tag.nondeterministic_seeded not in node.target.tags
        and isinstance(traced, torch.Tensor)
        and traced.dtype in (torch.bool, torch.int32, torch.int64)
        and all(isinstance(size, int) for size in traced.shape)
        and 0 < traced.numel() <= MAX_ELEMENTS
    )
