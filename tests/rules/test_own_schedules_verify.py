"""What `verify` accepts as written, it accepts once the default rules have scheduled it."""

import pytest
from support.check_kernel import check_kernel

import looprules as lr
from looprules.analysis.arith.isl_bridge import Unknown
from looprules.analysis.verify import initialization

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


@pytest.mark.parametrize(("mask", "is_provable"), [("D[{i}] != 0", False), ("{i} % 3 != 1", True)])
@pytest.mark.parametrize("at", ["i", "(63 - i)"], ids=["in one launch", "in two"])
def test_a_temporary_that_is_written_and_read_under_one_mask(mask, is_provable, at):
    func = lr.parse(f"""{HEADER}    Q = T.alloc_buffer((64,), "int32")
    for i in range(64):
        if {mask.format(i="i")}:
            Q[i] = A[i] * 7 // T.max(D[i], 1)
            A[i] = 0
    for i in range(64):
        Y[i] = T.if_then_else({mask.format(i=at)}, Q[{at}], -1)
""")
    scheduled = lr.schedule(func, target="sm_90")
    assert lr.verify(scheduled).proved or not is_provable
    check_kernel(func, lambda *args: lr.evaluate(scheduled, *args))


def test_a_padded_window_over_a_temporary_that_a_tiled_launch_has_filled(monkeypatch):
    """Two launches of a ResNet's backward pass. The read must be proved without a search, which may give up."""
    row, column = (
        "(t * 32 + u * 8 + w) // 14 % 56 - s // 3 + 1",
        "(t * 32 + u * 8 + w) % 14 * 4 + x // 8 - s % 3 + 1",
    )
    func = lr.parse(f"""
@T.prim_func
def main(Y: T.Buffer((784, 9, 8, 32, 4, 8))):
    Q = T.alloc_buffer((32, 56, 56, 64))
    for t, w, c, r, j in T.grid(784, 8, 2, 16, 32):
        with T.block("fill"):
            a, b, d, v, z = T.axis.remap("SSSSS", [t, w, c, r, j])
            Q[(a * 8 + b) // 196, (a * 128 + b * 16 + v) // 56 % 56, (a * 128 + b * 16 + v) % 56, d * 32 + z] = 1.0
    for t, s, w, x, u, e in T.grid(784, 9, 8, 32, 4, 8):
        Y[t, s, w, x, u, e] = 0.0
        if 0 <= {row} < 56 and 0 <= {column} < 56:
            Y[t, s, w, x, u, e] = Q[(t * 4 + u) // 98, {row}, {column}, x % 8 * 8 + e]
""")
    monkeypatch.setattr(initialization, "search", lambda *_: Unknown("no search"))
    assert not [claim for claim in lr.verify(func).unknown if claim.kind == "reads"]


def test_state_that_a_recurrence_only_stores_is_not_loaded_first():
    func = lr.parse("""
    @T.prim_func
    def f(A: T.Buffer((1, 4)), E: T.Buffer((1,))):
        F = T.alloc_buffer((1,))
        for i in range(1):
            total = 0.0
            for k in range(4):
                total += A[i, k]
            E[i] = total
        for t in range(3):
            for i in range(1):
                F[i] = E[i] + E[0 - i]
            for i in range(1):
                E[i] = F[i]
    """)
    assert lr.verify(lr.schedule(func, target="sm_80", fast_math=False)).proved
