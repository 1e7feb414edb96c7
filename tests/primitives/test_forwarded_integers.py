"""An integer that is forwarded from a store to its loads still wraps."""

import numpy as np
import pytest

import looprules as lr


@pytest.mark.parametrize("primitive", ["compute_inline", "reverse_compute_inline", "fuse_epilogue"])
@pytest.mark.parametrize(
    ("stored", "use"),
    [("v + 1", "A[v] * 1103515245 // 7"), ("v * 1103515245", "A[v] // 7"), ("v", "A[v] * 1103515245 // 5")],
)
def test_a_stored_integer_still_wraps_once_its_store_is_gone(primitive, stored, use):
    func = lr.parse(f"""
@T.prim_func
def main(Q: T.Buffer((9,), "int32")):
    A = T.alloc_buffer((9,), "int32")
    for k in range(9):
        with T.block("make"):
            v = T.axis.spatial(9, k)
            A[v] = {stored}
    for k in range(9):
        with T.block("use"):
            v = T.axis.spatial(9, k)
            Q[v] = {use}
""")
    v = np.arange(9, dtype="int32")
    expected = eval(use, {"A": eval(stored, {"v": v}), "v": v})
    sch = lr.Schedule(func)
    blocks = {"compute_inline": ["make"], "reverse_compute_inline": ["use"], "fuse_epilogue": ["make", "use"]}
    getattr(sch, primitive)(*blocks[primitive])
    for form in (func, sch.func.script()):
        np.testing.assert_array_equal(lr.evaluate(form), expected)
        np.testing.assert_array_equal(lr.build(form, backend="cpu")(), expected)
