"""Loops written by hand: totals, time steps, wavefronts and scratch buffers."""

import pytest
from support.builders import function, nest, row_sum
from support.check_kernel import check_rules


def test_a_nest_with_threads_and_no_block_after_one_that_rules_take():
    by_hand = """
        for i in T.thread_binding(32, thread="threadIdx.x"):
            Y[i] = Z[31 - i]
    """
    check_rules(function("X[32] Y[32]", "Z[32]", nest("z", "i:32", "Z[i] = X[i] * 2.0"), by_hand))


@pytest.mark.parametrize("n", [0, 24])
def test_a_total_that_starts_before_its_loop_stays_in_registers(n):
    rows = """
        for i in range(5):
            total = T.float32(3)
            for k in range(n):
                total = total + X[i, k]
            Y[i] = total * 2.0
    """
    assert not check_rules(function("X[5,n] Y[5]", "", rows), n=n).workspace


def test_a_start_that_covers_more_than_the_reduction_is_kept():
    check_rules(
        function("X[4,9] Y[5]", "", nest("start", "i:5", "Y[i] = 3.0"), row_sum("Y", "X[i, k]", 4, 9, None))
    )


def test_time_steps_use_the_threads_of_a_block():
    steps = """
        for b, t in T.grid(2, 3):
            for i in range(300):
                Next[b, i] = X[b, i] + X[b, (i + 1) % 300]
            for i in range(300):
                X[b, i] = Next[b, i]
    """
    (launch,) = check_rules(function("X[2,300]", "Next[2,300]", steps)).launches
    assert (launch.grid[0], launch.block[0]) == (2, 256)


def test_a_wavefront_uses_the_threads_of_a_block():
    scan = "for t, i in T.grid(4, n):\n    X[t + 1, i] = X[t, i] + X[t, n - 1 - i]"
    (launch,) = check_rules(function("X[5,n]", "", scan), n=300).launches
    assert launch.block[0] == 256


def test_elimination_whose_fused_loops_would_not_be_affine():
    steps = """
        for k in range(n):
            for i, j in T.grid(n - k - 1, n - k - 1):
                A[k + 1 + i, k + 1 + j] -= A[k + 1 + i, k] * A[k, k + 1 + j] * 0.1
    """
    (launch,) = check_rules(function("A[n,n]", "", steps), n=12).launches
    assert launch.block[0] == 256


def test_loops_under_a_condition_and_a_local_use_the_threads_of_a_block():
    steps = """
        for t in range(3):
            first = X[0]
            if X[1] < 9.0:
                for i in range(300):
                    X[i] = X[i] + first
    """
    (launch,) = check_rules(function("X[300]", "", steps)).launches
    assert launch.block[0] == 256


def test_a_buffer_that_grows_with_its_loop():
    rows = """
        for i in range(n):
            Row = T.decl_buffer((i + 1,), "float32", scope="local")
            for k in range(i + 1):
                Row[k] = X[i, k]
            Y[i] = Row[i] + Row[0]
    """
    check_rules(function("X[n,n] Y[n]", "", rows), n=9)


def test_a_scratch_buffer_that_rows_share_does_not_tie_them_together():
    rows = """
        for i in range(50):
            for k in range(40):
                Scratch[k] = X[i, k] * 2.0
            Y[i] = 0.0
            for k in range(40):
                Y[i] = Y[i] + Scratch[39 - k]
    """
    assert "__shfl_xor_sync" in check_rules(function("X[50,40] Y[50]", "Scratch[40]", rows)).source


def test_a_scratch_buffer_that_carries_a_value_does():
    rows = """
        Last[0] = 0.0
        for i in range(50):
            Y[i] = X[i] + Last[0]
            Last[0] = X[i]
    """
    check_rules(function("X[50] Y[50]", "Last[1]", rows))
