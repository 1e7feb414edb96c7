"""Sizes of 0 and 1, and empty reductions."""

import numpy as np
import pytest
from support.builders import function, nest, row_sum
from support.check_kernel import check_rules

import looprules as lr
from looprules import ops
from looprules.rules import GeneralReduction, RowPlan


def test_an_empty_axis_of_constant_size_launches_nothing():
    func = function("X[0,8] Y[3,0,8]", "", nest("copy", "a:3 b:0 c:8", "Y[a, b, c] = X[b, c]"))
    assert [launch.grid[0] for launch in check_rules(func).launches] == [0]


@pytest.mark.parametrize(("rows", "length"), [(4, 0), (0, 4), (0, 0)])
def test_empty_rows_and_no_rows(rows, length):
    check_rules(ops.softmax(rows, length))
    check_rules(function(f"X[{rows},{length}] Y[{rows}]", "", row_sum("Y", "X[i, k]", rows, length, "3.0")))


@pytest.mark.parametrize("n", [0, 1])
def test_a_reduction_of_at_most_one_term_keeps_its_init_on_fallback(n):
    func = function("X[5,n] Y[5]", "", "T.assume(n <= 1)", row_sum("Y", "X[i, k]", 5, "n", "3.0"))
    check_rules(func, lr.rules.Fallback(), n=n)


def test_a_batch_of_one_gets_the_kernel_of_any_other_batch():
    func = function(
        "X[n,m,64] Y[n,m]",
        "",
        nest("sum", "a:n b:m k:64:R", "Y[a, b] = Y[a, b] + X[a, b, k]", "Y[a, b] = 0.0"),
    )
    for sizes in ({"n": 1, "m": 8}, {"n": 8, "m": 1}, {"n": 1, "m": 1}):
        assert "__shfl_xor_sync" in check_rules(func, **sizes).source


def test_a_class_that_holds_one_size():
    func = function("X[n,51] Y[51]", "", row_sum("Y", "X[k, i]", 51, "n"))
    check_rules(func, target=lr.Target("sm_90", multiprocessors=4), n=8)


def test_two_negative_extents_run_nothing():
    func = lr.parse("""
        @T.prim_func
        def corner(Y: T.Buffer((8, 8)), a: T.int32):
            T.assume(a >= 0)
            for i, j in T.grid(8 - a, 8 - a):
                Y[i, j] = 1.0
    """)
    for kernel in (lr.build(func, backend="cpu"), lr.build(func, lr.rules.Fallback(), backend="cpu")):
        for a in (3, 8, 10):
            kernel(y := np.zeros((8, 8), "float32"), a)
            assert y.sum() == max(8 - a, 0) ** 2


def test_the_only_row_in_a_block_of_several():
    func = function(
        "X[1,6] S[1] Y[1,6]", "", row_sum("S", "X[i, k]", 1, 6), nest("y", "i:1 j:6", "Y[i, j] = S[0]")
    )
    check_rules(func, GeneralReduction(RowPlan(threads=4, rows=4)))


@pytest.mark.parametrize("guard", ["True", "i != 1"])
def test_an_empty_reduction_beside_other_statements_stores_its_init(guard):
    func = f"""
@T.prim_func
def main(X: T.Buffer(("n", "m")), Y: T.Buffer(("n", "m")), S: T.Buffer(("n",))):
    for i, k in T.grid(*X.shape):
        Y[i, k] = S[i]
        if {guard}:
            with T.block("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    S[vi] = 1.0
                S[vi] = S[vi] + X[vi, vk]
"""
    kernel = lr.build(func, backend="cpu")
    for m in (0, 2):
        total = np.full(3, 9, "f4")
        kernel(np.ones((3, m), "f4"), np.zeros((3, m), "f4"), total)
        assert total.tolist() == [1 + m, 1 + m if guard == "True" else 9, 1 + m]


def test_an_empty_reduction_with_no_init_leaves_its_target_alone():
    func = """
@T.prim_func
def main(X: T.Buffer(("n", "m")), Y: T.Buffer(("n", "m"))):
    for i, k in T.grid(*X.shape):
        Y[0, 0] += X[i, k]
"""
    kernel = lr.build(func, backend="cpu")
    kernel(np.ones((3, 0), "f4"), np.ones((3, 0), "f4"))
    kernel(np.ones((3, 2), "f4"), y := np.ones((3, 2), "f4"))
    assert y[0, 0] == 7
