"""The tensors of an FX graph, and who reads whose memory. Views and recomputed values have none of their own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from looprules.torch.lowering.sizes import hint
from looprules.torch.lowering.views import base_of, is_view

# Set in the `meta` of a node that each region computes for itself, such as an `arange` or a causal mask.
RECOMPUTED = "looprules_recomputed"


def tensors_of(node: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]


def elements(node: Any) -> int:
    """Of its tensor, in the call that was traced."""
    return hint(node.meta["val"].numel())


def is_recomputed(node: Any) -> bool:
    return RECOMPUTED in node.meta


def readers(node: Any) -> Iterator[Any]:
    for user in node.users:
        yield from readers(user) if is_view(user) or is_recomputed(user) else [user]


def sources(nodes: Iterable[Any]) -> Iterator[Any]:
    """The nodes in whose memory the values of `nodes` are found."""
    for base in map(base_of, nodes):
        yield from sources(base.all_input_nodes) if is_recomputed(base) else [base]
