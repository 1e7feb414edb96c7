"""By default, an approximation changes a 16-bit output by no more than its rounding."""

import numpy as np
import pytest
from programs.reductions import function, nest

import looprules as lr
from looprules.analysis.approximation.sensitivity import Allowance, harmless_approximations

ROWS = """
for i in range(n):
    with T.block("fold"):
        vi = T.axis.spatial(n, i)
"""
PLAIN, NO_FLUSH, RESCALED = Allowance(), Allowance(exact_exp=True), Allowance(rescale=True)


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("A[vi] = E[vi]", {"exp": PLAIN}),
        ("A[vi] = T.Select(E[vi] > 1, E[vi], T.float32(1))", {"exp": PLAIN}),
        ("A[vi] = T.log1p(E[vi]) + T.log(1 + E[vi])", {"exp": PLAIN}),
        ("A[vi] = X[vi, 0] / (1 + E[vi])", {"exp": PLAIN, "use": PLAIN}),
        ("A[vi] = X[vi, 0] / T.float32(B[vi])", {"exp": PLAIN, "use": PLAIN}),
        ("A[vi] = E[vi] * X[vi, 0]", {"exp": NO_FLUSH}),
        ("A[vi] = E[vi] * 1e30", {"exp": NO_FLUSH}),
        ("A[vi] = E[vi] / X[vi, 0]", {"exp": NO_FLUSH, "use": RESCALED}),
        ("A[vi] = X[vi, 0] / E[vi]", {"use": RESCALED}),
        ("A[vi] = T.log(E[vi])", {}),
        ("A[vi] = T.sin(E[vi] * 100000)", {}),
        ("A[vi] = T.sqrt(1 - E[vi] / 3)", {}),
        ("A[vi] = T.acos(X[vi, 0] / X[vi, 1]) + T.fmod(E[vi], 2)", {}),
        ("A[vi] = T.Select(E[vi] > 1, E[vi], T.float32(0))", {}),
        ("if E[vi] / 3 >= 1:\n    A[vi] = 1", {}),
        ("X[vi, 0] = E[vi]\nA[vi] = 0", {}),
        ("e = E[vi] * 2\nX[vi, 0] = e\nA[vi] = 0", {}),
        ("A[vi] = T.float16(E[vi] > 1)", {}),
        ("A[vi] = X[vi, T.int32(E[vi])]", {}),
        ("A[vi] = T.round(E[vi] / X[vi, 0])", {}),
    ],
)
def test_what_each_use_allows(use, expected):
    first = 'E = T.alloc_buffer((n,), "float32")' + nest("E[vi] = T.exp(T.float32(B[vi]))", None, ROWS, "exp")
    func = function(first, nest(use, None, ROWS, "use"), out="float16")
    assert harmless_approximations(func) == expected


def softmax(start='T.min_value("float32")', x="X[vi, vk]", term="T.exp(X[vi, vk] - M[vi])", between=""):
    return function(
        "M = T.alloc_buffer((n,))\nS = T.alloc_buffer((n,))",
        nest(f"M[vi] = T.max(M[vi], {x})", f"M[vi] = {start}", name="max"),
        between,
        nest(f"S[vi] += {term}", "S[vi] = 0", name="sum"),
        nest("A[vi] = T.exp(X[vi, 0] - M[vi]) / S[vi]", None, ROWS, "divide"),
        out="float16",
    )


MASKED_TERM = "T.Select(Keep[vi, vk], T.exp(X[vi, vk] - M[vi]), T.float32(0))"


@pytest.mark.parametrize(
    ("changes", "is_softmax"),
    [
        ({}, True),
        ({"start": "X[vi, 0]"}, True),
        ({"term": "T.float32(T.float16(T.exp((X[vi, vk] - M[vi]) * 0.3)))"}, True),
        ({"x": "T.Select(Keep[vi, vk], X[vi, vk], T.float32(-1e30))", "term": MASKED_TERM}, True),
        ({"x": "T.Select(Keep[vi, vk], X[vi, vk], T.float32(-1))", "term": MASKED_TERM}, False),
        ({"term": MASKED_TERM}, False),
        ({"start": "0"}, False),
        ({"x": "T.abs(X[vi, vk])"}, False),
        ({"term": "T.exp(X[vi, vk] - M[0])"}, False),
        ({"between": "X[0, 0] = -100\n"}, False),
    ],
)
def test_only_a_true_softmax_has_a_sum_that_cannot_be_tiny(changes, is_softmax):
    expected = {"sum": PLAIN, "divide": PLAIN} if is_softmax else {"divide": RESCALED}
    assert harmless_approximations(softmax(**changes)) == expected


COUNTS = np.arange(1, 65, dtype="float32")
NAIVE_SUM = """
    for i, k in T.grid(64, 8):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Sum[vi] = 0.0
            Sum[vi] += T.exp(X[vi] - Z[vk])
"""


@pytest.mark.parametrize(
    ("values", "x", "z"),
    [
        (
            ["T.Select(X[i] / Z[i] >= 1.0, 1.0, 0.0)", "T.acos(X[i] / Z[i])", "T.sqrt(X[i] / Z[i] - 1)"],
            COUNTS,
            COUNTS,
        ),
        (["X[i] / Z[i]", "T.exp(-90 - X[i]) / Z[i]"], COUNTS * 1e-41, COUNTS[::-1] * 1e-41),
        (
            ["T.exp(X[i]) / Sum[i]", "T.log(Sum[i])", "T.exp(X[i]) * T.exp(-X[i] - 10)"],
            -88 - COUNTS / 16,
            COUNTS * 0,
        ),
        (["T.exp(X[i]) / (1 + T.exp(X[i]))", "Z[i] / (1 + T.exp(X[i]))"], 87 + COUNTS / 40, COUNTS * 1e36),
    ],
    ids=["exact quotients", "tiny divisors", "subnormal exponentials", "huge exponentials"],
)
def test_kernels_agree_with_the_evaluator_at_the_edges(values, x, z):
    """Each value has a block of its own, since a block is approximated as a whole."""
    func = lr.parse(
        f"""
@T.prim_func
def main(X: T.Buffer((64,)), Z: T.Buffer((64,)), Y: T.Buffer(({len(values)}, 64), "float16")):
    Sum = T.alloc_buffer((64,)){NAIVE_SUM}"""
        + "".join(f"    for i in range(64):\n        Y[{n}, i] = {value}\n" for n, value in enumerate(values))
    )
    got, wanted = (np.zeros((len(values), 64), "float16") for _ in range(2))
    lr.build(func, backend="cpu", target="sm_90")(x, z, got)
    lr.evaluate(func, x, z, wanted)
    assert np.isfinite(wanted).all()
    np.testing.assert_allclose(got, wanted, rtol=1e-3)


def test_a_sigmoid_shows_its_flush_in_the_ir():
    scheduled = lr.schedule(lr.ops.linear(64, 64, 64, activation="silu"), target="sm_90")
    assert "T.fast_reciprocal_ftz" in scheduled.script()
    for text, flushes in ((scheduled.script(), True), (scheduled.script().replace("_ftz", ""), False)):
        assert ("rcp.approx.ftz" in lr.emit_cuda(text, "sm_90").source) == flushes


def test_an_inlined_quotient_is_the_same_for_all_its_readers():
    """The maximum is an output, so it is exact. One ulp of a masked score would be 64 in the exponent."""
    func = lr.parse("""
@T.prim_func
def main(X: T.Buffer((4, 64)), Top: T.Buffer((4,)), Y: T.Buffer((4, 64), "float16")):
    Score = T.alloc_buffer((4, 64))
    for i, j in T.grid(4, 64):
        Score[i, j] = X[i, j] / 3.0
    for i in range(4):
        Top[i] = T.min_value("float32")
        for k in range(64):
            Top[i] = T.max(Top[i], Score[i, k])
    for i, j in T.grid(4, 64):
        Y[i, j] = T.exp(Score[i, j] - Top[i])
""")
    x = np.full((4, 64), -1e9, "float32") * np.float32([[1], [2.3], [5], [7]])
    np.testing.assert_array_equal(lr.build(func, backend="cpu", target="sm_90")(x)[1], 1)
