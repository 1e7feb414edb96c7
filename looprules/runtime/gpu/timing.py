"""How long launches keep a GPU busy. `Kernel.time` is the way in."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import byref, c_float, c_uint64, c_void_p

from looprules.runtime.gpu import cuda_driver

_NON_BLOCKING, _CAPTURE_THIS_THREAD = 1, 1
_SAMPLES = 5
# Enough runs in one graph to make the cost of starting it vanish.
_MOST_RUNS = 200


def device_time(launch: Callable[[int], None], budget: float) -> float:
    """The median seconds for `launch(stream)` in the current context, back to back and with warm caches.

    The runs are replayed from a graph, so the host's share of a launch does not count.
    """
    with ExitStack() as cleanup:

        def create(kind: str, *args: object) -> c_void_p:
            handle = c_void_p(cuda_driver.get(c_void_p, f"cu{kind}Create", *args))
            cleanup.callback(cuda_driver.call, f"cu{kind}Destroy_v2", handle)
            return handle

        stream, start, end = create("Stream", _NON_BLOCKING), create("Event", 0), create("Event", 0)

        def capture(runs: int) -> c_void_p:
            graph = c_void_p()
            cuda_driver.call("cuStreamBeginCapture_v2", stream, _CAPTURE_THIS_THREAD)
            try:
                for _ in range(runs):
                    launch(stream.value or 0)
            finally:
                cuda_driver.library().cuStreamEndCapture(stream, byref(graph))
                cleanup.callback(cuda_driver.library().cuGraphDestroy, graph)
            ready = c_void_p(cuda_driver.get(c_void_p, "cuGraphInstantiateWithFlags", graph, c_uint64(0)))
            cleanup.callback(cuda_driver.call, "cuGraphExecDestroy", ready)
            return ready

        def replay(graph: c_void_p) -> float:
            cuda_driver.call("cuEventRecord", start, stream)
            cuda_driver.call("cuGraphLaunch", graph, stream)
            cuda_driver.call("cuEventRecord", end, stream)
            cuda_driver.call("cuEventSynchronize", end)
            return float(cuda_driver.get(c_float, "cuEventElapsedTime", start, end)) / 1000

        once = capture(1)
        estimate = min(replay(once), replay(once))
        runs = max(1, min(_MOST_RUNS, int(budget / _SAMPLES / max(estimate, 1e-6))))
        graph = capture(runs)
        replay(graph)
        return statistics.median(replay(graph) for _ in range(_SAMPLES)) / runs
