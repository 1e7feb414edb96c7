"""Whole models in bfloat16, in CUDA graphs: the back end against eager and torch.compile's own.

Each trial has a process. They all compile side by side, and are then timed one at a time.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import json
import multiprocessing
import os
import re
import tempfile
import time
import traceback
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.networks import NETWORKS, step
from benchmarks.timing import median_time

CONTENDERS = ("looprules", "inductor", "eager")
Trial = tuple[str, str, str]  # a network, "inference" or "training", and a contender


def _error(actual: list[Any], expected: list[Any]) -> float:
    """The distance between two lists of tensors, relative to the second."""
    apart = sum((a.float() - b).square().sum() for a, b in zip(actual, expected, strict=True))
    return float((apart / sum(b.square().sum() for b in expected)).sqrt())


def _run(trial: Trial, options: argparse.Namespace, pipe: Connection) -> dict[str, Any]:
    # Not before the fork: importing PyTorch's compiler may start CUDA.
    from looprules.torch.compiler.backend import compile_module

    name, mode, contender = trial
    for variable in ("LOOPRULES_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = str(options.caches / "-".join(trial) / variable.lower())
    torch.manual_seed(0)
    with torch.device(options.device):
        model, x, labels = NETWORKS[name](options.device == "cpu")
    torch.backends.cudnn.allow_tf32 = False  # The reference is in true float32.
    model = model.train(mode == "training").to(dtype := getattr(torch, options.dtype))
    x = x.to(dtype) if x.is_floating_point() else x
    call = model
    if contender != "eager":
        ours = {"backend": compile_module, "options": {"strict": True, **options.options}}
        call = torch.compile(model, **(ours if contender == "looprules" else {}))
    start = time.perf_counter()
    step(call, model, x, labels)
    result: dict[str, Any] = {"first_call_s": time.perf_counter() - start}
    if options.compile_only:
        return result
    model.zero_grad()
    if options.device == "cuda":
        torch.cuda.empty_cache()
    pipe.send("compiled")
    pipe.recv()

    exact = copy.deepcopy(model).float()
    expected = step(exact, exact, x.float() if x.is_floating_point() else x, labels)
    result["error"] = _error(step(call, model, x, labels), expected)
    del exact, expected
    return result | (
        _measure(lambda: step(call, model, x, labels), model) if options.device == "cuda" else {}
    )


def _measure(work: Any, model: Any) -> dict[str, Any]:
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        work()
    peak = torch.cuda.max_memory_allocated()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        work()
    microseconds = median_time(graph.replay, 9)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    kernels: Counter[str] = Counter()
    for event in profile.events():
        kernels[event.name] += event.device_time
    own = sum(spent for name, spent in kernels.items() if name.startswith("looprules_"))
    return {
        "ms": microseconds / 1e3,
        "peak_mib": peak / 2**20,
        "own": own / kernels.total(),
        "kernels": kernels,
    }


def _serve(trial: Trial, options: argparse.Namespace, pipe: Connection) -> None:
    try:
        pipe.send(_run(trial, options, pipe))
    except Exception:
        pipe.send({"failure": traceback.format_exc()})
    os._exit(0)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", type=re.compile, default="", metavar="PATTERN", help="trials such as `gpt2 training eager`")
    add("--options", type=json.loads, default={}, metavar="JSON", help="the back end's options")
    add(
        "--budget",
        type=float,
        default=600,
        metavar="SECONDS",
        help="what is not compiled by then is left out",
    )
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--caches", type=Path, metavar="FOLDER", help="keep compiled code, so that the next run is warm")
    add("--compile-only", action="store_true", help="stop after each first call")
    add("--json", type=Path, metavar="FILE", help="the results, with each kernel's time")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a rehearsal at tiny sizes")
    return parser.parse_args()


def _compare(options: argparse.Namespace) -> None:
    fork = multiprocessing.get_context("fork")
    deadline, running, results = time.monotonic() + options.budget, {}, {}
    for trial in itertools.product(NETWORKS, ("inference", "training"), CONTENDERS):
        if options.only.search(" ".join(trial)):
            ours, theirs = fork.Pipe()
            running[trial] = ours, fork.Process(target=_serve, args=(trial, options, theirs))
            running[trial][1].start()
    for trial, (pipe, process) in running.items():
        results[trial] = (
            pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else {"failure": "out of time"}
        )
        if results[trial] != "compiled":
            process.kill()
    print(
        "| Model | Mode | Contender | ms | Peak MiB | In our kernels | Error against float32 | First call, s |"
    )
    print("| --- | --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for trial, (pipe, process) in running.items():
        if results[trial] == "compiled":
            pipe.send("go")
            results[trial] = pipe.recv()
            process.join()
        result = results[trial]
        formats = {"ms": ".2f", "peak_mib": ".0f", "own": ".0%", "error": ".1e", "first_call_s": ".1f"}
        cells = [format(result[key], form) if key in result else "-" for key, form in formats.items()]
        print(f"| {' | '.join((*trial, *cells))} | {result.get('failure', '')}", flush=True)
        if options.json:
            options.json.write_text(
                json.dumps({" ".join(trial): result for trial, result in results.items()})
            )
    if options.device == "cuda":
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


def main() -> None:
    options = _options()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        options.caches = options.caches or Path(empty)
        _compare(options)


if __name__ == "__main__":
    main()
