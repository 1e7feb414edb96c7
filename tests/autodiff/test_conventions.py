"""Signatures, masks, ties and refusals, as the manual gives them."""

import textwrap

import numpy as np
import pytest

import looprules as lr
from looprules import ops

NAN = np.nan


def function(body, params="X: T.Buffer((4,)), Y: T.Buffer((4,))"):
    return lr.parse(f"@T.prim_func\ndef f({params}):\n{textwrap.indent(textwrap.dedent(body), '    ')}")


def gradient(func, **arrays):
    backward = lr.grad(func)
    given = (np.asarray(arrays[p.name], p.dtype.numpy) for p in backward.params if p.name in arrays)
    return lr.evaluate(backward, *given)


def names(func):
    return " ".join(param.name for param in func.params)


def test_it_takes_only_what_it_needs():
    assert names(lr.grad(ops.transpose())) == "dY dX"
    assert names(lr.grad(ops.linear(), wrt="W")) == "X dY dW"
    assert names(lr.grad(ops.linear(bias=True, activation="relu"), wrt=["Bias", "X"])) == "W Y dY dBias dX"
    assert names(lr.grad(ops.topk())) == "X At dBest dX"  # Only X tells the length of a row.


def test_a_scalar_has_a_gradient_on_request():
    func = function(
        "for i in range(4):\n    Y[i] = a * X[i]", "a: T.float32, X: T.Buffer((4,)), Y: T.Buffer((4,))"
    )
    assert names(lr.grad(func)) == "a dY dX"
    assert lr.evaluate(lr.grad(func, "a"), np.float32([1, 2, 3, 4]), np.ones(4, "float32")) == 10


def test_an_update_in_place_is_differentiated_by_the_old_values():
    func = function("for i in range(4):\n    X[i] = X[i] * X[i]", "X: T.Buffer((4,))")
    assert names(lr.grad(func)) == "X dX d_X"
    assert gradient(func, X=[1, 2, 3, 4], dX=[1, 1, 1, 2]).tolist() == [2, 4, 6, 16]


def test_an_input_with_no_effect_gets_zeros():
    func = function("for i in range(4):\n    Y[i] = T.floor(X[i])")
    assert gradient(func, dY=[1] * 4).tolist() == [0] * 4


@pytest.mark.parametrize(
    "use",
    [
        "for i in range(4):\n    Y[i] = T.sqrt(X[i]) if X[i] > 0.0 else 0.0",
        "for i in range(4):\n    Y[i] = T.sqrt(T.max(X[i], 0.0))",
        "for i in range(4):\n    Y[i] = Root[i] if X[i] > 0.0 else 0.0",
        "for i in range(4):\n    Y[i] = T.max(Root[i], 0.0)",
        "for i in range(4):\n    Y[i] = Root[3] * 0.25",
        "for i in range(4):\n    Y[i] = 0.0\n    if X[i] > 0.0:\n        Y[i] = Root[i]",
        "for i in range(4):\n    Y[i] = 0.0\nfor i in range(4):\n    Y[0] = T.max(Y[0], Root[i])",
        "for i in range(4):\n  Y[i] = 0.0\n  for k in range(4):\n    if X[k] > 0.0:\n      Y[i] += Root[k] / 4",
    ],
)
def test_no_nan_comes_from_what_is_not_selected(use):
    func = function(f"Root = T.alloc_buffer((4,))\nfor i in range(4):\n    Root[i] = T.sqrt(X[i])\n{use}")
    x = np.float32([-1, 0, NAN, 4])
    assert gradient(func, X=x, Y=lr.evaluate(func, x), dY=[1] * 4).tolist() == [0, 0, 0, 0.25]


def test_keys_past_the_length_may_hold_anything():
    q, k, v, seed = np.random.default_rng(0).standard_normal((4, 2, 1, 3, 4))
    func = ops.attention(2, 1, 3, 3, 4, "float32", lengths=True)
    clean = gradient(func, Q=q, K=k, V=v, Lengths=[2, 0], dOut=seed)
    k[0, :, 2:] = v[0, :, 2:] = k[1] = v[1] = NAN
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(gradient(func, Q=q, K=k, V=v, Lengths=[2, 0], dOut=seed), clean)


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("for i in range(4):\n    Y[i] = T.max(X[i], 2.0)", [0, 0, 1, 1]),
        ("for i in range(4):\n    Y[i] = T.max(X[i], X[3])", [0, 0, 0.5, 3.5]),
        ("for i in range(4):\n    Y[i] = T.abs(X[i])", [0, 1, 1, 1]),
        (
            "for i in range(4):\n    Y[i] = -9.0\nfor k in range(4):\n    Y[0] = T.max(Y[0], X[k])",
            [0, 0, 1, 0],
        ),
        ("for i in range(4):\n    Y[i] = 1.0\nfor k in range(4):\n    Y[0] = Y[0] * X[k]", [18, 0, 0, 0]),
    ],
)
def test_ties_and_zeros(body, want):
    assert gradient(function(body), X=[0, 2, 3, 3], dY=[1] * 4).tolist() == want


@pytest.mark.parametrize(
    ("func", "wrt", "message"),
    [
        (ops.argmax(), None, "argmax: it has no float output"),
        (ops.embedding(), "Ids", "'Ids' is none: those of embedding are Table"),
        (ops.softmax(), "Y", "'Y' is none"),
        (ops.softmax(), 0, "0 is none"),
        (ops.softmax(), [], "`wrt` is empty"),
        (
            function("for i in range(4):\n    Y[i] = X[i]\n    while Y[i] > 1.0:\n        Y[i] = Y[i] * 0.5"),
            None,
            "block `Y.*`: a `while` loop has no bound",
        ),
        (
            function(
                'for i in range(4):\n    Y[i] = T.reinterpret("float32", T.reinterpret("int32", X[i]) >> 1)'
            ),
            None,
            "block `Y`: `T.reinterpret` takes the bits",
        ),
        (
            function(
                "for i in range(4):\n    for k in range(N[i]):\n        X[i] = T.sin(X[i])",
                'N: T.Buffer((4,), "int32"), X: T.Buffer((4,))',
            ),
            "X",
            "block `X`: each step of loop `k` must be kept",
        ),
    ],
)
def test_refusals(func, wrt, message):
    with pytest.raises(lr.GradientError, match=message):
        lr.grad(func, wrt)


def test_a_while_loop_that_no_gradient_passes_through_is_run_again():
    func = function("""
        for i in range(4):
            count = 0
            while T.float32(count) < X[i]:
                count += 1
            Y[i] = X[i] * T.float32(count)""")
    assert gradient(func, X=[0.5, 1.5, 2.5, -1], dY=[1] * 4).tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("func", "rules"),
    [
        (ops.softmax(64, 256), ["WarpSoftmax"]),
        (ops.cumsum(4, 8192), ["Scan"]),
        (ops.linear(256, 256, 64), ["Matmul", "Matmul"]),
    ],
)
def test_the_default_rules_know_the_result(func, rules):
    kernels = lr.explain(lr.grad(func)).kernels
    assert [type(kernel.rule).__name__ for kernel in kernels] == rules
    assert lr.verify(lr.grad(func)).proved
