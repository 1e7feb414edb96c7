"""Convolutions in each direction: a small kernel of each kind, and what full-sized ones get by default."""

import numpy as np
import pytest
from programs.convolution_kinds import KINDS
from programs.convolutions import convolution
from programs.gemms import program
from support.check_kernel import check_kernel, random_arguments

import looprules as lr
from looprules.rules import Conv2d, DirectPlan, ProductPlan, default_rules
from looprules.runtime.backends import present_target

HOPPER = lr.Target("sm_90", multiprocessors=2)


@pytest.mark.parametrize("name", KINDS)
def test_kernels_are_proved_and_right(name, backend):
    kind = KINDS[name]
    if backend.name != "cpu" and present_target().sm != HOPPER.sm:
        pytest.skip("these plans are for sm_90")
    scheduled = lr.schedule(kind.func, kind.rules, HOPPER)
    emitted = lr.emit_cuda(scheduled, HOPPER)
    assert len(emitted.launches) == kind.launches
    assert [mark for mark in kind.marks if mark not in emitted.source] == []
    assert lr.verify(scheduled).proved
    check_kernel(kind.func, lr.build(scheduled, target=HOPPER, backend=backend), **kind.sizes)


@pytest.mark.parametrize(
    ("func", "rules"),
    [
        (convolution("weights", 8, [28, 28], 64, 64, planar=True), "Transpose Transpose Conv2d Reduction"),
        (
            convolution("input", 8, [28, 28], 64, 64, 4, 2, planar=True),
            "Transpose Transpose Conv2d Transpose",
        ),
        (convolution("weights", 16, [28, 28], 128, 128, 1, 1, 0, planar=True), "Matmul Reduction"),
    ],
)
def test_planar_images_get_tma(func, rules):
    kernels = lr.explain(func, target="sm_90").kernels
    assert [type(kernel.rule).__name__ for kernel in kernels] == rules.split()
    assert [kernel.plan.bulk for kernel in kernels if isinstance(kernel.plan, ProductPlan)] == [True]


@pytest.mark.parametrize(("fast_math", "spoiled"), [(None, [1, 3, 5]), (False, [0, 1, 2, 3, 4, 5])])
@pytest.mark.parametrize("rule", [Conv2d(), Conv2d(DirectPlan(32, 2, (2,), (3, 2)))])
def test_an_infinite_weight_meets_the_zeros_of_a_stride_only_if_nothing_may_change(fast_math, spoiled, rule):
    func = convolution("input", 2, [6], 8, 16, stride=2, relu=False, dtype="float32")
    gradient, weights, result = random_arguments(func)
    weights[0, 0, 0] = np.inf
    lr.evaluate(lr.schedule(func, [rule, *default_rules()], fast_math=fast_math), gradient, weights, result)
    assert list(np.flatnonzero(~np.isfinite(result[0, :, 0]))) == spoiled


def test_an_activation_before_a_pool_stays_in_the_epilogue():
    points, pixels = {"y": 9, "f": 8}, {"y": 4, "f": 8, "r": 3}
    func = program(
        {"X": ([9, 16], "float16"), "W": ([8, 16], "float16"), "Y": ([4, 8], "float32")},
        {"Sums": ([9, 8], "float32"), "Active": ([9, 8], "float32")},
        ("product", points | {"c": 16}, "Sums[y, f] += T.float32(X[y, c]) * T.float32(W[f, c])"),
        ("relu", points, "Active[y, f] = T.max(Sums[y, f], 0.0)"),
        ("pool", pixels, "Y[y, f] += Active[y * 2 + r, f]"),
    )
    assert [kernel.blocks for kernel in lr.explain(func).kernels] == [("product", "relu"), ("pool",)]


@pytest.mark.parametrize("direction", ["forward", "input", "weights"])
@pytest.mark.parametrize("width", [1, 4])
def test_narrow_groups_get_a_tile_for_each_thread(direction, width):
    kernels = lr.explain(
        convolution(direction, 32, [28, 28], width, width, groups=64), target="sm_90"
    ).kernels
    (plan,) = (kernel.plan for kernel in kernels if isinstance(kernel.plan, DirectPlan))
    assert plan.tile and plan.depth and bool(plan.steps) == (direction == "weights")


def test_a_nan_stays_in_its_group():
    func = convolution("forward", 1, [6], 2, 2, groups=4, relu=False)
    image, weights, result = random_arguments(func)
    image[0, 3, 2] = np.nan
    lr.evaluate(lr.schedule(func, [Conv2d(DirectPlan(32, 2, (3, 4), (3, 2)))]), image, weights, result)
    assert np.argwhere(np.isnan(result[0])).tolist() == [[x, f] for x in (2, 3, 4) for f in (2, 3)]


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        (DirectPlan(tile=3), "must be tuples"),
        (DirectPlan(depth=(0,)), "positive integers"),
        (DirectPlan(threads=2048), "up to 1024 threads"),
        (DirectPlan(resident=17), "threads in all"),
        (DirectPlan(steps=-1), "its steps must be"),
        (DirectPlan(vector=16, tile=(16, 16), depth=(3, 3)), "up to 4096 products"),
    ],
)
def test_a_direct_plan_that_does_not_fit_is_declined(plan, reason):
    with pytest.raises(lr.ScheduleError, match=reason):
        lr.schedule(convolution("forward", 1, [16, 16], 1, 1, groups=16), [Conv2d(plan)], HOPPER)


def test_a_strided_pixel_is_packed_by_a_plain_copy():
    func = convolution("weights", 32, [28, "w"], 128, 128, 1, 2, 0, planar=True)
    assert "Fallback" not in [
        type(kernel.rule).__name__ for kernel in lr.explain(func, target="sm_90").kernels
    ]


def test_a_gather_that_divides_by_unbounded_sizes_is_not_unrolled():
    func = lr.parse("""
    @T.prim_func
    def f(x: T.handle, w: T.handle, y: T.handle):
        m, p, q = T.int64(), T.int64(), T.int64()
        X = T.match_buffer(x, (2, m + 2, p + 2, q), "float16")
        W = T.match_buffer(w, (24, 2, 2, q), "float16")
        Y = T.match_buffer(y, (2, m, p, 24), "float32")
        for b_, h_, v_, k_, r_, s_, c_ in T.grid(2, m, p, 24, 2, 2, q):
            with T.block("conv"):
                b, h, v, k, r, s, c = T.axis.remap("SSSSRRR", [b_, h_, v_, k_, r_, s_, c_])
                with T.init():
                    Y[b, h, v, k] = 0.0
                Y[b, h, v, k] += T.float32(X[b, h + 2 * r, v + 2 * s, c]) * T.float32(W[k, r, s, c])
    """)
    scheduled = lr.schedule(func, [Conv2d()], "sm_80")
    assert "X_local" not in scheduled.script() and lr.verify(scheduled).proved
    check_kernel(func, lr.build(scheduled, target="sm_80", backend="cpu"), m=3, p=5, q=13)
