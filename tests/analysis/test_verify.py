import re
import textwrap

import pytest

from looprules.analysis.verify import verify
from looprules.analysis.verify.call_bounds import SizeCheck
from looprules.errors import Error, VerifyError
from looprules.tir.parser import parse
from looprules.tir.signature import sizes

HEADER = """
@T.prim_func
def main(x: T.handle, y: T.handle, ids: T.handle):
    T.func_attr({"tir.is_scheduled": True})
    n, m = T.int32(), T.int32()
    X = T.match_buffer(x, (n, m))
    Y = T.match_buffer(y, (n, m))
    Ids = T.match_buffer(ids, (n,), "int32")
"""

# Each row is read into registers, summed across threads, and divided by its sum.
ROWS = """
T.assume(m <= 64)
Row = T.alloc_buffer((n, m), scope="local")
Sum = T.alloc_buffer((n,), scope="local")
for b in T.thread_binding((n + 1) // 2, thread="blockIdx.x"):
    for r in T.thread_binding(2, thread="threadIdx.y"):
        for s0 in range(2):
            for t0 in T.thread_binding(32, thread="threadIdx.x"):
                with T.block("load"):
                    i = T.axis.spatial(n, b * 2 + r)
                    j = T.axis.spatial(m, s0 * 32 + t0)
                    T.where(b * 2 + r < n and s0 * 32 + t0 < m)
                    Row[i, j] = X[i, j]
        for s1 in range(2):
            for t1 in T.thread_binding(32, thread="threadIdx.x"):
                with T.block("sum"):
                    i = T.axis.spatial(n, b * 2 + r)
                    k = T.axis.reduce(m, s1 * 32 + t1)
                    T.where(b * 2 + r < n and s1 * 32 + t1 < m)
                    with T.init():
                        Sum[i] = 0
                    Sum[i] = Sum[i] + Row[i, k]
        for s2 in range(2):
            for t2 in T.thread_binding(32, thread="threadIdx.x"):
                with T.block("out"):
                    i = T.axis.spatial(n, b * 2 + r)
                    j = T.axis.spatial(m, s2 * 32 + t2)
                    T.where(b * 2 + r < n and s2 * 32 + t2 < m)
                    Y[i, j] = Row[i, j] / Sum[i]
"""
# Rows and columns in one loop, which is not affine, and a temporary between two launches.
FUSED = """
Tmp = T.alloc_buffer((n, m))
for b0 in T.thread_binding((n * m + 7) // 8, thread="blockIdx.x"):
    for t0 in T.thread_binding(8, thread="threadIdx.x"):
        with T.block("first"):
            i = T.axis.spatial(n, (b0 * 8 + t0) // m)
            j = T.axis.spatial(m, (b0 * 8 + t0) % m)
            T.where(b0 * 8 + t0 < n * m)
            Tmp[i, j] = X[i, j]
for b1 in T.thread_binding((n * m + 3) // 4, thread="blockIdx.x"):
    for t1 in T.thread_binding(4, thread="threadIdx.x"):
        with T.block("second"):
            j = T.axis.spatial(m, (b1 * 4 + t1) // n)
            i = T.axis.spatial(n, (b1 * 4 + t1) % n)
            T.where(b1 * 4 + t1 < n * m)
            Y[i, j] = Tmp[n - 1 - i, j]
"""
# Plain stores: a row is reversed through shared memory.
EXCHANGE = """
T.assume(m == 8)
S = T.alloc_buffer((8,), scope="shared")
for b in T.thread_binding(n, thread="blockIdx.x"):
    for t in T.thread_binding(8, thread="threadIdx.x"):
        S[t] = X[b, t]
    for u in T.thread_binding(8, thread="threadIdx.x"):
        Y[b, u] = S[7 - u]
"""
SCAN = """
Sums = T.alloc_buffer((n, m))
for b in T.thread_binding(n, thread="blockIdx.x"):
    for j in range(m):
        Sums[b, j] = T.if_then_else(j > 0, Sums[b, j - 1], T.float32(0)) + X[b, j]
        Y[b, j] = Sums[b, j]
"""
ADDED_TWICE = """
for t, i in T.grid(2, n):
    with T.block("add"):
        v = T.axis.spatial(n, i)
        Ids[v] += 1
"""
# A loop that moves both the row and the step, above one that moves only the step.
MIXED = """
T.assume(m <= 8)
Sum = T.alloc_buffer((n,))
for f, k1 in T.grid(n * ((m + 3) // 4), 4):
    with T.block("sum"):
        i = T.axis.spatial(n, f // ((m + 3) // 4))
        k = T.axis.reduce(m, f % ((m + 3) // 4) * 4 + k1)
        T.where(f % ((m + 3) // 4) * 4 + k1 < m)
        with T.init():
            Sum[i] = 0
        Sum[i] += X[i, k]
for i in range(n):
    Ids[i] = T.int32(Sum[i])
"""
PADDED = """
for b in T.thread_binding((n + 3) // 4, thread="blockIdx.x"):
    for t in T.thread_binding(4, thread="threadIdx.x"):
        with T.block("store"):
            tile, lane = T.axis.remap("SS", [b, t])
            T.where(b * 4 + t < n)
            Ids[tile * 4 + lane] = 0
"""
DECOMPOSED = """
Acc = T.alloc_buffer((n, 4), scope="local")
for b in T.thread_binding(n, thread="blockIdx.x"):
    for c in range(4):
        with T.block("clear"):
            i, j = T.axis.remap("SS", [b, c])
            Acc[i, j] = 0
    for s, c in T.grid(m, 4):
        with T.block("add"):
            i, k = T.axis.remap("SR", [b, s])
            j = T.axis.spatial(4, c)
            Acc[i, j] += X[i, k]
    Ids[b] = T.int32(Acc[b, 3])
"""
EACH = "for i, j in T.grid(n, m):\n"


def function(text):
    return parse(HEADER + textwrap.indent(text.strip("\n"), "    "))


def each(body, before=""):
    return before + EACH + textwrap.indent(body, "    ")


TEMP = "Tmp = T.alloc_buffer((n, m))\n"
PROVED = {
    "rows": ROWS,
    "rows in shared memory": ROWS.replace('"local"', '"shared"'),
    "rows across a cluster": ROWS.replace("threadIdx.x", "clusterRank").replace('"local"', '"shared"'),
    "fused": FUSED,
    "exchange": EXCHANGE,
    "scan": SCAN,
    "an init in its own block": DECOMPOSED,
    "a domain of whole tiles": PADDED,
    "a fused spatial and reduce loop": MIXED,
    "guarded by a lazy conditional": each("Y[i, j] = X[i, j + 1] if j + 1 < m else T.float32(0)"),
    "a loaded index that is clamped": each("Y[i, j] = X[i, T.max(T.min(Ids[i], m - 1), 0)]"),
    "a loaded index that is tested": each("Y[i, j] = X[i, Ids[i]] if 0 <= Ids[i] < m else T.float32(0)"),
    "a loaded index that is wrapped": each("Y[i, j] = X[i, Ids[i] % m]"),
    "written by both arms": each(
        "if X[i, j] > 0:\n    Tmp[i, j] = 1\nelse:\n    Tmp[i, j] = 2\nY[i, j] = Tmp[i, j]", TEMP
    ),
    "written in two halves": TEMP
    + "for i, j in T.grid(n, m // 2):\n    Tmp[i, j] = 0\n"
    + "for i, j in T.grid(n, m - m // 2):\n    Tmp[i, m // 2 + j] = 1\n"
    + each("Y[i, j] = Tmp[i, j]"),
    "a mutable scalar": each("a = X[i, j]\nwhile a > 1:\n    a = a / 2\nY[i, j] = a"),
    "part of an output, in place": "for i in range(n // 2):\n    Ids[i] = Ids[i] + 1",
    "an assertion": "assert m > 5\nfor i in range(n):\n    Ids[i] = Ids[i] + T.int32(X[i, 5])",
}


@pytest.mark.parametrize("case", PROVED)
def test_proves(case):
    report = verify(function(PROVED[case]))
    assert report.proved, report


# A good function, a change to it, and what the witness must say.
MUTANTS = {
    "no column predicate": (ROWS, " and s0 * 32 + t0 < m", "", r"reads X\[0, 0\].*shape is X\[1, 0\]"),
    "no row predicate": (ROWS, "b * 2 + r < n and s2", "s2", r"threadIdx.y=1"),
    "bound too high": (ROWS, "t2 < m", "t2 <= m", "in bounds"),
    "bound too low": (ROWS, "t2 < m", "t2 < m - 1", r"n=1, m=1: it never runs with i=0, j=0"),
    "no assumption": (ROWS, "T.assume(m <= 64)", "", r"m=65.*k=64"),
    "grid too small": (ROWS, "(n + 1) // 2", "n // 2", "never"),
    "a step missed": (ROWS, "s1 in range(2)", "s1 in range(1)", "never runs with i=0, k=32"),
    "a step repeated": (ROWS.replace("<= 64", "<= 48"), "s1 * 32", "s1 * 16", "k=16 twice"),
    "init last": (ROWS, "s1 * 32", "(1 - s1) * 32", "wipes out"),
    "no init": (ROWS, "with T.init():\n                        Sum[i] = 0", "pass", r"reads Sum\[0\]"),
    "cache too short": (ROWS, "t0 < m", "t0 < m - 1", r"reads Row\[0, 0\]"),
    "another thread's register": (ROWS, "s2 * 32 + t2", "t2 * 2 + s2", r"Row\[0, 1\].*that thread has not"),
    "another block's row": (ROWS.replace('"local"', '"shared"'), "/ Sum[i]", "/ Sum[i % 2]", "block has not"),
    "no reducer across threads": (ROWS, "Sum[i] + Row", "Sum[i] * Sum[i] + Row", r"Sum\[0\].*threadIdx.x=1"),
    "reduction across blocks": (
        ROWS.replace(', scope="local"', ""),
        "threadIdx.x",
        "blockIdx.y",
        r"thread blocks .* race on `Sum`",
    ),
    "two threads, one output": (ROWS, "Y[i, j] =", "Y[i, j // 2] =", r"threadIdx.x=0.*threadIdx.x=1"),
    "fused, no predicate": (FUSED, "T.where(b1 * 4 + t1 < n * m)", "pass", "in bounds"),
    "fused, short grid": (FUSED, "(n * m + 7) // 8", "n * m // 8", "nothing has written it"),
    "fused, short output": (FUSED, "t1 < n * m", "t1 < n * m - 1", "never runs"),
    "registers across launches": (FUSED, "(n, m))", '(n, m), scope="local")', "that thread has not"),
    "fused, in place": (FUSED, "= Tmp[n", "= Y[n", "race on `Y`"),
    "exchange in one loop": (
        EXCHANGE,
        '    for u in T.thread_binding(8, thread="threadIdx.x"):\n',
        "        u = t\n",
        r"race on `S`",
    ),
    "exchange in registers": (EXCHANGE, "shared", "local", r"reads S\[7\].*threadIdx.x=0"),
    "exchange in global memory": (EXCHANGE, "shared", "global", r"blockIdx.x=0.*blockIdx.x=1"),
    "one register for two threads": (
        EXCHANGE.replace("shared", "local").replace("7 - u", "T.min(u, 6)"),
        "S[t]",
        "S[T.min(t, 6)]",
        "another thread wrote it last",
    ),
    "dependent loop bound": (SCAN, "range(m)", 'T.thread_binding(m, thread="threadIdx.x")', "race on `Sums`"),
    "dependent loop vectorized": (SCAN, "range(m)", "T.vectorized(m)", "race on `Sums`"),
    "fused reduction, a step missed": (MIXED, "4), 4)", "4), 3)", "never runs with i=0, k=3"),
    "too little of the last tile": (PADDED, "< n)", "< n - 1)", "never runs"),
    "a point cleared but not updated": (DECOMPOSED, "(m, 4)", "(m, 3)", "never runs with i=0, j=3"),
    "read ahead": (SCAN, "j > 0, Sums[b, j - 1]", "j < m - 1, Sums[b, j + 1]", "nothing has written it"),
}


@pytest.mark.parametrize("case", MUTANTS)
def test_refutes_with_a_witness(case):
    text, old, new, witness = MUTANTS[case]
    assert old in text
    with pytest.raises(VerifyError) as error:
        verify(function(text.replace(old, new)))
    assert re.search(witness, str(error.value)), error.value


@pytest.mark.parametrize(
    ("text", "witness"),
    [
        (each("Y[i, j] = X[i, i * j]"), r"X\[i, i \* j\]"),
        (each("Y[i, j] = X[i, j ^ 1]"), r"X\[i, j \^ 1\]"),
        (each("Y[i, j] = X[i, j // (m - 1)]"), "m=1.*divides by zero"),
        (each("Y[i, j] = X[i, j if j < 100000 else j + 1]"), "m=100001"),
        (ADDED_TWICE, "v=0 twice"),
    ],
)
def test_refutes_a_users_own_mistake(text, witness):
    with pytest.raises(VerifyError, match=witness):
        verify(function(text))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (each("Y[i, j] = X[i, Ids[i]]"), "index loaded from data"),
        (each("Y[i, j] = X[i, j + 1] if Ids[i] > 0 else T.float32(0)"), "depends on a value loaded"),
        (each("if X[i, j] > 0:\n    Tmp[i, j] = 1\nY[i, j] = Tmp[i, j]", TEMP), "depends on a value loaded"),
        (each("if 0 <= Ids[i] < m:\n    Ids[i] += 9\n    Y[i, j] += X[i, Ids[i]]"), "index loaded from data"),
        (
            'for i in T.thread_binding(n, thread="blockIdx.x"):\n    Ids[Ids[i] % n] = 0',
            "index loaded from data",
        ),
        (each("Y[i, j // 2] = X[i, j]"), r"Y\[0, 1\], but nothing has written it"),
    ],
)
def test_says_why_it_does_not_know(text, reason):
    report = verify(function(text))
    assert not report.proved
    assert all(claim.status == "unknown" for claim in report.unknown)
    assert re.search(reason, str(report)), report


def test_the_report_counts_its_claims():
    report = verify(function(ROWS))
    assert {claim.kind for claim in report.claims} == {"bounds", "coverage", "races", "reads"}
    assert str(report).startswith(f"`main`: {len(report.claims)} of {len(report.claims)} claims proved")


def test_only_a_function_is_verified():
    with pytest.raises(Error, match="has no prim func"):
        verify("main")


def checker(text):
    func = function(text)
    check = SizeCheck(func)
    return lambda *values: check.check(dict(zip(sizes(func), values, strict=True)))


@pytest.mark.parametrize(
    ("value", "fine", "wrong"),
    [
        ("X[i, j + 1]", [(0, 4), (4, 0)], [(1, 1), (10**6, 10**9)]),
        ("X[i, 5]", [(2, 6), (0, 3), (10**9, 10**9)], [(2, 3), (10**9, 5)]),
        ("X[j, i]", [(7, 7), (10**9, 10**9)], [(7, 8), (10**9 + 1, 10**9)]),
        ("X[i, (i * m + j) // n]", [(3, 3), (10**6, 10**9)], []),
        ("X[i, (i * m + j) % n]", [(3, 5), (10**6, 10**9)], [(5, 3), (10**9, 10**6)]),
        ("X[i, j // (m - 3) % m]", [(2, 2), (2, 4)], [(2, 3)]),
        ("X[i, i * j]", [(2, 9), (9, 1)], [(3, 2), (10**6, 10**6)]),
        ("X[i, Ids[i] + m]", [(3, 3)], []),
    ],
)
def test_size_check_refuses_exactly_the_wrong_sizes(value, fine, wrong):
    check = checker(each(f"Y[i, j] = {value}"))
    for n, m in fine:
        check(n, m)
    for n, m in wrong:
        with pytest.raises(VerifyError, match=f"n={n}, m={m}"):
            check(n, m)


def test_size_check_is_not_needed_once_bounds_are_proved():
    assert not SizeCheck(function(ROWS)).is_needed
    assert SizeCheck(function(each("Y[i, j] = X[i, 5]"))).is_needed
