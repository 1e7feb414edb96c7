import math
from dataclasses import replace

import pytest
from programs.reductions import ARG_INIT, ONLINE_SOFTMAX, PLAIN, TVM_ARGMAX, assert_same, function, nest

from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.primitives.support.sites import find_block


def match(func):
    site = find_block(func, "fold")
    return match_reduction(site.stmt, site.facts)


def assert_describes(func):
    """The reducer, run in the block's place, gives the block's results."""
    site, found = find_block(func, "fold"), match(func)
    body = assign_together(found.targets, found.reducer.combine(found.targets, found.values))
    assert_same(func, site.replace(replace(site.stmt, body=body)))


@pytest.mark.parametrize(
    ("update", "dtype", "kinds"),
    [
        ("A[vi] += X[vi, vk]", "float32", "sum"),
        ("A[vi] = X[vi, vk] + A[vi]", "float32", "sum"),
        ("A[vi] = A[vi] + X[vi, vk] + 2", "float32", "sum"),
        ("A[vi] = 2 + A[vi] - X[vi, vk]", "float32", "sum"),
        ("A[vi] -= X[vi, vk]", "uint8", "sum"),
        ("A[vi] = A[vi] + X[vi, vk] * 100", "int8", "sum"),
        ("A[vi] = T.fma(X[vi, vk], X[vi, vk], A[vi])", "float32", "sum"),
        ("A[vi] += X[vi, vk]\nA[vi] += 1", "float32", "sum"),
        ("if Keep[vi, vk]:\n    A[vi] += X[vi, vk]", "float32", "sum"),
        ("if Keep[vi, vk]:\n    A[vi] += X[vi, vk]\nelse:\n    A[vi] -= 1", "int32", "sum"),
        ("A[vi] = T.Select(vk < 2, A[vi], A[vi] + X[vi, vk])", "float32", "sum"),
        ("A[vi] *= X[vi, vk]", "float32", "product"),
        ("A[vi] = T.min(X[vi, vk], A[vi])", "int32", "min"),
        ("A[vi] = T.max(A[vi], X[vi, vk] * 0.5)", "float16", "max"),
        ("A[vi] = T.Select(A[vi] > X[vi, vk], A[vi], X[vi, vk])", "float32", "max"),
        ("if X[vi, vk] <= A[vi]:\n    A[vi] = X[vi, vk]", "float32", "nan_min"),
        ("if Keep[vi, vk] and X[vi, vk] > A[vi]:\n    A[vi] = X[vi, vk]", "float32", "nan_max"),
        ("A[vi] = A[vi] and X[vi, vk]", "bool", "and"),
        ("A[vi] = X[vi, vk] or A[vi]", "bool", "or"),
        ("if X[vi, vk]:\n    A[vi] = False", "bool", "and"),
        ("A[vi] &= X[vi, vk]", "int32", "bitwise_and"),
        ("A[vi] |= X[vi, vk]", "uint8", "bitwise_or"),
        ("if Keep[vi, vk]:\n    A[vi] ^= X[vi, vk]", "int64", "bitwise_xor"),
        ("A[vi] += X[vi, vk]\nB[vi] = T.max(B[vi], X[vi, vk])", "float32", "sum max"),
        ("s = A[vi] + X[vi, vk]\nq = B[vi] + 1\nB[vi] = q\nA[vi] = s", "float32", "sum sum"),
        (TVM_ARGMAX, "float32", "arg_index arg_value"),
        (TVM_ARGMAX.replace(" > ", " < "), "float32", "arg_index arg_value"),
        (TVM_ARGMAX.replace("< vk", "> vk"), "float32", "arg_index arg_value"),
        (TVM_ARGMAX.replace("At[vi] = at\n", "") + "At[vi] = at", "float32", "arg_value arg_index"),
        (TVM_ARGMAX + "B[vi] += X[vi, vk]", "float32", "arg_index arg_value sum"),
        (ONLINE_SOFTMAX, "float32", "exp_sum exp_max"),
        ("if Keep[vi, vk]:" + ONLINE_SOFTMAX.replace("\n", "\n    "), "float32", "exp_sum exp_max"),
    ],
)
def test_recognises(update, dtype, kinds):
    func = function(nest(update), dtype=dtype)
    found = match(func)
    assert found.reducer.kinds == tuple(kinds.split())
    assert found.init is None and not found.ordered
    assert_describes(func)


@pytest.mark.parametrize(
    "update",
    [
        "A[vi] = X[vi, vk]",
        "A[vi] = A[vi]",
        "A[vi] = X[vi, vk] - A[vi]",
        "A[vi] = A[vi] + A[vi] + X[vi, vk]",
        "A[vi] = A[vi] * 2 + X[vi, vk]",
        "A[vi] = A[vi] / X[vi, vk]",
        "A[vi] = T.max(A[vi] + X[vi, vk], 0)",
        "A[vi] += A[0]",
        "A[vk] += X[vi, vk]",
        "A[k] += X[vi, vk]",
        "A[vi // 2] += X[vi, vk]",
        "A[At[vi]] += X[vi, vk]",
        "A[vi] += X[vi, vk]\nB[vi] += A[vi]",
        "if A[vi] < 3:\n    A[vi] += X[vi, vk]",
        "if Keep[vi, vk]:\n    A[vi] += 1\nelse:\n    A[vi] *= 2",
        "if X[vi, vk] > A[vi]:\n    A[vi] = X[vi, vk] + 1",
        "if X[vi, vk] > A[vi]:\n    A[vi] = X[vi, vk]\nelse:\n    At[vi] = vk",
        "A[vi] = T.max(A[vi], X[vi, vk])\nif X[vi, vk] > A[vi]:\n    At[vi] = vk",
        "for j in range(2):\n    A[vi] += X[vi, vk]",
        ONLINE_SOFTMAX.replace("A[vi] - top", "top - A[vi]"),
    ],
)
def test_anything_else_is_no_reduction(update):
    assert match(function(nest(update))) is None


@pytest.mark.parametrize(
    "update",
    [
        "if X[vi, vk] > A[vi]:\n    A[vi] = X[vi, vk]\n    At[vi] = vk",
        "if A[vi] >= X[vi, vk]:\n    At[vi] = vk\n    A[vi] = X[vi, vk]",
        "At[vi] = T.Select(X[vi, vk] > A[vi], T.int64(vk), At[vi])\nA[vi] = T.max(A[vi], X[vi, vk])",
        "A[vi] = T.max(A[vi], X[vi, vk])\nif X[vi, vk] == A[vi]:\n    At[vi] = vk",
    ],
)
def test_ties_by_arrival_are_ordered(update):
    assert match(function(nest(update, ARG_INIT))).ordered


def test_identities_are_true_ones():
    first, last = (match(function(nest(u))) for u in (TVM_ARGMAX, TVM_ARGMAX.replace("< vk", "> vk")))
    assert [c.value for c in first.reducer.identity] == [2**63 - 1, -math.inf]
    assert [c.value for c in last.reducer.identity] == [-(2**63), -math.inf]


def test_init_is_read_at_the_first_step():
    found = match(function(nest("A[vi] += X[vi, vk]\nB[vi] += 1", "A[vi] = X[vi, vk]")))
    assert [str(value) for value in found.init] == ["X[vi, 0]", "B[vi]"]


def test_an_init_that_runs_last_is_no_reduction():
    bindings = "vi = T.axis.spatial(n, i); vk = T.axis.reduce(m, m - 1 - k)"
    backwards = PLAIN.replace('vi, vk = T.axis.remap("SR", [i, k])', bindings)
    assert match(function(nest("A[vi] += X[vi, vk]", "A[vi] = 0", backwards))) is None
    assert match(function(nest("A[vi] += X[vi, vk]", None, backwards))) is not None


def test_a_chain_of_doubling_locals_is_given_up_on():
    chain = "".join(f"t{n + 1}: T.let = t{n} * t{n}\n" for n in range(40))
    assert match(function(nest(f"t0: T.let = X[vi, vk]\n{chain}A[vi] += t40"))) is None
