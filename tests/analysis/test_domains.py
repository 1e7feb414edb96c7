"""sympy decides whether two extents are equal, and integers agree with it."""

import itertools
import random
import subprocess
import sys

import pytest

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.sympy_bridge import compare_extents
from looprules.tir.build import binary, cast, ceildiv, eq, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Cast, Const, Var

n, m, k = Var("n"), Var("m"), Var("k")
POSITIVE = Facts().assuming(n > 0).assuming(m > 0).assuming(k > 0)
OPERATIONS = {"+": int.__add__, "-": int.__sub__, "*": int.__mul__, "//": int.__floordiv__, "%": int.__mod__}
OPERATIONS |= {"min": min, "max": max}


def least(a, b):
    return binary("min", a, b)


def value(expr, sizes):
    match expr:
        case Const():
            return expr.value
        case Cast():
            return value(expr.value, sizes)
        case Binary():
            return OPERATIONS[expr.op](value(expr.a, sizes), value(expr.b, sizes))
    return sizes[expr]


def outcomes(a, b, allowed=lambda n, m, k: True):
    """Whether `a == b`, over a box of Python's own integers."""
    points = (point for point in itertools.product(range(1, 10), repeat=3) if allowed(*point))
    return {
        value(a, sizes) == value(b, sizes) for sizes in (dict(zip((n, m, k), p, strict=True)) for p in points)
    }


@pytest.mark.parametrize(
    ("a", "b", "equal", "by"),
    [
        (n * 6 + 6, n * 6 + 6, True, "inspection"),
        (index(4), cast(DType.INT64, index(4)), True, "inspection"),
        (index(4), index(5), False, "inspection"),
        (n * 6 + 6, 6 * (1 + n), True, "sympy"),
        ((n + 1) * m, cast(DType.INT64, m * n + m), True, "sympy"),
        ((n + m) * (n + m), n * n + 2 * m * n + m * m, True, "sympy"),
        ((n + 1) * 2 // m, (2 + 2 * n) // m, True, "sympy"),
        (n - n % m, n // m * m, True, "sympy"),
        (least(least(n, m), k), least(n, least(m, k)), True, "sympy"),
        (n * 6 + 5, 6 * (1 + n), False, "sympy"),
        (ceildiv(n, 4), (n - 1) // 4 + 1, True, "the assumptions"),
        (n + m, n, False, "the assumptions"),
        (n, m, None, None),
        (n // 4 * 4, n, None, None),
        (2 * n % 16 % 8, 2 * (n % 8), None, None),  # sympy's own Mod takes these for equal.
    ],
    ids=str,
)
def test_the_verdict_is_that_of_the_integers(a, b, equal, by):
    comparison = compare_extents(a, b, POSITIVE)
    assert (comparison.equal, comparison.by) == (equal, by)
    assert outcomes(a, b) == ({True, False} if equal is None else {equal})


def test_assumptions_decide_what_sympy_cannot():
    assert compare_extents(n // 4 * 4, n, Facts().assuming(eq(n % 4, 0))).equal
    assert outcomes(n // 4 * 4, n, lambda n, m, k: n % 4 == 0) == {True}
    assert str(compare_extents(n, m, Facts().assuming(eq(n, m)))) == "n == m, by the assumptions"
    assert compare_extents(n, m, Facts().assuming(n < m)).equal is False


def test_sizes_of_one_name_are_not_one_size():
    assert compare_extents(n, Var("n"), POSITIVE).equal is None


def random_extent(rng, depth):
    if not depth:
        return rng.choice([n, m, k, index(rng.randint(1, 4))])
    op = rng.choice(["+", "+", "-", "*", "*", "//", "%", "min", "max"])
    return binary(
        op, random_extent(rng, depth - 1), random_extent(rng, 0 if op in ("//", "%") else depth - 1)
    )


def respelled(rng, expr):
    """`expr` by the laws of integers, and now and then by one that does not hold."""
    if not isinstance(expr, Binary):
        return expr
    op, a, b = expr.op, respelled(rng, expr.a), respelled(rng, expr.b)
    if op == "%" and rng.random() < 0.5:
        return a - a // b * b
    if isinstance(a, Binary) and a.op == "+" and op in ("*", "//", "%"):
        return binary(op, a.a, b) + binary(op, a.b, b)
    return (binary(op, b, a) if op not in ("-", "//", "%") else binary(op, a, b)) + int(rng.random() < 0.1)


def test_no_verdict_on_random_extents_is_wrong():
    rng, seen = random.Random(0), set()
    for _ in range(120):
        a = random_extent(rng, 2)
        b = respelled(rng, a)
        comparison = compare_extents(a, b, POSITIVE)
        seen.add((comparison.equal, comparison.by))
        assert comparison.equal is None or outcomes(a, b) == {comparison.equal}, comparison
    assert seen >= {(True, "sympy"), (False, "sympy"), (None, None)}


def test_identical_extents_do_not_import_sympy():
    script = """
import sys, looprules as lr
for func in (lr.ops.softmax(), lr.ops.layer_norm(), lr.ops.group_norm(channels=64)):
    assert "lines up" in str(lr.explain(func, target="sm_90"))
assert "sympy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
