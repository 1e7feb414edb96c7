"""Pickles what names PyTorch's operators, modules and FX nodes, none of which can be pickled as they are."""

from __future__ import annotations

import importlib
import io
import operator
import pickle
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from looprules.torch.compiler.plan import GraphPlan


def dumps(*values: Any) -> bytes:
    writer = _Writer(file := io.BytesIO())
    # PyTorch 2.11 asks for this among fake tensors, where a constant cannot be copied from a GPU.
    with _disable_current_modes():
        for value in values:
            writer.dump(value)
    return file.getvalue()


def loads(dumped: bytes) -> Any:
    return _Reader(dumped).load()


def dump_plan(plan: GraphPlan) -> bytes:
    """The nodes lose their traced values, which only planning needs."""
    graph = plan.module.graph
    constants = {
        x.target: operator.attrgetter(x.target)(plan.module) for x in graph.find_nodes(op="get_attr")
    }
    nodes = [(node.op, node.target, node.args, node.kwargs, node.name) for node in graph.nodes]
    return dumps(len(nodes), *nodes, (constants, replace(plan, module=None)))


def load_plan(dumped: bytes) -> GraphPlan:
    reader, graph = _Reader(dumped), torch.fx.Graph()
    for _ in range(reader.load()):
        *fields, name = reader.load()
        reader.nodes[name] = graph.create_node(*fields, name)
    constants, plan = reader.load()
    loaded: GraphPlan = replace(plan, module=torch.fx.GraphModule(constants, graph))
    return loaded


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[str, str] | None:
        if isinstance(value, torch._ops.OpOverload):
            return "op", str(value)
        if isinstance(value, ModuleType):
            return "module", value.__name__
        return ("node", value.name) if isinstance(value, torch.fx.Node) else None


class _Reader(pickle.Unpickler):
    def __init__(self, dumped: bytes) -> None:
        super().__init__(io.BytesIO(dumped))
        self.nodes: dict[str, Any] = {}

    def persistent_load(self, key: tuple[str, str]) -> Any:
        kind, name = key
        if kind == "module":
            return importlib.import_module(name)
        return self.nodes[name] if kind == "node" else operator.attrgetter(name)(torch.ops)
