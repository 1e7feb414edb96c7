"""An operator at one size: its prim func, its PyTorch twin, random arguments, and the check of a result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from looprules.tir.host import shape_of
from looprules.tir.nodes import Buffer, PrimFunc
from looprules.tir.signature import buffer_params, outputs

Tensors = Sequence[torch.Tensor]

# The error allowed in an output, relative to the element's size plus the mean size of all elements.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@dataclass(frozen=True)
class Case:
    """`make(**sizes)` is the prim func, with its outputs last. `torch_op(*inputs)` returns the same outputs."""

    name: str
    make: Callable[..., PrimFunc]
    sizes: Mapping[str, int]
    torch_op: Callable[..., Any]
    # The sizes that looprules is not told until the call. Its peers always know them.
    symbolic: tuple[str, ...] = ()
    # By parameter name, from the random tensor and `sizes` to a valid one, such as labels in range.
    adjust: Mapping[str, Callable[[torch.Tensor, Mapping[str, int]], torch.Tensor]] = field(
        default_factory=dict
    )
    # The bytes that the operator must move, where that is not the size of its arguments.
    traffic: int | None = None
    tags: tuple[str, ...] = ()
    # Cases with one key are the same work for the peers, which are then timed only on the first.
    peer_key: str | None = None

    @cached_property
    def constant_func(self) -> PrimFunc:
        return self.make(**self.sizes)

    @cached_property
    def func(self) -> PrimFunc:
        if not self.symbolic:
            return self.constant_func
        return self.make(**{**self.sizes, **dict.fromkeys(self.symbolic)})

    @property
    def bytes(self) -> int:
        params = buffer_params(self.constant_func)
        return self.traffic or sum(math.prod(shape_of(p, {})) * p.dtype.bytes for p in params)

    def with_symbolic(self, *names: str) -> Case:
        tags = tuple(tag for tag in self.tags if tag != "reference")
        return replace(self, name=f"{self.name} symbolic", symbolic=names, tags=tags, peer_key=self.name)

    def shrunk(self) -> Case:
        sizes = {name: min(size, 8 + size % 9) for name, size in self.sizes.items()}
        return replace(self, sizes=sizes, traffic=None)

    def inputs(self, device: str) -> Tensors:
        """The same random tensors each time."""
        generator = torch.Generator(device).manual_seed(0)
        written, tensors = outputs(self.constant_func), []
        for param in buffer_params(self.constant_func):
            if param not in written:
                tensor = _empty(param, device)
                tensor = (tensor.normal_ if param.dtype.is_float else tensor.random_)(generator=generator)
                tensors.append(self.adjust.get(param.name, lambda t, _: t)(tensor, self.sizes))
        return tensors

    def outputs(self, device: str) -> Tensors:
        return [_empty(param, device) for param in outputs(self.constant_func)]

    def reference(self, inputs: Tensors) -> Tensors:
        """The outputs by PyTorch in the next wider float type."""
        wider = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}
        return as_tensors(self.torch_op(*(x.to(wider.get(x.dtype, x.dtype)) for x in inputs)))

    def mismatch(self, inputs: Tensors, results: Tensors) -> str | None:
        """How `results` differ from the reference, if they do."""
        for param, got, want in zip(
            outputs(self.constant_func), results, self.reference(inputs), strict=True
        ):
            if got.shape != want.shape or got.dtype != getattr(torch, param.dtype.value):
                return f"{param.name} is {got.dtype} {tuple(got.shape)}"
            if wrong := got.numel() - int(_close(got, want).count_nonzero()):
                return f"{wrong} of {got.numel()} elements of {param.name} are wrong"
        return None


def as_tensors(result: Any) -> Tensors:
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def poison(tensors: Tensors) -> None:
    for tensor in tensors:
        tensor.fill_(math.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min)


def _empty(param: Buffer, device: str) -> torch.Tensor:
    return torch.empty(shape_of(param, {}), dtype=getattr(torch, param.dtype.value), device=device)


def _close(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    if got.dtype == torch.int8:  # A quantised value on a boundary may round either way.
        return (got.short() - want.short()).abs_() <= 1
    if not got.is_floating_point():
        return got == want
    info, want = torch.finfo(got.dtype), want.float()
    size = want.abs()
    allowed = size.add_(size.mean()).mul_(TOLERANCES[got.dtype]).add_(info.smallest_normal * info.eps)
    return (got - want).abs_() <= allowed
