"""Cooperative fetches: compute_at of shared memory under thread loops, and binding an axis again."""

import pytest
from support.builders import check, function, nest, refuses
from support.check_kernel import check_kernel

import looprules as lr
from looprules.runtime.cpu import CpuBackend
from looprules.tir.build import as_int


def product(n, m, p):
    dot = nest("dot", f"i:{n} j:{m} k:{p}:R", "C[i, j] = C[i, j] + A[i, k] * B[k, j]", "C[i, j] = 0.0")
    return function(f"A[{n},{p}] B[{p},{m}] C[{n},{m}]", "", dot)


def window(n=70):
    return function(f"X[{n}+2] Y[{n}]", "", nest("sum", f"i:{n}", "Y[i] = X[i] + X[i + 1] + X[i + 2]"))


def over_threads(func, block):
    sch = lr.Schedule(func)
    tile, thread = sch.split(sch.get_loops(block)[0], [None, 32])
    sch.bind(tile, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    return sch, thread


def share_out(sch, block):
    sch.bind(sch.split(sch.get_loops(block)[-1], [None, 32])[1], "threadIdx.x")


def last_extent(sch, block):
    return as_int(sch.get(sch.get_loops(block)[-1]).extent)


def runs_right(sch, func, **values):
    check(sch, func, values)
    assert lr.verify(sch.func).proved
    for reverse in (False, True):
        check_kernel(func, lr.build(sch.func, backend=CpuBackend(reverse)), **values)


@pytest.mark.parametrize("shape", [(19, 21, 13), ("n", "m", "p")])
def test_a_product_fetches_its_tiles_in_vectors(shape):
    func = product(*shape)
    sch = lr.Schedule(func)
    store = sch.cache_write("dot", 0, "local")
    i, j, k = sch.get_loops("dot")
    (i0, i1, i2), (j0, j1, j2) = sch.split(i, [None, 4, 2]), sch.split(j, [None, 4, 2])
    k0, k1 = sch.split(k, [None, 8])
    sch.reorder(i0, j0, i1, j1, k0, k1, i2, j2)
    sch.reverse_compute_at(store, j1)
    sch.bind(i0, "blockIdx.y")
    sch.bind(j0, "blockIdx.x")
    sch.bind(sch.fuse(i1, j1), "threadIdx.x")
    for operand in (0, 1):
        copy = sch.cache_read("dot", operand, "shared")
        sch.compute_at(copy, k0)
        _, thread, lane = sch.split(sch.fuse(*sch.get_loops(copy)[-2:]), [None, 16, 2])
        sch.vectorize(lane)
        sch.bind(thread, "threadIdx.x")
    sch.decompose_reduction("dot", k0)
    runs_right(sch, func, n=19, m=21, p=13)


def test_a_fetch_over_two_axes_with_the_grid_bound_last():
    func = product(11, 13, 9)
    sch = lr.Schedule(func)
    (i0, i1), (j0, j1), (k0, k1) = map(sch.split, sch.get_loops("dot"), [[None, 8], [None, 8], [None, 4]])
    sch.reorder(i0, j0, i1, j1, k0, k1)
    sch.bind(i1, "threadIdx.y")
    sch.bind(j1, "threadIdx.x")
    for operand in (0, 1):
        copy = sch.cache_read("dot", operand, "shared")
        sch.compute_at(copy, k0)
        row, column = sch.get_loops(copy)[-2:]
        sch.bind(row, "threadIdx.y")
        sch.bind(column, "threadIdx.x")
    sch.bind(i0, "blockIdx.y")
    sch.bind(j0, "blockIdx.x")
    runs_right(sch, func)


def test_a_window_is_fetched_with_its_halo_through_two_tiles():
    func = window()
    sch, thread = over_threads(func, "sum")
    first, second = sch.cache_read("sum", 0, "shared"), sch.cache_read("sum", 0, "shared")
    for copy in (second, first):
        sch.compute_at(copy, thread)
        assert last_extent(sch, copy) == 34
    for copy in (second, first):
        share_out(sch, copy)
    runs_right(sch, func)


def test_a_tile_may_be_a_reduction():
    func = function(
        "X[42,5] Y[40]",
        "S[42]",
        nest("rows", "i:42 k:5:R", "S[i] = S[i] + X[i, k]", "S[i] = 0.0"),
        nest("out", "i:40", "Y[i] = S[i] - S[i + 2]"),
    )
    sch, thread = over_threads(func, "out")
    sch.set_scope("rows", 0, "shared")
    sch.compute_at("rows", thread)
    i, k = sch.get_loops("rows")[-2:]
    refuses(sch, "both write", "bind", k, "threadIdx.x")
    sch.bind(sch.split(i, [None, 32])[1], "threadIdx.x")
    runs_right(sch, func)


def test_a_tile_that_is_not_shared_out_is_a_race():
    sch, thread = over_threads(window(), "sum")
    copy = sch.cache_read("sum", 0, "shared")
    sch.compute_at(copy, thread)
    refuses(sch, "They are 32, for 34 iterations", "bind", sch.get_loops(copy)[-1], "threadIdx.x")
    with pytest.raises(lr.VerifyError, match="race"):
        lr.build(sch.func, backend="cpu")


@pytest.mark.parametrize("scope", ["local", "global"])
def test_other_scopes_keep_the_region_of_one_thread(scope):
    sch, thread = over_threads(window(), "sum")
    copy = sch.cache_read("sum", 0, scope)
    sch.compute_at(copy, thread)
    assert last_extent(sch, copy) == 3
    refuses(
        sch, f"only fill shared memory, but .* is {scope}", "bind", sch.get_loops(copy)[-1], "threadIdx.x"
    )


def test_a_tile_made_from_registers_keeps_the_region_of_one_thread():
    sch, thread = over_threads(window(), "sum")
    sch.cache_read("sum", 0, "local")
    copy = sch.cache_read("sum", 0, "shared")
    sch.compute_at(copy, thread)
    assert last_extent(sch, copy) == 3
    refuses(sch, "It uses `li_1`", "bind", sch.get_loops(copy)[-1], "threadIdx.x")


FILL, USE = "for u in range(8): S[u] = X[u]", "Y[t] = S[7 - t]"


def by_hand(*lines, axis="threadIdx.x"):
    scopes = {"S": "shared", "Other": "shared", "L": "local"}
    temps = [f"{name} = T.alloc_buffer((16,), scope={scope!r})" for name, scope in scopes.items()]
    loop = "\n    ".join([f"for t in T.thread_binding(8, thread={axis!r}):", *lines])
    return lr.Schedule(function("X[16] Y[8]", "", *temps, loop))


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        (["for u in range(8): S[u] = X[u + t]", USE], "It uses `t`"),
        (["for u in range(8): S[u + t] = X[u]", "Y[t] = S[t]"], "It uses `t`"),
        (["x: T.float32 = X[t]", "for u in range(8): S[u] = x", USE], "It uses `x`"),
        (["L[0] = X[t]", "for u in range(8): S[u] = L[0]", USE], "It uses `L`"),
        (["Other[0] = X[t]", "for u in range(8): S[u] = Other[0]", USE], "It uses `Other`"),
        ([FILL, "X[t] = S[t] + 1.0"], "It uses `X`"),
        (["for u in range(8): S[u] += X[u]", USE], "It uses `S`"),
        (["if t < 4:", f"    {FILL}", f"    {USE}"], "may not all reach it"),
        (["if X[t] > 0.0:", f"    {FILL}", f"    {USE}"], "may not all reach it"),
        (["for r in range(t):", f"    {FILL}", f"    {USE}"], "may not all reach it"),
        ([USE, FILL], "read only where the same `t` has filled it"),
        ([FILL, "S[t] = 0.0", USE], "stores of its own"),
        (["for u in range(8): S[0] = X[u]", "Y[t] = S[0]"], "both write"),
    ],
)
def test_a_fill_that_differs_among_the_threads_is_not_shared(lines, why):
    sch = by_hand(*lines)
    refuses(sch, why, "bind", sch.get_loop("u"), "threadIdx.x")


@pytest.mark.parametrize("axis", ["blockIdx.x", "clusterRank"])
def test_only_the_threads_of_a_block_share_a_fill(axis):
    sch = by_hand(FILL, USE, axis=axis)
    refuses(sch, f"already bound to {axis}", "bind", sch.get_loop("u"), axis)


def test_a_fill_may_stand_under_a_condition_that_all_threads_share():
    fill = nest("fill", "u:8", "S[u] = X[u]").splitlines()
    sch = by_hand("Y[t] = 0.0", "for r in range(3):", "    if r != 1:", *(" " * 8 + x for x in (*fill, USE)))
    func = sch.func
    sch.bind(sch.get_loop("lu"), "threadIdx.x")
    runs_right(sch, func)


def test_a_virtual_thread_is_a_serial_loop():
    func = window()
    sch = lr.Schedule(func)
    tile, virtual, thread = sch.split(sch.get_loops("sum")[0], [None, 2, 8])
    sch.bind(tile, "blockIdx.x")
    sch.bind(virtual, "vthread.x")
    sch.bind(thread, "threadIdx.x")
    assert (sch.get(virtual).kind, sch.get(virtual).thread) == ("serial", None)
    runs_right(sch, func)
