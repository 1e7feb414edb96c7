"""The ways to compute a case. Variants named "compile/default" and "compile/max" are reported as the better."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import torch

import looprules as lr
from benchmarks.case import Case, Tensors, as_tensors

# Does the work once on the current stream, and returns the outputs.
Launch = Callable[[], Tensors]
# From the inputs, and outputs that it may use, to the launch.
Bind = Callable[[Tensors, Tensors], Launch]


@dataclass(frozen=True)
class Contender:
    """`prepare(case, device)` does whatever is slow, in parallel with others and before any timing."""

    name: str
    prepare: Callable[[Case, str], Bind]
    checked: bool = True


def looprules(
    name: str = "looprules", rules: Callable[[Case], Any] = lambda case: None, **options: Any
) -> Contender:
    def prepare(case: Case, device: str) -> Bind:
        kernel = lr.build(
            case.func, rules=rules(case), backend="nvrtc" if device == "cuda" else "cpu", **options
        )
        kernel.compile_for(*map(kernel_argument, [*case.inputs(device), *case.outputs(device)]))

        def bind(inputs: Tensors, outputs: Tensors) -> Launch:
            arguments = [kernel_argument(tensor) for tensor in (*inputs, *outputs)]

            def launch() -> Tensors:
                kernel(*arguments)
                return outputs

            return launch

        return bind

    return Contender(name, prepare)


def kernel_argument(tensor: torch.Tensor) -> Any:
    """A GPU tensor as it is, or a NumPy view of one on the host."""
    if tensor.is_cuda:
        return tensor
    if kind := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None):
        return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy().view(kind)
    return tensor.numpy()


def calling(function: Callable[..., Any]) -> Bind:
    return lambda inputs, _: lambda: as_tensors(function(*inputs))


def compiled(variant: str, mode: str) -> Contender:
    def prepare(case: Case, device: str) -> Bind:
        from torch._dynamo import config

        # One Python function serves many shapes, and past this limit it would not be compiled.
        config.recompile_limit = config.accumulated_recompile_limit = 10_000
        how: dict[str, Any] = {"mode": mode} if device == "cuda" else {"backend": "eager"}
        function = torch.compile(case.torch_op, dynamic=False, fullgraph=True, **how)
        function(*case.inputs(device))
        gc.collect()  # The compiler leaves its example tensors in cycles.
        return calling(function)

    return Contender(f"compile/{variant}", prepare)


def _copy(variant: str, move: Callable[[torch.Tensor, torch.Tensor], Any]) -> Contender:
    def prepare(case: Case, device: str) -> Bind:
        move(torch.ones(8, device=device), torch.ones(8, device=device))

        def bind(inputs: Tensors, outputs: Tensors) -> Launch:
            source = torch.randn(max(case.bytes // 8, 1), device=device)  # Read once and written once.
            target = torch.empty_like(source)
            return lambda: (move(source, target),)

        return bind

    return Contender(f"copy/{variant}", prepare, checked=False)


def _prepare_eager(case: Case, device: str) -> Bind:
    case.torch_op(*case.shrunk().inputs(device))
    return calling(case.torch_op)


LOOPRULES = looprules()
COPY = (
    _copy("memcpy", lambda source, target: target.copy_(source)),
    _copy("kernel", lambda source, target: torch.mul(source, 1, out=target)),
)
EAGER = Contender("eager", _prepare_eager)
# Every contender is captured in the same kind of graph, so Inductor must not make its own.
COMPILE = (compiled("default", "default"), compiled("max", "max-autotune-no-cudagraphs"))
