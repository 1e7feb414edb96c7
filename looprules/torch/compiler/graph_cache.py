"""Lets a second process skip AOTAutograd and the lowering, by keeping our plans in PyTorch's cache of graphs."""

from __future__ import annotations

import io
import operator
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

from looprules.driver.program_cache import SOURCE_DIGEST
from looprules.torch.compiler.options import Options
from looprules.torch.compiler.plan import GraphPlan


@contextmanager
def caching(options: Options) -> Iterator[None]:
    """PyTorch keys an entry on the graph, its inputs and its own settings. The tag adds ours."""
    autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu")]
    tag = f"{torch.compiler.config.cache_key_tag} looprules {SOURCE_DIGEST} {options} {autocast}"
    # An entry is written once the backward graph is lowered, which must then happen under these settings.
    settings = ("force_autograd_cache", "bundled_autograd_cache", "force_non_lazy_backward_lowering")
    with torch.compiler.config.patch(cache_key_tag=tag), autograd_config.patch(dict.fromkeys(settings, True)):
        yield


def dump_plan(plan: GraphPlan) -> bytes:
    """The nodes lose their traced values, which only planning needs."""
    graph, file = plan.module.graph, io.BytesIO()
    constants = {
        x.target: operator.attrgetter(x.target)(plan.module) for x in graph.find_nodes(op="get_attr")
    }
    if not all(type(constant) is torch.Tensor for constant in constants.values()):
        raise BypassAOTAutogradCache("looprules keeps no graph that holds another")
    writer = _Writer(file)
    writer.dump(len(graph.nodes))
    for node in graph.nodes:
        writer.dump((node.op, node.target, node.args, node.kwargs, node.name))
    writer.dump((constants, replace(plan, module=None)))
    return file.getvalue()


def load_plan(dumped: bytes) -> GraphPlan:
    reader, graph = _Reader(io.BytesIO(dumped)), torch.fx.Graph()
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
        return ("node", value.name) if isinstance(value, torch.fx.Node) else None


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.nodes: dict[str, Any] = {}

    def persistent_load(self, key: tuple[str, str]) -> Any:
        kind, name = key
        return self.nodes[name] if kind == "node" else operator.attrgetter(name)(torch.ops)
