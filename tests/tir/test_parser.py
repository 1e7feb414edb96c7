"""What scripts mean."""

import numpy as np
import pytest
from programs.scripts import ROW_SUM, SCHEDULED, function

from looprules.analysis.structural_equal import assert_structural_equal
from looprules.tir.evaluator import evaluate
from looprules.tir.nodes import Alloc, Assert, Let, Load
from looprules.tir.parser import parse
from looprules.tir.printer import print_stmt
from looprules.tir.visit import blocks


def expression(text, **options):
    return function(f"v: T.let = {text}", **options).body[0].value


def run(body, before=""):
    """Y after `body`, where X holds 1, 2, ... 8 and Y started as -1."""
    lines = "".join(f"    {line}\n" for line in body.strip("\n").splitlines())
    func = parse(f"{before}\n@T.prim_func\ndef f(X: T.Buffer((8,)), Y: T.Buffer((8,))):\n{lines}")
    y = np.full(8, -1, "float32")
    evaluate(func, np.arange(1, 9, dtype="float32"), y)
    return y.tolist()


@pytest.mark.parametrize("year", ROW_SUM)
def test_the_dialects_agree(year):
    func = parse(ROW_SUM[year])
    assert_structural_equal(func, parse(ROW_SUM[2024]))
    a = np.random.default_rng(0).random((4, 5), "float32")
    np.testing.assert_allclose(evaluate(func, a), np.exp(a).sum(1), rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("1", "int32"),
        ("2**31", "int64"),
        ("2**63", "uint64"),
        ("0.5", "float32"),
        ("True", "bool"),
        ("i + n", "int64"),
        ("i * 0.5", "float32"),
        ("n + H[0]", "float16"),
        ("H[0] + 1", "float16"),
        ("T.max(H[0], 0)", "float16"),
        ("H[0] * 0.1", "float32"),
        ("T.max(H[0], 0.0)", "float32"),
        ("H[0] + T.bfloat16(1)", "float32"),
        ("Q[0] + 1", "int32"),
        ("Q[0] * Q[1]", "int8"),
        ("-Q[0]", "int8"),
        ("(W[0] & 15) - 7", "uint32"),
        ("W[0] + i", "uint32"),
        ("T.if_then_else(flag, H[0], x)", "float32"),
        ("H[0] if flag else 0", "float16"),
        ("T.exp(i)", "float32"),
        ("T.floor(i)", "int32"),
        ("T.isnan(H[0])", "bool"),
        ("T.reinterpret('uint16', H[0])", "uint16"),
    ],
)
def test_types(text, dtype):
    assert expression(text).dtype == dtype


def test_a_literal_takes_its_precision_from_its_neighbour():
    assert expression("D[0] * 0.1").b.value == 0.1
    assert expression("x * 0.1").b.value == float(np.float32(0.1))
    assert expression("H[0] > 0.1").b.value == float(np.float16(0.1))
    assert expression("H[0] > 1e6").b.dtype == "float32"
    assert expression("Q[0] > 300").b.value == 300
    assert function("D[0] = 0.1").body[0].value.value == 0.1


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("7 / 2", "3.5"),
        ("-7 // 2", "-4"),
        ("T.int64(4) * 8", "T.int64(32)"),
        ("i * 1 + 0", "i"),
        ("T.Add(i, 0)", "T.Add(i, 0)"),
        ("x * 0", "x * 0.0"),
        ("T.ceildiv(i, 4)", "(i + 3) // 4"),
        ("T.Div(i, 4) + T.Mod(i, 4)", "T.truncdiv(i, 4) + T.truncmod(i, 4)"),
        ("T.Div(x, 4)", "x / 4.0"),
        ("T.bitwise_and(T.shift_right(W[0], 4), 15)", "(W[0] >> 4) & 15"),
        ("0 <= i < 8", "0 <= i and i < 8"),
        ("T.And(flag, T.Not(i))", "flag and not i != 0"),
        ("(i < 1) | ~flag", "i < 1 or not flag"),
        ("True and flag", "flag"),
        ("T.likely(flag)", "flag"),
        ("x.astype('float16') + T.cast(x, H.dtype)", 'T.Cast("float16", x) + T.Cast("float16", x)'),
        ("X[X.shape[0] - 1, len(X.shape)]", "X[7, 2]"),
        ("T.infinity('float16')", 'T.float16("inf")'),
        ("float('-inf')", 'T.float32("-inf")'),
        ("T.max_value('int8')", "T.int8(127)"),
        ("sum(Y[k] for k in range(1, 3))", "0.0 + Y[1] + Y[2]"),
        ("T.fast_exp(x) * T.fast_reciprocal(x)", "T.fast_exp(x) * T.fast_reciprocal(x)"),
    ],
)
def test_expressions(text, printed):
    assert str(expression(text)) == printed


def test_let_expression():
    func = function("v = T.float32()\nY[0] = T.Let(v * v, where={v: x + 1})")
    assert print_stmt(func.body) == "Y[0] = (x + 1.0) * (x + 1.0)"


@pytest.mark.parametrize(
    ("before", "decorator", "op"),
    [
        ("", "@T.prim_func", "round"),
        ("", "@T.prim_func(s_tir=True)", "nearbyint"),
        ("from tvm.script import tirx as T", "@T.prim_func", "nearbyint"),
        ("# from tvm.script import tirx as T", "@T.prim_func", "nearbyint"),
    ],
)
def test_round_follows_the_dialect(before, decorator, op):
    func = parse(f"{before}\n{decorator}\ndef f(X: T.Buffer(1)):\n    X[0] = T.round(X[0])")
    assert func.body[0].value.op == op
    assert parse(func.script()).body[0].value.op == op


@pytest.mark.parametrize(
    "header",
    [
        'def f(A: T.Buffer(("n", "n + 1"))):',
        "def f[n: int](A: T.Buffer((n, n + 1))):",
        "def f(A: T.Buffer((n, n + 1))):\n    n = T.int32()",
        "def f(A: T.Buffer((size, size + 1))):",
    ],
)
def test_ways_to_declare_a_size(header):
    func = parse(f'size = TypeVar("n")\n@T.prim_func\n{header}\n    A[0, A.shape[0]] = 1')
    n, more = func.params[0].shape
    assert (n.name, more) == ("n", n + 1)
    assert func.body[0].indices[1] is n


def test_a_scalar_parameter_in_an_earlier_shape():
    func = parse("@T.prim_func\ndef f(A: T.Buffer((n,)), n: T.int32):\n    pass")
    assert func.params[0].shape[0] is func.params[1]


@pytest.mark.parametrize("bounds", ["2, 7", "1, 8, 3", "7, 0, -2", "5, 2", "0, 8, 8"])
def test_loop_bounds(bounds):
    visited = range(*map(int, bounds.split(",")))
    assert run(f"for i in range({bounds}):\n    Y[i] = i") == [i if i in visited else -1 for i in range(8)]


@pytest.mark.parametrize("step", ["-s", "-1 * s", "s * -2 // 2", "-T.int32(X[1])", "-T.int64(s)"])
def test_a_symbolic_step_counts_down_by_its_minus(step):
    body = f"s = T.int32(X[1])\nfor i in range(7, 1, {step}):\n    Y[i] = i"
    assert run(body) == [-1, -1, -1, 3, -1, 5, -1, 7]


def test_a_loaded_start_is_read_once():
    body = "for i in range(T.int32(X[0]), 4):\n    X[0] = 0\n    Y[i] = i"
    assert run(body)[:5] == [-1, 1, 2, 3, -1]


@pytest.mark.parametrize(
    ("loop", "axis", "total"),
    [
        ("2, 5", 'T.axis.remap("R", [k])', 12),
        ("1, 8, 3", 'T.axis.remap("R", [k])', 15),
        ("3", "T.axis.reduce((2, 5), k + 2)", 12),
        ("1, 4", "T.axis.reduce(4, k)", 8),  # the first instance is skipped, and the init with it
    ],
)
def test_init_fires_at_the_start_of_the_domain(loop, axis, total):
    body = f"""
for k in range({loop}):
    with T.block("sum"):
        vk = {axis}
        with T.init():
            Y[0] = 0
        Y[0] += X[vk]
"""
    assert run(body)[0] == total


def test_wrong_nested_domains_are_replaced():
    body = """
for i in range(4):
    with T.block("outer"):
        vi = T.axis.spatial(4, i)
        for k in range(2):
            with T.block("inner"):
                wi = T.axis.spatial((vi, vi + (1 - vi - vi)), vi)
                wk = T.axis.reduce((vi * 2, vi * 2 + (2 - vi)), vi * 2 + k)
                with T.init():
                    Y[wi] = 0
                Y[wi] += X[wk]
"""
    assert run(body)[:4] == [3, 7, 11, 15]
    inner = blocks(function(body.replace("X[wk]", "X[0, wk]")).body)[1]
    assert [it.extent.value for it in inner.iters] == [4, 2]


def test_a_blocks_header_and_init_may_use_its_locals():
    body = """
for i, k in T.grid(4, 2):
    with T.block("sum"):
        twice = i * 2
        vi = T.axis.spatial(8, twice)
        vk = T.axis.reduce(2, k)
        T.where(vi < 5)
        first = X[vi]
        with T.init():
            Y[vi] = first
        Y[vi] += vk
"""
    assert run(body) == [2, -1, 4, -1, 6, -1, -1, -1]


def test_a_local_keeps_its_value_and_an_alias_does_not():
    assert run("a = X[0]\nb = T.meta_var(X[0])\nX[0] = 5\nY[0] = a\nY[1] = b")[:2] == [1, 5]
    assert run("Y[0] = 3\nY[0], Y[1] = Y[1], Y[0]")[:2] == [-1, 3]
    assert run("pair = (X[0], X[1])\nX[0] = 5\nY[0] = pair[0]")[0] == 1


def test_only_a_reassigned_local_is_a_buffer():
    func = function("a = Y[0]\nb = Y[1]\nfor k in range(8):\n    b += a\nY[0] = b")
    assert isinstance(func.body[0], Let)
    assert isinstance(func.body[1], Alloc)
    assert func.body[-1].value == Load(func.body[1].buffer, ())
    assert func.temps == ()


def test_mutable_scalars():
    assert run("s = 0.0\nfor k in range(8):\n    if X[k] > 4:\n        s = s + X[k]\nY[0] = s")[0] == 26
    assert run("a, b = 0, 1\nwhile b < 9:\n    a, b = b, a + b\nY[0] = b")[0] == 13
    assert run("v = T.int32(X[2])\nv = v * 0.5\nY[0] = v")[0] == 1.5


def test_a_local_of_sizes_can_be_an_extent():
    func = function("half = n // 2\nB = T.alloc_buffer((half,))\nfor k in range(half):\n    B[k] = 0")
    assert str(func.temps[0].shape[0]) == str(func.body[0].extent) == "n // 2"


def test_views_become_accesses_of_their_buffer():
    func = function("""
        Tile = T.match_buffer(X[4:8, i : i + 2], (4, 2))
        Column = T.match_buffer(Tile[1:3, 1], (2,))
        Point = T.match_buffer(Y[3], ())
        Column[1] = Point[()]
    """)
    assert print_stmt(func.body) == "X[6, i + 1] = Y[3]"


def test_assumptions_and_assertions():
    func = function("""
        T.assume(n > 0)
        T.evaluate(T.assume(i < 4))
        assert n % 2 == 0, "even"
        assert 2 > 1
        assert Y[0] > 0, ("RuntimeError", ["positive"])
        for k in range(2):
            T.assume(k < n)
    """)
    assert list(map(str, func.assumptions)) == ["n > 0", "i < 4", "n % 2 == 0"]
    assert func.body[0] == Assert(func.body[0].condition, "positive")
    assert func.body[1].body == ()


def test_scopes_bindings_and_attributes():
    func = function("""
        T.func_attr({"tirx.is_scheduled": T.bool(True), "target": T.target("llvm"), "op_pattern": T.int64(2)})
        S = T.alloc_buffer(8, scope="shared.dyn", align=64)
        for a in T.thread_binding(0, 2, "clusterRank"):
            for b in T.thread_binding(2, thread="vthread.x"):
                L = T.alloc_local((2,))
    """)
    assert dict(func.attrs) == {"tir.is_scheduled": True, "target": "llvm", "op_pattern": 2}
    assert [(temp.scope, temp.align) for temp in func.temps] == [("shared", 64)]
    outer = func.body[0]
    assert (outer.thread, outer.body[0].kind) == ("clusterRank", "serial")
    assert outer.body[0].body[0].buffer.scope == "local"


def test_helpers_are_interpreted():
    before = """
COEFFICIENTS = (1, 2, 3)
double = lambda v: v + v

def horner(v, terms=COEFFICIENTS, *, scale=None):
    "A polynomial."
    total = 0
    for term in terms:
        total = total * v + term
    if scale is None:
        return total
    return total * scale

def power(v, k):
    return v if k == 1 else v * power(v, k - 1)
"""
    body = "Y[0] = horner(X[1])\nY[1] = horner(X[1], [1, 0], scale=4)\nY[2] = double(power(X[1], 3))"
    assert run(body, before)[:3] == [11, 8, 16]


def test_conditions_on_constants_are_settled():
    body = "if limit is not None:\n    v = T.min(x, limit)\nelse:\n    v = x\nY[0] = v"
    assert print_stmt(function(body, limit=None).body) == "Y[0] = x"
    assert print_stmt(function(body, limit=np.float32(2)).body) == "Y[0] = T.min(x, 2.0)"


def test_macros_paste_statements():
    before = """
step = 1

@T.macro
def add(B, at, amount=2):
    old = B[at]
    B[at] = old + amount * step

@T.macro(hygienic=False)
def add_step(B):
    B[2] += step
"""
    body = """
step = 10
old = 5
add(Y, 0)
add(Y, 1, amount=old)
add_step(Y)
total = 0.0
@T.inline
def count(v):
    total = total + v
for k in (3, 4):
    count(X[k])
Y[3] = total
"""
    assert run(body, before)[:4] == [1, 4, 9, 9]


def test_the_whole_language_runs():
    x = np.linspace(-1, 2, 16, dtype="float16").reshape(2, 8)
    out = np.zeros(3, "float32")
    evaluate(parse(SCHEDULED), x, np.arange(8, dtype="uint8"), out, 0.5)
    wide = x.astype("float64")
    sums = (wide / (1 + np.exp(-wide / 2))).sum(1)
    np.testing.assert_allclose(out, [0, -sums[0], sums[1] / 0.5], rtol=1e-5)


def test_a_local_that_takes_the_name_of_a_size_is_carried_by_its_loop():
    func = parse("""
@T.prim_func
def main(x: T.handle, Y: T.Buffer((1,))):
    m = T.int32()
    X = T.match_buffer(x, (m,))
    m = T.float32(-9)
    for j in range(3):
        m = T.max(m, X[j])
    Y[0] = m
""")
    evaluate(func, np.float32([1, 5, 2]), y := np.zeros(1, "float32"))
    assert y[0] == 5
