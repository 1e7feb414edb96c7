"""Inputs that a legality check could let through wrongly: aliases, locals, strides and what a condition hides."""

import numpy as np
import pytest
from support.builders import assert_same_values, check, function, nest, refuses

import looprules as lr
from looprules import Schedule


def in_loops(before, body, after=""):
    """Block `e` over 4 by 8 points, with bare statements beside it."""
    block = f"with T.block('e'):\n        vi, vj = T.axis.remap('SS', [i, j])\n        {body}"
    return "\n    ".join(["for i, j in T.grid(4, 8):", before, block, after])


def product(name, result, operand):
    return nest(name, "i:4 j:4 k:4:R", f"{result}[i, j] += A[i, k] * {operand}", f"{result}[i, j] = 0.0")


@pytest.mark.parametrize("other", ["K[i]", "i % 2"])
def test_a_store_stays_if_a_load_at_other_subscripts_may_be_of_its_element(other):
    body = f"Y[i, 0] = X[i] + 10.0\nY[i, 0] = Y[i, 0] * 2.0 + Y[i, {other}]"
    func = function("X[8] K[8]:int32 Y[8,3]", "", nest("e", "i:8", body))
    assert_same_values(func, lr.schedule(func, target="sm_90"))


@pytest.mark.parametrize(
    "producer",
    [
        nest("e", "i:4 j:8", "Y[i, j] = X[i, j] + 1.0\nZ[i, j] = Y[i, j] * 2.0"),
        in_loops("", "Y[vi, vj] = X[vi, vj] + 1.0", "Z[i, j] = Y[i, j]"),
    ],
)
def test_an_epilogue_may_not_overwrite_what_the_producer_reads_back(producer):
    sch = Schedule(function("X[4,8] Y[4,8] Z[4,8]", "", producer, nest("b", "i:4 j:8", "Y[i, j] += 5.0")))
    refuses(sch, "reads back", "fuse_epilogue", "e", "b")


def test_stores_are_not_held_back_from_a_bare_statement():
    sch = Schedule(
        function("X[4,8] Y[4,8] Z[4,8]", "", in_loops("", "Y[vi, vj] = X[vi, vj]", "Z[i, j] = Y[i, j]"))
    )
    refuses(sch, "alone", "cache_stores", "e", sch.get_loops("e")[0], "local")


def test_no_block_moves_above_a_local_that_it_uses():
    first, second = product("a", "Y", "B[k, j]"), product("b", "Z", "(B[k, j] + t)")
    sch = Schedule(function("A[4,4] B[4,4] Y[4,4] Z[4,4]", "", first, "t = B[0, 0]", second))
    refuses(sch, "local `t`", "pair_products", ["a", "b"])

    first, second = nest("a", "i:4", "E[i] = X[i] + 1.0"), nest("b", "i:4", "Y[i] = E[i] + t")
    sch = Schedule(function("X[4] Y[4]", "E[4]", first, "t = X[0]", second))
    refuses(sch, "local `t`", "fuse_epilogue", "a", "b")

    sch = Schedule(function("X[4,8] K[8]:int32 Y[4,8]", "", in_loops("t = K[j]", "Y[vi, vj] = X[vi, t]")))
    refuses(sch, "local `t`", "cache_loads", "e", sch.get_loops("e")[0], "global", "local")


def test_the_shape_of_an_inner_buffer_follows_its_loop():
    body = "B = T.alloc_buffer((i + 1,))\nfor j in range(i + 1):\n    B[j] = X[i, j]\nY[i] = B[i] + B[0]"
    func = function("X[4,4] Y[4]", "", "for i in range(4):\n    " + body.replace("\n", "\n    "))
    sch = Schedule(func)
    sch.split(sch.get_loop("i"), [2, 2])
    check(sch, func)

    inner = body.replace("B[j] = X[i, j]", "with T.block('copy'):\n        B[j] = X[i, j]")
    func = function("X[4,4] Y[4]", "", nest("outer", "i:4", inner))
    assert_same_values(func, lr.schedule(func, target="sm_90"))


def test_a_shared_copy_of_a_strided_histogram_is_dense():
    func = lr.parse("""
@T.prim_func
def count(K: T.Buffer((64,), "int32"), H: T.Buffer((3, 2), "int32", strides=(64, 1))):
    for i in range(64):
        H[K[i], 1] += 1
""")
    rule = lr.rules.Scatter(lr.rules.ScatterPlan("shared", blocks=2))
    counts = np.zeros((3, 64), "int32")
    lr.build(func, [rule], "sm_90", "cpu")(np.arange(64, dtype="int32") % 3, counts[:, :2])
    assert counts[:, 1].tolist() == [22, 21, 21]


@pytest.mark.parametrize(("method", "axis", "size"), [("tile_rows", 0, 3), ("pad_axis", 1, 16)])
def test_a_reshaped_temporary_loses_its_padded_rows(method, axis, size):
    nests = nest("a", "i:4 j:6", "E[i, j] = X[i, j] + 1.0"), nest("b", "i:4 j:6", "Y[i, j] = E[i, j] * 2.0")
    sch = Schedule(func := function("X[4,6] Y[4,6]", "E[4,6]", *nests))
    sch.set_layout("a", 0, [0, 1], 8)
    getattr(sch, method)([sch.get_loops(block)[axis] for block in "ab"], size)
    check(sch, func)
    sch.set_scope("a", 0, "shared")
    refuses(sch, "only global memory", "set_layout", "a", 0, range(len(sch.func.temps[0].shape)), 8)


def test_a_temporary_for_a_loop_of_negative_extent_is_empty():
    loops = (
        "for i in range(n - 3):\n    t = X[i, 0] * 2.0\n    for j in range(4):\n        Y[i, j] = t + X[i, j]"
    )
    func = function("X[n,4] Y[n,4]", "", loops)
    assert_same_values(func, lr.schedule(func, target="sm_90"), {"n": 1}, {"n": 5})


@pytest.mark.parametrize(
    "shared", ["C[j] + T.if_then_else(C[j] > 100.0, B[j - 1], 1.0)", "T.if_then_else(n > 100, B[j], C[j])"]
)
def test_an_invariant_keeps_its_value_where_a_hidden_load_does_not_exist(shared):
    func = function("X[n,8] B[4] C[8] Y[n,8]", "", nest("e", "i:4 j:8", f"Y[i, j] = X[i, j] + ({shared})"))
    sch = Schedule(func)
    assert sch.cache_invariants("e", sch.add_unit_loop(sch.get_loops("e")[0]))
    check(sch, func)


def test_a_hidden_division_by_zero_is_not_made_ahead():
    body = "Y[i, j] = T.if_then_else(j > 0, X[i, 7 // j], 0.0)"
    sch = Schedule(func := function("X[4,8] Y[4,8]", "", nest("e", "i:4 j:8", body)))
    refuses(sch, "divide by zero", "reindex_cache_read", "e", "X", "local")
    refuses(sch, "safe to look for", "gather_by_sum", "e", "X")
    assert not sch.copy().cache_loads("e", sch.get_loops("e")[0], "global", "local")
    sch.compute_at(sch.cache_read("e", "X", "local"), sch.get_loops("e")[1])
    check(sch, func)

    body = "if K[i] > 0:\n    if k // K[i] < 2:\n        Y[i] += X[i, k]"
    sch = Schedule(function("X[4,5] K[4]:int32 Y[4]", "", nest("s", "i:4 k:5:R", body, "Y[i] = 0.0")))
    refuses(sch, "may be 0", "unmask_product", "s")


def test_a_hoisted_condition_loads_nothing_that_the_others_hid():
    term = "T.if_then_else(k > i + 1, T.if_then_else(W[i] > 3.0, X[i, k], 0.0), 0.0)"
    sch = Schedule(
        func := function("X[4,5] W[3] Y[4]", "", nest("s", "i:4 k:5:R", f"Y[i] += {term}", "Y[i] = 0.0"))
    )
    sch.hoist_factor("s", "W")
    check(sch, func)
