import pytest
from programs.reductions import assert_same, function, nest

from looprules.primitives.hardware.approximate import approximate
from looprules.tir.nodes import Call
from looprules.tir.visit import subexprs

ROWS = """
for i in range(n):
    with T.block("fold"):
        vi = T.axis.spatial(n, i)
"""


def calls(func):
    return {expr.op for expr in subexprs(func.body) if isinstance(expr, Call)}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("value", "tanh", "expected"),
    [
        ("T.exp(B[vi])", False, {"fast_exp"}),
        ("A[vi] / B[vi]", False, {"fast_reciprocal"}),
        ("B[vi] / 3", False, set()),
        ("T.sigmoid(B[vi])", False, {"fast_exp", "fast_reciprocal_ftz"}),
        ("B[vi] / (1 + T.exp(-B[vi]))", False, {"fast_exp", "fast_reciprocal_ftz"}),
        ("T.exp(B[vi]) / (1 + T.exp(B[vi]))", False, {"fast_exp", "fast_reciprocal"}),
        ("T.sigmoid(B[vi])", True, {"fast_tanh"}),
        ("T.tanh(B[vi])", True, {"fast_tanh"}),
    ],
)
def test_rewrites(value, tanh, expected, dtype):
    func = function(nest(f"A[vi] = {value}", loops=ROWS), dtype=dtype)
    after = approximate(func, "fold", tanh)
    assert calls(after) == expected and " / " not in after.script()
    assert_same(func, after, 2e-3 if dtype == "float16" else 1e-6)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ("T.exp(B[vi]) / A[vi]", "float64"),
        ("B[vi] / T.float32(n * m)", "float32"),
        ("B[vi] / T.float32(1e-40)", "float32"),
        ("T.tanh(B[vi])", "float32"),
    ],
)
def test_leaves_exact(value, dtype):
    func = function(nest(f"A[vi] = {value}", loops=ROWS), dtype=dtype)
    assert approximate(func, "fold") is func
