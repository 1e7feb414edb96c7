"""Rules ask the primitives' checks, say when they would do poorly, and never feel their way."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
from programs.gemms import conv2d, matmul, program
from support.builders import function, nest, softmax
from support.check_kernel import check_kernel

import looprules as lr
from looprules import checks, ops
from looprules.rules import (
    GEMV,
    Declined,
    Elementwise,
    Fallback,
    GeneralReduction,
    Matmul,
    Poorly,
    Rule,
    WarpSoftmax,
)
from looprules.tir.build import eq


def takers(func, rules=None, target="sm_90"):
    explanation = lr.explain(func, rules, target)
    assert "a primitive refused" not in str(explanation)
    return [type(kernel.rule).__name__ for kernel in explanation.kernels]


def assuming(func, condition):
    sch = lr.Schedule(func)
    for part in condition(*map(sch.size, condition.__code__.co_varnames)):
        sch.assume(part)
    return sch.func


def test_no_rule_copies_the_schedule_catches_a_refusal_or_looks_at_later_rules():
    for path in Path(lr.rules.__file__).parent.rglob("*.py"):
        if path.name != "apply.py":
            assert not re.search(r"sch\.copy\(|except ScheduleError|context\.later", path.read_text()), path


def test_each_primitive_that_can_refuse_has_a_check():
    notes = {"annotate", "unannotate", "assume", "add_unit_loop", "normalize", "mark_scheduled"}
    primitives = {name for name in vars(lr.Schedule) if not name.startswith("_")} - notes
    assert {f"why_not_{name}" for name in primitives} == set(checks.__all__)


def test_a_check_takes_the_arguments_of_its_primitive_and_changes_nothing():
    sch = lr.Schedule(softmax())
    func, (row, column) = sch.func, sch.get_loops("sum")
    assert checks.why_not_bind(sch, row, thread_axis="blockIdx.x") is None
    assert "is a reduce loop" in checks.why_not_bind(sch, column, "blockIdx.x")
    assert checks.why_not_split(sch, column, [None, 4], names=["a", "b"]) is None
    assert checks.why_not_reindex_cache_read(sch, "sum", 0, "shared.dyn") is None
    assert checks.why_not_decompose_reduction(sch, sch.get_block("sum"), column) is None
    assert "no init" in checks.why_not_decompose_reduction(sch, "exp", column)
    with pytest.raises(lr.ScheduleError, match="no block `missing`"):
        checks.why_not_compute_inline(sch, "missing")
    assert sch.func is func and not sch.trace.steps


@dataclass(frozen=True)
class Reluctant(Rule):
    better: tuple = ()

    def claim(self, sch, anchor, context):
        if not context.last_resort:
            return Poorly("it is slow", self.better)
        return Fallback().claim(sch, anchor, context)


class Never(Rule):
    def claim(self, sch, anchor, context):
        return Declined(f"{len(context.later)} follow")


@pytest.mark.parametrize(
    ("rules", "taker"),
    [
        ([Reluctant()], "Reluctant"),
        ([Reluctant(), Elementwise()], "Elementwise"),
        ([Reluctant(), Never()], "Reluctant"),
        ([Reluctant((GEMV,)), Elementwise()], "Reluctant"),
        ([Reluctant((GEMV,)), GEMV(), Elementwise()], "Reluctant"),
        ([Reluctant((Elementwise,)), Never(), Elementwise()], "Elementwise"),
    ],
)
def test_the_driver_chooses_a_poor_rule_only_if_no_better_one_claims(rules, taker):
    assert takers(ops.gelu(4, 8), rules) == [taker]


def test_explain_gives_the_reasons_of_the_other_rules_only():
    (kernel,) = lr.explain(ops.gelu(4, 8), [Never(), Reluctant(), Never()]).kernels
    assert [reason for _, reason in kernel.declined] == ["2 follow", "0 follow"]


def test_built_in_rules_give_way_to_better_ones():
    assert takers(ops.softmax(), [WarpSoftmax(), GeneralReduction()]) == ["GeneralReduction"]
    assert takers(ops.softmax(), [WarpSoftmax(), Fallback()]) == ["WarpSoftmax"]
    assert takers(matmul(1, 64, 64), [Matmul(), GEMV()]) == ["GEMV"]
    assert takers(matmul(1, 64, 64), [Matmul(), Elementwise()]) == ["Matmul"]


def test_a_window_over_a_symbolic_multiple_of_channels_is_an_implicit_gemm():
    func = program(
        {
            "X": ([2, 5, 9, "q * 2"], "float32"),
            "W": ([3, 2, 2, "q * 2"], "float32"),
            "Y": ([2, 4, 8, 3], "float32"),
            "Q": (["q"], "int32"),
        },
        {},
        (
            "conv",
            {"b": 2, "y": 4, "x": 8, "f": 3, "r": 2, "s": 2, "c": "q * 2"},
            "Y[b, y, x, f] += X[b, y + r, x + s, c] * W[f, r, s, c]",
        ),
    )
    func = assuming(func, lambda q: [q >= 12, q <= 16, eq(q % 4, 0)])
    assert takers(func, target="sm_75") == ["Conv2d"]
    check_kernel(func, lr.build(lr.schedule(func, target="sm_75"), target="sm_75", backend="cpu"), q=12)


def test_tiles_of_pixels_stay_apart_when_the_height_is_symbolic_and_the_width_is_not():
    func = conv2d("n", "h", 8, 8, 16, dtype="float32", layout="nchw")
    func = assuming(func, lambda n, h: [n >= 2, n <= 8, h >= 9, h <= 16])
    assert takers(func) == ["Conv2d"]
    check_kernel(func, lr.build(lr.schedule(func, target="sm_90"), target="sm_90", backend="cpu"), n=2, h=9)


@pytest.mark.parametrize(
    ("statement", "taker"),
    [
        ("B[i, j] = B[i, j] + B[i, m + j]", "Elementwise"),
        ("B[i, j] = B[n + i, j]", "Fallback"),
        ("B[i + j, i - j + m] = A[i, j]", "Fallback"),
        ("B[2 * i + j, i + j] = B[2 * i + j, i + j] + 1.0", "Fallback"),
    ],
)
def test_symbolic_loops_are_fused_only_if_they_stay_provably_independent(statement, taker):
    func = function("A[n,m] B[2*n+2*m,2*n+2*m]", "", f"for i, j in T.grid(n, m):\n    {statement}")
    assert takers(func) == [taker]
    check_kernel(func, partial(lr.evaluate, lr.schedule(func)), n=3, m=4)


def test_halves_of_a_row_stay_apart_when_a_guard_relies_on_an_assumed_multiple():
    func = function("A[m] B[m*2]", "", nest("both", "j:m", "B[j] = A[j]\nB[m + j] = A[j] + 1.0"))
    func = assuming(func, lambda m: [m >= 40, m <= 64, eq(m % 8, 0)])
    assert takers(func) == ["Elementwise"]
    check_kernel(func, lr.build(lr.schedule(func), backend="cpu"), m=48)
