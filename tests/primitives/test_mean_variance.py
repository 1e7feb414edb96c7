import numpy as np
import pytest
from programs.reductions import PLAIN, arguments, function, nest

import looprules as lr
from looprules.rules import GeneralReduction, RowPlan

X, MEAN = "X[vi, vk]", "A[vi] / T.float32(m)"
DIVIDE = """
for i in range(n):
    with T.block("mean"):
        vi = T.axis.remap("S", [i])
        A[vi] = A[vi] / T.float32(m)
"""


def pair(x=X, centre=MEAN, square="({d}) * ({d})", guard="", zero="0", between="", loops=PLAIN, **dtypes):
    when = f"if {guard}:\n    " if guard else ""
    term = square.format(d=f"{X} - {centre}")
    total = nest(f"{when}A[vi] += {x}", "A[vi] = 0", name="total")
    return function(
        total, between, nest(f"{when}B[vi] += {term}", f"B[vi] = {zero}", loops, "squares"), **dtypes
    )


PAIRS = {
    "plain": {},
    "power": {"square": "T.pow({d}, 2.0)"},
    "from 3": {"zero": "3"},
    "scaled terms": {"x": f"{X} / T.float32(m)", "centre": "A[vi]"},
    "a stored mean": {"between": DIVIDE, "centre": "A[vi]"},
    "a rounded mean": {"centre": f"T.float32(T.bfloat16({MEAN}))"},
    "masked, so off centre": {"guard": "Keep[vi, vk]"},
    "float64": {"centre": "A[vi] / T.float64(m)", "dtype": "float64"},
}


@pytest.mark.parametrize("case", PAIRS)
def test_one_pass_gives_the_same_values(case):
    sch = lr.Schedule(func := pair(**PAIRS[case]))
    sch.merge_mean_variance("total", "squares")
    assert all(it.kind == "spatial" for it in sch.get("squares").iters)
    for length in (0, 1, 9):
        wanted = arguments(func, 6, length)
        wanted[0][0, :1], wanted[0][1, -1:], wanted[0][2], wanted[1][3] = np.inf, np.nan, 7, False
        got = [array.copy() for array in wanted]
        lr.evaluate(func, *wanted)
        lr.evaluate(lr.parse(sch.func.script()), *got)
        np.testing.assert_array_equal(got[2], wanted[2])
        np.testing.assert_allclose(got[3], wanted[3], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"square": "T.abs({d})"}, "not the square"),
        ({"square": "T.float32(T.float16(({d}) * ({d})))"}, "not the square"),
        ({"x": f"T.abs({X})"}, "the same terms"),
        ({"centre": "T.min(A[vi], 1.0)"}, "not a multiple"),
        ({"centre": "A[0] / T.float32(m)"}, "not a multiple"),
        ({"between": "A[0] = 1\n"}, "not a multiple"),
        ({"between": "X[0, 0] = 1\n"}, "`X` changes"),
        ({"loops": PLAIN.replace("n, m", "n, m // 2")}, "one for one"),
        ({"centre": "A[vi]", "dtype": "float16"}, "float32 or float64"),
    ],
)
def test_refuses(changes, why):
    assert why in lr.checks.why_not_merge_mean_variance(lr.Schedule(pair(**changes)), "total", "squares")


def test_a_kernel_stays_accurate_far_from_zero_and_after_an_outlier():
    args = arguments(func := pair(), 4, 4096)
    x = args[0]
    x[:] = np.random.default_rng(0).standard_normal(x.shape) + 1000
    x[1, :32], x[2], x[3] = 1e6, 1024.5, 1e25 * (x[3] - 1000)
    rules = [GeneralReduction(RowPlan(32, vector=4, hold="stream", steps=2))]
    lr.build(func, rules, "sm_90", "cpu")(*args)
    np.testing.assert_allclose(args[3], [*(x[:3].astype("float64").var(1) * 4096), np.inf], rtol=1e-4)
    assert "merge_mean_variance" in str(lr.explain(func, rules).trace)
    assert "merge_mean_variance" not in str(lr.explain(func, rules, fast_math=False).trace)
