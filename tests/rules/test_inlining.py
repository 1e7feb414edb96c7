"""Inlining around products: roundings stay in the epilogue, and operands stay plain enough for TMA."""

import pytest
from programs.gemms import program
from support.check_kernel import check_kernel

import looprules as lr


def product(target, left, rows, columns, depth):
    update = f"{target}[i, j] += T.float32({left}[i, r]) * T.float32(W[j, r])"
    return (target.lower(), {"i": rows, "j": columns, "r": depth}, update)


def two_products(n, between):
    square = ([n, n], "bfloat16")
    return program(
        {"X": square, "W": square, "Y": ([n, n], "float32")},
        {"Sums": ([n, n], "float32"), "Rounded": square, "Mid": square},
        product("Sums", "X", n, n, n),
        ("round", {"i": n, "j": n}, "Rounded[i, j] = Sums[i, j]"),
        ("between", {"i": n, "j": n}, f"Mid[i, j] = {between}"),
        product("Y", "Mid", n, n, n),
    )


@pytest.mark.parametrize("between", ["Rounded[i, j]", "T.max(Rounded[i, j], 0) + X[i, j]"])
def test_a_product_stores_its_rounded_sums_and_the_next_keeps_tma(between):
    first, second = lr.explain(two_products(1024, between), target="sm_90").kernels
    assert first.bytes_written == 1024 * 1024 * 2 and first.plan.bulk and second.plan.bulk


def test_the_values_are_kept():
    func = two_products(64, "T.max(Rounded[i, j], 0) + X[i, j]")
    check_kernel(func, lambda *arrays: lr.evaluate(lr.schedule(func, target="sm_90"), *arrays))


@pytest.mark.parametrize(
    ("rows", "columns", "is_kept"), [(4096, 3072, True), (8192, 64, False), (64, 512, False)]
)
def test_a_prologue_gets_a_kernel_only_before_a_large_product_that_reuses_it(rows, columns, is_kept):
    left = ([rows, 768], "bfloat16")
    func = program(
        {"X": left, "R": left, "W": ([columns, 768], "bfloat16"), "Y": ([rows, columns], "float32")},
        {"S": left},
        ("add", {"i": rows, "j": 768}, "S[i, j] = X[i, j] + R[i, j]"),
        product("Y", "S", rows, columns, 768),
    )
    kernels = lr.explain(func, target="sm_90").kernels
    assert (kernels[0].blocks == ("add",)) == is_kept == kernels[is_kept].plan.bulk


@pytest.mark.parametrize(("rows", "launches"), [(1 << 16, 2), (64, 1)])
def test_a_costly_value_for_each_column_is_computed_once_for_a_large_reader(rows, launches):
    matrix, vector = ([rows, 64], "float32"), ([64], "float32")
    func = program(
        {"X": matrix, "Variance": vector, "Y": matrix},
        {"Scale": vector},
        ("scale", {"j": 64}, "Scale[j] = 1 / T.sqrt(Variance[j])"),
        ("apply", {"i": rows, "j": 64}, "Y[i, j] = X[i, j] * Scale[j]"),
    )
    assert len(lr.explain(func, target="sm_90").kernels) == launches
