"""Which values are never stored, but computed again by each region that reads them.

The rules then see the loops' own indices, as they must to skip the tiles that a causal mask hides.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from looprules.torch.compiler.softmax_chains import WEIGHTS
from looprules.torch.lowering.attention import ATTENTION
from looprules.torch.lowering.dataflow import (
    RECOMPUTED,
    elements,
    is_recomputed,
    readers,
    sources,
    tensors_of,
)
from looprules.torch.lowering.region import kind_of
from looprules.torch.lowering.sizes import hint
from looprules.torch.lowering.views import base_of

# A recomputed value is written out at each use, so it may be made of only this many nodes.
MAX_RECOMPUTED = 32
# A mask is recomputed from tensors that are this many times smaller.
MIN_BROADCAST = 8


def mark_recomputed(reasons: Mapping[Any, str | None]) -> None:
    """`reasons` has None for each node that is lowered."""
    costs: dict[Any, int] = {}
    for node, reason in reasons.items():
        if reason is not None or not any(is_such(node) for is_such in _WORTH_RECOMPUTING):
            continue
        if (cost := 1 + sum(costs.get(base_of(arg), 0) for arg in node.all_input_nodes)) <= MAX_RECOMPUTED:
            costs[node], node.meta[RECOMPUTED] = cost, True
    # What PyTorch needs is made in one kernel of ours, not in one of its own for each node.
    for node in reversed(costs):
        if not _is_constant(node) and any(reasons.get(user, "") is not None for user in readers(node)):
            del node.meta[RECOMPUTED]


def _is_constant(node: Any) -> bool:
    return kind_of(node) == "constant"


def _is_index_arithmetic(node: Any) -> bool:
    """Integers or bools that follow from constants alone."""
    return (
        kind_of(node) in ("elementwise", "gather")
        and not node.meta["val"].is_floating_point()
        and not any(sources(node.all_input_nodes))
    )


def _is_broadcast_mask(node: Any) -> bool:
    if kind_of(node) != "elementwise" or node.meta["val"].dtype is not torch.bool:
        return False
    read = (x for source in sources(node.all_input_nodes) for x in tensors_of(source))
    return all(MIN_BROADCAST * hint(x.numel()) <= elements(node) for x in read)


def _is_additive_mask(node: Any) -> bool:
    """A choice between float constants, by a mask that is recomputed."""
    return (
        _is_on_floats(node, "aten.where.self")
        and is_recomputed(base_of(node.args[0]))
        and not any(sources(node.args[1:]))
    )


def _is_copy_for_attention(node: Any) -> bool:
    """Heads that are made dense for attention's two products, or key heads that are repeated for its operator."""
    if not _is_on_floats(node, "aten.clone.default"):
        return False
    if all(WEIGHTS in user.meta for user in readers(node)):
        return all(user.meta[WEIGHTS] is not node for user in readers(node))
    is_repeated = 0 in map(hint, node.args[0].meta["val"].stride())
    return is_repeated and all(str(user.target) == ATTENTION for user in readers(node))


def _is_on_floats(node: Any, op: str) -> bool:
    return str(node.target) == op and node.meta["val"].is_floating_point()


_WORTH_RECOMPUTING = (
    _is_constant,
    _is_index_arithmetic,
    _is_broadcast_mask,
    _is_additive_mask,
    _is_copy_for_attention,
)
