"""Blocks share a kernel when their iterators line up, and `explain` shows the pairs or the reason."""

import pytest
from support.builders import function, nest
from support.check_kernel import check_kernel

import looprules as lr
from looprules.rules import GeneralReduction, default_rules
from looprules.tir.build import eq

SIZES = {"n": 4, "m": 4, "p": 3}


def sum_then(rows, others, body="Y[a, b] = X[a, b] - S[a]", columns="24"):
    """A sum over `rows` rows, and then a block over `others`. `Z` only gives the sizes their values."""
    return function(
        f"Z[n,m,p] X[{rows},24] W[{others},24] S[{rows}] Y[{others},24]",
        "",
        nest("sum", f"i:{rows} k:24:R", "S[i] = S[i] + X[i, k]", "S[i] = 0.0"),
        nest("out", f"a:{others} b:{columns}", body),
    )


def explained(func):
    explanation = lr.explain(func, [GeneralReduction(), *default_rules()], "sm_90")
    assert "a primitive refused" not in str(explanation)
    return explanation


def check(func, explanation):
    check_kernel(func, lr.build(explanation.func, target="sm_90", backend="cpu"), **SIZES)


@pytest.mark.parametrize(
    ("rows", "others", "verdict"),
    [
        ("n", "n", "both n"),
        ("n*6+6", "6*(1+n)", "n * 6 + 6, by sympy"),
        ("T.min(T.min(n,m),p)", "T.min(n,T.min(m,p))", "by sympy"),
        ("(n+3)//4", "(n-1)//4+1", "by the assumptions"),
    ],
)
@pytest.mark.parametrize(
    "body", ["Y[a, b] = X[a, b] - S[a]", "Y[a, b] = W[a, b] * 2.0"], ids=["shared", "apart"]
)
def test_equal_domains_share_a_kernel(rows, others, verdict, body):
    func = sum_then(rows, others, body)
    explanation = explained(func)
    (kernel,) = explanation.kernels
    assert kernel.notes[0].startswith("lines up out.a with sum.i: ") and kernel.notes[0].endswith(verdict)
    assert lr.verify(explanation.func).proved
    check(func, explanation)


@pytest.mark.parametrize(
    ("rows", "others", "reason"),
    [
        ("8", "5", "5 != 8"),
        ("n+1", "n", "n != n + 1, by sympy"),
        ("n", "m", "neither sympy nor the assumptions can tell whether m == n"),
    ],
)
def test_unequal_and_undecided_domains_stay_apart(rows, others, reason):
    func = sum_then(rows, others)
    explanation = explained(func)
    assert len(explanation.kernels) == 2
    assert f"leaves out block `out`: the rows differ, out.a with sum.i: {reason}" in str(explanation)
    check(func, explanation)


def test_an_assumption_decides_a_domain():
    sch = lr.Schedule(sum_then("n", "m"))
    sch.assume(eq(sch.size("n"), sch.size("m")))
    (kernel,) = explained(sch.func).kernels
    assert kernel.notes[0] == "lines up out.a with sum.i: m == n, by the assumptions"


def test_pairs_follow_the_buffers_and_columns_need_not_be_equal():
    func = function(
        "X[6,24] Y[20,6]",
        "S[6]",
        nest("sum", "i:6 k:24:R", "S[i] = S[i] + X[i, k]", "S[i] = 0.0"),
        nest("out", "b:20 a:6", "Y[b, a] = X[a, b] - S[a]"),
    )
    (kernel,) = explained(func).kernels
    assert kernel.notes == ("lines up out.a with sum.i: both 6", "lines up out.b with sum.k: 20 != 24")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("Y[a, b] = S[a] - S[5 - a]", "meets the group in more than one row"),
        ("Y[a, b] = S[a // 2]", "not proved to fill the rows once"),
    ],
)
def test_explain_says_why_iterators_do_not_line_up(body, reason):
    first, _ = explained(sum_then("6", "6", body)).kernels
    assert reason in first.notes[0]
