"""Matmul, Conv2d and CombineParallelBatchMatmul: a small kernel of each kind of plan, and what they fuse."""

from dataclasses import replace

import pytest
from programs.gemm_kinds import BULK, KINDS, MMA
from programs.gemms import ACTIVATIONS, branches, conv2d, dropout, matmul, program
from support.check_kernel import check_kernel

import looprules as lr
from looprules import ops
from looprules.rules import CombineParallelBatchMatmul, Conv2d, DirectPlan, Matmul
from looprules.rules.gemm.plan import Shape, why_unfit
from looprules.rules.gemm.planner import nearby_plans, plan_product
from looprules.runtime.backends import present_target

# With so few multiprocessors, a persistent block takes several tiles.
HOPPER = lr.Target("sm_90", multiprocessors=2)


@pytest.mark.parametrize("name", KINDS)
def test_kernels_are_right(name, backend):
    kind = KINDS[name]
    if backend.name != "cpu" and present_target().sm != HOPPER.sm:
        pytest.skip("these plans are for sm_90")
    scheduled = lr.schedule(kind.func, kind.rules, HOPPER)
    emitted = lr.emit_cuda(scheduled, HOPPER)
    assert len(emitted.launches) == kind.launches
    assert [mark for mark in kind.marks if mark not in emitted.source] == []
    check_kernel(kind.func, lr.build(scheduled, target=HOPPER, backend=backend), **kind.sizes)


@pytest.mark.parametrize(
    "name",
    [
        "mma",
        "wgmma_teams",
        "split",
        "fma_any_size",
        "conv_boxes",
        "concatenated",
        "packed_odd_pitch",
        "packed_heads",
        "one_pixel_window",
    ],
)
def test_a_schedule_is_still_a_program(name):
    kind = KINDS[name]
    explained = lr.explain(kind.func, kind.rules, HOPPER)
    parsed = lr.parse(explained.func.script())
    assert lr.verify(parsed).proved
    assert lr.emit_cuda(parsed, HOPPER).source == lr.emit_cuda(explained.func, HOPPER).source
    assert explained.trace.apply_to_schedule(lr.Schedule(kind.func)).func.script() == explained.func.script()
    check_kernel(kind.func, lambda *arrays: lr.evaluate(parsed, *arrays), **kind.sizes)


def test_one_kernel_serves_sums_of_no_terms_and_outputs_of_no_rows():
    func = matmul("m", 32, "8 * n")
    kernel = lr.build(lr.schedule(func, [Matmul(BULK)], HOPPER), target=HOPPER, backend="cpu")
    for m, n in ((70, 0), (0, 3), (1, 1), (200, 17)):
        check_kernel(func, kernel, m=m, n=n)


def test_misaligned_operands_are_not_copied_in_bulk():
    func = matmul(64, 64, 64)
    odd = func.script().replace('A: T.Buffer((64, 64), "float16"', 'A: T.Buffer((64, 64), "float16", align=2')
    assert lr.explain(func, target=HOPPER).kernels[0].plan.bulk
    assert not lr.explain(lr.parse(odd), target=HOPPER).kernels[0].plan.bulk


def rules_of(func, rules=None, target=HOPPER):
    return [type(kernel.rule).__name__ for kernel in lr.explain(func, rules, target).kernels]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_fuse(activation):
    func = matmul(32, 32, 32, activation=activation, sums="float16")
    scheduled = lr.schedule(func, [Matmul()], "sm_80")
    assert len(scheduled.body) == 1 and all(temp.scope != "global" for temp in scheduled.temps)
    check_kernel(func, lambda *arrays: lr.evaluate(scheduled, *arrays))


def after_product(out_shape, *blocks, product_is_output=False):
    result = {"C": ([24, 24], "float32")}
    params = {"A": ([24, 16], "float32"), "B": ([16, 24], "float32"), "Y": (out_shape, "float32")}
    product = ("product", {"i": 24, "j": 24, "r": 16}, "C[i, j] += A[i, r] * B[r, j]")
    return (
        program(params | result, {}, product, *blocks)
        if product_is_output
        else program(params, result, product, *blocks)
    )


SQUARE = {"i": 24, "j": 24}


@pytest.mark.parametrize(
    ("shape", "extents", "statement", "launches"),
    [
        ([3, 24, 8], {"h": 3, "i": 24, "d": 8}, "Y[h, i, d] = C[i, h * 8 + d]", 1),
        ([24, 10], {"i": 24, "j": 10}, "Y[i, j] = C[i, j + 3] * 2", 1),
        ([24, 24], SQUARE, "Y[i, j] = C[i, j] if j <= i else T.float32(-1)", 1),
        ([24, 24], SQUARE, "Y[i, j] = Y[i, j] + C[i, j]", 1),
        ([24, 24], SQUARE, "Y[i, j] = C[j, i]", 1),
        ([24, 24], SQUARE, "Y[i, j] = C[i, j] + C[i, (j + 1) % 24]", 2),
        ([24, 24], SQUARE, "Y[i, j] = C[i, j] - C[0, j]", 2),
        ([2, 24, 24], {"b": 2} | SQUARE, "Y[b, i, j] = C[i, j] + b", 2),
        ([30, 24], {"i": 30, "j": 24}, "Y[i, j] = C[i, j] if i < 24 else T.float32(5)", 2),
    ],
    ids=["heads", "slice", "mask", "residual", "transpose", "neighbour", "first_row", "broadcast", "pad"],
)
@pytest.mark.parametrize("product_is_output", [False, True])
def test_an_epilogue_fuses_only_if_it_reads_each_sum_once(
    shape, extents, statement, launches, product_is_output
):
    func = after_product(shape, ("epilogue", extents, statement), product_is_output=product_is_output)
    scheduled = lr.schedule(func, target=HOPPER)
    # Sums that are wanted as they are cannot be turned.
    assert len(scheduled.body) == launches + (product_is_output and "C[j, i]" in statement)
    check_kernel(func, lambda *arrays: lr.evaluate(scheduled, *arrays))


def test_a_mask_that_is_made_before_the_product_still_joins_its_epilogue():
    explained = lr.explain(dropout(24, 24, 16, mask_first=True), target=HOPPER)
    assert [kernel.blocks for kernel in explained.kernels] == [("product", "mask", "drop")]


def test_a_short_product_after_other_work_is_not_taken_for_a_window():
    explained = lr.explain(dropout(24, 24, 16, mask_first=True, kept="C[i, j]"), target=HOPPER)
    assert [type(kernel.rule).__name__ for kernel in explained.kernels] == ["Elementwise", "Matmul"]


def test_an_activation_in_place_fuses():
    blocks = [("relu", SQUARE, "C[i, j] = T.max(C[i, j], 0.0)"), ("twice", SQUARE, "Y[i, j] = C[i, j] * 2")]
    func = after_product([24, 24], *blocks, product_is_output=True)
    scheduled = lr.schedule(func, [Matmul()], HOPPER)
    assert len(scheduled.body) == 1
    check_kernel(func, lr.build(scheduled, backend="cpu"))


def test_branches_that_depend_on_one_another_stay_apart():
    square = ([24, 24], "float32")
    func = program(
        {"X": square, "W": square, "P": square, "Q": square},
        {},
        ("first", SQUARE | {"r": 24}, "P[i, j] += X[i, r] * W[r, j]"),
        ("second", SQUARE | {"r": 24}, "Q[i, j] += X[i, r] * P[r, j]"),
    )
    assert rules_of(func) == ["Matmul", "Matmul"]


def test_only_one_width_of_combined_branches_can_be_unbounded():
    assert rules_of(branches(32, ("n", "n"), 32)) == ["CombineParallelBatchMatmul"]
    with pytest.raises(lr.ScheduleError, match="widths that nothing bounds"):
        lr.schedule(branches(32, ("n", "p"), 32), [CombineParallelBatchMatmul()], HOPPER)


def test_a_pad_that_pads_nothing_leaves_no_condition():
    func = conv2d(2, 8, 8, 64, 64, window=1, pad=0)
    assert "if_then_else" not in lr.schedule(func, [Conv2d()], HOPPER).script()


def test_products_that_tensor_cores_would_change_stay_off_them():
    rounded = (
        matmul(64, 64, 64)
        .script()
        .replace(
            'T.Cast("float32", A[i, r]) * T.Cast("float32", B[j, r])', 'T.Cast("float32", A[i, r] * B[j, r])'
        )
    )
    for func, target in (
        (matmul(64, 64, 64, "float32"), HOPPER),
        (lr.parse(rounded), HOPPER),
        (matmul(64, 64, 64), "sm_75"),
    ):
        assert lr.explain(func, target=target).kernels[0].plan.engine == "fma"


def test_sums_without_reuse_are_left_to_the_row_rules():
    image = ([8, 8, 8, 64], "float16")
    extents = {"b": 8, "y": 8, "x": 8, "u": 1, "c": 64}
    dots = program(
        {"A": image, "B": image, "Y": ([8, 8, 8, 1], "float16")},
        {},
        ("dot", extents, "Y[b, y, x, u] += A[b, y, x, c] * B[b, y, x, c]"),
    )
    for func in (dots, ops.linear(1, 512, 512), ops.linear(8, 512, 512, "float32"), ops.rms_norm(64, 64)):
        assert not {"Matmul", "Conv2d"} & set(rules_of(func))


def test_alone_in_the_list_matmul_takes_a_vector_too():
    func = ops.linear(1, 72, 24)
    check_kernel(func, lr.build(func, [Matmul()], "sm_80", "cpu"))


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (Matmul(replace(BULK, rows=96)), "multiple of 16 rows"),
        (Matmul(replace(BULK, stages=40)), "do not fit"),
        (Matmul(replace(BULK, stages=1)), "stages 2 or more"),
        (Matmul(replace(MMA, teams=2)), "teams need TMA"),
        (Matmul(BULK), "TMA needs each operand tile"),
        (Conv2d(DirectPlan()), "no image"),
        (CombineParallelBatchMatmul(), "no other product"),
    ],
)
def test_a_rule_says_why_it_declines(rule, reason):
    with pytest.raises(lr.ScheduleError, match=reason):
        lr.schedule(matmul(64, 64, 60), [rule], HOPPER)


@pytest.mark.parametrize("rule", [Matmul, Conv2d, CombineParallelBatchMatmul])
def test_a_plan_of_another_type_is_refused(rule):
    with pytest.raises(lr.Error, match="must be a ProductPlan"):
        rule(lr.rules.RowPlan())


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"])
def test_every_shape_has_a_plan_that_fits(arch):
    target = lr.Target(arch)
    for rows, columns, depth in ((1, 9, 2), (17, 4096, 14336), (4096, 4096, 4096), (10**6, 24, 72)):
        for item, terms in ((1, 1), (2, 1), (2, 2), (4, 2), (8, 1)):
            half = item == 2
            shape = Shape(1, rows, columns, depth, item, 4, terms, half, bulk=half, can_split=terms == 1)
            plan = plan_product(shape, target)
            assert why_unfit(plan, shape, target) is None
            nearby = nearby_plans(plan, target)
            assert nearby and plan not in nearby


def test_a_small_output_splits_its_long_sum():
    shape = Shape(1, 64, 64, 16384, 2, 4, tensor_cores=True, bulk=True, can_split=True)
    target = lr.Target("sm_90")
    assert plan_product(shape, target).splits > 1
    assert plan_product(replace(shape, rows=4096, columns=4096), target).splits == 1


def test_what_an_epilogue_waits_for_goes_before_the_product():
    points, shape = {"i": 70, "j": 72}, [70, 72]
    func = program(
        {
            "A": ([70, 64], "float16"),
            "B": ([72, 64], "float16"),
            "Keep": (shape, "bool"),
            "Y": (shape, "float16"),
        },
        {"C": (shape, "float32")},
        ("product", points | {"r": 64}, "C[i, j] += T.float32(A[i, r]) * T.float32(B[j, r])"),
        ("mask", points, "Keep[i, j] = (i * 7 + j) % 3 > 0"),
        ("drop", points, "Y[i, j] = T.Select(Keep[i, j], C[i, j], 0.0)"),
    )
    assert not lr.emit_cuda(lr.schedule(func, target=HOPPER), HOPPER).workspace


def test_large_awkward_operands_are_packed_and_small_ones_are_not():
    assert [k.plan.bulk for k in lr.explain(matmul(67, 45, 133), target=HOPPER).kernels] == [False]
    large = lr.explain(matmul(2048, 768, 1001, layout="nn"), target=HOPPER).kernels
    assert len(large) == 2 and large[1].plan.bulk


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("Y[i, j] = C[i, j] * 2.0", True),
        ("Y[i, j] = Y[i, j] + C[i, j]", False),
        ("Y[j, i] = C[i, j]", True),
        ("if j <= i: Y[i, j] = C[i, j]", False),
    ],
)
def test_tma_stores_what_is_a_box_and_needs_no_large_loads(statement, expected):
    points, shape = {"i": 512, "j": 512}, [512, 512]
    func = program(
        {name: (shape, "float16") for name in "ABY"},
        {"C": (shape, "float32")},
        ("product", points | {"r": 512}, "C[i, j] += T.float32(A[i, r]) * T.float32(B[j, r])"),
        ("store", points, statement),
    )
    assert [kernel.plan.bulk_stores for kernel in lr.explain(func, target=HOPPER).kernels] == [expected]


def test_concatenated_products_store_whole_vectors():
    scheduled = lr.schedule(branches(256, [128, 128, 128], 128), target=HOPPER)
    source = lr.emit_cuda(scheduled, HOPPER).source
    assert all(f"lr_copy<8, 16>(&{name}[" in source for name in "QKV")
