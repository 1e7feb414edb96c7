"""Blocks that nearly belong in one kernel, and chains that could grow without bound."""

import numpy as np
import pytest
from support.builders import function, nest, row_sum
from support.check_kernel import check_kernel, check_rules

import looprules as lr
from looprules.rules import GEMV, Elementwise, GeneralReduction, RowPlan
from looprules.tir.visit import subexprs


def test_a_reduction_over_a_reversed_row_of_the_same_kernel():
    func = function(
        "X[3,40] S[3] Y[3,40] Z[3]",
        "",
        row_sum("S", "X[i, k]", 3, 40),
        nest("y", "i:3 j:40", "Y[i, j] = X[i, j] + S[i]"),
        row_sum("Z", "Y[i, 39 - k]", 3, 40),
    )
    assert len(check_rules(func).launches) == 1


@pytest.mark.parametrize("length", [1, 9])
def test_a_reduction_whose_start_is_stored_by_another_block(length):
    func = function(
        f"X[2,{length}] S[2] Y[2]",
        "",
        nest("start", "i:2", "S[i] = X[i, 0]"),
        row_sum("S", "X[i, k]", 2, length, init=None),
        nest("y", "i:2", "Y[i] = S[i] * 2.0"),
    )
    check_rules(func, GeneralReduction(RowPlan(threads=4, rows=2)))


def test_a_consumer_of_rolled_rows():
    func = function(
        "X[n,m,8] B[n,m,16] Y[n,m]",
        "",
        nest("left", "a:n b:m j:8", "B[a, b, j] = X[a, b, j]"),
        nest("right", "a:n b:m j:8", "B[a, b, 15 - j] = X[a, b, j] + 1.0"),
        nest("sum", "a:n b:m k:16:R", "Y[a, b] = Y[a, b] + B[a, (b + 4) % m, k]", "Y[a, b] = 0.0"),
    )
    check_rules(func, n=2, m=7)


def test_a_scan_along_an_axis_of_one():
    scan = """
        for i, j, k, l in T.grid(2, 1, 6, 9):
            if j == 0:
                Y[i, l, j, k] = X[i, l, j, k]
            else:
                Y[i, l, j, k] = T.max(Y[i, l, j - 1, k], X[i, l, j, k])
    """
    check_rules(function("X[2,9,1,6] Y[2,9,1,6]", "", scan))


@pytest.mark.parametrize(("length", "chunk"), [("n", 64), (300, 1)])
def test_pieces_that_would_be_split_for_ever_are_declined(length, chunk):
    func = function(f"X[2,{length}] Y[2]", "", row_sum("Y", "X[i, k]", 2, length))
    with pytest.raises(lr.ScheduleError, match="must be at least 2, and the row length needs an upper bound"):
        lr.schedule(func, GeneralReduction(RowPlan(32, hold="stream", chunk=chunk)))


def test_a_staged_group_with_a_shorter_member():
    func = function(
        "X[40,16] W[40,3] S[40] Y[40]",
        "",
        row_sum("S", "X[i, k]", 40, 16),
        row_sum("Y", "W[i, k] * S[i]", 40, 3),
    )
    check_rules(func, GeneralReduction(RowPlan(rows=16, repeats=2, staged=True)))


def test_a_batch_of_vectors_of_odd_length():
    dot = nest("dot", "b:3 j:9 k:37:R", "Y[b, j] = Y[b, j] + X[b, k] * W[j, k]", "Y[b, j] = 0.0")
    use = nest("use", "b:3 j:9 k:37:R", "Z[b, j] = Z[b, j] + V[b, j, k] * Y[b, j]", "Z[b, j] = 0.0")
    check_rules(function("X[3,37] W[9,37] V[3,9,37] Y[3,9] Z[3,9]", "", dot, use), GEMV())
    dot = nest("dot", "h:2 b:3 j:9 k:37:R", "Y[h, b, j] += X[h, b, k] * W[h, j, k]", "Y[h, b, j] = 0.0")
    check_rules(function("X[2,3,37] W[2,9,37] Y[2,3,9]", "", dot), GEMV())


def test_rank_zero_in_a_block_of_many_threads():
    func = function("X[] Y[]", "", nest("x", "", "X[()] = X[()] * 2.0"), nest("y", "", "Y[()] = X[()] + 1.0"))
    check_rules(func, Elementwise(RowPlan(rows=32)))


def test_a_consumer_that_is_larger_than_the_product_is_no_epilogue():
    func = function(
        "A[16,16] B[16,16] Y[16,20]",
        "C[16,16]",
        nest("dot", "i:16 j:16 k:16:R", "C[i, j] = C[i, j] + A[i, k] * B[k, j]", "C[i, j] = 0.0"),
        nest("pad", "i:16 j:20", "Y[i, j] = T.if_then_else(j < 16, C[i, j], 1.0)"),
    )
    check_rules(func)


def test_a_ragged_product_whose_output_is_updated_later_is_not_refuted():
    func = function(
        "A[9,67] B[24,67] Y[9,24]",
        "",
        nest("dot", "i:9 j:24 k:67:R", "Y[i, j] = Y[i, j] + A[i, k] * B[j, k]", "Y[i, j] = 0.0"),
        "for i, j in T.grid(9, 23):\n    Y[i, j + 1] = Y[i, j + 1] + Y[i, j]",
    )
    assert lr.verify(lr.schedule(func)).proved


def test_a_width_that_is_a_sum_of_sizes_is_elementwise():
    concat = """
@T.prim_func
def concat(A: T.Buffer(("n", "p")), B: T.Buffer(("n", "q")), Y: T.Buffer(("n", "p + q"))):
    n, p = A.shape
    for i, j in T.grid(n, Y.shape[1]):
        Y[i, j] = A[i, j] if j < p else B[i, j - p]
"""
    kernel = lr.build(lr.schedule(concat, [lr.rules.Elementwise()]), backend="cpu")
    for n, p, q in [(3, 5, 2), (2, 0, 3), (2, 0, 0), (0, 1, 1), (70, 9, 0)]:
        a, b = np.arange(n * p, dtype="f4").reshape(n, p), -np.arange(n * q, dtype="f4").reshape(n, q)
        np.testing.assert_array_equal(kernel(a, b), np.hstack([a, b]))


def chain(count, value):
    nests = (nest(f"b{i}", "j:64", f"X{i + 1}[j] = {value.replace('X', f'X{i}')}") for i in range(count))
    return function(f"X0[64] X{count}[64]", " ".join(f"X{i}[64]" for i in range(1, count)), *nests)


@pytest.mark.parametrize("value", ["T.max(X[j], 0.5 - X[j])", "T.max(X[j], X[(j + 1) % 64])"])
def test_forty_blocks_that_each_read_the_last_twice_do_not_blow_up(value):
    short, long = (sum(1 for _ in subexprs(check_rules(chain(n, value)).func.body)) for n in (10, 40))
    assert long < 8 * short


def test_a_rotation_of_symbolic_length_is_left_out_of_a_whole_arrays_sum():
    func = lr.parse("""
    @T.prim_func
    def f(x: T.handle, d: T.handle, y: T.handle):
        n = T.int32()
        X = T.match_buffer(x, (2, n * 2))
        D = T.match_buffer(d, (2, n * 2))
        Y = T.match_buffer(y, (2, n * 2))
        T.assume(2 <= n and n <= 8)
        for i, j in T.grid(2, n * 2):
            D[i, j] = X[i, j] * 2.0
        total = 0.0
        for i, j in T.grid(2, n * 2):
            total += D[i, j]
        for i, j in T.grid(2, n * 2):
            Y[i, j] = D[i, (j + 4) % (n * 2)] * total
    """)
    assert "refused" not in str(lr.explain(func, target="sm_80"))
    check_kernel(func, lr.build(func, target="sm_80", backend="cpu"), n=5)


@pytest.mark.parametrize("operand", ["D[i, j]", "D[i, j] + D[i + 1, j]"])
def test_an_operand_of_a_stencil_that_a_later_block_overwrites(operand):
    func = function(
        "X[9,48] D[9,48] Y[8,48]",
        "",
        nest("y", "i:8 j:48", f"Y[i, j] = X[i, j] + X[i + 1, j] + {operand}"),
        nest("d", "i:8 j:48", "D[i, j] = Y[i, j] * 2.0"),
    )
    rules = [Elementwise(RowPlan(rows=32, vector=4, tile=(2,))), Elementwise()]
    assert "refused" not in str(lr.explain(func, rules, "sm_90"))
    check_kernel(func, lr.build(func, rules, "sm_90", "cpu"))
