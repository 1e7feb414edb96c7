"""Scatters and loaded bounds, with even indices and with very skewed ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import Case, Tensors
from benchmarks.contenders import Bind, Contender, calling
from benchmarks.irregular import scatter_programs as programs
from looprules import ops

Sizes = Mapping[str, int]


def _uniform(like: Tensor, count: int) -> Tensor:
    return torch.rand(count, generator=torch.Generator(like.device).manual_seed(1), device=like.device)


def _indices(limit: str, skewed: bool, like: Tensor, sizes: Sizes) -> Tensor:
    """Skewed, half of them are one value, and the rest follow Zipf's law."""
    even, count = _uniform(like, len(like)), sizes[limit]
    values = count ** (2 * even - 1).clamp(min=0) - 1 if skewed else even * count
    return values.to(like.dtype).clamp(max=count - 1)


def _offsets(skewed: bool, like: Tensor, sizes: Sizes) -> Tensor:
    """Even lengths lie within half of their mean. Skewed, one segment has as many items as all others."""
    weights = _uniform(like, len(like) - 1).double() + 0.5
    if skewed:
        weights[len(weights) // 3] = weights.sum()
    return F.pad((weights.cumsum(0) / weights.sum() * sizes["items"]).round(), (1, 0)).to(like.dtype)


def _in_quarters(like: Tensor, sizes: Sizes) -> Tensor:
    """Sums of these are exact in any order. The peers add a long segment in turn, and would else fail the check."""
    return like.mul_(4).round_().div_(4)


def _both(
    name: str, make: Callable[..., Any], torch_op: Callable[..., Any], *tags: str, **sizes: int
) -> list[Case]:
    """The case with even indices or offsets, and with skewed ones."""
    cases = []
    for skewed in (False, True):
        adjust = {"Index": partial(_indices, "rows", skewed and "segments" not in sizes)}
        adjust |= {"Offsets": partial(_offsets, skewed)}
        adjust |= dict.fromkeys(("X", "Table", "Value"), _in_quarters)
        adjust |= {"X": partial(_indices, "bins", skewed)} if "bins" in sizes else {}
        title = f"{name} {'x'.join(map(str, sizes.values()))} {'skewed' if skewed else 'even'}"
        cases.append(
            _Sized(title, make, sizes, partial(torch_op, sizes), adjust=adjust, tags=("scatters", *tags))
        )
    return cases


class _Sized(Case):
    """Its `torch_op` is given the sizes too, since no input tells how many rows or bins there are."""

    def shrunk(self) -> Case:
        small = super().shrunk()
        op = self.torch_op
        return replace(small, torch_op=partial(op.func, small.sizes) if isinstance(op, partial) else op)


class _InPlace(Case):
    """Its output is the last input too, of which it overwrites the rows that the first one names."""

    def inputs(self, device: str) -> Tensors:
        return [*super().inputs(device), *super().outputs(device)]

    def outputs(self, device: str) -> Tensors:
        return []

    def mismatch(self, inputs: Tensors, results: Tensors) -> str | None:
        slot, rows, cache = inputs
        return None if torch.equal(cache[slot], rows) else "the cache lacks some of the rows"


def _scatter_add(sizes: Sizes, index: Tensor, x: Tensor) -> Tensor:
    # Atomics on 16-bit floats would round at each step, and get a long sum wrong.
    wide = x if x.element_size() > 2 else x.float()
    return wide.new_zeros(sizes["rows"], x.shape[1]).index_add_(0, index, wide).to(x.dtype)


def _histogram(sizes: Sizes, x: Tensor) -> Tensor:
    if x.is_cuda:  # `bincount` waits for the GPU, so it cannot be captured.
        return torch.histc(x, sizes["bins"], 0, sizes["bins"])
    return torch.bincount(x, minlength=sizes["bins"]).int()


def _segment_sum(sizes: Sizes, x: Tensor, offsets: Tensor) -> Tensor:
    return torch.segment_reduce(x, "sum", offsets=offsets, unsafe=True)


def _embedding_bag(sizes: Sizes, table: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    return F.embedding_bag(index, table, offsets, mode="sum", include_last_offset=True)


def _sparse_matvec(sizes: Sizes, offsets: Tensor, index: Tensor, value: Tensor, x: Tensor) -> Tensor:
    return torch.sparse_csr_tensor(offsets, index, value, (len(offsets) - 1, len(x))) @ x


def _grouped_product(sizes: Sizes, x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    if x.is_cuda and x.dtype == torch.bfloat16 and x.shape[1] % 64 == 0:
        return torch._grouped_mm(x, w.mT, offsets[1:])
    return torch.cat([x[a:b] @ w[e].T for e, (a, b) in enumerate(pairwise(offsets.tolist()))])


def _append(name: str, tokens: int, distinct: bool) -> Case:
    return _InPlace(
        f"{name} {tokens}x1024",
        partial(programs.kv_append, distinct=distinct),
        {"tokens": tokens, "slots": 65537, "width": 1024},
        lambda slot, rows, cache: cache.index_copy_(0, slot, rows),
        adjust={"Slot": lambda like, sizes: _uniform(like, sizes["slots"]).argsort()[: len(like)].clone()},
        traffic=tokens * 1024 * 4,
        tags=("scatters",),
    )


def _prepare_deterministic(case: Case, device: str) -> Bind:
    def run(*inputs: Tensor) -> Any:
        torch.use_deterministic_algorithms(True)
        try:
            return case.torch_op(*inputs)
        finally:
            torch.use_deterministic_algorithms(False)

    return calling(run)


DETERMINISTIC = Contender("deterministic", _prepare_deterministic)

_F32, _BF16 = partial(ops.scatter_add, dtype="float32"), partial(ops.scatter_add, dtype="bfloat16")
_SEGMENT_SUM = partial(ops.segment_sum, dtype="float32")
CASES = [
    *_both("scatter_add f32", _F32, _scatter_add, "float-atomics", items=4096, rows=50257, width=768),
    *_both("scatter_add bf16", _BF16, _scatter_add, "float-atomics", items=16384, rows=32000, width=4096),
    *_both("scatter_add f32", _F32, _scatter_add, "float-atomics", items=1166243, rows=169343, width=128),
    *_both("scatter_add f32", _F32, _scatter_add, "float-atomics", items=1048576, rows=65536, width=16),
    *_both("histogram", ops.histogram, _histogram, items=16777216, bins=256),
    *_both("histogram", ops.histogram, _histogram, items=4194304, bins=50257),
    _append("kv_append", 8192, distinct=False),
    _append("kv_append", 128, distinct=False),
    _append("kv_append distinct", 8192, distinct=True),
    *_both("segment_sum", _SEGMENT_SUM, _segment_sum, items=65536, segments=4096, width=1024),
    *_both(
        "embedding_bag",
        programs.embedding_bag,
        _embedding_bag,
        items=655360,
        segments=16384,
        rows=10**6,
        width=128,
    ),
    *_both(
        "sparse_matvec", programs.sparse_matvec, _sparse_matvec, items=16777216, segments=524288, rows=524288
    ),
    *_both(
        "grouped_product",
        programs.grouped_product,
        _grouped_product,
        items=8192,
        segments=8,
        columns=1408,
        depth=2048,
    ),
    Case(
        "causal_row_sum 8x4096x4096",
        programs.causal_row_sum,
        {"heads": 8, "length": 4096},
        lambda x: x.tril().sum(-1),
        tags=("scatters",),
    ),
    Case(
        "adaptive_pool 32768x38x38 to 7x7",
        programs.adaptive_pool,
        {"planes": 32768, "side": 38},
        lambda x: F.adaptive_avg_pool2d(x, 7),
        tags=("scatters",),
    ),
]
