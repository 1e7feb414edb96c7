"""Gives a run of 16-bit convolutions over NCHW images the layout that tensor cores want.

A lowered operator stores its result in whatever order was traced for it, so changing the traced value is enough.
All that depends on strides, such as a view or a graph's output, gets a copy in the old layout.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_map

from looprules.torch.compiler.libraries import FEW_CHANNELS
from looprules.torch.lowering.dataflow import tensors_of
from looprules.torch.lowering.region import kind_of
from looprules.torch.lowering.sizes import hint


def move_channels_last(graph: Any) -> None:
    """Rewrites `graph` in place, where that takes fewer than one copy of an image for every two convolutions."""
    for run in _runs(graph):
        convolutions = [node for node in run if _is_convolution(node)]
        entries = [
            node for node in convolutions if node.args[0] not in run and _is_worth_a_copy(node.args[0])
        ]
        exits = {node: users for node in run if (users := [x for x in node.users if _needs_strides(x, run)])}
        if 2 * (len(entries) + len(exits)) >= len(convolutions):
            continue
        for node, users in exits.items():
            _insert_copy(node, users, torch.contiguous_format, node.meta["val"])
        for node in convolutions:
            for operand in node.args[0 if node in entries else 1 : 2]:
                if _is_nchw(traced := operand.meta["val"]):
                    _insert_copy(operand, [node], torch.channels_last, _as_channels_last(traced))
        for node in run:
            node.meta["val"] = tree_map(_as_channels_last, node.meta["val"])


def _runs(graph: Any) -> Iterator[dict[Any, None]]:
    """The connected sets, in order, of convolutions and the images that are made from their results."""
    run_of: dict[Any, set[Any]] = {}
    for node in graph.nodes:
        before = [run_of[source] for source in node.all_input_nodes if source in run_of]
        if _makes_images(node) and (_is_convolution(node) or (before and kind_of(node) != "product")):
            run = {node}.union(*before)
            run_of |= dict.fromkeys(run, run)
    for run in {id(run): run for run in run_of.values()}.values():
        yield dict.fromkeys(sorted(run))


def _is_convolution(node: Any) -> bool:
    return str(node.target) == "aten.convolution.default" and node.meta["val"].element_size() == 2


def _makes_images(node: Any) -> bool:
    return kind_of(node) is not None and all(map(_is_nchw, tensors_of(node)))


def _is_nchw(tensor: Any) -> bool:
    """And not channels last as well, as it is with one channel or one pixel."""
    if tensor.dim() != 4 or free_unbacked_symbols(tensor):
        return False
    (_, c, h, w), strides = map(hint, tensor.shape), tuple(map(hint, tensor.stride()))
    return c > 1 and h * w > 1 and strides == (c * h * w, h * w, w, 1)


def _is_worth_a_copy(image: Any) -> bool:
    """A stem's few channels are unfolded, from any layout."""
    return _is_nchw(traced := image.meta["val"]) and hint(traced.shape[1]) >= FEW_CHANNELS


def _needs_strides(user: Any, run: dict[Any, None]) -> bool:
    if user in run or user.target is operator.getitem:
        return False
    # A result with one value for each channel has but one layout, whoever computes it.
    return kind_of(user) != "reduction" or any(
        hint(size) > 1 for tensor in tensors_of(user) for size in tensor.shape[2:]
    )


def _as_channels_last(tensor: Any) -> Any:
    _, c, h, w = tensor.shape
    with tensor.fake_mode:
        return tensor.new_empty_strided(tensor.shape, (h * w * c, 1, w * c, c))


def _insert_copy(node: Any, users: list[Any], memory_format: Any, traced: Any) -> None:
    with node.graph.inserting_before(min(users)):
        copy = node.graph.call_function(
            torch.ops.aten.clone.default, (node,), {"memory_format": memory_format}
        )
    copy.meta["val"] = traced
    for user in users:
        user.replace_input_with(node, copy)
