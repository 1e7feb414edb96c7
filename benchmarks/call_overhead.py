"""The host's time for a warm call, beside eager `torch.softmax`.

    python -m benchmarks.call_overhead

The arrays are so small that the GPU keeps up, and the contenders take turns, so a slow spell hits them all.
"""

from __future__ import annotations

import importlib
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import torch

import looprules as lr
from looprules import ops
from looprules.torch import custom_op

BASELINE = "torch.softmax"
ROUNDS = 21
# Few enough that the driver's queue of launches never fills.
CALLS = 500


def contenders() -> dict[str, Callable[[], object]]:
    x = torch.randn(8, 128, device="cuda", dtype=torch.float16)
    y, weight, bias = torch.empty_like(x), x[0].clone(), x[1].clone()
    calls: dict[str, Callable[[], object]] = {BASELINE: lambda: torch.softmax(x, -1)}
    for backend in ("pycuda", "nvrtc"):
        try:
            kernel = lr.build(ops.softmax(), backend=backend)
        except lr.Error as error:
            print(f"without {backend}: {error}", file=sys.stderr)
            continue
        calls[f"softmax(x), {backend}"] = lambda kernel=kernel: kernel(x)
        calls[f"softmax(x, y), {backend}"] = lambda kernel=kernel: kernel(x, y)
    layer_norm, operator = lr.build(ops.layer_norm()), custom_op(ops.softmax())
    calls["layer_norm(x, weight, bias)"] = lambda: layer_norm(x, weight, bias)
    calls["softmax(x) as a custom_op"] = lambda: operator(x)
    with suppress(ImportError):
        softmax, other = lr.build(ops.softmax()), importlib.import_module("cupy").asarray(x)
        calls["softmax(x), CuPy array"] = lambda: softmax(other)
    return calls


def host_seconds(call: Callable[[], object]) -> float:
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU, and a PyTorch that can use it")
    calls = contenders()
    rounds = [{name: host_seconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in calls}
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print(f"| Call | Microseconds | Against `{BASELINE}` |\n| --- | ---: | ---: |")
    for name, seconds in medians.items():
        print(f"| {name} | {seconds * 1e6:.1f} | {seconds / medians[BASELINE]:.2f} |")


if __name__ == "__main__":
    main()
