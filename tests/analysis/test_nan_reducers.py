"""A maximum, minimum or argmax is matched only if its reducer treats a NaN as the update does."""

import itertools
import re

import numpy as np
import pytest
from programs.reductions import arguments, assert_same_on, function, nest
from support.check_kernel import check_kernel

import looprules as lr
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.primitives.reduction.order_ties import order_ties
from looprules.primitives.reduction.rfactor import rfactor
from looprules.primitives.support.sites import find_block

NAN, MINUS_INF = 'T.float32("nan")', 'T.float32("-inf")'
TAKE = ":\n    a = x\n    At[vi] = vk"


def fold(update, start=MINUS_INF, dtype="float32"):
    """In `update`, `a` is the accumulator and `x` the element."""
    init = f"A[vi] = {start}" + "; At[vi] = -1" * ("At" in update)
    for name, element in (("a", "A[vi]"), ("x", "X[vi, vk]")):
        update = re.sub(rf"\b{name}\b", element, update)
    return function(nest(update, init), dtype=dtype)


def match(func):
    site = find_block(func, "fold")
    return match_reduction(site.stmt, site.facts)


def every_short_row(func):
    rows = np.array(list(itertools.product((np.nan, -np.inf, 1, 2), repeat=4)))
    args = arguments(func, *rows.shape)
    args[0][:] = rows
    return args


KEEPING = [
    "a = T.Select(a != a or a > x, a, x)",
    "a = T.Select(a > x or T.isnan(a), a, x)",
    "a = T.Select(x > a or x != x, x, a)",
    "a = T.Select(T.isnan(x) | (x >= a), x, a)",
    "a = T.Select(T.isnan(a), a, T.Select(T.isnan(x), x, T.max(a, x)))",
    "a = T.Select(x == x, T.Select(a == a, T.max(x, a), a), x)",
    f"a = T.Select(T.isnan(a) or T.isnan(x), {NAN}, T.max(a, x))",
    "a = T.Select(a != a or x != x, a + x, T.max(a, x))",
    "if a == a and not x <= a:\n    a = x",
    "if Keep[vi, vk] and (T.isnan(x) or x > a):\n    a = x",
    "if T.isnan(x):\n    a = x\nelif x > a:\n    a = x",
]
MATCHED = [
    *((update, MINUS_INF, "nan_max") for update in KEEPING),
    ("a = T.Select(a != a or a < x, a, x)", "1", "nan_min"),
    ("if x > a:\n    a = x", MINUS_INF, "max"),
    ("if x > a:\n    a = x", "X[vi, 0]", "nan_max"),
    ("if x < a:\n    a = x", NAN, "nan_min"),
    ("if a != a or x > a:\n    a = x", "1", "max"),
    ("if x == x:\n    a = T.Select(a > x, a, x)", MINUS_INF, "max"),
    ("if x > a" + TAKE, "X[vi, 0]", "arg_value arg_index"),
    ("if a != a or x > a" + TAKE, MINUS_INF, "arg_value arg_index"),
    ("if x > a or (x != x and a == a)" + TAKE, MINUS_INF, "arg_value arg_index"),
    ("if x <= a or T.isnan(x)" + TAKE, "2", "arg_value arg_index"),
]


@pytest.mark.parametrize(("update", "start", "kinds"), MATCHED)
def test_the_reducer_treats_nan_as_the_update_does(update, start, kinds):
    func = fold(update, start)
    assert match(func).reducer.kinds == tuple(kinds.split())
    split = rfactor(order_ties(func, "fold"), find_block(func, "fold").loops[1].var, 0)[0]
    assert_same_on(func, split, every_short_row(func))


@pytest.mark.parametrize(
    ("update", "start"),
    [
        ("if a != a or x > a" + TAKE, NAN),
        ("if not x <= a" + TAKE, NAN),
        ("At[vi] = T.Select(x > a, T.int64(vk), At[vi])\na = T.max(a, x)", "X[vi, 0]"),
        ("At[vi] = T.Select(a > x, At[vi], T.int64(vk))\na = T.max(a, x)", MINUS_INF),
        ("if x > a or x != x" + TAKE, MINUS_INF),  # the first of equal numbers, but the last NaN
        ("a = T.Select(T.isnan(x), x, T.max(a, x))", MINUS_INF),  # the next number replaces the NaN
        ("a = T.Select(T.isnan(a), T.float32(0), a) + x", "0"),
    ],
)
def test_what_no_reducer_does_is_not_matched(update, start):
    assert match(fold(update, start)) is None


@pytest.mark.parametrize(
    ("update", "start", "dtype"),
    [
        (KEEPING[0], MINUS_INF, "float32"),
        (KEEPING[4], MINUS_INF, "bfloat16"),
        ("if x > a or (x != x and a == a)" + TAKE, MINUS_INF, "float16"),
        ("if a != a or x > a" + TAKE, NAN, "float32"),
    ],
)
def test_kernels_agree_with_the_evaluator(update, start, dtype):
    func = fold(update, start, dtype)
    args = arguments(func, 6, 700)
    args[0][0, 0] = args[0][1, 17] = args[0][2, -1] = args[0][3, 5::100] = args[0][4] = np.nan
    scheduled = lr.schedule(func, target="sm_90")
    assert lr.verify(scheduled).proved
    kernel = lr.build(scheduled, backend="cpu", target="sm_90")
    check_kernel(func, kernel, args)
    assert "__shfl_xor_sync" in kernel.source


@pytest.mark.parametrize(
    ("update", "init"),
    [
        ("A[vi] = T.max(A[vi], X[vi, vk])", f"A[vi] = {NAN}"),
        ("A[vi] = T.max(A[vi], X[vi, vk])\nB[vi] += 1", f"A[vi] = {MINUS_INF}; B[vi] = At[vi]"),
        ("A[vi] = T.min(A[vi], X[vi, vk])\nX[vi, vk] = A[vi]", f"A[vi] = {NAN}"),
        ("if vk % 2 == 1:\n    A[vi] = T.max(A[vi], X[vi, vk])", "A[vi] = X[vi, 0]"),
    ],
    ids=["from NaN", "beside a loaded init", "a scan", "masked"],
)
def test_an_extreme_of_nothing_but_nan_is_its_init(update, init):
    func = function(nest(update, init))
    args = arguments(func, 2, 100)
    args[0][0] = args[0][1, :50] = np.nan
    check_kernel(func, lr.build(func, backend="cpu", target="sm_90"), args)


@pytest.mark.parametrize("update", ["a = T.max(a, x)"])
def test_a_split_maximum_of_nothing_but_nan_is_nan(update):
    func = fold(update, "X[vi, 0]")
    assert_same_on(func, rfactor(func, find_block(func, "fold").loops[1].var, 0)[0], every_short_row(func))
