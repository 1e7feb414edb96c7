"""set_layout and cache_invariants."""

import pytest
from programs.gemms import program
from support.check_kernel import check_kernel

import looprules as lr
from looprules.primitives.checks import why_not_set_layout


def scaled(value, n=5):
    params = {"X": ([6, n], "float32"), "S": ([n], "float32"), "Y": ([6, n], "float32")}
    return program(params, {}, ("scale", {"i": 6, "j": n}, f"Y[i, j] = {value}"))


def assert_same_values(func, sch, **sizes):
    stored = lr.parse(sch.func.script())
    lr.assert_structural_equal(stored, sch.func)
    assert lr.verify(stored).proved
    check_kernel(func, lambda *arrays: lr.evaluate(stored, *arrays), **sizes)


@pytest.mark.parametrize("n", [5, "n"])
def test_a_layout_changes_no_value(n):
    sch = lr.Schedule(func := scaled("X[i, j] * S[j]", n))
    sch.set_layout(sch.cache_read("scale", 0, "global"), 0, [1, 0], 4)
    assert [str(stride) for stride in sch.buffer("X_global").strides] == ["8", "1"]
    assert_same_values(func, sch, n=5)


def test_what_set_layout_refuses():
    sch = lr.Schedule(scaled("X[i, j]"))
    copy = sch.cache_read("scale", 0, "global")
    assert "not a temporary" in why_not_set_layout(sch, "scale", 0, [1, 0])
    assert "each of the 2 dimensions" in why_not_set_layout(sch, copy, 0, [1, 1])
    assert "power of two" in why_not_set_layout(sch, copy, 0, [0, 1], 3)
    sch.bind(sch.get_loops("scale")[0], "threadIdx.x")
    assert "already has threads" in why_not_set_layout(sch, copy, 0, [1, 0])


@pytest.mark.parametrize(
    ("value", "count"),
    [
        ("X[i, j] * T.exp(S[j] + 1.0)", 1),
        ("X[i, j] * T.exp(X[i, 0]) + S[j]", 2),
        ("X[i, j] + (S[j + 1] if j < 4 else X[i, j])", 1),
        ("X[i, j] + T.exp(S[j] * T.float32(i))", 1),
        ("X[i, j] * 2.0", 0),
    ],
)
def test_invariants_are_cached_once_for_a_row_or_a_column(value, count):
    sch = lr.Schedule(func := scaled(value))
    i, j = sch.get_loops("scale")
    tile, j = sch.split(j, [None, 3])
    sch.reorder(tile, i, j)
    assert len(sch.cache_invariants("scale", tile)) == count
    assert_same_values(func, sch)
