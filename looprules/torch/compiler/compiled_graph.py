"""A forward or backward graph, ready to be called. It compiles its regions when it first meets their sizes."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._inductor.output_code import OutputCode

from looprules.driver.ahead import Job, compile_all
from looprules.runtime.kernel import Kernel
from looprules.runtime.memo import Memo
from looprules.torch.compiler.cuda_graphs import Replayer, Run
from looprules.torch.compiler.options import Options
from looprules.torch.compiler.partition import Region
from looprules.torch.compiler.pickling import dump_plan, dumps, load_plan, loads
from looprules.torch.compiler.plan import GraphPlan
from looprules.torch.compiler.region_call import RegionCall
from looprules.torch.compiler.stitch import FlatFunction, stitch
from looprules.torch.lowering.region import Lowered


@dataclass(frozen=True)
class _Outline:
    """All that a call needs of a plan, unless a region fails to compile. It has no FX nodes, so it loads quickly.

    `callees` are the distinct regions with their texts. `numbers` has, for each of the plan's regions, which it is.
    `sources` have, for each symbol, the position of its input, and its dimension if that is a tensor.
    """

    callees: list[tuple[str, Lowered]]
    numbers: list[int]
    flat: FlatFunction
    sources: dict[Any, tuple[int, int | None]]
    uncapturable: str | None
    failure: str | None

    @staticmethod
    def of(plan: GraphPlan) -> _Outline:
        callees: list[tuple[str, Lowered]] = []
        known: dict[tuple[Any, ...], int] = {}
        numbers: dict[Region, int] = {}
        for region, lowered in plan.lowered.items():
            text, layouts = lowered.func.script(), [one.layout for one in (*lowered.inputs, *lowered.outputs)]
            key = text, repr(layouts), tuple(lowered.symbols), lowered.device
            numbers[region] = known.setdefault(key, len(known))
            if len(known) > len(callees):
                callees.append((text, _without_nodes(lowered)))
        inputs = plan.module.graph.find_nodes(op="placeholder")
        sources = {symbol: (inputs.index(node), dim) for symbol, (node, dim) in plan.symbols.items()}
        flat = stitch(plan, numbers)
        return _Outline(callees, list(numbers.values()), flat, sources, plan.uncapturable, plan.failure)


def _without_nodes(lowered: Lowered) -> Lowered:
    inputs, outputs = (
        [replace(one, node=None) for one in some] for some in (lowered.inputs, lowered.outputs)
    )
    return replace(lowered, inputs=tuple(inputs), outputs=tuple(outputs), origins={})


class CompiledGraph(OutputCode):  # type: ignore[misc]
    def __init__(self, plan: GraphPlan | bytes, options: Options, outline: _Outline | None = None) -> None:
        """A graph from a cache has its outline, and its plan still pickled."""
        # Tells AOTAutograd to pass a list, whose tensors can then be freed on the way.
        self._boxed_call = True
        self._plan, self._options = plan, options
        self._outline = outline = outline or _Outline.of(self._whole_plan())
        if outline.failure:
            warnings.warn(
                f"looprules could not lower a graph, so PyTorch runs it: {outline.failure}", stacklevel=1
            )
        self._sources = list(outline.sources.values())
        self._runs: Memo[tuple[int, ...], Run] = Memo()
        self._bound: dict[frozenset[int], Run] = {}  # by the callees that failed
        self._replayer = None
        if options.cuda_graphs and (reason := outline.uncapturable) is None:
            self._replayer = Replayer()
        elif options.cuda_graphs and torch.cuda.is_initialized():
            warnings.warn(f"looprules runs a graph without CUDA graphs: {reason}", stacklevel=1)

    def __call__(self, inputs: list[Any]) -> Any:
        sizes = tuple([inputs[i] if dim is None else inputs[i].size(dim) for i, dim in self._sources])
        run = self._runs.get(sizes) or self._runs.remember(sizes, self._compile(sizes))
        return self._replayer.call(run, inputs) if self._replayer else run(inputs)

    def _compile(self, sizes: tuple[int, ...]) -> Run:
        outline, jobs = self._outline, []
        values = dict(zip(outline.sources, sizes, strict=True))
        for text, lowered in outline.callees:
            device, own = lowered.device, tuple(values[symbol] for symbol in lowered.symbols)
            gpu = device.index if device.type == "cuda" else None
            jobs.append(Job(text, gpu, self._options.fast_math, own, lowered.func))
        built = compile_all(jobs)
        failures = {n: error for n, job in enumerate(jobs) if isinstance(error := built[job], BaseException)}
        if (key := frozenset(failures)) not in self._bound:
            calls = {
                n: RegionCall(outline.callees[n][1], kernel).run
                for n, job in enumerate(jobs)
                if isinstance(kernel := built[job], Kernel)
            }
            self._bound[key] = (self._without(failures) if failures else outline.flat).bind(calls)
        return self._bound[key]

    def _without(self, failures: dict[int, BaseException]) -> FlatFunction:
        """The function in which PyTorch runs the regions that failed."""
        number, error = next(iter(failures.items()))
        if self._options.strict:
            error.add_note(f"in this region:\n{self._outline.callees[number][0]}")
            raise error
        plan = self._whole_plan()
        numbers = dict(zip(plan.lowered, self._outline.numbers, strict=True))
        first, *others = (region for region, n in numbers.items() if n in failures)
        warnings.warn(
            f"looprules could not compile the region of {', '.join(node.name for node in first.nodes)}"
            f"{f', and {len(others)} more regions' if others else ''}, so PyTorch runs it. "
            f"{type(error).__name__}: {error}",
            stacklevel=1,
        )
        return stitch(plan, {region: n for region, n in numbers.items() if n not in failures})

    def _whole_plan(self) -> GraphPlan:
        return load_plan(self._plan) if isinstance(self._plan, bytes) else self._plan

    # What PyTorch's cache of graphs asks of an entry.

    def __copy__(self) -> CompiledGraph:
        return self

    def __deepcopy__(self, copies: object) -> CompiledGraph:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if any(type(value) is not torch.Tensor for value in self._outline.flat.attributes.values()):
            raise BypassAOTAutogradCache("looprules keeps no graph that holds another")
        if not isinstance(self._plan, bytes):
            self._plan = dump_plan(self._plan)
        return _loaded, (self._plan, self._options, dumps(self._outline))

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *_: Any) -> None:
        pass


def _loaded(plan: bytes, options: Options, outline: bytes) -> CompiledGraph:
    return CompiledGraph(plan, options, loads(outline))
