"""What tests of whole kernels share: seeded arguments, and a comparison with the evaluator."""

import numpy as np

import looprules as lr
from looprules.rules import default_rules
from looprules.tir.host import shape_of
from looprules.tir.signature import buffer_params, outputs, sizes
from looprules.tir.visit import buffers_read

# Two roundings of the result. Sums of these tests' lengths stay well inside it.
TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-12}


def random_arguments(func, **values):
    """Integers are small, so they are valid indices. Outputs that are never read are poisoned."""
    random = np.random.default_rng(0)
    known = {var: values[var.name] for var in sizes(func)}
    arrays = []
    for buffer in buffer_params(func):
        shape = shape_of(buffer, known)
        data = random.standard_normal(shape) if buffer.dtype.is_float else random.integers(0, 3, shape)
        if buffer in outputs(func) and buffer not in buffers_read(func.body):
            data = np.full(shape, np.nan if buffer.dtype.is_float else 77)
        arrays.append(np.array(data).astype(buffer.dtype.numpy))
    return arrays


def assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.dtype.name not in TOLERANCE:
            np.testing.assert_array_equal(got, wanted)
            continue
        tolerance, wanted = TOLERANCE[wanted.dtype.name], wanted.astype("float64")
        scale = np.abs(wanted[np.isfinite(wanted)]).mean() if np.isfinite(wanted).any() else 0
        np.testing.assert_allclose(got.astype("float64"), wanted, rtol=tolerance, atol=tolerance * scale)


def check_kernel(func, run, arguments=None, **values):
    """`run` must leave in the arguments what evaluating `func` does."""
    expected = random_arguments(func, **values) if arguments is None else [a.copy() for a in arguments]
    actual = [array.copy() for array in expected]
    lr.evaluate(func, *expected)
    run(*actual)
    assert_close(actual, expected)
    return actual


def check_rules(func, *first, target=None, **sizes):
    """Runs `func` under the rules `first` and then the defaults. No rule may have asked for an illegal step."""
    rules = [*first, *default_rules()]
    kernel = lr.build(func, rules, target, backend="cpu")
    check_kernel(func, kernel, **sizes)
    program = kernel.compile_for(*random_arguments(func, **sizes))
    assert "a primitive refused" not in repr(lr.explain(func, rules, target))
    return program
