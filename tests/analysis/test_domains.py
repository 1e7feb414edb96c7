"""Extents that are written differently but are the same."""

import subprocess
import sys

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.sympy_bridge import same_extent
from looprules.tir.build import binary, cast, ceildiv, eq
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Var

n, m, k = Var("n"), Var("m"), Var("k")


def test_equal_extents():
    assert same_extent(n * 32, 32 * n)
    assert same_extent((n + 1) * m, cast(DType.INT64, m * n + m))
    assert same_extent(ceildiv(n, 4), (n - 1) // 4 + 1)
    assert same_extent(n - n % m, n // m * m)
    assert same_extent(binary("min", binary("min", n, m), k), binary("min", n, binary("min", m, k)))


def test_different_extents():
    assert not same_extent(n, Var("n"))
    assert not same_extent(n // 4 * 4, n)
    assert not same_extent(2 * n % 16 % 8, 2 * (n % 8))


def test_assumptions_count():
    assert same_extent(n // 4 * 4, n, Facts().assuming(eq(n % 4, 0)))
    assert same_extent(n, m, Facts().assuming(eq(n, m)))


def test_plain_extents_do_not_import_sympy():
    script = (
        "import sys; from looprules.analysis.arith.sympy_bridge import same_extent\n"
        "from looprules.tir.nodes import Var\n"
        "n = Var('n'); print(same_extent(n * 2, 2 * n), same_extent(n // 2, n), 'sympy' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["True", "False", "False"]
