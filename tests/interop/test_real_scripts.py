"""Spellings that TVM prints and that its users write. Each file of scripts/ has one, with its right answer."""

import runpy
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import looprules as lr
from looprules.script import tir as T

FILES = sorted((Path(__file__).parent / "scripts").glob("*.py"))
X = np.arange(64, dtype="float32") ** 2


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_script_gives_its_answer(path, backend):
    script = runpy.run_path(path)
    func = lr.parse(script["SOURCE"])
    assert lr.parse(func.script()).script() == func.script()
    assert all(claim.kind in ("bounds", "coverage") for claim in lr.verify(func).unknown)
    for run in (partial(lr.evaluate, func), lr.build(func, backend=backend)):
        for args, expected, tolerance in script["examples"]():
            run(*args)
            for position, right in expected.items():
                np.testing.assert_allclose(args[position], right, **tolerance)


def function(body, before=""):
    head = "@T.prim_func\ndef main(X: T.Buffer((64,)), Y: T.Buffer((64,))):\n"
    return lr.parse(textwrap.dedent(before) + "\n" + head + textwrap.indent(textwrap.dedent(body), "    "))


REVERSED = """
for b in T.thread_binding(2, thread="blockIdx.x"):
    for t in T.thread_binding(32, thread="threadIdx.x"):
        Y[b * 32 + t] = X[63 - b * 32 - t]
"""


@pytest.mark.parametrize(
    "header",
    [
        'b = T.launch_thread("blockIdx.x", 2)\nt = T.launch_thread("threadIdx.x", 32)\n',
        'with T.launch_thread("blockIdx.x", 2) as b, T.launch_thread("threadIdx.x", 32) as t:\n    ',
        'b, t = T.env_thread("blockIdx.x"), T.env_thread("threadIdx.x")\n'
        "T.launch_thread(b, 2)\nwith T.launch_thread(t, 32):\n    ",
    ],
)
def test_launches_are_thread_loops(header):
    lr.assert_structural_equal(function(header + "Y[b * 32 + t] = X[63 - b * 32 - t]"), function(REVERSED))


@pytest.mark.parametrize(
    ("loops", "iterators"),
    [
        ("*ij, k", '*vs, vk = T.axis.remap("SSS", [*ij, k]); v = (*vs, vk)'),
        ("i, *none, j, k", 'vi, *vj, vk = T.axis.remap("SSS", [i, j, k]); v = (vi, *vj, vk)'),
        ("ijk", 'v = T.axis.remap("SSS", ijk + ())'),
    ],
)
def test_starred_names(loops, iterators):
    body = "for {} in T.grid(2, 4, 8):\n  with T.block():\n    {}\n    Y[v[0] * 32 + v[1] * 8 + v[2]] = 1"
    plain = body.format("i, j, k", 'a, b, c = T.axis.remap("SSS", [i, j, k]); v = (a, b, c)')
    lr.assert_structural_equal(function(body.format(loops, iterators)), function(plain))


CLAMP = """
def clamp(out, x, i):
    with T.If(x > 9.0):
        with T.Then():
            T.buffer_store(out, 9.0, [i])
        with T.Else():
            T.buffer_store(out, x, [i])
"""


def test_builder_calls_in_text_and_in_python():
    names = {"T": T}
    exec(CLAMP, names)
    clamp = names["clamp"]

    @T.prim_func
    def live(X: T.Buffer((64,)), Y: T.Buffer((64,))):
        for i in range(64):
            clamp(Y, X[i], i)

    plain = function("for i in range(64):\n  if X[i] > 9.0:\n    Y[i] = 9.0\n  else:\n    Y[i] = X[i]")
    inline = "for i in range(64):\n    out, x = Y, T.meta_var(X[i])" + CLAMP.partition(":")[2]
    for built in (live, function("for i in range(64):\n  clamp(Y, X[i], i)", CLAMP), function(inline)):
        lr.assert_structural_equal(built, plain)
    with pytest.raises(lr.ParseError, match="only a prim func or its helpers"):
        T.If(True).__enter__()


def test_a_called_annotation_may_give_a_shape_and_converts():
    func = lr.parse("""
    @T.prim_func
    def main(Y: T.Buffer((n,)), x: T.handle("float32"), n: T.int64()):
        X = T.match_buffer(x, (n,))
        for i in range(n):
            whole: T.int32() = X[i]
            Y[i] = whole
    """)
    lr.evaluate(func, y := np.zeros(2, "float32"), np.array([1.5, 2.5], "float32"), 2)
    assert y.tolist() == [1, 2]


def test_each_thread_has_its_own_locals_and_a_size_may_be_loaded_ahead():
    func = function("""
        T.func_attr({"tir.is_scheduled": True})
        Sum, Sign, Both = T.alloc_local(()), T.alloc_local(1), T.alloc_local(1)
        offset = X[2]
        for b in T.thread_binding(1, thread="blockIdx.x"):
            for y in T.thread_binding(8, thread="threadIdx.y"):
                for x in T.thread_binding(8, thread="threadIdx.x"):
                    Sum[()] = offset
                    if y < 4:
                        Sign[0] = 1.0
                    else:
                        Sign[0] = -1.0
            for k in range(2):
                for y in T.thread_binding(8, thread="threadIdx.y"):
                    for x in T.thread_binding(8, thread="threadIdx.x"):
                        Sum[()] += X[y * 8 + x]
                        Both[0] = Sum[()] * Sign[0]
            for y in T.thread_binding(8, thread="threadIdx.y"):
                for x in T.thread_binding(8, thread="threadIdx.x"):
                    Y[y * 8 + x] = Both[0]
    """)
    for run in (partial(lr.evaluate, func), lr.build(func, backend="cpu")):
        run(X, y := np.zeros_like(X))
        np.testing.assert_array_equal(y, (4 + 2 * X) * np.repeat([1, -1], 32))


NEIGHBOURS = """
Tile = T.alloc_shared(64)
for t in T.thread_binding(64, thread="threadIdx.x"):
    Tile[t] = X[t]
    {}
    Y[t] = Tile[(t + 33) % 64]
"""


@pytest.mark.parametrize("barrier", ["pass", 'T.tvm_storage_sync("shared")'])
def test_a_barrier_inside_one_thread_loop_is_refused_by_name(barrier):
    with pytest.raises(lr.Error, match=r"barrier .*inside one thread loop is not supported"):
        lr.build(function(NEIGHBOURS.format(barrier)), backend="cpu")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('T.call_packed("sort", X, Y)', "`T.call_packed` is not supported"),
        ("B = T.Buffer((1,))\nB[0] = 1", "which is for parameters"),
        ('t = T.env_thread("threadIdx.x")\nY[t] = 0', "has no value until"),
        ("with T.If(X[0] > 0):\n    Y[0] = 1", "holds a `with T.Then"),
        ("with T.If(X[0] > 0):\n    with T.Else():\n        Y[0] = 1", "holds a `with T.Then"),
        ("for i, j, *k in T.grid(2):\n    pass", "expected 1 names"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(lr.ParseError, match=message):
        function(body)


@pytest.mark.parametrize("condition", ["T.bool(True)", "n > 1"])
def test_launches_under_a_block_and_a_condition_are_kernels_of_their_own(condition):
    func = lr.parse(f"""
    @T.prim_func
    def main(X: T.Buffer(("n",)), Y: T.Buffer((n,))):
        with T.sblock("twice_reversed"):
            Z = T.sblock_alloc_buffer((n,))
            if {condition}:
                for to, origin in ((Z, X), (Y, Z)):
                    with T.attr(0, "hand_threaded", 0), T.launch_thread("blockIdx.x", n) as b:
                        to[b] = origin[n - 1 - b]
    """)
    kernel = lr.build(func, backend="cpu")
    kernel(X, y := np.zeros_like(X))
    assert len(kernel.compile_for(X, y).launches) == 2 and y.tolist() == X.tolist()
