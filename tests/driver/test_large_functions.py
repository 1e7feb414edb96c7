"""Functions whose size once made the compiler recurse too deeply, or work exponentially."""

import numpy as np
import pytest

import looprules as lr
from benchmarks.compile_time import norms
from looprules.analysis.memory.accesses import accesses
from looprules.rules.engine.prepare import prepare
from looprules.tir.limits import MAX_LOCAL_SIZE
from looprules.tir.visit import stores

# Written out, the last local would have 2 ** 40 nodes.
HASH = "".join(f"        x{k + 1} = (x{k} ^ (x{k} >> {k % 5 + 1})) & 63\n" for k in range(40))
HEAD = "@T.prim_func\ndef f(X: T.Buffer((64, 8)), Y: T.Buffer((64,))):\n    for i in range(64):\n        x0 = i\n"


def hashed():
    x = np.arange(64)
    for k in range(40):
        x = (x ^ (x >> (k % 5 + 1))) & 63
    return x


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("Y[i] = X[x40, 0]", lambda x: x[hashed(), 0]),
        ("Y[i] = X[i, 0] + x40", lambda x: x[:, 0] + hashed()),
        (
            "Y[i] = 0.0\n        for k in range(8):\n            Y[i] += X[x40, k]",
            lambda x: x[hashed()].sum(1),
        ),
        (
            "Y[i] = 0.0\n        for k in range(x40 % 8):\n            Y[i] += X[i, k]",
            lambda x: (x * (np.arange(8) < hashed()[:, None] % 8)).sum(1),
        ),
    ],
)
def test_index_locals_that_each_use_the_last_twice(use, expected):
    func = lr.parse(f"{HEAD}{HASH}        {use}\n")
    assert all(index.summary.size <= MAX_LOCAL_SIZE for a in accesses(func.body[0]) for index in a.indices)
    kernel, x = lr.build(func, target="sm_90", backend="cpu"), np.arange(512, dtype="float32").reshape(64, 8)
    np.testing.assert_array_equal(kernel(x), expected(x))
    (program,) = kernel.variants.values()
    assert program.launches[0].block != (1, 1, 1)


def test_a_scatter_through_locals_that_each_use_the_last_twice():
    kernel = lr.build(f"{HEAD}{HASH}        Y[x40] += X[i, 0]\n", target="sm_90", backend="cpu")
    x, y = np.arange(512, dtype="float32").reshape(64, 8), np.zeros(64, "float32")
    kernel(x, y)
    np.testing.assert_array_equal(y, np.bincount(hashed(), x[:, 0], 64))


def test_hundreds_of_symbolic_sizes():
    params = ", ".join(f'W{n}: T.Buffer(("n{n}",))' for n in range(520))
    source = f"@T.prim_func\ndef f({params}):\n    for i in range(W0.shape[0]):\n        W0[i] = 0.0\n"
    (launch,) = lr.emit_cuda(source, "sm_90").launches
    assert [getattr(arg, "value", arg).name for arg in launch.args] == ["W0", "n0"]


def test_a_chain_of_norms_keeps_its_expressions_short():
    def longest(count):
        sch = lr.Schedule(norms(count))
        prepare(sch, None)
        return max(store.value.summary.size for store in stores(sch.func.body))

    assert longest(60) == longest(20)
