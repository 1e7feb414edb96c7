"""What every benchmark command shares: its options, and a run from cases to a record of their results."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.case import Case
from benchmarks.contenders import COMPILE, COPY, EAGER, LOOPRULES, Contender
from benchmarks.dlight_launch import dlight
from benchmarks.results import Record
from benchmarks.workers import Trial, Workers, in_child

# What to keep back from the budget for timing and checking each trial.
SECONDS_PER_TRIAL = 0.1
# What is compiled costs little more to time, so for that the budget stretches.
STRETCH = 1.3


def option_parser(description: str | None, budget: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--only", type=re.compile, default="", metavar="PATTERN", help="cases whose name or a tag matches")
    add("--peers", choices=["none", "copy", "all"], default="all")
    add("--dlight", type=Path, metavar="FILE", help="kernels made by `python -m benchmarks.dlight FILE`")
    add("--json", type=Path, metavar="FILE", help="the record, rewritten after each result")
    add("--budget", type=float, default=budget, metavar="SECONDS", help="what does not fit is left out")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes that compile")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a rehearsal at tiny sizes")
    return parser


def select(cases: Sequence[Case], options: argparse.Namespace) -> list[Case]:
    chosen = [case for case in cases if any(map(options.only.search, (case.name, *case.tags)))]
    if not chosen:
        raise SystemExit("no case matches; the cases are:\n" + "\n".join(case.name for case in cases))
    return [case.shrunk() for case in chosen] if options.device == "cpu" else chosen


def standard_contenders(options: argparse.Namespace) -> list[Contender]:
    """In order of priority, for when the budget is short."""
    contenders = [LOOPRULES, *(COPY if options.peers != "none" else ())]
    if options.dlight:  # A rehearsal cannot launch its kernels, and so has nothing of theirs to check.
        contenders.append(replace(dlight(options.dlight), checked=options.device == "cuda"))
    return contenders + ([EAGER, *COMPILE] if options.peers == "all" else [])


def run(
    kind: str,
    cases: Sequence[Case],
    contenders: Callable[[Case], Sequence[Contender]],
    options: argparse.Namespace,
) -> Record:
    """Prepares all trials in parallel, then times them one at a time, each case's contenders side by side."""
    start = time.monotonic()
    card = in_child(torch.cuda.get_device_name) if options.device == "cuda" else "CPU rehearsal, not a timing"
    record: Record = {
        "kind": kind,
        "card": card,
        "torch": torch.__version__,
        "command": shlex.join(["python", "-m", f"benchmarks.{kind}", *sys.argv[1:]]),
        "cases": [
            {"name": c.name, "sizes": dict(c.sizes), "tags": list(c.tags), "bytes": c.bytes, "results": {}}
            for c in cases
        ],
    }
    trials, ranks, sharers = _trials(cases, contenders)

    def enter(number: int, result: dict[str, object]) -> None:
        for row in (record["cases"][position] for position in sharers[number]):
            row["results"][trials[number].contender.name] = result | {"bytes": trials[number].case.bytes}
        if options.json:
            options.json.with_suffix(".tmp").write_text(json.dumps(record))
            options.json.with_suffix(".tmp").replace(options.json)

    workers = Workers(trials, options.device, options.jobs)
    try:
        preparing = max(options.budget - SECONDS_PER_TRIAL * len(trials), options.budget / 2)
        failures = workers.prepare(sorted(range(len(trials)), key=ranks.__getitem__), start + preparing)
        print(f"{len(trials) - len(failures)} of {len(trials)} trials ready", _since(start), flush=True)
        for number, failure in failures.items():
            enter(number, failure)
        for number in (n for n in range(len(trials)) if n not in failures):
            is_late = time.monotonic() > start + STRETCH * options.budget
            enter(number, {"error": "out of time"} if is_late else workers.time(number))
    finally:
        workers.close()
    print("all timed", _since(start), flush=True)
    return record


def _trials(
    cases: Sequence[Case], contenders: Callable[[Case], Sequence[Contender]]
) -> tuple[list[Trial], list[int], list[list[int]]]:
    """The trials, the priority of each, and the positions of the cases that its result belongs to."""
    trials: dict[tuple[str, str], tuple[Trial, int, list[int]]] = {}
    for position, case in enumerate(cases):
        for rank, contender in enumerate(contenders(case)):
            is_peer = not contender.name.startswith("looprules")
            key = ((is_peer and case.peer_key) or case.name, contender.name)
            trials.setdefault(key, (Trial(case, contender), rank, []))[2].append(position)
    rows = trials.values()
    return [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]


def _since(start: float) -> str:
    return f"after {time.monotonic() - start:.0f} s"
