"""Scans, reducers with several accumulators, and top-k: few long rows, and many short ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Case, Tensors
from benchmarks.irregular import scan_programs as programs
from looprules import ops

LLAMA, GPT2, SMOL = 128256, 50257, 49152

ADJUST = {
    "U": lambda like, _: like.sigmoid(),
    "Gate": lambda like, _: like.sigmoid(),
    "A": lambda like, _: -like.abs(),
}


class _TopK(Case):
    """`torch.topk` leaves the order of ties open, so any positions will do that hold the right values."""

    def shrunk(self) -> Case:
        return replace(self, sizes={**super().shrunk().sizes, "length": 70, "k": self.sizes["k"]})

    def mismatch(self, inputs: Tensors, results: Tensors) -> str | None:
        (best, at), wanted = results, self.torch_op(*inputs)[0]
        is_right = torch.equal(best, wanted) and torch.equal(inputs[0].gather(1, at), wanted)
        return None if is_right and at.sort().values.diff().all() else "these are not the best"


class _Sample(Case):
    """Rounding may move the running total past the threshold a token sooner or later."""

    def mismatch(self, inputs: Tensors, results: Tensors) -> str | None:
        return None if (results[0] - self.reference(inputs)[0]).abs().max() <= 1 else "another token"


def _case(
    name: str,
    make: Callable[..., Any],
    torch_op: Callable[..., Any],
    *tags: str,
    kind: type[Case] = Case,
    **sizes: int,
) -> Case:
    title = f"{name} {'x'.join(map(str, sizes.values()))}"
    return kind(title, make, sizes, torch_op, adjust=ADJUST, tags=("scans", *tags))


def _doubling(scale: Tensor, x: Tensor) -> Tensor:
    """`h = scale * h + x` along axis 1. PyTorch has no such operator, and this is much faster than a loop."""
    distance = 1
    while distance < x.shape[1]:
        x = torch.cat([x[:, :distance], x[:, distance:] + scale[:, distance:] * x[:, :-distance]], 1)
        scale = torch.cat([scale[:, :distance], scale[:, distance:] * scale[:, :-distance]], 1)
        distance *= 2
    return x


def _selective_scan(x: Tensor, gate: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    h = _doubling((gate[..., None] * a).exp(), (gate * x)[..., None] * b[:, :, None])
    return (h * c[:, :, None]).sum(-1)


def _margin(x: Tensor) -> Tensor:
    best, at = x.max(1, keepdim=True)
    return best[:, 0] - x.scatter(1, at, -torch.inf).amax(1)


def _last_hit(x: Tensor) -> Tensor:
    return torch.where(x > 2, torch.arange(x.shape[1], device=x.device), -1).amax(1)


def _cumsum(rows: int, length: int) -> Case:
    return _case("cumsum", ops.cumsum, lambda x: x.cumsum(1), rows=rows, length=length)


def _top_k(name: str, make: Callable[..., Any], rows: int, length: int, k: int) -> Case:
    return _case(name, make, lambda x: x.topk(k), "top-k", kind=_TopK, rows=rows, length=length, k=k)


CASES = [
    *(_cumsum(*shape) for shape in [(1, LLAMA), (64, GPT2), (1, 1 << 24), (4096, 4096), (262144, 64)]),
    _case(
        "reversed cumsum",
        partial(ops.cumsum, reverse=True),
        lambda x: x.flip(1).cumsum(1).flip(1),
        rows=1024,
        length=8192,
    ),
    _case("column cumsum", programs.column_cumsum, lambda x: x.cumsum(0), length=8192, columns=2048),
    _case(
        "softmax, cumsum, count",
        programs.sample,
        lambda x, u: (x.softmax(1).cumsum(1) < u[:, None]).sum(1),
        kind=_Sample,
        rows=32,
        length=LLAMA,
    ),
    _case(
        "gated recurrence", programs.gated_recurrence, _doubling, "doubling", batch=8, length=1024, width=2560
    ),
    _case(
        "selective scan",
        programs.selective_scan,
        _selective_scan,
        "doubling",
        batch=4,
        length=512,
        width=4096,
        state=16,
    ),
    _case("welford", programs.welford, lambda x: torch.var_mean(x, 1, correction=0), rows=4096, length=8192),
    _case("best two", programs.margin, _margin, rows=256, length=LLAMA),
    _case("first hit", programs.first_hit, lambda x: (x > 2).int().argmax(1), rows=64, length=LLAMA),
    _case("last hit", programs.last_hit, _last_hit, rows=64, length=LLAMA),
    *(
        _top_k("topk", ops.topk, *sizes)
        for sizes in [(1, LLAMA, 50), (64, GPT2, 40), (256, LLAMA, 64), (4096, 4096, 32), (16384, 256, 8)]
    ),
    _top_k("repeated argmax", programs.repeated_argmax, 64, SMOL, 8),
]
