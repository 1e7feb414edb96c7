"""Device queries: the target that a GPU is planned for as."""

from __future__ import annotations

import os
import subprocess
import sys
from ctypes import byref, c_int
from functools import cache

from looprules.errors import Error
from looprules.runtime.gpu import cuda_driver
from looprules.runtime.gpu.cuda_driver import CudaContext, Device
from looprules.runtime.gpu.launcher import LaunchConfig
from looprules.target import MAX_THREADS, Target

_PRINT_ATTRIBUTES = """
import ctypes, sys
cuda, device, value = ctypes.CDLL(sys.argv[1]), ctypes.c_int(), ctypes.c_int()
assert cuda.cuInit(0) == 0 and cuda.cuDeviceGet(ctypes.byref(device), 0) == 0
for attribute in sys.argv[2:]:
    assert cuda.cuDeviceGetAttribute(ctypes.byref(value), int(attribute), device) == 0
    print(value.value)
"""
_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n"


def peek_target() -> Target | None:
    """The calling thread's GPU, or the first. This never initialises CUDA, which a fork would not survive."""
    if not cuda_driver.is_initialised():
        device = _first_device(os.getenv("CUDA_VISIBLE_DEVICES"), os.getenv("CUDA_DEVICE_ORDER"))
        return _usual_target(device) if device else None
    context = cuda_driver.current_context()
    return target_of(context) if context else _usual_target(cuda_driver.device(0))


@cache
def target_of(context: CudaContext) -> Target | None:
    """None if the architecture is unknown."""
    try:
        usual = _usual_target(context.device)
    except Error:
        return None
    if usual.max_cluster == 1:
        return usual
    largest = min(usual.max_cluster, 1 << _largest_cluster(context, usual.max_cluster).bit_length() - 1)
    return Target(usual.arch, usual.multiprocessors, largest)


def _usual_target(device: Device) -> Target:
    return Target(f"sm_{device.sm}", device.multiprocessors)


@cache
def _first_device(*environment: str | None) -> Device | None:
    """Asked of the driver in a child process, once for each `environment` that decides which is the first."""
    attributes = map(str, cuda_driver.DEVICE_ATTRIBUTES)
    command = [sys.executable, "-I", "-S", "-c", _PRINT_ATTRIBUTES, cuda_driver.LIBRARY, *attributes]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return None if child.returncode else Device.of(0, *map(int, child.stdout.split()))


def _largest_cluster(context: CudaContext, wanted: int) -> int:
    """A cluster lies within one GPC, which is smaller on a cut-down chip or in a MIG instance.

    The driver answers only for a kernel, so it is asked about one that takes a multiprocessor for each block.
    """
    config = LaunchConfig((wanted, 1, 1), (MAX_THREADS, 1, 1), context.device.shared_bytes)
    function = context.function(_EMPTY_KERNEL, "empty", cluster=wanted)
    with context:
        return max(
            1, int(cuda_driver.get(c_int, "cuOccupancyMaxPotentialClusterSize", function, byref(config)))
        )
