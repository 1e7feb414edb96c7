"""The primitives for scans and top-k, and what other primitives do with a scan."""

import pytest
from programs.recurrences import REDUCERS, SCANS, SERIAL, TOP_K, rows, sized
from support.builders import check, function, nest, refuses, softmax

import looprules as lr
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.tir.visit import blocks


def normalized(program, **sizes):
    """The function, its schedule, and the block that has the most statements in it."""
    func = sized(program, **sizes)
    sch = lr.Schedule(func)
    sch.normalize()
    return func, sch, max(blocks(sch.func.body), key=lambda block: len(repr(block.body))).name


@pytest.mark.parametrize("name", ["exclusive", "linear", "argmax, last ties", "horner"])
def test_split_scan(name):
    func, sch, block = normalized(SCANS[name])
    sch.split_scan(block, 3)
    check(sch, func, {"n": 2, "m": 7}, {"n": 2, "m": 0})
    assert lr.verify(sch.func).proved


def test_split_scan_refuses():
    _, sch, block = normalized(SERIAL["nonlinear"])
    refuses(sch, "no known associative merge", "split_scan", block, 4)
    refuses(sch, "positive integer", "split_scan", block, 0)
    _, sch, block = normalized(SCANS["whole array"])
    refuses(sch, "several reduce iterators", "split_scan", block, 4)
    refuses(lr.Schedule(softmax()), "not a scan", "split_scan", "sum", 4)


def test_distribute_scan_leaves_a_scan_and_a_reduction():
    func, sch, block = normalized(SCANS["count below"])
    first = sch.distribute_scan(block)
    check(sch, func)
    assert match_reduction(sch.get(block)).reducer.kinds == ("sum",)
    refuses(sch, "has an associative merge as it is", "distribute_scan", first)
    _, sch, block = normalized(SERIAL["nonlinear"])
    refuses(sch, "state has no known associative merge", "distribute_scan", block)


def test_merge_moments():
    func, sch, block = normalized(REDUCERS["covariance"])
    sch.merge_moments(block)
    assert match_reduction(sch.get(block)).reducer.kinds == ("sum", "mean", "mean", "comoment")
    sch.rfactor(sch.split(sch.get_loops(block)[-1], [None, 3])[0], 0)
    check(sch, func)


def test_a_mean_with_another_count_is_not_merged():
    params, temps, text = REDUCERS["welford"]
    _, sch, block = normalized((params, temps, text.replace("j + 1", "j + 2")))
    refuses(sch, "running mean", "merge_moments", block)


@pytest.mark.parametrize("fan", [0, 2])
@pytest.mark.parametrize("name", ["insertion, last ties", "rounds, on a copy"])
def test_select_top_k(name, fan):
    func, sch, block = normalized(TOP_K[name], K=3, m=15)
    sch.select_top_k(block, fan)
    check(sch, func, {"n": 2})
    assert lr.verify(sch.func).proved


def test_select_top_k_refuses():
    _, sch, block = normalized(TOP_K["rounds, distinct"], K=3)
    refuses(sch, "does not speak for it", "select_top_k", block, 4)
    refuses(sch, "must be 0, or", "select_top_k", block, -1)
    _, sch, block = normalized(TOP_K["insertion"], K=3)
    refuses(sch, "no bound on their length", "select_top_k", block, 4)
    _, sch, block = normalized(TOP_K["insertion"], K=65)
    refuses(sch, "k <= 64", "select_top_k", block)


def test_speculate_scan():
    func, sch, block = normalized(SCANS["break at a total"])
    sch.speculate_scan(block)
    check(sch, func, {"n": 2, "m": 40}, {"n": 1, "m": 0})
    assert lr.verify(sch.func).proved
    refuses(sch, "merges as it is", "speculate_scan", block)


@pytest.mark.parametrize(
    "step",
    [
        "if s < 9:\n    s += X[i, j + 1]",  # A skipped step might read past the row.
        "if s < X[i, j]:\n    s += 1",  # The test may hold again.
    ],
)
def test_speculate_scan_refuses(step):
    _, sch, block = normalized(rows("X[n,m]:int32 Y[n]:int32", "s = 0", step, "Y[i] = s"))
    refuses(sch, "No test stops it for good", "speculate_scan", block)


def test_a_scan_takes_threads_but_keeps_its_order():
    _, sch, block = normalized(SCANS["inclusive"], n=2, m=64)
    step, lane = sch.split(sch.get_loops(block)[1], [None, 32])
    refuses(sch, "could change places", "reorder", lane, step)
    refuses(sch, "reduce loop", "bind", step, "blockIdx.x")
    sch.bind(lane, "threadIdx.x")
    assert lr.verify(sch.func).proved
    _, sch, block = normalized(SERIAL["nonlinear"], n=2, m=32)
    refuses(sch, "both write", "bind", sch.get_loops(block)[1], "threadIdx.x")


def test_an_element_that_may_not_exist_is_not_cached():
    func = function("X[n] Y[n]", "", nest("copy", "i:n+3", "if i < n:\n    Y[i] = X[i]"))
    refuses(lr.Schedule(func), "may not exist", "reindex_cache_write", "copy", 0, "local")
