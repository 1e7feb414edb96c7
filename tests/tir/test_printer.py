"""The printer writes what a person would, and the parser reads back exactly the same tree."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs.scripts import ROW_SUM, SCHEDULED, exact, function

from looprules.tir import nodes as ir
from looprules.tir.attrs import Attrs
from looprules.tir.build import const, index
from looprules.tir.dtypes import DType
from looprules.tir.parser import parse
from looprules.tir.printer import print_expr, print_stmt

EXPECTED = """\
@T.prim_func
def main(A_handle: T.handle, B: T.Buffer((4,), "float32")):
    T.func_attr({"tir.noalias": True})
    n = T.int64()
    A = T.match_buffer(A_handle, (4, n), "float32")
    C = T.alloc_buffer((4,), "float32")
    for i, k in T.grid(4, n):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                C[vi] = 0.0
            term: T.float32 = T.exp(A[vi, vk])
            C[vi] = C[vi] + term
    for i in range(4):
        with T.block("out"):
            vi = T.axis.spatial(4, i)
            B[vi] = T.max(C[vi], T.min_value("float32"))
"""


def test_a_whole_function():
    assert parse(ROW_SUM[2026]).script() == EXPECTED


@pytest.mark.parametrize("text", [*ROW_SUM.values(), SCHEDULED], ids=[*map(str, ROW_SUM), "scheduled"])
def test_round_trip(text):
    func = parse(text)
    assert exact(parse(func.script())) == exact(func)
    module = parse(ir.IRModule({"main": func, "other one": func}).script())
    assert list(module) == ["main", "other_one"]
    assert exact(module["main"]) == exact(func)


@pytest.mark.parametrize(
    "line",
    [
        "Y[0] = x - (x - x) - x / (x * x)",
        "Y[0] = x + (x + x)",
        "Y[0] = -x * -(x + 1.0)",
        "Y[i + n * 2] = 0.1",
        "Y[i * T.int64(2)] = 1e-06",
        "H[0] = H[1] * T.float16(0.1)",
        "D[0] = D[1] * 0.1 + 1e+300",
        "Y[0] = T.if_then_else((flag or H[0] > 0.1) and not flag, x, -0.0)",
        'Y[0] = T.float32("nan")',
        "Q[0] = Q[1] + T.int8(1)",
        "W[0] = (W[1] >> 4) & 15 & ~W[2]",
        "N[0] = T.int32(1) << 4",
    ],
)
def test_lines_print_as_they_were_written(line):
    assert print_stmt(function(line).body) == line


def test_names_are_kept_where_they_can_be():
    hints = ["row", "row", "row_1", "T", "range", "for", "a.b", "2x", "", "é", "ﬁ", "fi"]
    func = ir.PrimFunc("my func", tuple(map(ir.Var, hints)), ())
    names = [param.name for param in parse(func.script()).params]
    assert names == [
        "row",
        "row_1",
        "row_1_1",
        "T_1",
        "range_1",
        "for_1",
        "a_b",
        "v2x",
        "v",
        "é",
        "fi",
        "fi_1",
    ]


def test_lowered_code_prints():
    a, b = ir.Var("i"), ir.Var("i")
    shuffle = ir.Call("shuffle", (a, b, index(16)), DType.INT32)
    assert print_expr(shuffle) == "T.shuffle(i, i_1, 16)"
    assert (
        print_stmt(ir.If(a < 4, (ir.Effect(ir.Call("barrier", (), DType.BOOL)),)))
        == "if i < 4:\n    T.barrier()"
    )


def test_a_block_named_root_survives():
    func = function("with T.block('inner'):\n    B = T.alloc_buffer(1)\n    B[0] = 0")
    func = replace(func, body=(replace(func.body[0], name="root"),))
    assert exact(parse(func.script())) == exact(func)


DTYPES = st.sampled_from(DType)
INDEX_TYPES = st.sampled_from([DType.INT32, DType.INT64])
NAMES = st.sampled_from(["i", "i_1", "v", "T", "range", "float", "a b", "", "X_handle"])
SCALARS = st.booleans() | st.integers(-9, 2**40) | st.floats() | st.text(max_size=4)
ATTRS = st.dictionaries(st.text('ab."', max_size=3), SCALARS | st.tuples(SCALARS), max_size=1).map(Attrs)


def literal(draw, dtype):
    numbers = st.floats() | st.floats(-4, 4) if dtype.is_float else st.integers(dtype.lowest, dtype.highest)
    return const(draw(st.sampled_from([0, 1, -1]) | numbers), dtype)


def expression(draw, dtype, scope, depth=3):
    """Any well-typed tree, including those that the parser would never fold its way to."""

    def inner(dtype):
        return expression(draw, dtype, scope, depth - 1)

    kind = draw(st.sampled_from(("lnncs" if dtype.is_float8 else "lnnbbbcsf") if depth else "lnn"))
    owners = [owner for owner in scope if owner.dtype is dtype]
    if kind == "n" and owners:
        owner = draw(st.sampled_from(owners))
        if isinstance(owner, ir.Var):
            return owner
        return ir.Load(owner, tuple(expression(draw, draw(INDEX_TYPES), scope[:2], 0) for _ in owner.shape))
    if kind == "b":
        ops, operands = ["+", "-", "*", "min", "max", "/"], dtype
        if dtype.is_integer:
            ops[-1:] = ["//", "%", "truncdiv", "truncmod", "<<", ">>", "&", "|", "^"]
        elif dtype is DType.BOOL:
            operands = draw(st.just(dtype) | DTYPES.filter(lambda dtype: not dtype.is_float8))
            ops = sorted(ir.COMPARISONS) + ["and", "or"] * 3 * (operands is dtype)
        return ir.Binary(draw(st.sampled_from(ops)), inner(operands), inner(operands))
    if kind == "c":
        value = inner(draw(INDEX_TYPES | DTYPES))
        if value.dtype is not dtype and not isinstance(value, ir.Const):
            return ir.Cast(dtype, value)
    if kind == "s":
        return ir.Select(inner(DType.BOOL), inner(dtype), inner(dtype))
    if kind == "f":
        calls = [("exp", 1), ("pow", 2), ("fma", 3)] if dtype.is_float else [("bitwise_not", 1), ("abs", 1)]
        op, arity = ("not", 1) if dtype is DType.BOOL else draw(st.sampled_from(calls))
        return ir.Call(op, tuple(inner(dtype) for _ in range(arity)), dtype)
    return literal(draw, dtype)


def extent(draw, scope):
    names = [owner for owner in scope if isinstance(owner, ir.Var) and owner.dtype.is_index]
    return draw(st.sampled_from([*names, const(4, DType.INT32), const(4, DType.INT64)]))


def statements(draw, scope, loops=(), depth=3):
    scope, body = list(scope), []
    for _ in range(draw(st.integers(0, 2))):
        kind = draw(st.sampled_from("slafffbbiw" if depth else "ssla"))
        name, dtype = draw(NAMES), draw(DTYPES)
        if kind == "s":
            buffer = draw(st.sampled_from([owner for owner in scope if isinstance(owner, ir.Buffer)]))
            indices = tuple(expression(draw, draw(INDEX_TYPES), scope, 2) for _ in buffer.shape)
            body.append(ir.Store(buffer, indices, expression(draw, buffer.dtype, scope)))
        elif kind == "l":
            body.append(ir.Let(ir.Var(name, dtype), expression(draw, dtype, scope)))
            scope.append(body[-1].var)
        elif kind == "a":
            scope.append(ir.Buffer(name, (extent(draw, scope),) * draw(st.integers(0, 2)), dtype, "local"))
            body.append(ir.Alloc(scope[-1]))
        elif kind == "f":
            loop = ir.Loop(ir.Var(name, draw(INDEX_TYPES)), extent(draw, scope), ())
            if draw(st.booleans()):
                loop = replace(loop, kind="thread_binding", thread="threadIdx.x", annotations=draw(ATTRS))
            body.append(replace(loop, body=statements(draw, [*scope, loop.var], (*loops, loop), depth - 1)))
        elif kind == "b":
            kinds = st.sampled_from(["spatial", "reduce", "opaque"])
            iters = [ir.BlockIter(ir.Var(name, o.var.dtype), draw(kinds), o.extent, o.var) for o in loops]
            value = expression(draw, draw(INDEX_TYPES), scope, 1)
            iters.append(
                ir.BlockIter(ir.Var(name, draw(INDEX_TYPES)), draw(kinds), extent(draw, scope), value)
            )
            inside = [*scope, *(it.var for it in iters)]
            parts = (statements(draw, inside, (), depth - 1) for _ in range(2))
            predicate = expression(draw, DType.BOOL, scope, 1)
            body.append(ir.Block(draw(st.text(max_size=3)), tuple(iters), *parts, predicate, draw(ATTRS)))
        else:
            parts = (statements(draw, scope, loops, depth - 1) for _ in range(1 + (kind == "i")))
            body.append((ir.If if kind == "i" else ir.While)(expression(draw, DType.BOOL, scope, 2), *parts))
    return tuple(body)


@st.composite
def functions(draw):
    size, scalar = ir.Var(draw(NAMES), DType.INT64), ir.Var(draw(NAMES))
    dtypes = draw(st.lists(DTYPES, min_size=1, max_size=4))
    buffers = [ir.Buffer("X", (size,), dtype, align=draw(st.sampled_from([4, 16]))) for dtype in dtypes]
    body = statements(draw, [size, scalar, *buffers])
    return ir.PrimFunc("f", (buffers[0], scalar), body, tuple(buffers[1:]), (size > scalar,), draw(ATTRS))


@given(functions())
@settings(deadline=None)
def test_any_function_round_trips_exactly(func):
    again = parse(func.script())
    assert exact(again) == exact(func)
    assert again.script() == func.script()


@given(st.data(), DTYPES)
@settings(deadline=None)
def test_any_expression_round_trips_exactly(data, dtype):
    scalars = tuple(ir.Var("v", dtype) for dtype in DType)
    let = ir.Let(ir.Var("result", dtype), expression(data.draw, dtype, scalars, 4))
    func = ir.PrimFunc("f", scalars, (let,))
    assert exact(parse(func.script())) == exact(func)
