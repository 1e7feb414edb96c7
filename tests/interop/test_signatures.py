"""Schedule takes TVM's keywords, and says so when it cannot honour a value."""

import inspect

import pytest
from support.builders import check, function, matmul, nest, refuses, softmax

from looprules.errors import ScheduleError
from looprules.primitives.schedule import Schedule
from looprules.tir.nodes import IRModule


def test_parameters_have_the_names_of_tvm():
    theirs = pytest.importorskip("tvm.s_tir").Schedule
    missing = {
        (name, parameter)
        for name, method in inspect.getmembers(Schedule, inspect.isfunction)
        if not name.startswith("_") and hasattr(theirs, name)
        for parameter in inspect.signature(getattr(theirs, name)).parameters
        if parameter not in inspect.signature(method).parameters
    }
    assert missing == {("reindex_cache_read", "index_map"), ("reindex_cache_write", "index_map")}


def test_a_schedule_written_with_keywords():
    func = matmul(n=8)
    sch = Schedule(mod=func)
    dot = sch.get_sblock(name="dot", func_name="main")
    i, j, _ = sch.get_loops(block=dot)
    sch.set_scope(block=dot, buffer_index=0, storage_scope="local")
    sch.reindex_cache_read(block=dot, read_buffer_index=1, storage_scope="local")
    sch.cache_write(block="relu", write_buffer_index=0, storage_scope="local", consumer_blocks=None)
    copy = sch.cache_read(block=dot, read_buffer_index=0, storage_scope="local")
    outer, inner = sch.split(loop=i, factors=[None, 4], preserve_unit_iters=True, disable_predication=True)
    sch.compute_at(block=copy, loop=outer, preserve_unit_loops=True, index=-1)
    fused = sch.fuse(inner, j, preserve_unit_iters=True)
    sch.annotate(block_or_loop=fused, ann_key="note", ann_val=1)
    sch.unannotate(block_or_loop=fused, ann_key="note")
    sch.bind(loop=sch.add_unit_loop(block_or_loop=outer), thread_axis="blockIdx.x")
    check(sch, func)


def test_values_that_cannot_be_honoured():
    sch = Schedule(softmax())
    i, j = sch.get_loops("out")
    refuses(sch, "preserve_unit_iters=False", "split", i, [None, 4], preserve_unit_iters=False)
    refuses(sch, "preserve_unit_iters=False", "fuse", i, j, preserve_unit_iters=False)
    refuses(sch, "preserve_unit_iters=False", "tensorize", i, "any", False)
    refuses(sch, "by keyword", "split", i, [None, 4], True)
    refuses(sch, "needs a predicate", "split", i, [None, 4], disable_predication=True)
    refuses(sch, "index=0", "compute_at", "sum", i, index=0)
    refuses(sch, "index=-2", "reverse_compute_at", "out", sch.get_loops("sum")[0], index=-2)
    refuses(sch, "no function 'other'", "get_block", "out", func_name="other")
    refuses(sch, "no index map", "reindex_cache_read", "out", 0, "local", lambda i, j: (j, i))
    refuses(sch, "no index map", "reindex_cache_write", "out", 0, "local", lambda i, j: (j, i))
    refuses(sch, "must be a string", "fuse", i, j, name=3)


@pytest.mark.parametrize("names", [3, 0, "ab", ["a", 1], ["a", ""], ["a"]])
def test_split_wants_a_name_for_each_factor(names):
    sch = Schedule(softmax())
    refuses(sch, "for each factor", "split", sch.get_loops("out")[0], [None, 4], names=names)


def test_a_buffer_stands_for_a_load_only_if_there_is_one():
    sch = Schedule(function("X[9] Y[8]", "", nest("step", "i:8", "Y[i] = X[i + 1] - X[i]")))
    refuses(sch, "Pass one of those loads", "reindex_cache_read", "step", 0, "local")


def test_a_module_of_one_function():
    func = softmax()
    assert dict(Schedule(func).mod) == {"main": func}
    sch = Schedule(IRModule({"rows": func}))
    sch.compute_inline(sch.get_block("exp", func_name="rows"))
    assert dict(sch.copy().mod) == {"rows": sch.func}
    for functions in ({}, {"a": func, "b": func}):
        with pytest.raises(ScheduleError, match="pick one"):
            Schedule(IRModule(functions))
