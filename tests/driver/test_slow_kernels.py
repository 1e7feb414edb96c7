"""A kernel that leaves the GPU idle is reported once, with the reason and a way out, and no other is."""

import warnings

import numpy as np
import pytest

import looprules as lr


def function(body, size="4096"):
    shape = f"({size},)"
    params = f'X: T.Buffer({shape}), At: T.Buffer({shape}, "int32"), Y: T.Buffer({shape}), H: T.Buffer((1,), "float16")'
    return lr.parse(f"@T.prim_func\ndef main({params}):\n    for i in range(X.shape[0]):\n        {body}")


@pytest.mark.parametrize(
    ("body", "reason", "way_out"),
    [
        ("H[0] += T.float16(X[i])", "rounds `H` to 16 bits", "accumulate in float32"),
        ("Y[At[i]] = Y[At[4095 - i]] + X[i]", "depends on the data", "T.distinct"),
        ("Y[i] = T.tanh(Y[T.max(i - 1, 0)] + Y[i // 2]) + X[i]", "carries a dependence", "linear recurrence"),
    ],
)
def test_build_and_explain_give_the_reason_and_a_way_out(body, reason, way_out):
    explanation = lr.explain(function(body), target="sm_90")
    assert reason in explanation.kernels[0].slow and "SLOW" in str(explanation)
    with pytest.warns(UserWarning, match=rf"(?s)leaves most of the GPU idle.*{reason}.*Way out: .*{way_out}"):
        lr.build(function(body), target="sm_90", backend="cpu")


def test_one_warning_serves_all_variants():
    kernel = lr.build(function("H[0] += T.float16(X[i])", '"n"'), target="sm_90", backend="cpu")
    with pytest.warns(UserWarning) as caught:
        for n in (0, 8, 2000, 70000):
            x = np.zeros(n, "float32")
            kernel.compile_for(x, np.zeros(n, "int32"), x.copy(), np.zeros(1, "float16"))
    assert len(caught) == 1


@pytest.mark.parametrize("body", ["Y[i // 2048] += X[i]", "Y[At[i]] += X[i]", "Y[i] = X[At[i]]"])
def test_a_good_kernel_is_not_reported(body):
    with warnings.catch_warnings(action="error"):
        lr.build(function(body), target="sm_90", backend="cpu")
