"""Finds attention that a model spells out, as two products with a softmax between, so that one region gets it all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from looprules.torch.compiler.attention import HEAD_SIZES
from looprules.torch.lowering.dataflow import elements, readers
from looprules.torch.lowering.region import kind_of
from looprules.torch.lowering.views import base_of

# Set in the `meta` of both products: the node with the weights, which the second takes without storing them.
WEIGHTS = "looprules_weights"
_BMM = "aten.bmm.default"


def mark_chains(reasons: Mapping[Any, str | None]) -> None:
    """`reasons` has None for each node that can be lowered."""
    for node in reasons:
        node.meta.pop(WEIGHTS, None)  # A backward graph copies the forward's.
    for first in (node for node in reasons if _is_product_of_heads(node, reasons, side=0)):
        node, softmaxes = first, 0
        # Weights that anything else reads, such as a backward pass, must be stored anyway.
        while len(users := set(readers(node))) == 1 and reasons.get(user := users.pop(), "") is None:
            if (
                softmaxes == 1
                and _is_product_of_heads(user, reasons, side=1)
                and base_of(user.args[0]) is node
            ):
                first.meta[WEIGHTS] = user.meta[WEIGHTS] = node
            is_softmax = str(user.target) == "aten._softmax.default" and _runs_along_rows(user)
            if not (is_softmax or kind_of(user) == "elementwise") or elements(user) != elements(first):
                break
            node, softmaxes = user, softmaxes + is_softmax


def _is_product_of_heads(node: Any, reasons: Mapping[Any, str | None], side: int) -> bool:
    """Whether it is a 16-bit batched product whose operand on `side` has rows as long as a head."""
    if str(node.target) != _BMM or reasons[node] is not None or node.meta["val"].element_size() != 2:
        return False
    length = node.args[side].meta["val"].shape[-1]
    return isinstance(length, int) and length in HEAD_SIZES


def _runs_along_rows(softmax: Any) -> bool:
    return softmax.args[1] in (-1, softmax.meta["val"].dim() - 1)
