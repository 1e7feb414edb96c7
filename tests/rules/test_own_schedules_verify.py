"""What `verify` accepts as written, it accepts once the default rules have scheduled it."""

import pytest
from support.check_kernel import check_kernel

import looprules as lr

HEADER = """
@T.prim_func
def main(A: T.Buffer((64,), "int32"), D: T.Buffer((64,), "int32"), Y: T.Buffer((64,), "int32")):
"""


@pytest.mark.parametrize("update", ["Y[i] = Y[i] * 3 + A[i]", "Y[i] = A[i]", "Y[i] += A[i]"])
@pytest.mark.parametrize("loops", ["i, step in T.grid(64, 3)", "step, i in T.grid(3, 64)"])
def test_a_loop_that_only_repeats(loops, update):
    func = lr.parse(f"{HEADER}    for {loops}:\n        {update}")
    scheduled = lr.schedule(func, target="sm_90")
    assert lr.verify(scheduled).proved
    check_kernel(func, lambda *args: lr.evaluate(scheduled, *args))
