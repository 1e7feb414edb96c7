import numpy as np
import pytest
from programs.reductions import PLAIN, arguments, assert_same, assert_same_on, function, nest

import looprules as lr
from looprules import Schedule, checks
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.errors import ScheduleError
from looprules.primitives.reduction.online_softmax import merge_max_sum
from looprules.primitives.reduction.rfactor import rfactor
from looprules.primitives.support.sites import find_block

X, WIDE_X = "X[vi, vk]", "T.float32(X[vi, vk])"
LOWEST, MINUS_INF = 'T.min_value("float32")', 'T.float32("-inf")'
TERM = f"T.exp({X} - A[vi])"


def pair(x=X, term=TERM, start=LOWEST, zero="0", between="", loops=PLAIN, update=None, **dtypes):
    top = nest(f"A[vi] = {update or f'T.max(A[vi], {x})'}", f"A[vi] = {start}", name="top")
    return function(top, between, nest(f"B[vi] += {term}", f"B[vi] = {zero}", loops, "total"), **dtypes)


def awkward_rows(func):
    args = arguments(func, 8, 9)
    x, keep = args[:2]
    x[0], x[1, :-1], x[2, 1:], x[3, 4], x[4, 4], x[5] = -np.inf, -np.inf, -np.inf, np.nan, np.inf, x[5] - 1000
    keep[6] = False
    x[7], keep[7, ::2] = -np.inf, False
    return args


def masked(condition, fill, start):
    x = f"T.Select({condition}, {X}, {fill})"
    return pair(x, f"T.Select({condition}, {TERM}, T.float32(0))", start)


WIDE_TERM = f"T.exp({WIDE_X} - T.float32(A[vi]))"
HALF_LOWEST = 'T.min_value("float16")'
PAIRS = {
    "plain": lambda: pair(),
    "from -inf": lambda: pair(start=MINUS_INF),
    "from 1": lambda: pair(start="1"),
    "fast": lambda: pair(term=TERM.replace("exp", "fast_exp")),
    "float64": lambda: pair(dtype="float64"),
    "float16": lambda: pair(X, WIDE_TERM, HALF_LOWEST, dtype="float16"),
    "float16 from -inf": lambda: pair(X, WIDE_TERM, MINUS_INF, dtype="float16"),
    "widened": lambda: pair(WIDE_X, f"T.exp({WIDE_X} - A[vi])", dtype="float16", out="float32"),
    "narrowed": lambda: pair(
        WIDE_X, f"T.exp({WIDE_X} - T.float32(T.float16(A[vi])))", dtype="float16", out="float32"
    ),
    "masked": lambda: masked("Keep[vi, vk]", LOWEST, LOWEST),
    "masked by a high constant": lambda: masked("Keep[vi, vk]", "T.float32(3)", MINUS_INF),
    "masked by -inf": lambda: masked("Keep[vi, vk]", MINUS_INF, MINUS_INF),
    "kept above the lowest": lambda: pair(term=f"T.exp({X} - T.max(A[vi], {LOWEST}))", start=MINUS_INF),
    "as NumPy's": lambda: pair(
        update=f"T.Select(A[vi] > {X} or A[vi] != A[vi], A[vi], {X})", start=MINUS_INF
    ),
    "causal": lambda: masked("vk < vi", MINUS_INF, MINUS_INF),
}


@pytest.mark.parametrize("case", PAIRS)
def test_one_pass_gives_the_same_values(case):
    func = PAIRS[case]()
    after, name = merge_max_sum(func, "top", "total")
    site = find_block(after, name)
    reducer = match_reduction(site.stmt, site.facts).reducer
    assert reducer.kinds[:2] == ("exp_max", "exp_sum") and reducer.exp == (
        "fast_exp" if case == "fast" else "exp"
    )
    rtol = 2e-3 if func.params[0].dtype.is_half else 1e-5
    for merged in (after, rfactor(after, site.loops[1].var, 0)[0]):
        assert_same(func, merged, rtol)
        assert_same_on(func, merged, awkward_rows(func), rtol)


def test_a_maximum_may_start_from_its_first_element():
    func = pair(start="X[vi, 0]")
    assert_same_on(func, merge_max_sum(func, "top", "total")[0], awkward_rows(func))


def test_float32_from_a_finite_start_needs_no_other_block():
    after, _ = merge_max_sum(pair(), "top", "total")
    assert len(after.body) == 1 and not after.temps


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"zero": "1"}, "start from 0"),
        ({"start": "T.float32(At[vi])"}, "must start from"),
        ({"term": f"T.exp({X} - A[0])"}, "does not add up"),
        ({"term": f"T.exp({X} * 2 - A[vi])"}, "does not add up"),
        ({"term": f"T.exp({X} - T.float32(T.float16(A[vi])))"}, "rounded to float16"),
        ({"term": f"T.Select(Keep[vi, vk], {TERM}, T.float32(0))"}, "finite constant or -inf"),
        ({"term": f"T.Select(A[vi] > 0, {TERM}, T.float32(0))"}, "does not add up"),
        ({"term": f"T.float32(T.float16({TERM}))"}, "cannot keep that rounding"),
        ({"term": f"T.exp(T.float32(T.bfloat16({X} - A[vi])))"}, "cannot keep that rounding"),
        ({"term": f"T.float64(T.float32({TERM}))", "dtype": "float64"}, "cannot keep that rounding"),
        ({"start": HALF_LOWEST, "dtype": "float16"}, "cannot keep that rounding"),
        ({"between": "X[0, 0] = 1\n"}, "uses `X`"),
        ({"between": "A[0] = 1\n"}, "uses `A`"),
        ({"loops": PLAIN.replace("n, m", "n, m // 2")}, "one for one"),
        ({"loops": PLAIN + "        T.where(k != 3)\n"}, "covers its domain"),
    ],
)
def test_refuses(changes, why):
    func = pair(**changes)
    assert why in checks.why_not_merge_max_sum(Schedule(func), "top", "total")
    with pytest.raises(ScheduleError, match=why):
        merge_max_sum(func, "top", "total")


def test_a_long_row_keeps_the_rounding_of_its_terms():
    func = pair(term=f"T.float32(T.float16({TERM}))")
    args = arguments(func, 2, 250_000)
    args[0][:] = -17.5  # float16 rounds its exponential to 0
    args[0][:, 0] = 0
    lr.build(func, backend="cpu", target="sm_90")(*args)
    np.testing.assert_array_equal(args[3], 1)
