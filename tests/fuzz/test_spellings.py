"""An operator gets the same plans however it is written."""

import pytest
from support.check_kernel import check_kernel

import looprules as lr
from looprules import ops

from .spellings import SPELLINGS, differences, plans

OPERATORS = [
    ops.argmax(64, 2048),
    ops.transpose(256, 512),
    ops.silu_mul(64, 512, "float32"),
    ops.segment_sum(4096, 100, 256),
]


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_keeps_its_plans(seed):

    for name, script, wanted, got in differences(seed):
        assert got == wanted, f"{name}\n{script}"


@pytest.mark.parametrize("func", OPERATORS, ids=lambda func: func.name)
def test_an_operator_keeps_its_plans(func):
    wanted = plans(func, "sm_90")
    for spell in SPELLINGS:
        assert spell(func).body == func.body or plans(spell(func), "sm_90") == wanted, spell.__name__


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        (
            """for i in range(512):
        M[i] = 0.9 * M[i] + 0.1 * X[0, i]
        Y[0, i] -= M[i] * M[i]""",
            "Elementwise",
        ),
        (
            """for f in range(2048):
        M[f // 512] += X[f // 512, f % 512]""",
            "WarpSoftmax",
        ),
        (
            """for i, j in T.grid(4, 4):
        Y[i, j] = 0.0
        for a, b in T.grid(16, 32):
            Y[i, j] += M[i * 16 + a] * X[j, a * 32 + b] * M[64 + i * 32 + b]""",
            "GEMV",
        ),
    ],
    ids=["updates in place", "flat row sum", "three operands with flat indices"],
)
def test_a_spelling_that_needs_tidying(body, rule):
    func = lr.parse(
        f"@T.prim_func\ndef main(X: T.Buffer((4, 512)), M: T.Buffer((512,)), Y: T.Buffer((4, 512))):\n    {body}"
    )
    explanation = lr.explain(func, target="sm_90")
    assert [type(kernel.rule).__name__ for kernel in explanation.kernels] == [rule]
    check_kernel(func, lambda *args: lr.evaluate(explanation.func, *args))
