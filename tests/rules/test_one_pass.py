"""Which programs the default rules read once: sums both ways, a mean with its variance, and windows."""

import numpy as np
import pytest
from programs import row_kinds
from support.builders import function, nest
from support.check_kernel import check_kernel, check_rules

import looprules as lr
from looprules.rules import Elementwise, GeneralReduction, Reduction, RowPlan, default_rules

ROW = nest("row", "i:n j:64:R", "R[i] += X[i, j]", "R[i] = 0.0")
COLUMN = nest("column", "j:64 i:n:R", "C[j] += X[i, j]", "C[j] = 0.0")
WEIGHTED = nest("column", "j:64 i:n:R", "C[j] += X[i, j] * W[i]", "C[j] = 0.0")
DOUBLE = nest("double", "i:n j:64", "X[i, j] = X[i, j] * 2.0")
CENTRE = nest("centre", "i:n j:64", "X[i, j] = X[i, j] - C[j]")


def both_ways(*nests):
    return function("X[n,64] W[n] R[n] C[64]", "", *nests)


def first_kernel(func, *rules):
    return lr.explain(func, [*rules, *default_rules()], "sm_90").kernels[0]


@pytest.mark.parametrize(
    ("nests", "blocks"),
    [
        ((ROW, COLUMN), "row column"),
        ((WEIGHTED, ROW), "column row"),
        ((DOUBLE, COLUMN, ROW), "double column row"),
        ((DOUBLE, COLUMN), "double column"),
        ((ROW, COLUMN, CENTRE), "row column"),
        ((COLUMN, CENTRE, ROW), "column centre"),
    ],
)
def test_column_sums_join_the_rows_unless_those_need_them(nests, blocks):
    assert first_kernel(both_ways(*nests)).blocks == tuple(blocks.split())


@pytest.mark.parametrize("n", [0, 1, 301])
def test_any_number_of_rows(n):
    check_rules(both_ways(DOUBLE, WEIGHTED, ROW), GeneralReduction(RowPlan(16, 2, 4, blocks=3)), n=n)


def test_a_stored_value_and_its_column_sums_take_one_pass_at_any_number_of_rows():
    assert check_rules(
        both_ways(DOUBLE, COLUMN), GeneralReduction(RowPlan(16, 2, 4, blocks=3)), n=29
    ).workspace


def test_an_exact_sigmoid_is_computed_once():
    hidden = "X[i, j] * T.sigmoid(X[i, j])"
    func = function(
        "X[8,64] Peak[8] Q[8,64]:int32",
        "",
        nest("peak", "i:8 j:64:R", f"Peak[i] = T.max(Peak[i], {hidden})", "Peak[i] = 1.0"),
        nest("round", "i:8 j:64", f"Q[i, j] = T.Cast('int32', T.nearbyint({hidden} / Peak[i]))"),
    )
    assert check_rules(func).source.count("lr_sigmoid(X") == 1


def test_quotients_by_a_shared_scale_round_as_divisions_do(backend):
    clamped = "T.min(T.max(T.nearbyint(X[i, j] / Scale[i]), -127.0), 127.0)"
    func = function(
        "X[256,256] Scale[256] Q[256,256]:int8", "", nest("round", "i:256 j:256", f"Q[i, j] = {clamped}")
    )
    random = np.random.default_rng(0)
    scale = np.ldexp(random.uniform(-2, 2, 256), random.integers(-140, 120, 256)).astype("float32")
    x = (np.arange(256) - 127.5).astype("float32") * scale[:, None]  # Each is on a tie, or next to one.
    x[0, :2], scale[1], scale[2] = (np.inf, -np.inf), 0, np.inf
    kernel, arguments = lr.build(func, backend=backend), [x, scale, np.zeros((256, 256), "int8")]
    assert "lr_divide_by_shared" in kernel.compile_for(*arguments).source
    check_kernel(func, kernel, arguments)


def test_a_plan_without_blocks_leaves_the_columns_alone():
    assert first_kernel(both_ways(ROW, COLUMN), GeneralReduction(RowPlan(16, 2, 4))).blocks == ("row",)


def test_a_very_long_layer_norm_reads_its_rows_twice():
    kernels = lr.explain(lr.ops.layer_norm(4, 1 << 22), target="sm_90").kernels
    assert sum(kernel.bytes_read >= 4 << 23 for kernel in kernels) == 2


def test_overlapping_windows_get_tiles():
    assert first_kernel(row_kinds.STENCIL).plan.tile
    assert first_kernel(lr.ops.max_pool2d(8, 64, 64, 64, window=3, stride=2)).plan.tile
    assert not first_kernel(lr.ops.max_pool2d(8, 64, 64, 64, window=2)).plan.tile


@pytest.mark.parametrize(
    ("rule", "func", "why"),
    [
        (Elementwise(RowPlan(tile=(2,))), row_kinds.CONCAT, "no windows"),
        (Elementwise(RowPlan(steps=2, tile=(2,))), row_kinds.STENCIL, "can set only"),
        (Elementwise(RowPlan(tile=(64, 64))), row_kinds.STENCIL, "too much of `X`"),
        (Reduction(RowPlan(blocks=2)), row_kinds.COLUMN_SUM, "along memory"),
        (GeneralReduction(RowPlan(blocks=2)), both_ways(ROW.replace("64", "n")), "no bound"),
    ],
)
def test_a_plan_that_does_not_fit_is_declined(rule, func, why):
    assert why in dict(first_kernel(func, rule).declined)[rule]
