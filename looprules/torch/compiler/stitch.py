"""Writes the flat function that runs a plan. FX generates its code, which drops each tensor after its last use."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from looprules.torch.compiler.cuda_graphs import Run
from looprules.torch.compiler.partition import Region
from looprules.torch.compiler.plan import GraphPlan


@dataclass(frozen=True)
class FlatFunction:
    """The source of `forward(self, inputs)`, its globals, and the constants and subgraphs that it finds in `self`."""

    source: str
    names: dict[str, Any]
    attributes: dict[str, Any]

    def bind(self, calls: Mapping[int, Callable[..., Any]]) -> Run:
        names = dict(self.names)
        exec(compile(self.source, "<looprules graph>", "exec"), names)
        owner = SimpleNamespace(**self.attributes, **{f"call{n}": call for n, call in calls.items()})
        run: Run = names["forward"].__get__(owner)
        return run


def stitch(plan: GraphPlan, numbers: Mapping[Region, int]) -> FlatFunction:
    """`numbers` say which call runs each region. PyTorch runs a region that has none."""
    graph, attributes = torch.fx.Graph(), {}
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
            if node.op in ("get_attr", "call_module"):
                made[node].target = node.name
                attributes[node.name] = operator.attrgetter(node.target)(plan.module)
        return made[node]

    for step in plan.steps:
        if step in numbers:
            lowered = plan.lowered[step]
            args = (*map(sizes.get, lowered.symbols), *(value_of(operand.node) for operand in lowered.inputs))
            results = graph.create_node("call_module", f"call{numbers[step]}", args)
            for i, operand in enumerate(lowered.outputs):
                made[operand.node] = graph.call_function(operator.getitem, (results, i))
        else:
            for node in step.nodes if isinstance(step, Region) else [step]:
                value_of(node)
    code = graph.python_code("self")
    return FlatFunction(code.src, code.globals, attributes)
