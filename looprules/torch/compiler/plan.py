"""A graph's plan: its regions as prim funcs, in order among the nodes that stay with PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from looprules.torch.compiler.partition import Region, partition
from looprules.torch.compiler.placement import input_symbols, place
from looprules.torch.lowering.region import Lowered, lower_region


@dataclass(frozen=True)
class GraphPlan:
    """`reasons` say why a node stays with PyTorch. `symbols` say which input gives each symbolic size."""

    module: Any
    steps: list[Any]
    lowered: dict[Region, Lowered]
    reasons: dict[Any, str | None]
    symbols: dict[Any, tuple[Any, int | None]]


def plan_graph(module: Any, *, library: bool) -> GraphPlan:
    reasons, symbols = place(module.graph, library=library), input_symbols(module.graph)
    steps = partition(module.graph, reasons)
    lowered = {
        step: lower_region(step.nodes, step.results, symbols) for step in steps if isinstance(step, Region)
    }
    return GraphPlan(module, steps, lowered, reasons, symbols)
