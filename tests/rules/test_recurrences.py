"""Scans, general reducers and top-k get their rule however they are spelled, and keep their meaning."""

import re
from functools import partial

import numpy as np
import pytest
from programs.recurrences import NUCLEUS, REDUCERS, SCANS, SERIAL, TOP_K, TOP_K_OF_NUMBERS, rows, sized
from support.check_kernel import check_kernel, random_arguments

import looprules as lr
from looprules.rules import RowPlan, Scan, TopK, default_rules


def kernels(func, **options):
    explanation = lr.explain(func, target="sm_90", **options)
    assert "a primitive refused" not in repr(explanation)
    return explanation.kernels


def check_schedule(func, arguments=None):
    """The one kernel that the default rules make beside copies, after evaluating its schedule."""
    explanation = lr.explain(func, target="sm_90")
    assert lr.verify(explanation.func).proved or not lr.verify(func).proved
    check_kernel(func, partial(lr.evaluate, explanation.func), arguments)
    (kernel,) = (each for each in explanation.kernels if type(each.rule).__name__ != "Elementwise")
    return kernel


@pytest.mark.parametrize("name", SCANS)
def test_threads_share_a_scan(name):
    kernel = check_schedule(sized(SCANS[name], n=2, m=40))
    assert type(kernel.rule) is Scan
    assert kernel.plan.threads > 1


@pytest.mark.parametrize("name", ["argmax, last ties", "fill forward", "running variance", "log cumsum exp"])
def test_merges_on_the_cpu(name):
    func = sized(SCANS[name], n=2, m=300)
    check_kernel(func, lr.build(func, backend="cpu"))


def test_softmax_scan_and_threshold_are_one_kernel():
    assert len(kernels(sized(NUCLEUS, n=16, m=50257))) == 1


def test_one_long_row_fills_the_grid():
    launches = lr.emit_cuda(lr.schedule(lr.ops.cumsum(1, 1 << 24), target="sm_90"), "sm_90").launches
    assert [launch.grid[0] > 1000 for launch in launches] == [True, False, True]


@pytest.mark.parametrize("name", SERIAL)
def test_a_recurrence_with_no_merge_gets_a_thread_for_each_row(name):
    kernel = check_schedule(sized(SERIAL[name], n=3, m=20))
    assert (type(kernel.rule), kernel.plan.threads) == (Scan, 1)


def test_a_plan_that_would_share_such_rows_is_declined():
    with pytest.raises(lr.ScheduleError, match="no known associative merge"):
        lr.schedule(sized(SERIAL["nonlinear"], n=3, m=20), [Scan(RowPlan(32))])


@pytest.mark.parametrize(
    ("program", "is_shared"),
    [
        (SCANS["segmented"], True),
        (SCANS["linear"], False),
        (REDUCERS["welford"], False),
        (REDUCERS["best two"], True),
    ],
)
def test_without_fast_math_only_the_order_of_a_sum_may_change(program, is_shared):
    (kernel,) = kernels(sized(program, n=2, m=400), fast_math=False)
    assert (kernel.plan.threads > 1) == is_shared


def test_a_reset_forgets_even_an_infinity():
    func = sized(SCANS["segmented"], n=1, m=300)
    flags, x, y = np.ones((1, 300), "int32"), np.ones((1, 300), "float32"), np.zeros((1, 300), "float32")
    x[0, 5], flags[0, 100] = np.inf, 0
    lr.build(func, backend="cpu")(flags, x, y)
    assert y[0, 100:].tolist() == list(range(1, 201))


@pytest.mark.parametrize("name", REDUCERS)
def test_a_general_reducer_is_a_reduction(name):
    kernel = check_schedule(sized(REDUCERS[name], n=2, m=40))
    assert type(kernel.rule).__name__ == "WarpSoftmax"


def test_a_merged_variance_survives_a_large_mean():
    func = sized(REDUCERS["welford"], n=1, m=3000)
    x = np.random.default_rng(0).normal(1e4, 1, (1, 3000)).astype("float32")
    _, squares = lr.build(func, backend="cpu")(x)
    assert squares[0] / 3000 == pytest.approx(x.astype("float64").var(), rel=1e-3)


def test_the_best_two_from_a_start_out_of_order_are_no_reduction():
    """`b = a` then drops a start that the merge would keep."""
    params, temps, text = REDUCERS["best two"]
    func = sized((params, temps, text.replace('b = T.float32("-inf")', "b = 9.0")), n=2, m=40)
    assert type(check_schedule(func).rule) is Scan


def hard_rows(func):
    """Many ties, a row with NaN, and a row with fewer candidates than places."""
    arguments = random_arguments(func)
    x = arguments[0].reshape(-1, 24) if arguments[0].ndim == 1 else arguments[0]
    x[...] = np.round(x * 2)
    x[0, ::3], x[1, 2:] = np.nan, -np.inf
    return arguments


@pytest.mark.parametrize("name", TOP_K)
def test_a_top_k_is_found_by_what_it_does(name):
    func = sized(TOP_K[name], n=3, m=24, K=4)
    assert type(check_schedule(func, hard_rows(func)).rule).__name__ == "TopK"


@pytest.mark.parametrize("name", TOP_K_OF_NUMBERS)
def test_rows_with_a_nan_run_as_written_where_that_matters(name):
    func = sized(TOP_K_OF_NUMBERS[name], n=3, m=24, K=4)
    explanation = lr.explain(func, [TopK(RowPlan(16, chunk=2)), *default_rules()], "sm_90")
    assert "runs only for the rows that have a NaN" in str(explanation)
    check_kernel(func, partial(lr.evaluate, explanation.func), hard_rows(func))


@pytest.mark.parametrize(
    "program",
    [
        # What is pushed down hops over its equals, so ties are in no order.
        rows(
            "X[n,m] V[n,K] I[n,K]:int32",
            "for r in range(K):\n    V[i, r] = -9.0\n    I[i, r] = 0",
            "x = X[i, j]\nat = j\nfor r in range(K):\n    if x > V[i, r]:\n        v = V[i, r]\n        a = I[i, r]\n"
            "        V[i, r] = x\n        I[i, r] = at\n        x = v\n        at = a",
        ),
        # The first element of a round wins though it has won before.
        [
            re.sub(r"if (.*) and \(at < 0 or (.*)\)", r"if at < 0 or \1 and \2", t)
            for t in TOP_K_OF_NUMBERS["none yet"]
        ],
        # Only the last winner is kept out.
        [text.replace("range(r)", "range(T.max(r - 1, 0), r)") for text in TOP_K["rounds, by index"]],
        # The last winner may win again.
        [text.replace("j > I[", "j >= I[") for text in TOP_K["rounds, in order"]],
    ],
)
def test_what_is_nearly_a_top_k_is_not_taken_for_one(program):
    assert "TopK" not in {type(kernel.rule).__name__ for kernel in kernels(sized(program, n=3, m=24, K=4))}


@pytest.mark.parametrize("k", [1, 64])
def test_the_ends_of_the_range_of_k(k):
    func = lr.ops.topk(2, 300, k, "float16")
    assert "TopK" in {type(kernel.rule).__name__ for kernel in kernels(func)}
    x = hard_rows(func)[0]
    best, at = lr.build(func, backend="cpu")(x)
    order = np.argsort(-x[0], kind="stable")[:k]
    assert (best[0].tolist(), at[0].tolist()) == (x[0, order].tolist(), order.tolist())
    assert (at[1, 2:] == -1).all()
