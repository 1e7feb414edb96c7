"""Schedule's look-ups, and the trace."""

import json
from dataclasses import replace

import pytest
from support.builders import check, function, nest, refuses, softmax

from looprules.errors import Error, ScheduleError
from looprules.primitives.schedule import Schedule
from looprules.primitives.trace.trace import Trace
from looprules.tir.build import all_of, binary, cast, eq, negate
from looprules.tir.dtypes import DType


def test_a_trace_reads_as_python_and_holds_only_the_look_ups_that_were_used():
    sch = Schedule(softmax())
    sch.get_blocks()
    sch.compute_inline(sch.get_block("exp"))
    sch.transform_block_layout("out", lambda i, j: [0, i * sch.size("m") + j])
    row, column = sch.get_loops("sum")
    sch.bind(sch.split(column, [None, 4], shift=(row.var + 1) % 4)[1], "threadIdx.x")
    assert str(sch.trace).splitlines() == [
        "b0 = sch.get_block('exp')",
        "sch.compute_inline(b0)",
        "sch.transform_block_layout('out', lambda v0, v1: [0, v0 * sch.size('m') + v1])",
        "b1 = sch.get_block('sum')",
        "l2, l3 = sch.get_loops(b1)",
        "l4, l5 = sch.split(l3, [None, 4], shift=(l2.var + 1) % 4)",
        "sch.bind(l5, 'threadIdx.x')",
    ]


def test_any_condition_survives_printing_and_json():
    func = softmax()
    sch = Schedule(func)
    n, m = sch.size("n"), sch.size(1)
    sch.assume(
        all_of([negate(eq(n, 3)), cast(DType.INT64, m) * 2 < 2**40, binary("min", n, m) - (m - n) >= 1])
    )
    sch.annotate("top", "limit", float("inf"))
    check(sch, func)


def test_a_copy_goes_its_own_way():
    func = softmax()
    sch = Schedule(func)
    row = sch.get_loops("out")[0]
    other = sch.copy()
    other.bind(row, "blockIdx.x")
    assert (sch.func, len(sch.trace)) == (func, 0)
    check(other, func)


def test_repeated_names_and_variables_are_made_unique():
    once = function("X[n]", "", nest("add", "i:n", "X[i] += 1.0"), nest("add_1", "i:n", "X[i] *= 2.0"))
    func = replace(once, body=(once.body[0], *once.body))
    sch = Schedule(func)
    assert [block.name for block in sch.get_blocks()] == ["add", "add_2", "add_1"]
    sch.merge(*(sch.get_loops(block)[0] for block in sch.get_blocks()))
    check(sch, func)


def test_look_ups_list_what_there_is():
    sch = Schedule(softmax())
    refuses(sch, "its blocks are: `top`, `exp`", "get_block", "max")
    refuses(sch, "expected a block", "compute_inline", sch.get_loops("top")[0])
    refuses(sch, "0: `n`, 1: `m`", "size", "k")
    refuses(sch, "does not pick out one loop", "get_loop", "li")
    assert Schedule(softmax().script()).func.script() == softmax().script()


def test_a_trace_checks_each_step_again_on_another_function():
    sch = Schedule(softmax())
    sch.bind(sch.get_loops("top")[1], "threadIdx.x")
    flat = function("X[n]", "", nest("top", "i:n", "X[i] = 0.0"))
    with pytest.raises(ScheduleError, match="step 2 of the trace"):
        sch.trace.apply_to_schedule(Schedule(flat))
    racy = function("X[n,m]", "", nest("top", "i:n j:m", "X[i, 0] = 0.0"))
    with pytest.raises(ScheduleError, match="cannot bind"):
        sch.trace.apply_to_schedule(Schedule(racy))


@pytest.mark.parametrize(
    ("data", "why"),
    [
        ({"version": 99, "steps": []}, "format version 99"),
        ([], "not a trace"),
        ({"version": 1, "steps": [["bind"]]}, "not a trace"),
        ({"version": 1, "steps": [["bind", [["what"]], {}, None]]}, "not a trace"),
        ({"version": 1, "steps": [["_apply", [], {}, None]]}, "does not fit"),
        ({"version": 1, "steps": [["unroll", [["handle", "l7"]], {}, None]]}, "does not fit"),
    ],
)
def test_a_damaged_trace_is_refused(data, why):
    with pytest.raises(Error, match=why):
        Trace.from_json(json.dumps(data)).apply_to_schedule(Schedule(softmax()))
