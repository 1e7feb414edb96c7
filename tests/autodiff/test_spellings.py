"""Gradients of loops as people write them, against finite differences."""

import textwrap

import numpy as np
import pytest

import looprules as lr
from looprules.tir.functions import FLOAT_FUNCTIONS
from tests.fuzz.gradients import compare_with_differences

HEADER = """
@T.prim_func
def f(
    X: T.Buffer(("n", 6)), W: T.Buffer((6, 6)), At: T.Buffer((6,), "int32"), Y: T.Buffer(("n", 6))
):
    n = T.meta_var(X.shape[0])
    for i, j in T.grid(n, 6):
        Y[i, j] = X[i, j] * W[0, j]
"""

PROGRAMS = {
    "linear_scan": """
        for i in range(n):
            h = W[1, 1]
            for t in range(6):
                h = T.sigmoid(Y[i, t]) * h + X[i, t]
                Y[i, t] = T.max(h, 0.0)""",
    "second_order_filter": """
        for i in range(n):
            for t in range(2, 6):
                Y[i, t] = W[1, 0] * Y[i, t - 1] + W[1, 1] * Y[i, t - 2] + X[i, t]""",
    "recurrent_network": """
        H = T.alloc_buffer((6,))
        Next = T.alloc_buffer((6,))
        for j in range(6):
            H[j] = 0.0
        for t in range(n):
            for j in range(6):
                s = X[t, j]
                for k in range(6):
                    s += W[j, k] * H[k]
                Next[j] = T.tanh(s)
            for j in range(6):
                H[j] = Next[j]
                Y[t, j] = H[j]""",
    "triangular_solve": """
        for i, j in T.grid(n, 6):
            for k in range(j):
                Y[i, j] -= W[j, k] * Y[i, k]""",
    "wavefront": """
        for i in range(1, n):
            for j in range(1, 6):
                Y[i, j] += T.min(Y[i - 1, j], Y[i, j - 1])""",
    "running_variance": """
        for i in range(n):
            mean = 0.0
            for j in range(6):
                delta = X[i, j] - mean
                mean += delta / T.float32(j + 1)
                Y[i, 0] += delta * (X[i, j] - mean)""",
    "online_softmax": """
        for i in range(n):
            top = T.float32("-inf")
            total = 0.0
            for j in range(6):
                new = T.max(top, X[i, j])
                total = total * T.exp(top - new) + T.exp(X[i, j] - new)
                top = new
            Y[i, 0] = top + T.log(total)""",
    "maximum_that_is_no_shift": """
        for i in range(n):
            top = X[i, 0]
            for j in range(6):
                if X[i, j] > top:
                    top = X[i, j]
            for j in range(6):
                Y[i, j] = T.exp(X[i, j] - top)""",
    "product": """
        for i, j, k in T.grid(n, 2, 3):
            Y[i, 0] *= X[i, j * 3 + k]""",
    "value_at_argmax": """
        for i in range(n):
            best = T.float32("-inf")
            at = 0
            for j in range(6):
                if X[i, j] > best:
                    best = X[i, j]
                    at = j
            Y[i, at] = best * W[at, 0]""",
    "overlapping_stores": """
        for i, j in T.grid(n, 4):
            Y[i, j + 1] = X[i, j] * 2.0
            Y[i, j] = W[j, 0]
            Y[i, j + 2] = X[i, j] * 3.0""",
    "stencil_in_place": """
        for i, j in T.grid(n, 5):
            Y[i, j] = Y[i, j] * Y[i, j + 1]""",
    "scatters": """
        for i, j in T.grid(n, 6):
            Y[i, At[j]] = X[i, j] * X[i, j]
        for i, j in T.grid(n, 6):
            Y[i, At[5 - j]] = T.max(Y[i, At[5 - j]], W[j, 0])""",
    "segments": """
        for i, s in T.grid(n, 5):
            for k in range(At[s], At[s + 1]):
                Y[i, s] += X[i, k] * W[k, At[k]]
            for k in range(At[s], At[s + 1]):
                Y[i, s] = T.max(Y[i, s], X[i, k])""",
    "grouped_product": """
        for g in range(5):
            for j in range(At[g], At[g + 1]):
                for c in range(3):
                    Y[c, j] = 0.0
                    for k in range(3):
                        Y[c, j] += X[k, j] * W[g, c + k]""",
    "search_then_interpolate": """
        for i, j in T.grid(n, 6):
            k = 0
            while k < 4 and W[0, k] < X[i, j]:
                k += 1
            Y[i, j] = W[1, k] + (X[i, j] - W[0, k]) * W[1, k + 1]""",
    "resizing": """
        Large = T.alloc_buffer((20, 23))
        for i, j in T.grid(20, 23):
            at = T.float32(i) * 0.25
            low = T.Cast("int32", at)
            Large[i, j] = W[low, j * 6 // 23] * (at - T.float32(low)) + W[low + 1, T.min(T.abs(j - 3), 5)]
        for i, j, k in T.grid(n, 20, 23):
            Y[i, 0] += T.sin(Large[j, k]) * X[i, T.min(k, 5)]""",
    "repeats_and_reshapes": """
        for f in range(n * 6):
            Y[f // 6, f % 6] += X[f % n, f // n] * W[f % 6 // 4, f % 6 * 5 // 6] * W[f % 6, f % 6]""",
}


def program(body):
    return lr.parse(HEADER + textwrap.indent(textwrap.dedent(body), "    "))


def arguments(n=4):
    rng = np.random.default_rng(0)
    at = np.int32([0, 2, 2, 5, 1, 4])
    return [rng.standard_normal((n, 6)), rng.standard_normal((6, 6)), at, np.zeros((n, 6))]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(name):
    assert compare_with_differences(program(PROGRAMS[name]), arguments()) == 2


def test_every_function_and_operator():
    a, b = "T.sigmoid(X[i, j]) * 0.9", "W[1, j] * W[1, j] + 0.5"
    calls = [f"T.{name}({', '.join([a, b, a][:count])})" for name, count in FLOAT_FUNCTIONS.items()]
    calls = [call for call in calls if "tf32" not in call]  # It rounds, which differences cannot follow.
    calls = [call.replace("acosh(", "acosh(1.5 + ") for call in calls]
    calls += ["T.abs(X[i, j])", "T.pow(X[i, j], 2.0)"]
    lines = "".join(f"\n    Y[i, j] += {call}" for call in calls)
    assert compare_with_differences(program(f"for i, j in T.grid(n, 6):{lines}"), arguments()) == 2


def test_a_scheduled_function():
    func = lr.schedule(lr.ops.rms_norm(2, 8, "float32"))
    x, weight = np.random.default_rng(0).random((2, 2, 8))
    assert compare_with_differences(func, [x, weight[0], np.ones((2, 8))]) == 2


def test_the_gradient_of_a_gradient():
    backward = lr.grad(lr.ops.softmax(dtype="float32"))
    assert [param.name for param in lr.grad(backward).params] == ["X", "dY", "ddX", "d_X", "ddY"]
    assert compare_with_differences(backward, list(np.random.default_rng(0).random((3, 2, 5)))) == 2
