"""Steps and statements that come from TVM. These need no TVM to run."""

import numpy as np
import pytest

import looprules as lr


def test_the_steps_of_dlights_reduction_rule_find_their_loops_in_tvms_order():
    func = lr.ops.sum(5, 128, "float32")
    sch = lr.Schedule(func)
    partial = sch.rfactor(sch.split(sch.get_loops("sum")[1], [None, 32])[1], 0)
    row, step, thread = sch.get_loops(partial)
    sch.reorder(row, thread, step)
    sch.bind(row, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.set_scope(partial, 0, "shared.dyn")
    sch.reverse_compute_at("sum", row, preserve_unit_loops=True)
    assert [sch.get(loop).extent.value for loop in sch.get_loops("sum")] == [5, 32, 1]
    sch.bind(sch.get_loops("sum")[1], "threadIdx.x")
    x = np.arange(640, dtype="f4").reshape(5, 128)
    np.testing.assert_array_equal(lr.build(sch.func, backend="cpu")(x), x.sum(1))


def test_a_pragma_is_dropped_and_any_other_attr_refused():
    script = "@T.prim_func\ndef f(Y: T.Buffer((1,))):\n    {}\n    Y[0] = 1.0"
    lr.assert_structural_equal(script.format('T.attr({"pragma_scope": "seq"})'), script.format("pass"))
    with pytest.raises(lr.ParseError, match="only hints such as `pragma_"):
        lr.parse(script.format('T.attr(0, "thread_extent", 4)'))
