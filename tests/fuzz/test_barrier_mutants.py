"""Each barrier that the emitter places is needed, and the cpu back end shows it when one is dropped."""

import re
from dataclasses import replace

import pytest
from programs.row_kinds import KINDS
from support.check_kernel import check_kernel

import looprules as lr
from looprules import ops
from looprules.rules import GeneralReduction, RowPlan
from looprules.runtime.cpu import CpuBackend
from looprules.runtime.variants import SingleProgram

BARRIER = re.compile(
    r"(?m)^ +(__syncthreads|__syncwarp|lr_cluster_sync|lr_cluster_wait|lr_mbarrier_wait)\(.*\);$"
)

TIME_STEPS = """
@T.prim_func
def diffuse(X: T.Buffer((300,)), Y: T.Buffer((300,))):
    for t in range(3):
        for i in range(300):
            Y[i] = X[i] + X[299 - i] * 0.5
        for i in range(300):
            X[i] = Y[(i + 7) % 300]
"""
PROGRAMS = {
    **{name: (KINDS[name].func, KINDS[name].rules) for name in ("transpose", "staged", "columns")},
    "classic": (ops.layer_norm(3, 300), [GeneralReduction(classic=True)]),
    "warps": (ops.layer_norm(3, 1024), [GeneralReduction(RowPlan(128, vector=8))]),
    "cluster": (ops.softmax(3, 1024), [GeneralReduction(RowPlan(32, vector=8, cluster=4))]),
    "time_steps": (lr.parse(TIME_STEPS), None),
}


def is_caught(func, program):
    for reverse in (False, True):
        try:
            check_kernel(func, lr.Kernel(program.func, SingleProgram(program), CpuBackend(reverse)))
        except (AssertionError, lr.EvaluationError):
            return True
    return False


@pytest.mark.parametrize("name", PROGRAMS)
def test_dropping_any_barrier_is_caught(name):
    func, rules = PROGRAMS[name]
    program = lr.emit_cuda(lr.schedule(func, rules, "sm_90"), "sm_90")
    source = program.source
    barriers = list(BARRIER.finditer(source, source.index('extern "C"')))
    assert barriers and not is_caught(func, program)
    mutants = {
        source.count("\n", 0, barrier.start()) + 1: source[: barrier.start()] + source[barrier.end() :]
        for barrier in barriers
    }
    assert [
        line for line, text in mutants.items() if not is_caught(func, replace(program, source=text))
    ] == []
