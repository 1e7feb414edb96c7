"""Scatters, segments and groups keep their sequential meaning, and none is left to Fallback."""

import numpy as np
import pytest
from programs.indexed import (
    COUNTERS,
    DISORDERED,
    GROUPED_PRODUCT,
    GROUPS,
    SCATTERS,
    SEGMENT,
    SEGMENTS,
    SKEWED,
    arguments,
    check_exactly,
    program,
)
from programs.indexed_kinds import KINDS
from support.builders import function

import looprules as lr
from looprules.rules import Grouped, RowPlan, Segmented, default_rules


def scheduled(func, *first):
    explanation = lr.explain(func, [*first, *default_rules()], "sm_90")
    assert "Fallback" not in {type(kernel.rule).__name__ for kernel in explanation.kernels}
    return explanation


@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter_keeps_its_sequential_meaning(name):
    method, body = SCATTERS[name]
    explanation = scheduled(func := program(body))
    assert explanation.kernels[0].plan.method == method
    check_exactly(func, explanation.func)


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_plan_runs(name, backend):
    kind = KINDS[name]
    explanation = lr.explain(kind.func, kind.rules, "sm_90")
    assert kind.rule in {type(kernel.rule).__name__ for kernel in explanation.kernels}
    assert len(explanation.kernels) == kind.launches
    kernel = lr.build(explanation.func, target="sm_90", backend=backend)
    check_exactly(kind.func, explanation.func, kernel)


@pytest.mark.parametrize("name", COUNTERS)
def test_a_counter_gets_a_scan_of_its_own(name):
    func = program(COUNTERS[name])
    check_exactly(func, scheduled(func).func)


def test_distinct_indices_need_one_kernel_and_are_tested_by_evaluate():
    func = program("for i, j in T.grid(7, 8):\n    Z[T.distinct(Start[i]), j] += Y[i, j]")
    (kernel,) = (explanation := scheduled(func)).kernels
    assert type(kernel.rule).__name__ == "Elementwise"
    check_exactly(func, explanation.func, starts=[9, 3, 299, 0, 7, 8, 1, 1])
    with pytest.raises(lr.EvaluationError, match=r"T\.distinct promises"):
        lr.evaluate(func, *arguments(func))


def test_a_promise_does_not_cover_a_loop_that_moves_no_index():
    sch = lr.Schedule(
        program(
            'for i, k in T.grid(7, 8):\n    with T.block("b"):\n        V[T.distinct(Start[i])] += Y[i, k]'
        )
    )
    with pytest.raises(lr.ScheduleError, match="depends on the data"):
        sch.bind(sch.get_loops("b")[1], "blockIdx.x")


@pytest.mark.parametrize("starts", [SKEWED, DISORDERED], ids=["skewed", "disordered"])
@pytest.mark.parametrize("name", SEGMENTS)
def test_segments_in_pieces(name, starts):
    func = program(SEGMENTS[name])
    explanation = scheduled(func, Segmented(RowPlan(2, 4, hold="stream", chunk=2)))
    check_exactly(func, explanation.func, starts=starts)


def test_a_long_segment_is_shared_out_and_the_sums_stay_on_chip():
    program = lr.emit_cuda(lr.ops.segment_sum(65536, 16, 1024), "sm_90")
    assert max(launch.grid[0] for launch in program.launches) >= 132
    assert not [temp for temp in program.workspace if temp.name in ("total", "total_rest")]


@pytest.mark.parametrize("starts", [SKEWED, DISORDERED], ids=["skewed", "disordered"])
@pytest.mark.parametrize("name", GROUPS)
def test_groups_of_rows(name, starts):
    func = program(GROUPS[name])
    check_exactly(func, scheduled(func).func, starts=starts)


@pytest.mark.parametrize("starts", [SKEWED, DISORDERED], ids=["skewed", "disordered"])
@pytest.mark.parametrize("tile", [1, 64])
def test_groups_that_sum_their_rows(tile, starts):
    func = program(f"for s, a, b in T.grid(7, 8, 8):\n    {SEGMENT}\n        W[s, a, b] += X[i, a] * Z[i, b]")
    check_exactly(func, scheduled(func, Grouped(tile)).func, starts=starts)


def test_the_gradient_of_grouped_weights_runs_on_tensor_cores():
    func = function(
        "Start[5]:int32 X[512,64]:float16 G[512,64]:float16 W[4,64,64]",
        "",
        f"for s, a, b in T.grid(4, 64, 64):\n    W[s, a, b] = 0.0\n    {SEGMENT}\n"
        "        W[s, a, b] += T.float32(X[i, a]) * T.float32(G[i, b])",
    )
    (plan,) = (kernel.plan for kernel in scheduled(func).kernels if isinstance(kernel.rule, lr.rules.Matmul))
    assert plan.engine in ("mma", "wgmma")


def test_a_grouped_product_runs_on_tensor_cores_with_tma():
    explanation = scheduled(GROUPED_PRODUCT, Grouped(64))
    (plan,) = (kernel.plan for kernel in explanation.kernels if isinstance(kernel.rule, lr.rules.Matmul))
    assert plan.engine == "wgmma" and plan.bulk


@pytest.mark.parametrize(
    "span", ["s + 1", "s * 300 // 7, ((s + 1) * 300 + 6) // 7", "Start[s]", "T.min(Start[s], 20)"]
)
def test_an_uneven_loop_is_padded_for_the_rules_over_rows(span):
    func = program(f"for s in range(7):\n    S[s] = 1.0\n    for i in range({span}):\n        S[s] += V[i]")
    (kernel,) = (explanation := scheduled(func)).kernels
    assert isinstance(kernel.plan, RowPlan) and not isinstance(kernel.rule, Segmented)
    check_exactly(func, explanation.func)


@pytest.mark.parametrize("extent", ["m - T.min(m, 1)", "m - 1"])
def test_an_extent_that_is_clamped_at_zero(extent):
    func = lr.parse(f"""
@T.prim_func
def main(X: T.Buffer(("n", "m")), Y: T.Buffer(("n", "m"))):
    m = T.meta_var(X.shape[1])
    for i, j in T.grid(X.shape[0], {extent}):
        Y[i, j] = X[i, j + 1]
""")
    result = scheduled(func).func
    for width in (0, 1, 5):
        x, y = np.arange(3 * width, dtype="float32").reshape(3, width), np.zeros((3, width), "float32")
        lr.evaluate(result, x, y)
        assert (y[:, :-1] == x[:, 1:]).all() and not y[:, -1:].any()


@pytest.mark.parametrize(
    ("primitive", "options", "name", "why"),
    [
        ("make_atomic", (), "sum", "No atomic takes the sum of float32"),
        ("make_atomic", (), "last_store", "neither set to a literal"),
        ("keep_last_store", (), "sum", "reads what it writes"),
        ("sort_by_key", (99,), "sum", "digit_bits must be"),
        ("split_segments", (8,), "sum", "It has no segments"),
        ("flatten_groups", (), "sum", "no groups of rows"),
    ],
)
def test_refusals(primitive, options, name, why):
    sch = lr.Schedule(program(SCATTERS[name][1]))
    sch.normalize()
    assert why in getattr(lr.checks, f"why_not_{primitive}")(sch, sch.get_blocks()[0], *options)


def test_steps_whose_order_matters_are_not_shared_out():
    sch = lr.Schedule(program(f"for s in range(7):\n    {SEGMENT}\n        S[s] = V[i] - S[s]"))
    sch.normalize()
    assert "order of its steps" in lr.checks.why_not_rfactor_segments(sch, "S", 2)
    assert "order of its steps" in lr.checks.why_not_split_segments(sch, "S", 8)


def test_an_annotation_makes_no_float_sum_atomic():
    sch = lr.Schedule(program(SCATTERS["sum"][1]))
    sch.normalize()
    sch.annotate("Y", "atomic", 1)
    with pytest.raises(lr.ScheduleError, match="depends on the data"):
        sch.bind(sch.get_loops("Y")[0], "blockIdx.x")
    sch.bind(sch.get_loops("Y")[1], "threadIdx.x")
    with pytest.raises(lr.EmitError, match="is marked as atomic, but"):
        lr.emit_cuda(sch.func, "sm_90")
