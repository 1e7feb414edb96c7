"""`trace`: from a PyTorch function to a prim func, by the lowering that the back end uses."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from looprules.errors import Error
from looprules.tir.nodes import PrimFunc
from looprules.torch.compiler.decompositions import decompositions
from looprules.torch.compiler.placement import place
from looprules.torch.lowering.dataflow import is_recomputed
from looprules.torch.lowering.region import lower_function


def trace(function: Callable[..., Any], *args: Any) -> PrimFunc:
    """The loops of `function` at the sizes of `args`, which may be meta tensors.

    The prim func takes a module's parameters and buffers, then the tensors among `args`, then the results.
    All are dense and row-major. Other arguments become constants.
    """
    name = getattr(function, "__name__", type(function).__name__)
    module = function if isinstance(function, torch.nn.Module) else _Calling(function)
    # Export would take a tensor that is given twice for one parameter.
    dense = tuple(arg.detach().contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args)
    with torch.no_grad():
        exported = torch.export.export(module, dense, strict=False).run_decompositions(decompositions())
    graph, signature = exported.graph, exported.graph_signature
    if len(signature.user_outputs) != len(signature.output_specs):
        raise Error(
            f"cannot trace {name}: it changes an argument in place. Have it return the new value instead"
        )
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    reasons = place(graph, library=False)
    for node, reason in reasons.items():
        if reason is not None:
            raise Error(f"cannot trace {name}: {node.target} stays with PyTorch, since {reason}")
    results = tree_leaves(graph.output_node().args)
    if not all(isinstance(result, torch.fx.Node) for result in results):
        raise Error(f"cannot trace {name}: it must return only tensors")
    given = [
        node for node in graph.find_nodes(op="placeholder") if isinstance(node.meta["val"], torch.Tensor)
    ]
    names = _names(function, args) if module is not function else {}
    inputs = {node: names.get(node.name, re.sub("^[pbc]_", "", node.name)) for node in given}
    func = lower_function(inputs, [node for node in reasons if not is_recomputed(node)], results)
    return replace(func, name="main" if name == "<lambda>" else name)


class _Calling(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def _names(function: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, str]:
    """The function's own names for what `_Calling` knows by position."""
    if not inspect.isfunction(function):
        return {}
    code = function.__code__
    return {f"args_{i}": name for i, name in enumerate(code.co_varnames[: min(len(args), code.co_argcount)])}
