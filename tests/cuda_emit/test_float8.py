"""The 8-bit floats: casts as ml_dtypes has them, and arithmetic in float32."""

import ml_dtypes
import numpy as np
import pytest
from support.check_kernel import check_rules

import looprules as lr
from looprules.runtime.arrays import dlpack

FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]


def casts(dtype, others):
    params = "".join(
        f'{t}: T.Buffer((n,), "{t}"), from_{t}: T.Buffer((n,), "{dtype}"), to_{t}: T.Buffer((256,), "{t}"), '
        for t in others
    )
    loops = "".join(
        f"\n    for i in range(n):\n        from_{t}[i] = {t}[i]"
        f"\n    for i in range(256):\n        to_{t}[i] = T.reinterpret('{dtype}', T.uint8(i))"
        for t in others
    )
    return lr.parse(f"n = T.int32()\n@T.prim_func\ndef main({params}):{loops}")


@pytest.mark.parametrize("dtype", FLOAT8)
def test_casts_are_those_of_ml_dtypes(dtype, backend):
    every = np.arange(256, dtype="uint8").view(dtype)
    with np.errstate(all="ignore"):
        grid = np.sort(every.astype("float64"))
        ties = np.concatenate([(grid[1:] + grid[:-1]) / 2, [464, -464, 61440, -61440, 1e30, np.inf, -np.inf]])
        values = np.concatenate([grid, ties, ties * (1 + 2.0**-20), ties * (1 - 2.0**-20)])
        others = ["float16", "bfloat16", "float32", "float64", *(t for t in FLOAT8 if t != dtype)]
        wanted = [
            x for t in others for x in (values.astype(t), values.astype(t).astype(dtype), every.astype(t))
        ]
    func = casts(dtype, others)
    for run in (lr.build(func, backend=backend), lambda *args: lr.evaluate(func, *args)):
        arrays = [x if n % 3 == 0 else np.ones_like(x) for n, x in enumerate(wanted)]
        run(*arrays)
        for got, expected in zip(arrays, wanted, strict=True):
            np.testing.assert_array_equal(got.astype("float64"), expected.astype("float64"))


def typed(expression):
    params = (
        'A: T.Buffer((1,), "float8_e4m3fn"), B: T.Buffer((1,), "float8_e5m2"), H: T.Buffer((1,), "float16")'
    )
    return (
        lr.parse(f"@T.prim_func\ndef main({params}):\n    x = {expression}\n    H[0] = x").body[0].value.dtype
    )


def test_only_a_choice_keeps_eight_bits():
    widened = [
        "A[0] * A[0]",
        "A[0] + B[0]",
        "-A[0]",
        "T.abs(A[0])",
        "T.exp(B[0])",
        "T.Select(A[0] < 1, A[0], 17)",
    ]
    assert {typed(expression) for expression in widened} == {"float32"}
    assert typed("A[0] * H[0]") == "float16"
    assert typed("T.if_then_else(A[0] < 1, A[0], 0)") == "float8_e4m3fn"
    with pytest.raises(lr.Error, match="has no infinity"):
        typed("T.infinity('float8_e4m3fn')")


@pytest.mark.parametrize(
    "update",
    [
        "Y[vi] += X[vi, vk]",
        "Y[vi] = T.max(Y[vi], X[vi, vk])",
        "if X[vi, vk] > Y[vi]: Y[vi] = X[vi, vk]; At[vi] = vk",
    ],
)
def test_a_reduction_into_eight_bits_rounds_at_each_step(update):
    func = lr.parse(f"""
@T.prim_func
def main(X: T.Buffer((3, 200), "float8_e4m3fn"), Y: T.Buffer((3,), "float8_e4m3fn"), At: T.Buffer((3,), "int32")):
    for i, k in T.grid(3, 200):
        with T.block("fold"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Y[vi] = -4
                At[vi] = 0
            {update}
""")
    check_rules(func)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_torch_tensors_go_in_and_come_out(dtype):
    torch = pytest.importorskip("torch")
    x = torch.linspace(-3, 3, 35).reshape(5, 7).to(getattr(torch, dtype))
    y = lr.build(lr.ops.transpose(5, 7, dtype), backend="cpu")(x)
    assert y.dtype == x.dtype and torch.equal(y.float(), x.float().T)
    assert dlpack.export(x).type.dtype == np.dtype(getattr(ml_dtypes, dtype)).name
