"""A graph's plan: its regions as prim funcs, in order among the nodes that stay with PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from looprules.torch.compiler.channels_last import move_channels_last
from looprules.torch.compiler.cuda_graphs import why_not_captured
from looprules.torch.compiler.partition import Region, partition
from looprules.torch.compiler.placement import input_symbols, place
from looprules.torch.compiler.uniform import fold_uniform
from looprules.torch.lowering.region import Lowered, lower_region


@dataclass(frozen=True)
class GraphPlan:
    """`reasons` say why a node stays with PyTorch. `symbols` say which input gives each symbolic size.

    `uncapturable` says why no CUDA graph can hold the graph's work, and `failure` why nothing was lowered.
    """

    module: Any
    steps: list[Any]
    lowered: dict[Region, Lowered]
    reasons: dict[Any, str | None]
    symbols: dict[Any, tuple[Any, int | None]]
    uncapturable: str | None
    failure: str | None = None


def plan_graph(module: Any, *, library: bool) -> GraphPlan:
    fold_uniform(module.graph)
    move_channels_last(module.graph)
    reasons, symbols = place(module.graph, library=library), input_symbols(module.graph)
    steps = partition(module.graph, reasons)
    lowered = {
        step: lower_region(step.nodes, step.results, symbols) for step in steps if isinstance(step, Region)
    }
    return GraphPlan(module, steps, lowered, reasons, symbols, why_not_captured(module.graph))


def left_to_pytorch(module: Any, failure: str | None = None) -> GraphPlan:
    return GraphPlan(module, list(module.graph.nodes), {}, {}, {}, "it was not lowered", failure)
