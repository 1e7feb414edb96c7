"""`explain`: what the back end makes of a model."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from looprules.driver import explaining
from looprules.driver.options import TargetName
from looprules.tir.host import host_int
from looprules.tir.nodes import Buffer
from looprules.tir.visit import blocks, buffers_read, buffers_written
from looprules.torch.compiler.backend import through_autograd
from looprules.torch.compiler.compiled_graph import CompiledGraph
from looprules.torch.compiler.options import Options
from looprules.torch.compiler.plan import GraphPlan, left_to_pytorch, plan_graph
from looprules.torch.lowering.dataflow import tensors_of
from looprules.torch.lowering.region import Lowered


@dataclass(frozen=True)
class ModelKernel:
    """A kernel that the graph launches `count` times. `ops` are ATen's names, and `bytes` what it must move."""

    ops: tuple[str, ...]
    rule: str
    bytes: int
    count: int


@dataclass(frozen=True)
class LeftToPyTorch:
    op: str
    reason: str
    count: int


@dataclass(frozen=True)
class GraphExplanation:
    kernels: tuple[ModelKernel, ...]
    left: tuple[LeftToPyTorch, ...]


@dataclass(frozen=True, repr=False)
class ModelExplanation:
    """One entry for each graph that Dynamo captured, and for each backward graph."""

    graphs: tuple[GraphExplanation, ...]

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        for number, graph in enumerate(self.graphs):
            ours, theirs = (sum(row.count for row in rows) for rows in (graph.kernels, graph.left))
            yield f"graph {number}: {ours} of our kernels, and {theirs} of PyTorch's operators"
            for kernel in graph.kernels:
                work = ", ".join(kernel.ops) or "lays out an operand of a product"
                yield f"  {kernel.count} x {kernel.rule}, {kernel.bytes:,} bytes: {work}"
            for left in graph.left:
                yield f"  {left.count} x {left.op} stays with PyTorch: {left.reason}"


def explain(
    model: Callable[..., Any], *args: Any, target: TargetName = None, options: Mapping[str, Any] | None = None
) -> ModelExplanation:
    """Lists each kernel with its ops, rule and bytes, and what is left to PyTorch and why.

    PyTorch runs `model(*args)` once, so that every graph is met. Where gradients are enabled, each graph's
    backward follows it. No kernel is compiled.
    """
    chosen, plans = Options.of(None, options), []

    def note(graph: Any, _: Sequence[Any]) -> Any:
        plans.append(plan_graph(graph, library=chosen.library))
        return CompiledGraph(left_to_pytorch(graph), Options())

    def backend(module: Any, inputs: Sequence[Any]) -> Any:
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            return through_autograd(module, inputs, note)

    # Each new back end counts as a recompilation of the model, of which Dynamo allows few.
    with torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit):
        torch.compile(model, backend=backend, dynamic=False)(*args)
    return ModelExplanation(tuple(_explained(plan, target, chosen) for plan in plans))


def _explained(plan: GraphPlan, target: TargetName, options: Options) -> GraphExplanation:
    known: dict[str, list[tuple[tuple[str, ...], str, int]]] = {}
    kernels: Counter[tuple[tuple[str, ...], str, int]] = Counter()
    for lowered in plan.lowered.values():
        if (text := lowered.func.script()) not in known:
            known[text] = list(
                _kernels(lowered, explaining.explain(lowered.func, None, target, options.fast_math))
            )
        kernels.update(known[text])
    left = Counter(
        (_op(node), reason)
        for node, reason in plan.reasons.items()
        if reason is not None and node.target is not operator.getitem and tensors_of(node)
    )
    return GraphExplanation(
        tuple(ModelKernel(*kernel, count) for kernel, count in kernels.items()),
        tuple(LeftToPyTorch(*entry, count) for entry, count in left.items()),
    )


def _kernels(
    lowered: Lowered, explanation: explaining.Explanation
) -> Iterator[tuple[tuple[str, ...], str, int]]:
    """A block that no kernel claims was inlined, so it runs wherever it is read."""
    claimed = {name for kernel in explanation.kernels for name in kernel.blocks}
    for kernel in explanation.kernels:
        nodes, read = [], set[Buffer]()
        for block in reversed(blocks(lowered.func.body)):
            is_inlined = block.name not in claimed and not read.isdisjoint(buffers_written(block))
            # A split reduction's blocks add a suffix to its name.
            if is_inlined or any(f"{name}_".startswith(f"{block.name}_") for name in kernel.blocks):
                nodes.append(lowered.origins[block.name])
                read.update(buffers_read(block))
        moved = host_int(kernel.bytes_read, {}) + host_int(kernel.bytes_written, {})
        yield tuple(map(_op, dict.fromkeys(reversed(nodes)))), type(kernel.rule).__name__, moved


def _op(node: Any) -> str:
    return str(getattr(node.target, "overloadpacket", node.target)).removeprefix("aten.")
