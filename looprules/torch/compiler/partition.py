"""Cuts a graph into regions, and orders them among the nodes that stay with PyTorch.

A region grows along dataflow until something needs its results in memory: PyTorch, or a product, whose operands
come from there. It first takes in whatever else could already read them. So no cut costs a fusion, and repeated
layers are cut alike.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from looprules.torch.compiler.libraries import has_aligned_rows, operands_of
from looprules.torch.compiler.softmax_chains import WEIGHTS
from looprules.torch.compiler.tables import table_groups
from looprules.torch.lowering.dataflow import is_recomputed, readers, sources
from looprules.torch.lowering.region import kind_of
from looprules.torch.lowering.views import base_of, is_view

# A chain with no product in it is cut at this many nodes.
MAX_NODES = 96
# A node joins a region ahead of its turn only if it must bring no more than this many others.
MAX_BROUGHT = 24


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
    cutter = _Cutter(graph, reasons)
    for node in graph.nodes:
        if is_view(node) or node in cutter.placed:
            continue
        if reasons.get(node, "") is not None:
            cutter.leave(node)
        elif not is_recomputed(node):
            cutter.add(node)
    return cutter.steps


def _mutates(node: Any) -> bool:
    return getattr(getattr(node.target, "_schema", None), "is_mutable", False)


class _Cutter:
    """Nothing outside an open region uses it yet, so open regions can be joined without making a cycle."""

    def __init__(self, graph: Any, reasons: Mapping[Any, str | None]) -> None:
        self.steps: list[Any] = []
        self.placed: set[Any] = set()
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._open: dict[Any, Region] = {}
        # No node may overtake one that writes memory.
        end = next((self._positions[node] for node in graph.nodes if _mutates(node)), len(self._positions))
        self._movable = {
            node
            for node, reason in reasons.items()
            if reason is None and kind_of(node) != "product" and self._positions[node] < end
        }
        for nodes in table_groups(sorted(self._movable)):
            self.steps.append(Region(nodes))
            self.placed.update(nodes)

    def leave(self, node: Any) -> None:
        # What writes memory must not overtake a reader.
        self._store(list(self._open) if _mutates(node) else node.all_input_nodes)
        self.steps.append(node)
        self.placed.add(node)

    def add(self, node: Any) -> None:
        region = Region([node, *(user for user in node.users if user.target is operator.getitem)])
        if kind_of(node) == "product":
            # One with odd rows stays a temporary of the region, which the rules can then lay out as they need.
            stored = [
                operand for operand in operands_of(node) if base_of(operand) is not node.meta.get(WEIGHTS)
            ]
            self._store([operand for operand in stored if has_aligned_rows(operand)])
            region.operands.add(base_of(operands_of(node)[0]))
        self.placed.update(region.nodes)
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

    def _store(self, nodes: Sequence[Any]) -> None:
        """Closes the regions that make `nodes`, once they have taken in all the readers that are ready."""
        while early := next(filter(None, map(self._to_bring, self._readers(self._regions(nodes)))), None):
            for node in early:
                if node not in self.placed:
                    self.add(node)
        self._close(self._regions(nodes))

    def _readers(self, regions: Iterable[Region]) -> list[Any]:
        return [reader for region in regions for node in region.nodes for reader in readers(node)]

    def _to_bring(self, node: Any) -> list[Any]:
        """`node` and what it waits for, in order, if they can all go ahead of their turn."""
        brought, waiting = set[Any](), [node]
        while waiting:
            if (one := waiting.pop()) not in self.placed and one not in brought:
                if one not in self._movable or len(brought) > MAX_BROUGHT:
                    return []
                brought.add(one)
                waiting += sources(one.all_input_nodes)
        return sorted(brought, key=self._positions.__getitem__)

    def _regions(self, nodes: Iterable[Any]) -> list[Region]:
        return list(dict.fromkeys(self._open[base] for base in sources(nodes) if base in self._open))

    def _close(self, regions: Iterable[Region]) -> None:
        for region in regions:
            self.steps.append(region)
            for node in region.nodes:
                del self._open[node]
