"""The evaluator's numerics, its rules for reductions, and its errors."""

import ml_dtypes
import numpy as np
import pytest

from looprules.errors import ArgumentError, EvaluationError
from looprules.tir.dtypes import DType
from looprules.tir.evaluator import evaluate
from looprules.tir.evaluator.machine import Machine
from looprules.tir.functions import FLOAT_FUNCTIONS
from looprules.tir.nodes import Call
from looprules.tir.parser import parse
from looprules.tir.semantics import operation

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)


def program(parameters, body):
    return parse(f"@T.prim_func\ndef main({parameters}):{body}")


def elementwise(expression, x, y=None, result=None):
    y = x if y is None else y
    dtypes = {"X": x.dtype, "Y": y.dtype, "Z": result or x.dtype}
    parameters = ", ".join(f'{name}: T.Buffer(({len(x)},), "{dtype}")' for name, dtype in dtypes.items())
    return evaluate(
        program(parameters, f"\n    for i in range({len(x)}):\n        Z[i] = {expression}"), x, y
    )


def ints(*values, dtype="int32"):
    return np.array(values, dtype)


@pytest.fixture
def stores_run(monkeypatch):
    """Each store that the machine ran, for however many instances: a measure of work that is not a time."""
    seen, store = [], Machine._store
    monkeypatch.setattr(Machine, "_store", lambda *args: seen.append(store(*args)))
    return seen


@pytest.mark.parametrize(
    ("expression", "x", "y", "want"),
    [
        ("X[i] // Y[i]", ints(-7, 7), ints(2, -2), [-4, -4]),
        ("X[i] % Y[i]", ints(-7, 7), ints(2, -2), [1, -1]),
        ("T.truncdiv(X[i], Y[i])", ints(-7, 7), ints(2, -2), [-3, -3]),
        ("T.truncmod(X[i], Y[i])", ints(-7, 7), ints(2, -2), [-1, 1]),
        ("X[i] * Y[i]", ints(100, -3, dtype="int8"), None, [16, 9]),
        ("X[i] * 65536 // 65536", ints(65537, 2), None, [1, 2]),
        ("(i + 65537) * 65536 // 65536", ints(0, 0), None, [65537, 65538]),
        ("X[i] >> Y[i]", ints(-8, 8), ints(1, 2), [-4, 2]),
        ("T.popcount(X[i])", ints(-1, 5), None, [32, 2]),
        ("T.clz(X[i])", ints(-1, 5, 0), None, [0, 29, 32]),
        ("T.max(X[i], Y[i])", np.float32([np.nan, 1]), np.float32([2, np.nan]), [2, 1]),
        ("X[i] + Y[i] - X[i]", np.float16([2048, 1]), np.float16([1, 1]), [0, 1]),
        ("T.nearbyint(X[i])", np.float32([0.5, -1.5]), None, [0, -2]),
        ("T.log(X[i]) / Y[i]", np.float32([0, -1]), None, [-np.inf, np.nan]),
        ("T.if_then_else(i > 0, X[i - 1], 9)", ints(1, 2, 3), None, [9, 1, 2]),
        ("T.Select(i < 2 and X[i + 1] > 2, 1, 0)", ints(1, 2, 3), None, [0, 1, 0]),
        ("T.Select(Y[i] == 0, 0, X[i] // Y[i])", ints(6, 6), ints(0, 3), [0, 2]),
    ],
)
def test_scalar_semantics(expression, x, y, want):
    np.testing.assert_array_equal(elementwise(expression, x, y), want)


def test_reinterpret_keeps_the_bits():
    assert elementwise('T.reinterpret("int32", X[i])', np.float32([1, -0.0]), result="int32").tolist() == [
        0x3F800000,
        -(2**31),
    ]


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64])
def test_float_functions_keep_their_type_and_treat_scalars_as_arrays(dtype):
    x = np.array([0.5, 1.5], dtype.numpy)
    for name, arity in FLOAT_FUNCTIONS.items():
        function = operation(Call(name, (), dtype))
        with np.errstate(all="ignore"):
            array, scalar = function(*[x] * arity), function(*[x[1]] * arity)
        assert array.dtype == scalar.dtype == dtype.numpy, name
        np.testing.assert_array_equal(float(array[1]), float(scalar), name)


def row_sum(dtype, update="S[vi] = S[vi] + X[vi, vk]"):
    return program(
        f'X: T.Buffer(("n", "m"), "{dtype}"), S: T.Buffer(("n",), "{dtype}")',
        f"""
    for i, k0, k1 in T.grid(n, (m + 63) // 64, 64):
        with T.block("sum"):
            vi = T.axis.spatial(n, i)
            vk = T.axis.reduce(m, k0 * 64 + k1)
            T.where(k0 * 64 + k1 < m)
            with T.init():
                S[vi] = 8
            {update}""",
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("update", ["S[vi] = X[vi, vk] + S[vi]", "s = S[vi] + X[vi, vk]; S[vi] = s"])
def test_a_16_bit_sum_rounds_once(dtype, update):
    total = evaluate(row_sum(np.dtype(dtype), update), np.ones((2, 4088), dtype))
    assert total.dtype == dtype
    assert total.tolist() == [4096, 4096]


def test_a_16_bit_update_that_is_no_plain_sum_rounds_each_time():
    func = row_sum("float16", "S[vi] = S[vi] * T.float16(1) + X[vi, vk]")
    assert evaluate(func, np.ones((1, 4088), np.float16)).tolist() == [2048]


def test_an_empty_reduction_stores_its_init():
    assert evaluate(row_sum("float32"), np.ones((3, 0), np.float32)).tolist() == [8, 8, 8]
    fused = program(
        'X: T.Buffer(("n", "m")), S: T.Buffer(("n",))',
        """
    for f in range(n * m):
        with T.block("sum"):
            vi = T.axis.spatial(n, f // m)
            vk = T.axis.reduce(m, f % m)
            with T.init():
                S[vi] = 8
            S[vi] = S[vi] + X[vi, vk]""",
    )
    assert evaluate(fused, np.ones((2, 0), np.float32)).tolist() == [8, 8]
    assert evaluate(fused, np.ones((2, 3), np.float32)).tolist() == [11, 11]


def test_a_long_sum_runs_together_and_keeps_its_order(stores_run):
    x = RNG.standard_normal((1, 1_000_000), np.float32)
    assert evaluate(row_sum("float32"), x)[0] == np.cumsum(np.append(np.float32(8), x))[-1]
    assert len(stores_run) < 50


def test_a_long_argmax_runs_as_a_recurrence(stores_run):
    func = program(
        'X: T.Buffer(("n", "m")), At: T.Buffer(("n",), "int32"), Best: T.Buffer(("n",))',
        """
    for i in range(n):
        Best[i] = -1000
        for k in range(m):
            if X[i, k] > Best[i]:
                At[i] = k
                Best[i] = X[i, k]""",
    )
    for shape in [(1, 50_000), (40, 500)]:
        x = RNG.integers(0, 300, shape).astype(np.float32)
        at, best = evaluate(func, x)
        assert (at.tolist(), best.tolist()) == (x.argmax(1).tolist(), x.max(1).tolist())
    assert len(stores_run) < 50


def test_a_scan_runs_in_order_while_its_rows_run_together(stores_run):
    func = program(
        'X: T.Buffer((500, 20), "int32")',
        "\n    for i, j in T.grid(500, 19):\n        X[i, j + 1] = X[i, j] + X[i, j + 1]",
    )
    x = RNG.integers(0, 9, (500, 20), np.int32)
    want = x.cumsum(1)
    evaluate(func, x)
    np.testing.assert_array_equal(x, want)
    assert len(stores_run) < 50


def test_an_index_read_too_early_is_no_error():
    func = program(
        'Next: T.Buffer((4,), "int32"), X: T.Buffer((4,), "int32")',
        "\n    for i in range(3):\n        X[i + 1] = Next[X[i]]",
    )
    x = ints(0, 99, 99, 99)
    evaluate(func, ints(2, 0, 3, 1), x)
    assert x.tolist() == [0, 2, 3, 1]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("X[i + 1]", r"X\[3\] is out of bounds: its shape is \(3,\)"),
        ("X[Y[i] - 1]", r"X\[-1\] is out of bounds"),
        ("X[i] // Y[i]", "division by zero"),
    ],
)
def test_undefined_behaviour_is_an_error(expression, message):
    with pytest.raises(EvaluationError, match=message):
        elementwise(expression, ints(1, 0, 2))


def test_assertions_and_assumptions_are_checked():
    func = program(
        'X: T.Buffer(("n",), "int32")',
        '\n    T.assume(n % 2 == 0)\n    for i in range(n):\n        assert X[i] > 0, "positive"',
    )
    assert evaluate(func, ints(1, 2)) is None
    with pytest.raises(EvaluationError, match="positive"):
        evaluate(func, ints(1, 0))
    with pytest.raises(EvaluationError, match="n = 1"):
        evaluate(func, ints(1))


def test_temporaries_start_poisoned():
    func = program("Y: T.Buffer((1,))", "\n    Unset = T.alloc_buffer((1,))\n    Y[0] = Unset[0]")
    assert np.isnan(evaluate(func)).all()


def test_strided_overlapping_and_read_only_arguments():
    func = program(
        'X: T.Buffer((3,), "int32"), Y: T.Buffer((3,), "int32")',
        "\n    for i in range(3):\n        Y[i] = X[i] + 1",
    )
    data = np.zeros(6, np.int32)
    evaluate(func, ints(1, 2, 3)[::-1], data[::2])
    assert data.tolist() == [4, 0, 3, 0, 2, 0]
    evaluate(func, data[:3], data[1:4])
    assert data.tolist() == [4, 5, 6, 7, 2, 0]
    with pytest.raises(ArgumentError, match="overlaps"):
        evaluate(func, data[:3], data[::2])
    with pytest.raises(ArgumentError, match="read-only"):
        evaluate(func, data[:3], np.broadcast_to(np.int32(0), 3))


def test_a_running_maximum_feeds_a_rescaled_sum(stores_run):
    func = program(
        'X: T.Buffer(("n", "m")), Max: T.Buffer(("n",)), Sum: T.Buffer(("n",))',
        """
    for i in range(n):
        Max[i] = -100
        Sum[i] = 0
        for k in range(m):
            top = T.max(Max[i], X[i, k])
            Sum[i] = Sum[i] * T.exp(Max[i] - top) + T.exp(X[i, k] - top)
            Max[i] = top""",
    )
    x = RNG.standard_normal((3, 2000), np.float32)
    top, total = evaluate(func, x)
    np.testing.assert_allclose(total * np.exp(top), np.exp(x).sum(1), rtol=1e-4)
    assert len(stores_run) < 50
