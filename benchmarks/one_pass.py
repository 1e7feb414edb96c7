"""Operators that must read their data once, against a copy. A third of the shapes had no part in fitting a planner."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import harness, report, results
from benchmarks import one_pass_programs as programs
from benchmarks.case import Case
from benchmarks.memory import case, row_case, tag


def rows_and_columns(g, x):
    terms = g.to(_wide(g)) * x
    return terms.sum(1), terms.sum(0)


def norm_backward(g, x, mean, inverse, weight):
    wide = g.to(mean.dtype)
    normal, scaled = (x - mean[:, None]) * inverse[:, None], wide * weight
    centred = scaled - scaled.mean(1, keepdim=True) - normal * (scaled * normal).mean(1, keepdim=True)
    return (inverse[:, None] * centred).to(g.dtype), (wide * normal).sum(0).float(), wide.sum(0).float()


def bias_gradient(g, y):
    passed = torch.where(y > 0, g, 0)
    return passed, passed.sum(0, dtype=torch.float32)


def channel_statistics(x):
    wide = x.to(_wide(x))
    return wide.sum(0), wide.var(0, correction=0) * len(x)


def stencil_interior(x):
    inner, lower, upper = slice(1, -1), slice(None, -2), slice(2, None)
    planes, rows = (
        x[lower, inner, inner] + x[upper, inner, inner],
        x[inner, lower, inner] + x[inner, upper, inner],
    )
    return 0.4 * x[inner, inner, inner] + 0.1 * (
        planes + rows + x[inner, inner, lower] + x[inner, inner, upper]
    )


def stencil(x):
    y = x.clone()
    y[1:-1, 1:-1, 1:-1] = stencil_interior(x)
    return y


def causal_conv(x, weight, bias):
    padded, steps = F.pad(x, (weight.shape[1] - 1, 0)), x.shape[-1]
    return F.silu(
        sum(padded[..., k : k + steps] * tap[:, None] for k, tap in enumerate(weight.T)) + bias[:, None]
    )


def swiglu_int8(gate, up):
    hidden = (F.silu(gate.float()) * up).unflatten(1, (-1, 128))
    scale = hidden.abs().amax(-1) / 127
    return (hidden / scale[..., None]).round().to(torch.int8).flatten(1), scale


def _wide(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _shapes(torch_op: Callable[..., Any], names: str, *shapes: tuple[Any, ...]) -> list[Case]:
    """A case for each of `shapes`, which are a type and sizes. The last of each three is held out."""
    make = partial(case, torch_op.__name__, getattr(programs, torch_op.__name__))
    cases = [
        make(dtype, torch_op, **dict(zip(names.split(), sizes, strict=True))) for dtype, *sizes in shapes
    ]
    return _with_held_out(cases)


def _with_held_out(cases: list[Case]) -> list[Case]:
    return [tag("held-out" if n % 3 == 2 else "fitted", each)[0] for n, each in enumerate(cases)]


def _layer_norms(*shapes: tuple[int, int]) -> list[Case]:
    return tag("layer_norm", *_with_held_out([row_case("layer_norm", *shape, "f16") for shape in shapes]))


CASES = [
    *_shapes(
        rows_and_columns, "rows length", ("bf16", 4096, 768), ("bf16", 32768, 2048), ("f32", 25000, 1280)
    ),
    *_shapes(norm_backward, "rows length", ("bf16", 32768, 768), ("bf16", 8192, 4096), ("f16", 20000, 2560)),
    *_shapes(bias_gradient, "rows length", ("bf16", 8192, 3072), ("bf16", 65536, 512), ("f16", 12288, 5120)),
    *_shapes(
        channel_statistics,
        "positions channels",
        ("bf16", 100352, 256),
        ("bf16", 802816, 64),
        ("f16", 346112, 192),
    ),
    *_shapes(
        stencil, "depth height width", ("f32", 512, 512, 512), ("f16", 300, 640, 640), ("f32", 200, 600, 720)
    ),
    *_shapes(
        stencil_interior,
        "depth height width",
        ("f32", 512, 512, 512),
        ("f32", 256, 256, 1024),
        ("f32", 400, 400, 400),
    ),
    *_shapes(
        causal_conv,
        "batch channels steps",
        ("f16", 4, 8192, 4096),
        ("bf16", 16, 2048, 2048),
        ("bf16", 6, 5120, 3000),
    ),
    *_shapes(swiglu_int8, "rows groups", ("bf16", 8192, 86), ("f16", 16384, 32), ("bf16", 5000, 112)),
    *_layer_norms((1335, 50257), (512, 131073), (872, 77001)),
    *tag("read-twice", *_layer_norms((67, 1000003), (16, 4194304), (24, 3000000))),
]


def main() -> int:
    options = harness.option_parser(__doc__, budget=60).parse_args()
    contenders = harness.standard_contenders(options)
    record = harness.run("one_pass", harness.select(CASES, options), lambda case: contenders, options)
    report.show(record)
    return results.has_failed(record)


if __name__ == "__main__":
    raise SystemExit(main())
