"""Writes the flat function that runs a plan. FX generates its code, which drops each tensor after its last use."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from looprules.torch.compiler.partition import Region
from looprules.torch.compiler.plan import GraphPlan
from looprules.torch.compiler.region_call import RegionCall


def stitch(plan: GraphPlan, calls: Mapping[Region, RegionCall]) -> Callable[[list[Any]], Any]:
    """The function takes a list of the inputs, and empties it. PyTorch runs a region that has no call."""
    graph = torch.fx.Graph()
    inputs = graph.placeholder("inputs")
    placeholders = plan.module.graph.find_nodes(op="placeholder")
    made = {node: graph.call_function(operator.getitem, (inputs, i)) for i, node in enumerate(placeholders)}
    graph.call_method("clear", (inputs,))
    sizes = {
        symbol: made[node] if dim is None else graph.call_method("size", (made[node], dim))
        for symbol, (node, dim) in plan.symbols.items()
    }

    def value_of(node: Any) -> Any:
        """Views and recomputed values are in no step, so they are made only where PyTorch needs them."""
        if node not in made:
            made[node] = graph.node_copy(node, value_of)
        return made[node]

    for step in plan.steps:
        if step in calls:
            lowered = plan.lowered[step]
            args = (*map(sizes.get, lowered.symbols), *(value_of(operand.node) for operand in lowered.inputs))
            results = graph.call_function(calls[step].run, args)
            for i, operand in enumerate(lowered.outputs):
                made[operand.node] = graph.call_function(operator.getitem, (results, i))
        else:
            for node in step.nodes if isinstance(step, Region) else [step]:
                value_of(node)
    forward: Callable[[list[Any]], Any] = torch.fx.GraphModule(plan.module, graph).forward
    return forward
