"""Barriers that would stand under a diverging `if`."""

import pytest
from support.check_kernel import check_kernel

import looprules as lr

TWO_RESULTS_IN_PLACE = """
@T.prim_func
def main(X: T.Buffer((7, 37), "int32"), R: T.Buffer((7,), "int32"), Y: T.Buffer((7,), "int32")):
    S = T.alloc_buffer((7,), "int32")
    for i in range(7):
        S[i] = R[i] + 1
        Y[i] = S[i]
    for i, k in T.grid(7, 37):
        with T.block("both"):
            vi, vk = T.axis.remap("SR", [i, k])
            if vi % 2 == 0:
                R[vi] += X[vi, vk]
                S[vi] = T.max(S[vi], X[vi, vk])
    for i, j in T.grid(7, 37):
        with T.block("use"):
            vi, vj = T.axis.remap("SS", [i, j])
            X[vi, vj] += S[vi]
"""
BY_HAND = """
@T.prim_func
def main(X: T.Buffer((3, 64)), Keep: T.Buffer((3,), "int32")):
    T.func_attr({{"tir.is_scheduled": True}})
    S = T.alloc_buffer((3, 64), scope="shared")
    for i in T.thread_binding(4, thread="threadIdx.y"):
        if i < 3:
            scale = X[i, 0] * 0 + 2
            for step in range({steps}):
                if Keep[i] > 0:
                    for j in T.thread_binding(64, thread="threadIdx.x"):
                        S[i, j] = X[i, j] * scale
                    for j in T.thread_binding(64, thread="threadIdx.x"):
                        X[i, j] = S[i, 63 - j]
"""


def test_a_reduction_onto_memory_in_a_ragged_tile_of_rows():
    func = lr.parse(TWO_RESULTS_IN_PLACE)
    kernel = lr.build(func, backend="cpu", target="sm_90")
    assert "taken" in kernel.source
    check_kernel(func, kernel)


def test_barriers_leave_the_branches_and_stay_in_the_loops():
    func = lr.parse(BY_HAND.format(steps=3))
    check_kernel(func, lr.build(func, backend="cpu", target="sm_90"))


def test_a_loop_that_threads_leave_at_different_times_is_refused():
    with pytest.raises(lr.EmitError, match="must meet under loop `step`"):
        lr.emit_cuda(BY_HAND.format(steps="i"), "sm_90")
