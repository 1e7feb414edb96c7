"""`mode="reduce-overhead"`: records calls in CUDA graphs, and replays them.

A recording owns the memory of its outputs and lends it to the caller. It is replayed only once they have all
been dropped, so no result is ever overwritten.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from looprules.torch.lowering.dataflow import tensors_of

# A graph at one set of sizes. It takes a list of the inputs, and empties it.
Run: TypeAlias = Callable[[list[Any]], Any]

# For each set of sizes. A loop that holds the last result while it makes the next needs two.
MAX_RECORDINGS = 3
# Each recording keeps its memory, so calls at further sizes are launched as usual.
MAX_SIZES = 16


def why_not_captured(graph: Any) -> str | None:
    for node in graph.nodes:
        if any(tensor.device.type != "cuda" for tensor in tensors_of(node)):
            return f"`{node.name}` is not on a GPU"
        tags = set(getattr(node.target, "tags", ()))
        if (
            tags & {torch.Tag.data_dependent_output, torch.Tag.cudagraph_unsafe}
            or "unbacked_bindings" in node.meta
        ):
            return f"`{node.name}` waits for the GPU"
        if node.op == "call_function" and isinstance(node.target, torch._ops.HigherOrderOperator):
            return f"`{node.name}` may wait for the GPU"
        if str(node.target).startswith("aten.index_put") and any(
            mask is not None and mask.meta["val"].dtype is torch.bool for mask in node.args[1]
        ):
            return f"`{node.name}` waits for the GPU"
    return None


class _Recording:
    def __init__(self, run: Run, inputs: list[Any], steady: dict[int, int]) -> None:
        """The inputs in `steady` are read where they lie, at these addresses. Other tensors are copied in."""
        self._steady = steady
        self._copies = {
            i: _like(value)
            for i, value in enumerate(inputs)
            if isinstance(value, torch.Tensor) and i not in steady
        }
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            outputs = run([self._copies.get(i, value) for i, value in enumerate(inputs)])
        # A result that views an input is made again at each call, so that no input is kept alive.
        owners = {_storage(inputs[i]): i for i in steady}
        self._outputs = [_View.of(value, inputs, owners) for value in outputs]
        lent = (value.untyped_storage() for value in self._outputs if isinstance(value, torch.Tensor))
        self._lent = list({storage._cdata: storage for storage in lent}.values())
        del outputs
        self._idle = self._uses()

    def _uses(self) -> list[int]:
        return [torch._C._storage_Use_Count(storage._cdata) for storage in self._lent]

    def fits(self, inputs: list[Any]) -> bool:
        return (
            all(inputs[i].data_ptr() == at for i, at in self._steady.items()) and self._uses() == self._idle
        )

    def replay(self, inputs: list[Any]) -> list[Any]:
        for i, copy in self._copies.items():
            _whole(copy).copy_(_whole(inputs[i]))
        self._graph.replay()
        outputs = [_lend(value, inputs) for value in self._outputs]
        inputs.clear()
        return outputs


@dataclass(frozen=True)
class _View:
    position: int
    shape: Any
    strides: Any
    offset: int

    @staticmethod
    def of(value: Any, inputs: list[Any], owners: dict[int, int]) -> Any:
        if not isinstance(value, torch.Tensor) or (i := owners.get(_storage(value))) is None:
            return value
        if value.dtype is not inputs[i].dtype:
            return value
        return _View(i, value.shape, value.stride(), value.storage_offset() - inputs[i].storage_offset())

    def of_input(self, inputs: list[Any]) -> Any:
        base = inputs[self.position]
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


@dataclass
class _Calls:
    """The calls at one set of sizes, and the addresses at which each input has been seen."""

    recordings: list[_Recording] = field(default_factory=list)
    seen: set[tuple[int, int]] = field(default_factory=set)


class Replayer:
    def __init__(self) -> None:
        self._calls: dict[Hashable, _Calls] = {}

    def call(self, run: Run, inputs: list[Any]) -> Any:
        key = (
            run,
            torch.cuda.current_stream().cuda_stream,
            *[value.shape if isinstance(value, torch.Tensor) else value for value in inputs],
        )
        if torch.cuda.is_current_stream_capturing() or (
            key not in self._calls and len(self._calls) >= MAX_SIZES
        ):
            return run(inputs)
        calls = self._calls.setdefault(key, _Calls())
        for recording in calls.recordings:
            if recording.fits(inputs):
                return recording.replay(inputs)
        if len(calls.recordings) == MAX_RECORDINGS:
            return run(inputs)
        addresses = {i: value.data_ptr() for i, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
        steady = {i: at for i, at in addresses.items() if (i, at) in calls.seen}
        is_first = not calls.seen
        calls.seen.update(addresses.items())
        if is_first:  # The libraries choose their kernels and allocate their workspaces.
            return run(inputs)
        if len(calls.recordings) == MAX_RECORDINGS - 1:  # The last must serve whatever comes.
            steady = {i: at for i, at in steady.items() if isinstance(inputs[i], torch.nn.Parameter)}
        calls.recordings.append(_Recording(run, inputs, steady))
        return calls.recordings[-1].replay(inputs)


def _lend(output: Any, inputs: list[Any]) -> Any:
    if isinstance(output, _View):
        return output.of_input(inputs)
    return output.detach() if isinstance(output, torch.Tensor) else output


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _like(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _whole(tensor: Any) -> Any:
    """All the memory from a tensor's first element to its last, which can be copied even where elements overlap."""
    span = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span if tensor.numel() else 0,), (1,))
