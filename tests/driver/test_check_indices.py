"""`check_indices=True`: right answers on good data, and on bad an error that names the buffer, with nothing written."""

import pickle
import textwrap

import numpy as np
import pytest

import looprules as lr
from looprules.analysis.index_checker import index_checker

# Each with a good value of `At`, a bad one, and what is then said.
PROGRAMS = {
    "gather": (
        "for i, j in T.grid(4, 8):\n  Y[i, j] = X[At[i], j]",
        [0, 5, 2, 2],
        [0, 6, 2, 2],
        "index 6 on axis 0 of `X`.*extent is 6",
    ),
    "scatter": (
        "for i, j in T.grid(4, 8):\n  row = At[i]\n  Y[row, j] += X[i, j]",
        [0, 3, 2, 2],
        [0, -(2**40), 2, 2],
        f"index {-(2**40)} on axis 0 of `Y`",
    ),
    "masked, twice removed": (
        "for i in range(4):\n  Y[i, 0] = T.if_then_else(At[i] >= 0, X[0, At[At[i]] + 1], 0.0)",
        [-1, 0, 3, 3],
        [-1, 0, 4, 3],
        "index 4 on axis 0 of `At`",
    ),
    "loaded bounds": (
        "for i in range(3):\n  for k in range(At[i], At[i + 1]):\n    Y[i, 0] += X[0, k]",
        [0, 3, 3, 8],
        [0, 3, 3, 9],
        "index 8 on axis 1 of `X`",
    ),
    "a counter in an output": (
        "for i in range(6):\n  if At[1] > i:\n    Y[At[0], 0] = X[i, 0]\n    At[0] += 1",
        [1, 3, 0, 0],
        [1, 4, 0, 0],
        "index 4 on axis 0 of `Y`",
    ),
    "pointer chasing": (
        "p = At[0]\nwhile p != -1:\n  Y[0, 0] += 1.0\n  p = At[p]",
        [2, 0, 3, -1],
        [2, 0, 7, -1],
        "index 7 on axis 0 of `At`",
    ),
    "from floats": (
        'for i in range(4):\n  Y[i, T.Cast("int32", X[0, i] * 0.5 + At[i])] = 1.0',
        [0, 1, 2, 6],
        [0, 1, 2, 7],
        "index 8 on axis 1 of `Y`",
    ),
    "the init of an empty sum": (
        """
        for i, k in T.grid(4, 0):
            with T.block("sum"):
                vi, vk = T.axis.spatial(4, At[i]), T.axis.reduce(0, k)
                with T.init():
                    Y[vi, 0] = 0.0
                Y[vi, 0] += X[0, vk]
        """,
        [0, 1, 2, 3],
        [0, 1, 2, 4],
        "index 4 on axis 0 of `Y`",
    ),
}
X = np.arange(48, dtype="float32").reshape(6, 8)


def function(body):
    head = 'def main(X: T.Buffer(("n", 8)), At: T.Buffer((4,), "int64"), Y: T.Buffer((4, 8))):\n'
    return lr.parse(f"@T.prim_func\n{head}{textwrap.indent(textwrap.dedent(body), '    ')}")


@pytest.mark.parametrize("name", PROGRAMS)
def test_good_and_bad_indices(name, backend):
    body, good, bad, message = PROGRAMS[name]
    kernel = pickle.loads(pickle.dumps(lr.build(function(body), backend=backend, check_indices=True)))
    got, expected = ([X, np.array(good), np.ones((4, 8), "float32")] for _ in range(2))
    at = np.array(bad)
    for call in (kernel, kernel.time):
        with pytest.raises(lr.EvaluationError, match=message):
            call(X, at, got[2])
    assert at.tolist() == bad
    kernel(*got)
    lr.evaluate(kernel.func, *expected)
    np.testing.assert_equal(got, expected)


@pytest.mark.parametrize(
    ("dtype", "index"),
    [("float32", "T.int32(i * s)"), ("int8", "i + s"), ("float32", "i + (4 if s > 1 else 0)")],
)
def test_an_index_that_floats_or_narrow_scalars_decide(dtype, index):
    text = f"""
    @T.prim_func
    def main(X: T.Buffer((5,)), s: T.{dtype}, Y: T.Buffer((4,))):
        for i in range(4):
            Y[i] = X[{index}]
    """
    kernel = lr.build(text, backend="cpu", check_indices=True)
    np.testing.assert_equal(kernel(X[0, :5], 1), lr.evaluate(text, X[0, :5], 1))
    with pytest.raises(lr.EvaluationError, match="on axis 0 of `X`"):
        kernel(X[0, :5], 2)


def test_only_the_indices_are_computed_twice():
    gather = function(PROGRAMS["gather"][0])
    checker = index_checker(gather)
    assert (
        checker.guarded is gather
        and "range(4)" in checker.func.script()
        and "X[" not in checker.func.script()
    )
    assert index_checker(lr.ops.softmax()) is None
    with pytest.raises(lr.Error, match="True or False"):
        lr.build(gather, check_indices="yes")
