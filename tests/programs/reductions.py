"""Small reductions for tests, from the text of their init and update."""

import textwrap

import numpy as np

from looprules.tir.evaluator import evaluate
from looprules.tir.parser import parse

PLAIN = """
for i, k in T.grid(n, m):
    with T.block("fold"):
        vi, vk = T.axis.remap("SR", [i, k])
"""
RAGGED = """
for i, k0, k1 in T.grid(n, (m + 3) // 4, 4):
    with T.block("fold"):
        vi = T.axis.spatial(n, i)
        vk = T.axis.reduce(m, k0 * 4 + k1)
        T.where(k0 * 4 + k1 < m)
"""
SHIFTED = """
for i, k0, k1 in T.grid(n, (m + 6) // 4, 4):
    with T.block("fold"):
        vi = T.axis.spatial(n, i)
        vk = T.axis.reduce(m, k0 * 4 + k1 - i * m % 4)
        T.where(0 <= k0 * 4 + k1 - i * m % 4 and k0 * 4 + k1 - i * m % 4 < m)
"""

# X is the data, and Keep a mask. A and B are accumulators of one type, and At is one for an index.
HEADER = """
@T.prim_func
def main(x: T.handle, keep: T.handle, a: T.handle, b: T.handle, at: T.handle):
    n, m = T.int32(), T.int32()
    X = T.match_buffer(x, (n, m), "{dtype}")
    Keep = T.match_buffer(keep, (n, m), "bool")
    A = T.match_buffer(a, (n,), "{out}")
    B = T.match_buffer(b, (n,), "{out}")
    At = T.match_buffer(at, (n,), "int64")
"""

ARG_INIT = 'At[vi] = -1; A[vi] = T.min_value("float32")'
TVM_ARGMAX = """
at: T.int64 = T.Select(A[vi] > X[vi, vk] or A[vi] == X[vi, vk] and At[vi] < vk, At[vi], T.int64(vk))
best: T.float32 = T.Select(A[vi] > X[vi, vk], A[vi], X[vi, vk])
At[vi] = at
A[vi] = best
"""
ONLINE_SOFTMAX = """
top: T.float32 = T.max(A[vi], X[vi, vk])
B[vi] = B[vi] * T.exp(A[vi] - top) + T.exp(X[vi, vk] - top)
A[vi] = top
"""


def nest(update, init=None, loops=PLAIN, name="fold"):
    lines = (f"with T.init():\n    {init}\n" if init else "") + update.strip("\n") + "\n"
    return loops.replace('"fold"', f'"{name}"') + textwrap.indent(lines, " " * 8)


def function(*nests, dtype="float32", out=None):
    return parse(HEADER.format(dtype=dtype, out=out or dtype) + textwrap.indent("".join(nests), "    "))


def arguments(func, n, m):
    """Few distinct values, so that there are ties and sums are exact."""
    rng = np.random.default_rng(n * 100 + m)
    shapes = [(n, m), (n, m), (n,), (n,), (n,)]
    pairs = zip(shapes, func.params, strict=True)
    return [rng.integers(-2, 3, shape).astype(param.dtype.numpy) for shape, param in pairs]


def assert_same_on(before, after, args, rtol=1e-5):
    want, got = [a.copy() for a in args], [a.copy() for a in args]
    evaluate(before, *want)
    evaluate(parse(after.script()), *got)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a.astype("float64"), b.astype("float64"), rtol=rtol)


def assert_same(before, after, rtol=1e-5):
    for n, m in [(2, 0), (1, 1), (5, 3), (3, 8), (4, 11)]:
        assert_same_on(before, after, arguments(before, n, m), rtol)
