"""GPUs that this machine does not have: a driver that only answers questions stands in for theirs."""

import os
import pickle
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from support import handmade

import looprules as lr
from looprules.runtime import kernel as kernel_module
from looprules.runtime.cpu import CpuBackend

DRIVER = """
#include <cstdlib>
static int ready, current;
extern "C" {
int cuDriverGetVersion(int* v) { *v = 12040; return 0; }
int cuInit(int) { ready = 1; return 0; }
int cuCtxGetCurrent(long* c) { *c = current; return ready ? 0 : 3; }
int cuCtxPushCurrent_v2(long) { current++; return 0; }
int cuCtxPopCurrent_v2(long*) { current--; return 0; }
int cuCtxGetId(long, long* id) { *id = 1; return 0; }
int cuDeviceGetAttribute(int* v, int a, int) { *v = a == 75 ? 9 : a == 16 ? 42 : a == 97 ? 232448 : 0; return 0; }
int cuOccupancyMaxPotentialClusterSize(int* n, long, long) { *n = 14; return 0; }
#define ZERO(name) int name() { return 0; }
ZERO(cuDeviceGet) ZERO(cuCtxGetDevice) ZERO(cuModuleLoadData) ZERO(cuModuleGetFunction)
ZERO(cuFuncGetAttribute) ZERO(cuFuncSetAttribute) ZERO(cuThreadExchangeStreamCaptureMode)
}
"""
PROGRAM = """
import ctypes, sys, looprules as lr
from looprules.runtime.gpu import cuda_driver
cuda = ctypes.CDLL(path := sys.argv[1])
cuda_driver.LIBRARY = path
gelu = lr.ops.gelu(8, 64)
print(lr.emit_cuda(gelu).target, cuda.cuCtxGetCurrent(ctypes.byref(ctypes.c_long())))
cuda.cuInit(0), cuda.cuCtxPushCurrent_v2(1)
print(lr.emit_cuda(gelu).target, cuda_driver.current_device().has_memory_pools)
"""


def test_the_device_is_asked_and_cuda_is_not_initialised_for_it(tmp_path):
    compile_it = [os.getenv("CXX", "c++"), "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(compile_it, input=DRIVER, text=True, check=True)
    run = [sys.executable, "-c", PROGRAM, tmp_path / "driver.so"]
    printed = subprocess.check_output(run, text=True, cwd=Path(lr.__file__).parents[1])
    assert printed.splitlines() == [
        "Target('sm_90', multiprocessors=42) 3",
        "Target('sm_90', multiprocessors=42, max_cluster=8) False",
    ]


class Gpus(CpuBackend):
    on_gpu = True

    def compile(self, program):
        return None


def test_a_call_is_planned_for_the_gpu_that_holds_its_arguments(monkeypatch):
    targets = {
        nullcontext(): target for target in (lr.Target("sm_75"), lr.Target("sm_90", 42, max_cluster=4))
    }
    monkeypatch.setattr(kernel_module, "target_of", targets.get)
    func, x = lr.ops.sum(2, 1 << 17, "float32"), np.zeros((2, 1 << 17), "float32")
    free, named = lr.build(func, backend=Gpus()), lr.build(func, target="sm_80", backend=Gpus())
    copy = pickle.loads(pickle.dumps(free))
    copy.backend = Gpus()
    for context, target in targets.items():
        monkeypatch.setattr(kernel_module, "call_context", lambda *args, context=context: context)
        program = free.compile_for(x)
        assert program.target == copy.compile_for(x).target == target
        assert max(launch.cluster for launch in program.launches) <= target.max_cluster
        assert named.compile_for(x).target == lr.Target("sm_80")


def test_a_cluster_limit_is_checked():
    assert lr.Target("sm_90", max_cluster=16) == lr.Target("sm_90")
    for name, limit in [("sm_90", 12), ("sm_80", 2), ("sm_90", 8.0)]:
        with pytest.raises(lr.Error, match="power of two up to"):
            lr.Target(name, max_cluster=limit)


@pytest.mark.parametrize("tag", ["t1000", "t2000", "rtx-3000", "rtx-4000", "rtx-5000"])
def test_tvms_tags_for_turing_workstations(tag):
    assert lr.Target(f"nvidia/{tag}").arch == "sm_75"


class Foreign:
    """An array of a library whose `empty` does not always make what it is asked for."""

    device = "cpu"

    def __init__(self, array, spoil=None):
        self.__dlpack__, self.spoil = array.__dlpack__, spoil

    def __array_namespace__(self):
        return self

    def empty(self, shape, dtype, device):
        return Foreign(self.spoil(np.empty(shape, dtype)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y.astype("float16"), "dtype float16"),
        (lambda y: y[:2], r"shape \(2,\)"),
        (lambda y: y[::-1], "not contiguous"),
    ],
)
def test_what_another_library_makes_is_checked(spoil, message):
    with pytest.raises(lr.ArgumentError, match=message), np.errstate(all="ignore"):
        handmade.kernel(handmade.scale())(Foreign(np.ones(4, "float32"), spoil), 2)
