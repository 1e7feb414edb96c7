"""Cuts a graph into regions, and orders them among the nodes that stay with PyTorch.

A region grows along dataflow until something needs its results in memory: PyTorch, or a product, whose operands
come from there. So no cut costs a fusion, and repeated layers are cut alike.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from looprules.torch.compiler.placement import operands_of
from looprules.torch.lowering.dataflow import is_recomputed, readers, sources
from looprules.torch.lowering.region import kind_of
from looprules.torch.lowering.views import base_of, is_view

# A chain with no product in it is cut at this many nodes.
MAX_NODES = 96


@dataclass(eq=False)
class Region:
    nodes: list[Any] = field(default_factory=list)
    # The operands of its products. Another product of one of them joins, so that the rules can combine the two.
    operands: set[Any] = field(default_factory=set)

    @property
    def results(self) -> list[Any]:
        inside = set(self.nodes)
        return [node for node in self.nodes if not inside.issuperset(readers(node))]


def partition(graph: Any, reasons: dict[Any, str | None]) -> list[Any]:
    """Regions and PyTorch's nodes, in an order in which they can run. Views and recomputed values are left out."""
    cutter = _Cutter({node: position for position, node in enumerate(graph.nodes)})
    for node in graph.nodes:
        if is_view(node):
            continue
        if reasons.get(node, "") is not None:
            cutter.leave(node)
        elif not is_recomputed(node) and node.target is not operator.getitem:
            cutter.add(node)
    return cutter.steps


class _Cutter:
    """Nothing outside an open region uses it yet, so open regions can be joined without making a cycle."""

    def __init__(self, positions: dict[Any, int]) -> None:
        self.steps: list[Any] = []
        self._positions = positions
        self._open: dict[Any, Region] = {}

    def leave(self, node: Any) -> None:
        # What writes memory must not overtake a reader.
        mutates = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        self._close(self._regions(self._open if mutates else node.all_input_nodes))
        self.steps.append(node)

    def add(self, node: Any) -> None:
        region = Region([node, *(user for user in node.users if user.target is operator.getitem)])
        if kind_of(node) == "product":
            self._close(self._regions(operands_of(node)))
            region.operands.add(base_of(operands_of(node)[0]))
        joined = self._regions(node.all_input_nodes)
        joined += [r for r in self._regions(self._open) if r.operands & region.operands and r not in joined]
        if sum(len(other.nodes) for other in joined) >= MAX_NODES:
            self._close(joined)
            joined = []
        for other in joined:
            region.nodes += other.nodes
            region.operands |= other.operands
        region.nodes.sort(key=self._positions.__getitem__)
        self._open |= dict.fromkeys(region.nodes, region)
        # A finished region runs now, which frees its inputs early.
        if all(user.op == "output" or user in self._open for one in region.nodes for user in readers(one)):
            self._close([region])

    def _regions(self, nodes: Iterable[Any]) -> list[Region]:
        return list(dict.fromkeys(self._open[base] for base in sources(nodes) if base in self._open))

    def _close(self, regions: Iterable[Region]) -> None:
        for region in regions:
            self.steps.append(region)
            for node in region.nodes:
                del self._open[node]
