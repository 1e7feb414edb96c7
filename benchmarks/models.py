"""Whole models in bfloat16, in CUDA graphs: the back end against eager and torch.compile's own.

Each trial has a process. They all compile side by side, and are then timed one at a time. Then new processes make
the first call again, from the caches.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.model_tables import Results, Trial, report
from benchmarks.networks import NETWORKS, step

CONTENDERS = ("looprules", "inductor", "eager")
# "capture" is Dynamo with no compiler behind it, which is what any back end's first call must pay for.
WARM_CONTENDERS = ("looprules", "inductor", "capture")
MAX_WARM_MODELS = 4


def _error(actual: list[Any], expected: list[Any]) -> float:
    """The distance between two lists of tensors, relative to the second."""
    apart = sum((a - b).square().sum() for a, b in zip(actual, expected, strict=True))
    return float((apart / sum(b.square().sum() for b in expected)).sqrt())


def _compiled(model: Any, contender: str, options: argparse.Namespace) -> Any:
    if contender == "looprules":
        from looprules.torch.compiler.backend import compile_module

        return torch.compile(model, backend=compile_module, options={"strict": True, **options.options})
    if contender == "eager":
        return model
    return torch.compile(model, backend="eager" if contender == "capture" else "inductor")


def _run(trial: Trial, options: argparse.Namespace, pipe: Connection, *, is_warm: bool) -> dict[str, Any]:
    name, mode, contender = trial
    for variable in ("LOOPRULES_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = str(options.caches / "-".join(trial) / variable.lower())
    torch.manual_seed(0)
    with torch.device(options.device):
        model, x, labels = NETWORKS[name](options.device == "cpu")
    torch.backends.cudnn.allow_tf32 = False  # The reference is in true float32.
    model = model.train(mode == "training").to(dtype := getattr(torch, options.dtype))
    x = x.to(dtype) if x.is_floating_point() else x
    start = time.perf_counter()  # Each back end's imports count.
    step(call := _compiled(model, contender, options), model, x, labels)
    result: dict[str, Any] = {"warm_s" if is_warm else "cold_s": time.perf_counter() - start}
    if is_warm:
        return result
    model.zero_grad()
    if options.device == "cuda":
        torch.cuda.empty_cache()
    pipe.send("compiled")
    pipe.recv()

    exact = copy.deepcopy(model).to(wide := torch.float64 if dtype is torch.float32 else torch.float32)
    expected = step(exact, exact, x.to(wide) if x.is_floating_point() else x, labels)
    result["error"] = _error(step(call, model, x, labels), expected)
    del exact, expected
    return result | (
        _measure(lambda: step(call, model, x, labels), model) if options.device == "cuda" else {}
    )


def _measure(work: Any, model: Any) -> dict[str, Any]:
    from benchmarks.timing import median_time  # It imports looprules, which a first call must pay for.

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


def _serve(trial: Trial, options: argparse.Namespace, pipe: Connection, is_warm: bool) -> None:
    try:
        pipe.send(_run(trial, options, pipe, is_warm=is_warm))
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
    add("--caches", type=Path, metavar="FOLDER", help="keep compiled code, so that no later run is cold")
    add("--json", type=Path, metavar="FILE", help="the results, with each kernel's time")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a rehearsal at tiny sizes")
    return parser.parse_args()


def _trials(contenders: Sequence[str], options: argparse.Namespace) -> list[Trial]:
    every = itertools.product(NETWORKS, ("inference", "training"), contenders)
    return [trial for trial in every if options.only.search(" ".join(trial))]


def _side_by_side(trials: Sequence[Trial], options: argparse.Namespace, *, is_warm: bool) -> Results:
    fork = multiprocessing.get_context("fork")
    deadline, running, results = time.monotonic() + options.budget, {}, {}
    for trial in trials:
        ours, theirs = fork.Pipe()
        running[trial] = ours, fork.Process(target=_serve, args=(trial, options, theirs, is_warm))
        running[trial][1].start()
        theirs.close()  # So that the pipe ends if the process dies.
    for trial, (pipe, process) in running.items():
        results[trial] = _received(pipe, deadline - time.monotonic())
        if results[trial] != "compiled":
            process.kill()
    for trial, (pipe, process) in running.items():
        if results[trial] == "compiled":
            pipe.send("go")
            results[trial] = _received(pipe, options.budget)
            process.kill()
        process.join()
        print(
            *trial, {k: v for k, v in results[trial].items() if k != "kernels"}, file=sys.stderr, flush=True
        )
    return results


def _received(pipe: Connection, seconds: float) -> Any:
    try:
        return pipe.recv() if pipe.poll(max(0, seconds)) else {"failure": "out of time"}
    except EOFError:
        return {"failure": "its process died"}


def _compare(options: argparse.Namespace) -> Results:
    results = _side_by_side(_trials(CONTENDERS, options), options, is_warm=False)
    warm = [trial for trial in _trials(WARM_CONTENDERS, options) if "failure" not in results.get(trial, {})]
    # A model's contenders run together, with a core each and some to spare.
    wave = len(WARM_CONTENDERS) * min(MAX_WARM_MODELS, max(1, len(os.sched_getaffinity(0)) // 4))
    for start in range(0, len(warm), wave):
        for trial, result in _side_by_side(warm[start : start + wave], options, is_warm=True).items():
            results[trial] = results.get(trial, {}) | result
    return results


def _keep_bytecode(folder: Path) -> None:
    """An installed package has bytecode. Where Python is told to write none, each import would compile its source."""
    if sys.dont_write_bytecode:
        sys.dont_write_bytecode, sys.pycache_prefix = False, str(folder)
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(folder))


def main() -> None:
    options = _options()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        options.caches = options.caches or Path(empty)
        _keep_bytecode(options.caches / "bytecode")
        results = _compare(options)
    if options.json:
        options.json.write_text(json.dumps({" ".join(trial): result for trial, result in results.items()}))
    print(report(results))
    if options.device == "cuda":
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
