"""Attention on threads: a small kernel of each kind of plan, the planner, and what the rule declines."""

from dataclasses import replace

import numpy as np
import pytest
from programs.attention_kinds import ALONE, KINDS, MMA, TURNS
from support.check_kernel import check_kernel, random_arguments

import looprules as lr
from benchmarks.row_programs import linear_cross_entropy
from looprules import ops
from looprules.rules import Attention, AttentionPlan, Fallback, default_rules
from looprules.rules.attention.plan import ChainShape, why_unfit
from looprules.rules.attention.planner import nearby_plans, plan_attention
from looprules.runtime.backends import present_target
from looprules.target import _ARCHITECTURES

# With one multiprocessor, a persistent block takes all the tiles.
HOPPER = lr.Target("sm_90", multiprocessors=1)


@pytest.mark.parametrize("name", KINDS)
def test_kernels_are_right(name, backend):
    kind = KINDS[name]
    if backend.name != "cpu" and present_target().sm != HOPPER.sm:
        pytest.skip("these plans are for sm_90")
    explained = lr.explain(kind.func, kind.rules, HOPPER)
    assert explained.kernels[-1].plan == kind.forced.plan
    emitted = lr.emit_cuda(explained.func, HOPPER)
    assert len(emitted.launches) == kind.launches
    assert [mark for mark in kind.marks if mark not in emitted.source] == []
    arguments = random_arguments(kind.func, **kind.sizes)
    if name == "paged":
        arguments[4][:] = (23, 9)
    if name == "lengths":
        arguments[3][:] = (45, 70)
        arguments[1][0, :, 45:] = arguments[2][0, :, 45:] = np.nan
    check_kernel(kind.func, lr.build(explained.func, target=HOPPER, backend=backend), arguments)


@pytest.mark.parametrize("name", KINDS)
def test_a_schedule_is_proved(name):
    report = lr.verify(lr.schedule(KINDS[name].func, KINDS[name].rules, HOPPER))
    assert report.proved or name in ("paged", "lengths")
    assert all("loaded from data" in claim.reason for claim in report.unknown)


def test_a_schedule_is_still_a_program():
    kind = KINDS["ping_pong"]
    explained = lr.explain(kind.func, kind.rules, HOPPER)
    parsed = lr.parse(explained.func.script())
    assert lr.emit_cuda(parsed, HOPPER).source == lr.emit_cuda(explained.func, HOPPER).source
    stored = lr.Trace.from_json(explained.trace.to_json())
    assert stored.apply_to_schedule(lr.Schedule(kind.func)).func.script() == explained.func.script()
    check_kernel(kind.func, lambda *arrays: lr.evaluate(parsed, *arrays))


def test_tiles_of_no_steps_keep_the_rings_and_the_turns_in_order():
    """The first queries stand before the first key. With values of one sign, no result is near their zeros."""
    func = ops.attention(1, 2, 200, 40, 16, causal=True)
    arguments = random_arguments(func)
    arguments[2] = np.abs(arguments[2])
    check_kernel(func, lr.build(func, [Attention(TURNS)], HOPPER, "cpu"), arguments)


@pytest.mark.parametrize(
    "func",
    [ops.attention(8, 16, 16384, 16384, 128), linear_cross_entropy(8192, 2048, 128256)],
    ids=["attention", "loss"],
)
def test_no_product_is_stored(func):
    workspace = lr.emit_cuda(func, "sm_90").workspace
    assert sum(np.prod([n.value for n in buffer.shape]) for buffer in workspace) < 8192 * 128256 // 1000


@pytest.mark.parametrize("sm", _ARCHITECTURES)
def test_every_target_has_a_plan_for_common_heads(sm):
    target = lr.Target(f"sm_{sm}")
    for size in (32, 80, 128, 256):
        for rows, item_bytes in ((1, 2), (4096, 2), (4096, 4)):
            shape = ChainShape(8, rows, 4096, size, size, item_bytes, item_bytes == 2, bulk=True)
            plan = plan_attention(shape, target)
            if plan is None:
                assert (size, item_bytes) == (256, 4) and target.shared_bytes < 1 << 17
                continue
            assert why_unfit(plan, shape, target) is None and plan not in nearby_plans(plan)
            assert (plan.splits > 1) == (rows == 1)


@pytest.mark.parametrize(
    ("plan", "target", "why"),
    [
        (TURNS, "sm_80", "wgmma needs sm_90"),
        (MMA, "sm_75", "from sm_80 on"),
        (replace(MMA, rows=48), "sm_80", "multiple of 16 rows"),
        (replace(MMA, keys=256, warps=1), "sm_80", "do not fit"),
        (replace(MMA, stages=1), "sm_80", "stages 2 or more"),
        (replace(MMA, depth=16), "sm_80", "all its terms at once"),
        (replace(ALONE, turns=True), "sm_90", "several warpgroups"),
        (ALONE, "sm_90", "TMA needs each operand tile"),
        (AttentionPlan("wmma", 64, 64, 4), "sm_90", "engine must be one of"),
    ],
)
def test_a_plan_that_does_not_fit_is_declined(plan, target, why):
    first = lr.explain(ops.attention(1, 1, 64, 64, 20), [Attention(plan), Fallback()], target).kernels[0]
    assert why in first.declined[0][1]


def test_attention_in_place_is_left_to_other_rules():
    func = lr.parse(ops.attention(1, 1, 64, 64, 16).script().replace("Out[", "Q["))
    assert (
        "it overwrites `Q`"
        in lr.explain(func, [Attention(), *default_rules()], "sm_90").kernels[0].declined[0][1]
    )


def test_the_first_of_equal_centroids_is_the_nearest():
    kind = KINDS["argmin"]
    points, centroids, nearest = random_arguments(kind.func)
    centroids[:] = centroids[np.arange(70) % 5]
    points[0] = np.nan
    kernel = lr.build(kind.func, kind.rules, HOPPER, "cpu")
    assert check_kernel(kind.func, kernel, [points, centroids, nearest])[2].max() == 4
