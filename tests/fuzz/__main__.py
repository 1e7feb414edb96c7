"""Long runs: `python -m tests.fuzz --count 10000 --jobs 8`."""

from __future__ import annotations

import argparse
import gc
import json
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from looprules.driver import program_cache

from .cases import make_case
from .checks import Outcome, check_batch, check_gradient


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description="Runs random programs.")
    add = parser.add_argument
    add("--count", type=int, default=1000, help="how many programs")
    add("--seed", type=int, default=0, help="that of the first program; the others follow on")
    add("--only", type=int, nargs="+", metavar="SEED", help="run and print these programs instead")
    add("--indexed", action="store_true", help="programs with scatters, segments, groups and uneven loops")
    add("--backend", default="cpu", choices=["cpu", "nvrtc", "pycuda"])
    add("--jobs", type=int, default=os.cpu_count(), help="processes")
    add("--batch", type=int, default=25, help="programs in one compile")
    add("--thorough", type=int, default=1, metavar="N", help="verify and replay one program in N; 0 for none")
    add("--gradients", action="store_true", help="check lr.grad of each program against finite differences")
    add("--seconds", type=float, default=float("inf"), help="start no batch after this long")
    add("--log", type=Path, help="add outcomes to this file, skip the seeds in it, and report on all of it")
    options = parser.parse_args()
    options.deadline = time.time() + options.seconds
    return options


def _check(seeds: list[int], options: argparse.Namespace) -> list[Outcome]:
    if time.time() > options.deadline:
        return []
    cases = [make_case(seed, is_indexed=options.indexed) for seed in seeds]
    if options.gradients:
        outcomes = [check_gradient(case, options.backend) for case in cases]
    else:
        outcomes = check_batch(cases, options.backend, options.thorough)
    if options.log:
        with options.log.open("a") as log:
            log.write("".join(json.dumps([o.seed, sorted(o.reached), o.faults]) + "\n" for o in outcomes))
    return outcomes


def _logged(path: Path | None) -> dict[int, Outcome]:
    """The latest outcome of each seed."""
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {seed: Outcome(seed, set(reached), faults) for seed, reached, faults in map(json.loads, lines)}


def _run(seeds: list[int], options: argparse.Namespace) -> Iterator[Outcome]:
    batches = [seeds[i : i + options.batch] for i in range(0, len(seeds), options.batch)]
    # Short-lived workers need not look for garbage, which is a good part of the compiler's time.
    lifetime = 3 if options.backend == "cpu" else 10
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOOPRULES_CACHE"] = tempfile.tempdir = folder
        Path(folder, program_cache.FOLDER).touch()  # The checks watch each program being scheduled.
        with get_context("fork").Pool(options.jobs, gc.disable, maxtasksperchild=lifetime) as pool:
            for outcomes in pool.imap_unordered(partial(_check, options=options), batches):
                yield from outcomes


def main() -> int:
    options = _options()
    outcomes = _logged(options.log)
    wanted = range(options.seed, options.seed + options.count)
    seeds = options.only or [seed for seed in wanted if seed not in outcomes]
    for done, outcome in enumerate(_run(seeds, options), 1):
        outcomes[outcome.seed] = outcome
        if options.only:
            print(make_case(outcome.seed, is_indexed=options.indexed))
        for kind, details in dict(outcome.faults).items():
            print(f"FAULT seed {outcome.seed}: {kind}\n{details}\n", flush=True)
        if sys.stderr.isatty():
            print(f"{done} of {len(seeds)}", end="\r", file=sys.stderr, flush=True)

    faults: dict[str, list[int]] = defaultdict(list)
    for outcome in outcomes.values():
        for kind in dict(outcome.faults):
            faults[kind].append(outcome.seed)
    faulty = sum(bool(outcome.faults) for outcome in outcomes.values())
    print(f"{len(outcomes)} programs on {options.backend}, {faulty} with faults")
    for name, count in sorted(Counter(name for o in outcomes.values() for name in o.reached).items()):
        print(f"{count:7}  {name}")
    for kind, found in sorted(faults.items()):
        print(f"{len(found):7}  FAULT {kind}: seeds {' '.join(map(str, found[:12]))}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
