"""TVMScript in Python files, with real Python around it."""

import math
from types import SimpleNamespace
from typing import TypeVar

import numpy as np
import pytest

from looprules.errors import ParseError
from looprules.script import ir as I
from looprules.script import tir as T
from looprules.script import tirx
from looprules.tir.evaluator import evaluate
from looprules.tir.nodes import IRModule
from looprules.tir.printer import print_stmt

CONFIG = SimpleNamespace(scale=np.float32(0.5))


def gelu(x):
    return 0.5 * x * (1 + T.erf(x / math.sqrt(2)))


def masked(X, i, n):
    return T.if_then_else((i < n - 1) & (i != 0), X[i], 0)


@T.macro
def store_twice(Y, i, value):
    Y[i] = value * 2


def make(size, dtype, activation=None):
    @T.prim_func(private=True)
    def scale(X: T.Buffer((size,), dtype), Y: T.Buffer((size,))):
        for i in range(X.shape[0]):
            with T.block("scale"):
                vi = T.axis.remap("S", [i])
                value = masked(X, vi, X.shape[0]) * CONFIG.scale
                store_twice(Y, vi, value if activation is None else activation(value))

    return scale


def test_constants_helpers_and_macros_are_captured():
    x = np.array([2, 2, -4, 2], "float16")
    assert evaluate(make(4, "float16"), x).tolist() == [0, 2, -4, 0]
    want = [v * (1 + math.erf(v / math.sqrt(2))) for v in (0, 1, -2, 0)]
    np.testing.assert_allclose(evaluate(make(4, np.float16, gelu), x), want, atol=1e-6)


def test_a_module_inside_a_function():
    width, n = 3, TypeVar("n")  # only annotations use these

    @I.ir_module
    class Module:
        @T.prim_func
        def first(X: T.Buffer((n, width))):
            X[0, 0] = 1

        @T.prim_func(s_tir=True)
        def second(X: T.Buffer(("m",))):
            X[0] = T.round(X[0])

    assert isinstance(Module, IRModule)
    assert list(map(str, Module["first"].params[0].shape)) == ["n", "3"]
    assert print_stmt(Module["second"].body) == "X[0] = T.nearbyint(X[0])"


def test_tirx_rounds_to_even():
    @tirx.prim_func
    def func(X: tirx.Buffer((1,))):
        X[0] = tirx.round(X[0])

    assert print_stmt(func.body) == "X[0] = T.nearbyint(X[0])"


@pytest.mark.parametrize(
    ("helper", "message"),
    [
        (lambda x: x if x > 0 else 0, "use T.if_then_else"),
        (lambda x: {}[1], "`helper` raised KeyError"),
        (lambda x: T.call_extern(x), "`T.call_extern` is not supported"),
        (lambda x: None, "expected a number or an expression"),
    ],
)
def test_a_helpers_mistake_is_shown_at_its_call(helper, message):
    with pytest.raises(ParseError, match=rf"test_decorators.py, line \d+: .*{message}") as error:

        @T.prim_func
        def func(X: T.Buffer((1,))):
            X[0] = helper(X[0])

    assert "X[0] = helper(X[0])" in str(error.value)


def test_a_function_without_source():
    with pytest.raises(ParseError, match=r"give its text to looprules\.parse"):
        exec("@T.prim_func\ndef func(): pass", {"T": T})


def test_a_module_without_functions():
    with pytest.raises(ParseError, match="at least one function"):
        I.ir_module(SimpleNamespace)
