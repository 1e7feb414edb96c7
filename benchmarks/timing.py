"""The time of one launch: the median of a short burst of CUDA graph replays, on a rested GPU.

Under sustained load a GPU lowers its clock to stay within its power limit, and raises it only slowly. A time would
then depend on what ran before, so each burst is short, and starts only once the clock is back at its top.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import cache
from itertools import pairwise

import torch

from benchmarks.case import Tensors, poison
from benchmarks.contenders import Launch

# A graph holds as many launches as take this long, within these bounds. Its own overhead then hardly shows.
GRAPH_MICROSECONDS, MOST_LAUNCHES = 1500, 10
BURST_MICROSECONDS, FEWEST_REPLAYS, MOST_REPLAYS = 8000, 3, 9
HEAD_START_CYCLES, PROBE_CYCLES = 1_000_000, 200_000
# The GPU idles for as long as the burst will take, and then until it has this share of its top clock.
RESTED_CLOCK, LONGEST_REST_SECONDS = 0.98, 0.1


def measure(launch: Launch, device: str, rested: bool = True) -> tuple[float, Tensors]:
    """Microseconds, and the outputs that the timed launches left in poisoned memory."""
    if device == "cpu":
        poison(launch())
        start = time.perf_counter()
        outputs = launch()
        return (time.perf_counter() - start) * 1e6, outputs
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        launch()
        estimate = median_time(_capture(launch, 1)[0].replay, 1)
        launches = max(1, min(MOST_LAUNCHES, int(GRAPH_MICROSECONDS / estimate)))
        replays = max(FEWEST_REPLAYS, min(MOST_REPLAYS, int(BURST_MICROSECONDS / estimate / launches)))
        graph, outputs = _capture(launch, launches)
        poison(outputs)
        if rested:
            rest(min(replays * launches * estimate, BURST_MICROSECONDS) * 1e-6)
        return median_time(graph.replay, replays) / launches, outputs


def _capture(launch: Launch, launches: int) -> tuple[torch.cuda.CUDAGraph, Tensors]:
    """A graph that has run once, and the outputs of its last launch."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for _ in range(launches - 1):
            launch()
        outputs = launch()
    finally:
        graph.capture_end()
    graph.replay()
    return graph, outputs


def rest(seconds: float) -> None:
    """Leaves the GPU idle for at least that long, and until its clock has recovered."""
    torch.cuda.synchronize()
    time.sleep(seconds)
    deadline = time.monotonic() + LONGEST_REST_SECONDS
    top = torch.cuda.get_device_properties().clock_rate / 1e3
    while _clock_megahertz() < RESTED_CLOCK * top and time.monotonic() < deadline:
        time.sleep(0.002)


def _clock_megahertz() -> float:
    """The multiprocessors' clock now, from the times of two kernels that count cycles."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
    for event, cycles in zip(events, (PROBE_CYCLES, 0, PROBE_CYCLES), strict=True):
        torch.cuda._sleep(cycles)
        event.record()
    torch.cuda.synchronize()
    overhead, counting = (start.elapsed_time(end) for start, end in pairwise(events))
    return PROBE_CYCLES / max(float(counting - overhead), 1e-6) / 1e3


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
