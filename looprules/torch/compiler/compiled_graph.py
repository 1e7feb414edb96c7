"""A forward or backward graph, ready to be called. It compiles its regions when it first meets their sizes."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.output_code import OutputCode

from looprules.driver.ahead import Job, compile_all
from looprules.runtime.kernel import Kernel
from looprules.runtime.memo import Memo
from looprules.torch.compiler.cuda_graphs import Replayer
from looprules.torch.compiler.graph_cache import dump_plan, load_plan
from looprules.torch.compiler.options import Options
from looprules.torch.compiler.partition import Region
from looprules.torch.compiler.plan import GraphPlan
from looprules.torch.compiler.region_call import RegionCall
from looprules.torch.compiler.stitch import stitch

Run = Callable[[list[Any]], Any]


class CompiledGraph(OutputCode):  # type: ignore[misc]
    def __init__(self, plan: GraphPlan, options: Options) -> None:
        # Tells AOTAutograd to pass a list, whose tensors can then be freed on the way.
        self._boxed_call = True
        self._plan, self._options = plan, options
        if plan.failure:
            warnings.warn(
                f"looprules could not lower a graph, so PyTorch runs it: {plan.failure}", stacklevel=1
            )
        placeholders = plan.module.graph.find_nodes(op="placeholder")
        self._sources = [(placeholders.index(node), dim) for node, dim in plan.symbols.values()]
        self._texts = {region: lowered.func.script() for region, lowered in plan.lowered.items()}
        self._runs: Memo[tuple[int, ...], Run] = Memo()
        self._stitched: dict[frozenset[Region], Run] = {}
        self._replayer = None
        if options.cuda_graphs and (reason := plan.uncapturable) is None:
            self._replayer = Replayer()
        elif options.cuda_graphs and torch.cuda.is_initialized():
            warnings.warn(f"looprules runs a graph without CUDA graphs: {reason}", stacklevel=1)

    def __call__(self, inputs: list[Any]) -> Any:
        sizes = tuple([inputs[i] if dim is None else inputs[i].size(dim) for i, dim in self._sources])
        run = self._runs.get(sizes) or self._runs.remember(sizes, self._compile(sizes))
        return self._replayer.call(run, inputs) if self._replayer else run(inputs)

    def _compile(self, sizes: tuple[int, ...]) -> Run:
        values = dict(zip(self._plan.symbols, sizes, strict=True))
        jobs = {}
        for region, lowered in self._plan.lowered.items():
            device, own = lowered.device, tuple(values[symbol] for symbol in lowered.symbols)
            gpu = device.index if device.type == "cuda" else None
            jobs[region] = Job(self._texts[region], gpu, self._options.fast_math, own, lowered.func)
        built = compile_all(jobs.values())
        kernels = {region: kernel for region, job in jobs.items() if isinstance(kernel := built[job], Kernel)}
        if (key := frozenset(kernels)) not in self._stitched:
            self._report({region: built[job] for region, job in jobs.items() if region not in kernels})
            calls = {r: RegionCall(self._plan.lowered[r], kernel) for r, kernel in kernels.items()}
            self._stitched[key] = stitch(self._plan, calls)
        return self._stitched[key]

    def _report(self, failures: dict[Region, Any]) -> None:
        for region, error in failures.items():
            if self._options.strict:
                error.add_note(f"in this region:\n{self._texts[region]}")
                raise error
            others = f", and {len(failures) - 1} more regions" * (len(failures) > 1)
            warnings.warn(
                f"looprules could not compile the region of {', '.join(node.name for node in region.nodes)}"
                f"{others}, so PyTorch runs it. {type(error).__name__}: {error}",
                stacklevel=1,
            )
            return

    # What PyTorch's cache of graphs asks of an entry.

    def __copy__(self) -> CompiledGraph:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (dump_plan(self._plan), self._options)

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *_: Any) -> None:
        pass


def _loaded(plan: bytes, options: Options) -> CompiledGraph:
    return CompiledGraph(load_plan(plan), options)
