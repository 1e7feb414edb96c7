"""Scalar types, which know bfloat16 without ml_dtypes."""

import math
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from looprules.tir.dtypes import DType


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_float])
def test_floats_round_as_numpy_does(dtype):
    rng = np.random.default_rng(0)
    # Short mantissas make ties, and the nudges fall just beside them.
    ties = rng.integers(-4096, 4096, 3000) * 2.0 ** rng.integers(-150, 125, 3000)
    edges = [0.0, -0.0, math.inf, math.nan, 65519.9, 65520.0, 3.39e38, 3.4e38, -1.797e308, 5e-324]
    values = np.concatenate([ties, ties * (1 + 2.0**-30), ties * (1 - 2.0**-20), edges])
    with np.errstate(over="ignore"):
        expected = [repr(float(value.astype(dtype.numpy))) for value in values]
    assert [repr(dtype.rounded(float(value))) for value in values] == expected
    assert (dtype.highest, dtype.bytes) == (float(ml_dtypes.finfo(dtype.numpy).max), dtype.numpy.itemsize)


def test_compiling_bfloat16_imports_no_slow_library():
    code = (
        "import sys, looprules as lr\n"
        "lr.build(lr.ops.softmax(8, 128, 'bfloat16'), target='sm_90', backend='cpu').source\n"
        "assert not {'ml_dtypes', 'sympy', 'islpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
