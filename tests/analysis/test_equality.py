"""Structural equality ignores spelling, and nothing else."""

import pytest
from programs.scripts import function

from looprules.analysis.structural_equal import assert_structural_equal, structural_equal
from looprules.errors import Error
from looprules.tir.nodes import IRModule
from looprules.tir.parser import parse

BASE = """
@T.prim_func
def main(a: T.handle, b: T.handle, scale: T.float32):
    T.func_attr({"tir.is_scheduled": True})
    rows, cols = T.int64(), T.int64()
    A = T.match_buffer(a, (rows, cols * 32), "float16")
    B = T.match_buffer(b, (rows, cols), "float32")
    T.assume(rows >= 1 and cols < 64)
    Top = T.alloc_buffer((rows, cols), scope="shared")
    Twice = T.alloc_buffer((rows, cols), scope="local")
    for fused in T.thread_binding(rows * cols, thread="blockIdx.x"):
        for k in T.serial(40, annotations={"unroll": 1}):
            with T.block("top"):
                vi = T.axis.spatial(rows, fused // cols)
                vj = T.axis.spatial(cols, fused % cols)
                vk = T.axis.reduce(32, k)
                T.where(k < 32)
                T.block_attr({"axis": 1})
                with T.init():
                    Top[vi, vj] = 0.0
                Top[vi, vj] = T.max(Top[vi, vj], T.if_then_else(vk < 30, A[vi, vj * 32 + vk], 0))
        place = fused % cols
        Twice[0, place] = Top[0, place] + T.Cast("float32", place)
        if place > 0:
            B[0, place] = T.exp(Twice[0, place]) * scale
"""
TEMPS = [line + "\n" for line in BASE.splitlines() if "alloc_buffer" in line]


def changed(old, new):
    assert old in BASE
    return parse(BASE.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("main", "other"),
        ("Top", "Best"),
        ("cols", "n"),
        ('"top"', '"max"'),
        ("T.int64()", "T.int32()"),
        ("T.serial(40", "T.serial(T.int64(40)"),
        ("True}", '1, "global_symbol": "main"}'),
        ("".join(TEMPS), "".join(reversed(TEMPS))),
        ("cols * 32", "32 * cols"),
        ("fused // cols", "fused % (cols * rows) // cols"),
        ("vj * 32 + vk", "vk % 32 + 32 * vj"),
        ("k < 32", "31 >= k and k >= 0"),
        ("vk < 30", "not vk > 29"),
        ("rows >= 1 and cols < 64", "cols <= 63 and rows > 0"),
    ],
)
def test_spelling_is_ignored(old, new):
    assert_structural_equal(parse(BASE), changed(old, new))
    assert_structural_equal(changed(old, new), parse(BASE))


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("float16", "bfloat16", "dtype of `A`"),
        ("scale: T.float32", "scale: T.float64", "dtype of `scale`"),
        ('"float16"', '"float16", align=2', "alignment of `A`"),
        ("cols * 32", "cols * 33", "shape of `A`"),
        ("b, (rows, cols)", "b, (rows, rows + cols)", "shape of `"),
        ("True}", "False}", "attribute `tir.is_scheduled`"),
        ("cols < 64", "cols < 63", "what is assumed"),
        ('"shared"', '"local"', "scope of `Top`"),
        ("blockIdx.x", "blockIdx.y", "kind of loop"),
        ("T.serial(40", "T.unroll(40", "kind of loop"),
        ("T.serial(40", "T.serial(41", "the extent"),
        ('"unroll": 1', '"unroll": 2', "attribute `unroll`"),
        ('"axis": 1', "", "attribute `axis`"),
        ("T.axis.reduce(32", "T.axis.opaque(32", "kind of `vk`"),
        ("T.axis.reduce(32", "T.axis.reduce(33", "extent of `vk`"),
        ("fused // cols", "fused // rows", "binding of `vi`"),
        ("k < 32", "k < 31", "predicate"),
        ("= 0.0", "= -0.0", "T.init: the value"),
        ("vk < 30", "vk <= 30", "value stored to `Top`"),
        ("T.max", "T.min", "value stored to `Top`"),
        ("T.exp(Twice", "T.exp(Top", "value stored to `B`"),
        ("T.exp", "T.fast_exp", "value stored to `B`"),
        ("place > 0", "place > 1", "condition of an `if`"),
        ("B[0, place]", "B[place, 0]", "store's target"),
        ("* scale", "* scale; B[0, 0] = 0", "number of statements"),
    ],
)
def test_differences_are_found(old, new, difference):
    assert not structural_equal(changed(old, new), parse(BASE))
    with pytest.raises(AssertionError, match=difference):
        assert_structural_equal(parse(BASE), changed(old, new))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("Y[0] = x + Y[1]", "Y[0] = Y[1] + x"),
        ("Y[0] = N[0] * N[0]", "Y[0] = T.int64(N[0]) * N[0]"),
        ("v = N[0]\nY[0] = v * 2 // 2", "v = N[0]\nY[0] = v"),
        ("for k in range(0):\n    Y[k] = 0", "for k in range(0):\n    Y[k + 1] = 0"),
    ],
)
def test_no_algebra_is_done_on_data(a, b):
    assert not structural_equal(function(a), function(b))


def test_modules():
    f, g = function("Y[0] = 1"), function("Y[0] = 2")
    assert structural_equal(IRModule({"f": f, "g": g}), IRModule({"g": g, "f": f}))
    assert structural_equal(IRModule({"f": f, "g": g}), IRModule({"a": f, "b": g}))
    assert not structural_equal(IRModule({"f": f, "g": g}), IRModule({"f": g, "g": f}))
    assert not structural_equal(IRModule({"f": f, "g": g}), IRModule({"f": f}))
    assert not structural_equal(IRModule({"f": f}), f)


def test_a_failure_shows_the_place_and_a_diff():
    with pytest.raises(Error) as error:
        assert_structural_equal(parse(BASE), changed("k < 32", "k < 31"))
    lines = str(error.value).splitlines()
    assert lines[0] == (
        "in function `main`, loop `fused`, loop `k`, block `top`: "
        "the predicate differs: `k < 32` against `k < 31`"
    )
    assert [" ".join(line.split()) for line in lines if line.startswith(("- ", "+ "))] == [
        "- T.where(k < 32)",
        "+ T.where(k < 31)",
    ]
