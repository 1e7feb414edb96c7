"""Kernels on views, beside the same kernels on dense copies of them.

python -m benchmarks.views
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

import looprules as lr
from benchmarks.timing import measure
from looprules import ops
from looprules.cuda_emit.program import TensorMapArg


def random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.float16)


def key_of_qkv(*shape: int) -> torch.Tensor:
    """The middle third of the last axis."""
    return random(*shape[:-1], 3 * shape[-1])[..., shape[-1] : 2 * shape[-1]]


@dataclass(frozen=True)
class Case:
    func: Callable[[], lr.PrimFunc]
    inputs: Callable[[], list[torch.Tensor]]


CASES = {
    "softmax, a third of each row, 16384x4096": Case(ops.softmax, lambda: [key_of_qkv(16384, 4096)]),
    "softmax, 1024x50257 of 50304": Case(ops.softmax, lambda: [random(1024, 50304)[:, :50257]]),
    "softmax, 8192x4096 of 4099": Case(ops.softmax, lambda: [random(8192, 4099)[:, :4096]]),
    "RMS norm of heads, a third of each row, 524288x128": Case(
        ops.rms_norm, lambda: [key_of_qkv(524288, 128), random(128)]
    ),
    "layer norm, every other row, 16384x4096": Case(
        ops.layer_norm, lambda: [random(32768, 4096)[::2], random(4096), random(4096)]
    ),
    "GELU, a third of each row, 16384x4096": Case(ops.gelu, lambda: [key_of_qkv(16384, 4096)]),
    "GELU, 16384x4001 of 4096": Case(ops.gelu, lambda: [random(16384, 4096)[:, :4001]]),
    "SiLU gate, the halves of each row, 8192x11008": Case(
        ops.silu_mul, lambda: list(random(8192, 22016).chunk(2, dim=1))
    ),
    "row sums, a third of each row, 16384x4096": Case(ops.sum, lambda: [key_of_qkv(16384, 4096)]),
    "transpose, a third of each row, 8192x4096": Case(ops.transpose, lambda: [key_of_qkv(8192, 4096)]),
    "linear, a third of each row, 4096x4096x4096": Case(
        lambda: ops.linear(None, 4096, 4096), lambda: [key_of_qkv(4096, 4096), random(4096, 4096) / 64]
    ),
    "linear, transposed weights, 4096x4096x4096": Case(
        lambda: ops.linear(None, 4096, 4096), lambda: [random(4096, 4096), (random(4096, 4096) / 64).T]
    ),
    "attention, packed QKV, 4x4096x16x128": Case(
        lambda: ops.attention(None, 16, None, None, 128, layout="BSHD"),
        lambda: list(random(4, 4096, 3, 16, 128).unbind(2)),
    ),
}


def row(name: str) -> str:
    kernel, views = lr.build(CASES[name].func()), CASES[name].inputs()
    dense = [view.contiguous() for view in views]
    (on_views, (got,)), (on_dense, (expected,)) = (
        measure(lambda args=args: (kernel(*args),), "cuda") for args in (views, dense)
    )
    torch.testing.assert_close(got, expected, rtol=1e-2, atol=1e-2)
    launches = kernel.compile_for(*views).launches
    tma = any(isinstance(arg, TensorMapArg) for launch in launches for arg in launch.args)
    return f"| {name}{', with TMA' * tma} | {on_dense:.1f} | {on_views:.1f} | {on_dense / on_views:.0%} |"


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU, and a PyTorch that can use it")
    print(
        f"{torch.cuda.get_device_name()}\n\n| float16 | Dense, µs | View, µs | Speed |\n| --- | ---: | ---: | ---: |"
    )
    for name in CASES:
        print(row(name), flush=True)


if __name__ == "__main__":
    main()
