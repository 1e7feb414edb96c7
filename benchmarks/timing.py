"""The time of one launch: the median of 9 replays of a CUDA graph of 10 launches."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch

from benchmarks.case import Tensors, poison
from benchmarks.contenders import Launch

LAUNCHES, REPLAYS = 10, 9
# A launch this slow has no overhead to hide, and 100 of them would take too long. It gets 3 replays of 1.
SLOW_MICROSECONDS = 2000
HEAD_START_CYCLES = 1_000_000


def measure(launch: Launch, device: str) -> tuple[float, Tensors]:
    """Microseconds, and the outputs that the timed launches left in poisoned memory."""
    if device == "cpu":
        poison(launch())
        start = time.perf_counter()
        outputs = launch()
        return (time.perf_counter() - start) * 1e6, outputs
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        launch()
        is_slow = median_time(launch, 1) > SLOW_MICROSECONDS and median_time(launch, 1) > SLOW_MICROSECONDS
        launches, replays = (1, 3) if is_slow else (LAUNCHES, REPLAYS)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for _ in range(launches - 1):
                launch()
            outputs = launch()
        finally:
            graph.capture_end()
        graph.replay()
        poison(outputs)
        return median_time(graph.replay, replays) / launches, outputs


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def median_time(work: Callable[[], object], repeats: int) -> float:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    torch.cuda._sleep(HEAD_START_CYCLES)  # The host queues the work meanwhile, so its pace is not timed.
    for start, end in events:
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events)) * 1e3
