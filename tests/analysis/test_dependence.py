"""Dependence, the isl bridge under it, and regions."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.builders import function

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.isl_bridge import NoPoint, Point, Unknown, find_point
from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.dependence import Conflict, Independent, carried_dependence
from looprules.analysis.memory.regions import span_of
from looprules.tir.build import as_int, binary, eq, index
from looprules.tir.nodes import Var

INDICES = ["i", "j", "i * 3 + j", "i * 2 + j", "i + j", "j * 4 + i", "3 - i", "i // 2", "i % 2", "0", "i + 4"]
INDICES += ["(i * 3 + j) // 2", "(i * 3 + j) % 2", "(i * 3 + j) % 5", "i * j", "i * 4 - j + 2"]


def loop_of(text):
    func = function("X[n,m] Y[n*m] Z[20,20] Ids[n]:int32", "", text)
    return func.body[0], Facts.of(func)


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("for f in range(n * m):\n    X[f // m, f % m] += 1.0", Independent),
        ("for i, j in T.grid(n, m):\n    Y[i * m + j] += Y[i * m + (m - 1 - j)]", Independent),
        ("for i in range(n):\n    X[i, 0] = X[i, Ids[i]]", Independent),
        ("for i in range(n):\n    Y[i] = Y[i + n]", Independent),
        ("for i in range(10):\n    Y[i * 2] = Y[i + 1 + i]", Independent),
        ("for i in range(n):\n    if i == 3:\n        Y[0] = 1.0", Independent),
        ("for i in range(n):\n    Y[i] = Y[i + 1]", Conflict),
        ("for f in range(n * m):\n    X[f // m, 0] = 1.0", Conflict),
        ("for i in range(n):\n    Y[Ids[i]] = 1.0", Unknown),
        ("for i in range(n):\n    at: T.int32 = Ids[i]\n    Y[i + at] = 1.0", Unknown),
    ],
)
def test_verdicts(text, verdict):
    assert isinstance(carried_dependence(*loop_of(text)), verdict)


def test_a_conflict_names_a_small_witness():
    verdict = carried_dependence(*loop_of("for i in range(n):\n    Y[i] = Y[i + 2]"))
    assert verdict.describe() == "Iteration i=2 writes Y[2] and iteration i=0 reads it when n=3."


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(INDICES), min_size=4, max_size=4), st.sampled_from([12, 10, 4]))
def test_verdicts_and_spans_agree_with_enumeration(indices, limit):
    write, read = ", ".join(indices[:2]), ", ".join(indices[2:])
    loop, facts = loop_of(
        f"for i, j in T.grid(4, 3):\n    if i * 3 + j < {limit}:\n        Z[{write}] = Z[{read}]"
    )
    points = [{"i": i, "j": j} for i, j in itertools.product(range(4), range(3)) if i * 3 + j < limit]
    pairs = [(a, b) for a, b in itertools.product(points, repeat=2) if a["i"] != b["i"]]
    meets = any(eval(write, {}, a) in (eval(write, {}, b), eval(read, {}, b)) for a, b in pairs)
    assert not isinstance(carried_dependence(loop, facts), Independent if meets else Conflict)

    load = accesses(loop.body[0])[0]
    span = span_of([(load.indices[0], load)], index(20), facts.inside(loop), [loop.var])
    for point in points:
        start = as_int(Point({loop.var: point["i"]}).value_of(span.start))
        assert 0 <= eval(indices[2], {}, point) - start < as_int(span.extent)


def test_find_point():
    a, b = Var("threadIdx.x"), Var("min")
    facts = Facts().with_loop(a, 10).with_loop(b, 10)
    assert find_point([eq(a * 2, b * 4 + 1)], facts) == NoPoint()
    assert find_point([binary("min", a, b) > 9], facts) == NoPoint()
    assert find_point([eq(a // 4, 1), eq(b % 4, 3), binary("!=", a, 4)], facts) == Point({a: 5, b: 3})
    # 59 is prime, which isl cannot see: the point that it finds for the product does not replay.
    assert isinstance(find_point([eq(a * b, 59)], facts), Unknown)
