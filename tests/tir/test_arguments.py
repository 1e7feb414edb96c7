"""How a call's shapes and scalars give sizes their values."""

import pytest

from looprules.errors import ArgumentError
from looprules.tir.arguments import ArrayType, Parameters
from looprules.tir.build import binary, cast, const, select
from looprules.tir.dtypes import DType
from looprules.tir.host import host_value, shape_of
from looprules.tir.nodes import Buffer, Call, Load, Loop, PrimFunc, Store, Var
from looprules.tir.parser import parse

n, m, i = Var("n"), Var("m"), Var("i")


def buffer(name, *shape):
    return Buffer(name, shape, DType.FLOAT32)


def floats(*shape):
    return ArrayType(shape, "float32")


def match(params, *given):
    return Parameters(PrimFunc("f", tuple(params), ())).match(given)


def test_sizes_are_solved_from_linear_dimensions_in_any_order():
    assert match([buffer("x", n * m + 1, m * 32)], floats(13, 96)).values == {n: 4, m: 3}


@pytest.mark.parametrize(
    ("params", "given", "message"),
    [
        ([buffer("x", n * 32)], [floats(100)], r"`x` .* = \(96,\), got \(100,\)"),
        ([buffer("x", n + 2)], [floats(1)], "makes n = -1"),
        ([buffer("x", n)], [floats(2**31)], "int32 size must be from 0 to 2147483647"),
        ([buffer("x", n // 2)], [floats(4)], "do not determine the size `n`"),
        ([n, buffer("x", n)], [3, floats(4)], r"`x` .* \(n = 3\)"),
        ([n, buffer("x", n)], [-1, floats(4)], "`n` .* from 0 to"),
        ([m], [1.5], "must be an integer"),
        ([Var("k", DType.UINT8)], [256], "from 0 to 255"),
    ],
)
def test_refusals(params, given, message):
    with pytest.raises(ArgumentError, match=message):
        match(params, *given)


def test_a_float_scalar_is_rounded_to_its_type():
    a = Var("a", DType.FLOAT16)
    assert [match([a], given).values[a] for given in (2049, 10**400)] == [2048, float("inf")]


def test_only_an_output_whose_old_contents_do_not_matter_may_be_left_out():
    x, y = buffer("x", n), buffer("y", n)

    def parameters(value):
        return Parameters(PrimFunc("f", (x, y), (Loop(i, n, (Store(y, (i,), value),)),)))

    running_sum = parameters(Load(x, (i,)) + select(i > 0, Load(y, (i - 1,)), const(0, DType.FLOAT32)))
    found = running_sum.match([floats(5)])
    assert [shape_of(output, found.values) for output in found.missing] == [(5,)]
    with pytest.raises(ArgumentError, match="`y` must be given"):
        parameters(Load(x, (i,)) + Load(y, (i,))).match([floats(5)])


def test_host_arithmetic():
    values = {n: -7, m: 2**20}
    assert [host_value(binary(op, n, 2), values) for op in ("//", "%", "truncdiv", "truncmod")] == [
        -4,
        1,
        -3,
        -1,
    ]
    assert host_value(m * m, values) == 2**40
    assert host_value(cast(DType.UINT8, n), values) == 249
    assert host_value(Call("clz", (m,), DType.INT32), values) == 11
    with pytest.raises(ArgumentError, match="has no value for m = 1048576, n = -7"):
        host_value(m // (n + 7), values)


def test_any_function_may_stand_in_an_assumption_or_a_shape():
    text = """
    @T.prim_func
    def f(X: T.Buffer(("n",)), s: T.float32, Y: T.Buffer((T.int32(T.round(T.float32(n) * 0.25)),))):
        assert T.isfinite(s) and T.exp(s) > 1 and T.popcount(n) == 2
        for i in range(Y.shape[0]):
            Y[i] = X[i]
    """
    parameters = Parameters(parse(text))
    found = parameters.match([floats(10), 2.0])
    assert shape_of(found.missing[0], found.values) == (3,)
    for given in ([floats(10), float("nan")], [floats(10), -1.0], [floats(8), 2.0]):
        with pytest.raises(ArgumentError, match="f assumes"):
            parameters.match(given)
