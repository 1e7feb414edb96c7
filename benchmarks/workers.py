"""Processes that prepare trials side by side, keep what they compiled, and later time it one at a time.

They are forked, so trials need not be picklable, and the parent must never touch CUDA. A kernel that faults
or hangs costs only its own trial.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import torch

from benchmarks.case import Case, poison
from benchmarks.contenders import Bind, Contender
from benchmarks.timing import measure

# "us", the "extra" bytes allocated and perhaps "wrong"; or else "error".
Result = dict[str, Any]

GRACE_SECONDS = 8
TRIAL_SECONDS = 20
_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Trial:
    case: Case
    contender: Contender


class Workers:
    def __init__(self, trials: Sequence[Trial], device: str, count: int) -> None:
        self._trials, self._device = trials, device
        self._processes: dict[Connection, Any] = {}
        self._holders: dict[int, Connection] = {}
        for _ in range(min(count, len(trials))):
            self._start()

    def prepare(self, order: Sequence[int], deadline: float) -> dict[int, Result]:
        """Prepares trials until `deadline`, and returns the failures."""
        queue, busy, failures = list(order), dict[Connection, int](), {}
        while True:
            for worker in self._processes:
                if worker not in busy and queue and time.monotonic() < deadline:
                    busy[worker] = queue.pop(0)
                    worker.send(("prepare", busy[worker], deadline - time.monotonic()))
            if not busy:
                return failures | {number: {"error": "out of time"} for number in queue}
            ready = wait(list(busy), max(deadline + GRACE_SECONDS - time.monotonic(), 0))
            for worker in [w for w in busy if w in ready or not ready]:
                number = busy.pop(worker)
                self._holders[number] = worker
                if result := self._receive(worker, 0):
                    failures[number] = result
                if worker not in self._processes and queue:
                    self._start()

    def time(self, number: int) -> Result:
        worker = self._holders[number]
        if worker not in self._processes:  # Another takes over, with the help of the disk caches.
            worker = next(iter(self._processes), None) or self._start()
        worker.send(("time", number, TRIAL_SECONDS))
        return self._receive(worker, TRIAL_SECONDS + GRACE_SECONDS)

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for worker in list(self._processes):
            self._stop(worker)

    def _start(self) -> Connection:
        ours, theirs = _FORK.Pipe()
        inherited = [ours, *self._processes]
        self._processes[ours] = _FORK.Process(
            target=_serve, args=(theirs, inherited, self._trials, self._device)
        )
        self._processes[ours].start()
        theirs.close()
        return ours

    def _receive(self, worker: Connection, timeout: float) -> Result:
        try:
            result, healthy = worker.recv() if worker.poll(timeout) else ({"error": "out of time"}, False)
        except (EOFError, OSError):
            result, healthy = {"error": "the process died"}, False
        if not healthy:
            self._stop(worker)
        return dict(result)

    def _stop(self, worker: Connection) -> None:
        process = self._processes.pop(worker)
        process.kill()
        process.join(GRACE_SECONDS)
        worker.close()


def in_child(function: Callable[[], Any]) -> Any:
    """`function()`, computed where it may touch CUDA."""
    ours, theirs = _FORK.Pipe()
    process = _FORK.Process(target=lambda: (theirs.send(function()), os._exit(0)))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        raise SystemExit("the benchmark could not start: see the error above") from None
    finally:
        process.join()


class _OutOfTime(BaseException):
    """Not an `Exception`, which a compiler might catch and carry on from."""


def _interrupt(*_: object) -> NoReturn:
    raise _OutOfTime


def _serve(parent: Connection, inherited: list[Connection], trials: Sequence[Trial], device: str) -> None:
    for connection in inherited:  # Or this process would not notice the end of its parent.
        connection.close()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The workers already fill the cores.
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    signal.signal(signal.SIGALRM, _interrupt)
    prepared: dict[int, Bind] = {}
    while True:
        try:
            command, number, seconds = parent.recv()
        except EOFError:
            return
        result: Result = {}
        try:
            signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.01))
            if number not in prepared:
                prepared[number] = _prepare(trials[number], device)
            if command == "time":
                result = _time(trials[number], prepared[number], device)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except (Exception, _OutOfTime) as error:
            signal.setitimer(signal.ITIMER_REAL, 0)
            message = f"{type(error).__name__}: {' '.join(str(error).split())}"[:600]
            result = {"error": "out of time" if isinstance(error, _OutOfTime) else message}
        # A launch that failed may have left the stream capturing.
        healthy = _release(device) and not (command == "time" and "error" in result)
        parent.send((result, healthy))


def _prepare(trial: Trial, device: str) -> Bind:
    # CUDA loads each kernel when it is first used, so a rehearsal moves that cost out of the serial part.
    small = trial.case.shrunk()
    inputs, outputs = small.inputs(device), small.outputs(device)
    _rehearse_timing(device)
    poison(outputs)
    small.mismatch(inputs, outputs)
    return trial.contender.prepare(trial.case, device)


@cache
def _rehearse_timing(device: str) -> None:
    tensor = torch.empty(8, device=device)
    measure(lambda: [tensor.fill_(1)], device, rested=False)


def _time(trial: Trial, bind: Bind, device: str) -> Result:
    inputs, outputs = trial.case.inputs(device), trial.case.outputs(device)
    memory = {}
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    microseconds, results = measure(bind(inputs, outputs), device)
    if device == "cuda":
        memory = {"extra": torch.cuda.max_memory_allocated() - before}
    wrong = trial.case.mismatch(inputs, results) if trial.contender.checked else None
    return {"us": microseconds} | memory | ({"wrong": wrong} if wrong else {})


def _release(device: str) -> bool:
    """Leaves the GPU idle and its memory to the other workers. False if this process can no longer use it."""
    try:
        if device == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
