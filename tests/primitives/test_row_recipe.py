"""The sequences of primitives that the row rules use, from end to end."""

import pytest
from support.builders import check, function, group_norm, nest, refuses, softmax

from looprules.primitives.schedule import Schedule
from looprules.tir.visit import loads

SIZES = ({"n": 5, "m": 29}, {"n": 1, "m": 1}, {"n": 2, "m": 0}, {"n": 0, "m": 3})


def load_of(sch, block, name):
    return next(load for load in loads(sch.get(block)) if load.buffer.name == name)


def spread_rows(sch, steps=None, shifted=False):
    """Merges the row loops, and gives each block's columns to (step, cluster, thread, vector)."""
    blocks = sch.get_blocks()
    group, member = sch.split(sch.merge(*(sch.get_loops(block)[0] for block in blocks)), [None, 2])
    for block in blocks:
        _, _, *columns = sch.get_loops(block)
        for column in columns:
            shift = (group.var * 2 + member.var) * sch.get(column).extent % 4 if shifted else None
            step, rank, thread, lane = sch.split(column, [steps, 2, 2, 4], shift=shift)
            sch.reorder(rank, thread, step)
            sch.bind(rank, "clusterRank")
            sch.bind(thread, "threadIdx.x")
            sch.vectorize(lane)
    sch.bind(group, "blockIdx.x")
    sch.bind(member, "threadIdx.y")
    sch.mark_scheduled()


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(("n", "m", "out"), [("n", "m", "Y"), ("n", "m", "X"), (5, 29, "Y"), (1, 32, "Y")])
def test_softmax(n, m, out, shifted):
    func = softmax(n, m, out)
    sch = Schedule(func)
    sch.compute_inline("exp")
    for block in sch.get_blocks():
        sch.transform_block_layout(block, lambda i, j: [i, j])
    sch.reindex_cache_read("top", load_of(sch, "top", "X"), "local", ["sum", "out"])
    assert sch.reindex_cache_write("top", 0, "local", ["sum", "out"]) is None
    assert sch.reindex_cache_write("sum", 0, "local", ["out"]) is None
    if m == "m" and out == "Y":
        sch.assume(sch.size("m") <= 29)
    spread_rows(sch, 3 if m != "m" or out == "Y" else None, shifted)
    assert [temp.name for temp in sch.func.temps] == ["X_local", "Top_local", "Sum_local"]
    assert len(sch.func.body) == 1
    check(sch, func, *SIZES)


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(("n", "m"), [("n", "m"), (2, 5)])
def test_group_norm(n, m, shifted):
    func = group_norm(n, m)
    sch = Schedule(func)
    width = sch.size("m") if m == "m" else m
    sch.compute_inline("reshape")
    sch.transform_block_layout("moments", lambda i, g, c, k: [i * 4 + g, c * width + k])
    sch.transform_block_layout("out", lambda i, c, j: [i * 4 + c // 3, c % 3 * width + j])
    sch.reindex_cache_read("moments", load_of(sch, "moments", "X"), "local", ["out"])
    for name in "SQ":
        sch.reindex_cache_write("moments", name, "local", ["out"])
    row, column = (it.var for it in sch.get("out").iters)
    assert {load.indices for load in loads(sch.get("out"))} == {(row,), (row, column)}
    spread_rows(sch, shifted=shifted)
    check(sch, func, {"n": 2, "m": 7}, {"n": 1, "m": 0})


def test_rows_from_two_symbolic_axes_and_an_output_for_each_row():
    func = function(
        "X[n,p,m] Label[n,p]:int32 Loss[n,p] Total[n,p]",
        "",
        nest("sum", "a:n b:p k:m:R", "Total[a, b] += X[a, b, m - 1 - k]", "Total[a, b] = 1.0"),
        nest("loss", "b:p a:n", "Loss[a, b] = Total[a, b] - X[a, b, Label[a, b]]"),
    )
    sch = Schedule(func)
    p = sch.size("p")
    sch.transform_block_layout("sum", lambda a, b, k: [a * p + b, k])
    sch.transform_block_layout("loss", lambda b, a: [a * p + b])
    sch.reindex_cache_read("sum", load_of(sch, "sum", "X"), "local", ["loss"])
    assert sch.reindex_cache_write("sum", "Total", "local", ["loss"]) is not None
    spread_rows(sch)
    check(sch, func)


def test_a_row_updated_in_place_from_its_own_reverse():
    func = function(
        "X[n,m]",
        "R[n,m] S[n]",
        nest("flip", "i:n j:m", "R[i, j] = X[i, m - 1 - j]"),
        nest("sum", "i:n k:m:R", "S[i] += X[i, k]", "S[i] = 0.0"),
        nest("out", "i:n j:m", "X[i, j] = R[i, j] - S[i]"),
    )
    sch = Schedule(func)
    refuses(sch, "`X` is overwritten by block `out`", "compute_inline", "flip")
    spread_rows(sch)
    check(sch, func, *SIZES)


def test_a_streamed_row_is_cached_chunk_by_chunk():
    func = softmax()
    sch = Schedule(func)
    sch.compute_inline("exp")
    sch.bind(sch.merge(*(sch.get_loops(block)[0] for block in sch.get_blocks())), "blockIdx.x")
    shared = sch.reindex_cache_read("top", load_of(sch, "top", "X"), "shared", ["sum", "out"])
    local = sch.reindex_cache_read("sum", load_of(sch, "sum", "X_shared"), "local")
    sch.reindex_cache_write("top", 0, "local", ["sum", "out"])
    chunks = [sch.split(sch.get_loops(block)[1], [None, 8])[0] for block in (shared, "top", local, "sum")]
    refuses(sch, "depends on another iteration", "merge", *chunks)
    sch.merge(*chunks[2:])
    sch.merge(*chunks[:2])
    sch.reindex_cache_read("top", load_of(sch, "top", "X_shared"), "local")
    check(sch, func, *SIZES)


def test_threads_outside_a_chunk_loop_that_holds_two_blocks():
    func = softmax()
    sch = Schedule(func)
    cache = sch.reindex_cache_read("top", load_of(sch, "top", "X"), "local")
    row = sch.merge(sch.get_loops(cache)[0], sch.get_loops("top")[0])
    parts = [sch.split(sch.get_loops(block)[1], [None, 2, 4], shift=row.var % 4) for block in (cache, "top")]
    chunk, thread = sch.merge(parts[0][0], parts[1][0]), sch.merge(parts[0][1], parts[1][1])
    sch.reorder(thread, chunk)
    sch.bind(thread, "threadIdx.x")
    sch.bind(row, "blockIdx.x")
    check(sch, func, *SIZES)


def test_a_whole_array_sum_and_a_block_with_no_iterators():
    func = function(
        "X[n,m] Y[]",
        "S[]",
        nest("sum", "a:n:R b:m:R", "S[()] += X[a, b]", "S[()] = 2.0"),
        nest("mean", "", "Y[()] = S[()] * 0.5"),
    )
    sch = Schedule(func)
    sch.transform_block_layout("sum", lambda a, b: [0, a * sch.size("m") + b])
    sch.transform_block_layout("mean", lambda: [0])
    sch.reindex_cache_read("sum", load_of(sch, "sum", "X"), "local")
    sch.reindex_cache_write("sum", 0, "local", ["mean"])
    spread_rows(sch)
    check(sch, func, *SIZES)
