import math

import numpy as np
import pytest
from programs.gemms import program
from programs.reductions import assert_same, function, nest

import looprules as lr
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


@pytest.mark.parametrize("gate", ["erf", "tanh"])
def test_a_gate_stays_within_its_documented_error(gate, backend):
    def gated(dtype):
        params = {"X": (["n"], "float32"), "Y": (["n"], dtype)}
        return program(params, {}, ("gate", {"i": "n"}, f"Y[i] = 1.0 + T.{gate}(X[i])"))

    assert gate in calls(lr.schedule(gated("float32"))) - calls(lr.schedule(gated("float16")))
    x = np.array([*np.linspace(-6, 6, 2001), -1e30, 1e30, -np.inf, np.inf, np.nan], np.float32)
    got, expected = np.zeros_like(x), 1 + np.array([getattr(math, gate)(value) for value in x])
    lr.build(approximate(gated("float32"), "gate", gates=True), backend=backend)(x, got)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1.2e-5)
    np.testing.assert_allclose(got[x > -2], expected[x > -2], rtol=4e-5)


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
