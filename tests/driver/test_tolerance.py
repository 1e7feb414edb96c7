"""The comparison behind `looprules run` and the tuner allows rounding, and no more."""

import numpy as np
import pytest

import looprules as lr
from looprules import ops
from looprules.driver.tolerance import compare_outputs, tolerance_for
from looprules.tir.dtypes import DType


def agreement(got, expected, dtype="float32", source=None):
    func = lr.parse(f"""
@T.prim_func
def f(X: T.Buffer(({len(got)},), "{source or dtype}"), Y: T.Buffer(({len(got)},), "{dtype}")):
    for i in range({len(got)}):
        Y[i] = T.Cast("{dtype}", X[i])
""")
    got, expected = ([None, np.array(values, DType(dtype).numpy)] for values in (got, expected))
    (found,) = compare_outputs(func, got, expected, tolerance_for(func, got, None))
    return found


def test_the_tolerance_follows_the_coarsest_rounding():
    funcs = [ops.softmax(2, 8, dtype) for dtype in ("bfloat16", "float16", "float32")]
    coarse, middle, fine = (tolerance_for(func, [], None) for func in funcs)
    assert coarse > middle > fine
    assert tolerance_for(ops.softmax(2, 8, "float16", out_dtype="float32"), [], None) == fine
    assert tolerance_for(funcs[2], [], True) == middle
    assert tolerance_for(funcs[2], [np.empty(1 << 24, "int8")], None) > fine


@pytest.mark.parametrize(
    ("got", "expected", "ok"),
    [
        ([1, 2.000001], [1, 2], True),
        ([1, 2.001], [1, 2], False),
        ([1, 1, 1e-7], [1, 1, -1e-7], True),
        ([1e-9, 3e-9], [1e-9, 2e-9], False),
        ([np.nan, -np.inf, 1.000001], [np.nan, -np.inf, 1], True),
        ([np.nan, 1], [1, 1], False),
        ([1, 1], [np.nan, 1], False),
        ([1, 1], [np.inf, 1], False),
        ([-3e38, -3e38, 2], [-3e38, -3e38, 1], False),
        ([0, 1e-20], [0, 0], False),
    ],
)
def test_floats(got, expected, ok):
    assert agreement(got, expected).ok == ok


def test_a_wrong_element_is_named():
    assert str(agreement([1, 5, 3], [1, 2, 3])).endswith("Y[1] is 5.0, not 2.0")


def test_integers_are_exact_unless_they_come_from_floats():
    assert not agreement([2**62 + 1], [2**62], "int64").ok
    assert not agreement([True], [False], "bool").ok
    assert agreement([-1, 5], [0, 5], "int8", source="float32").ok
    assert not agreement([127, 5], [-128, 5], "int8", source="float32").ok
    assert not agreement([1] * 8, [0] * 8, "int8", source="float32").ok
