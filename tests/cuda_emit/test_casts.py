import numpy as np

import looprules as lr

# Each is just above the midpoint of two bfloat16s, by less than float32 can hold.
ABOVE_A_TIE = {"int32": 24, "uint32": 31, "int64": 60, "uint64": 63}


def test_a_wide_integer_rounds_once_to_bfloat16():
    numbers = {dtype: 2**power + 2 ** (power - 8) + 1 for dtype, power in ABOVE_A_TIE.items()}
    params = "".join(f'{dtype}: T.Buffer((1,), "{dtype}"), ' for dtype in numbers)
    values = [*(f"{dtype}[0]" for dtype in numbers), *(f"T.{dtype}({x})" for dtype, x in numbers.items())]
    stores = "".join(f'\n        Y[{n}] = T.Cast("bfloat16", {value})' for n, value in enumerate(values))
    func = lr.parse(
        f'@T.prim_func\ndef main({params}Y: T.Buffer((8,), "float64")):\n    for i in range(1):{stores}'
    )
    inputs = [np.array([x], dtype) for dtype, x in numbers.items()]
    for run in (lr.build(func, backend="cpu", target="sm_90"), lambda *args: lr.evaluate(func, *args)):
        run(*inputs, y := np.zeros(8))
        np.testing.assert_array_equal(
            y, [2.0**power + 2.0 ** (power - 7) for power in ABOVE_A_TIE.values()] * 2
        )


def test_a_double_rounds_once_to_bfloat16():
    func = lr.parse(
        '@T.prim_func\ndef main(X: T.Buffer((6,), "float64"), Y: T.Buffer((6,), "float64")):\n'
        '    for i in range(6):\n        Y[i] = T.Cast("bfloat16", X[i])'
    )
    x = np.array([257 + 2.0**-30, -259 + 2.0**-30, 257, 1e300, 1e-300, np.nan])
    for run in (lr.build(func, backend="cpu", target="sm_90"), lambda x: lr.evaluate(func, x)):
        np.testing.assert_array_equal(run(x), [258, -258, 256, np.inf, 0, np.nan])
