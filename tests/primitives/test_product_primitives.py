"""The primitives for products, by hand: what they make, what they refuse, and what the emitter checks again."""

from dataclasses import replace

import numpy as np
import pytest
from programs.gemms import branches, gate_and_up, matmul, program
from support.check_kernel import check_kernel, random_arguments

import looprules as lr
from looprules.runtime.kernel import Kernel
from looprules.runtime.variants import SingleProgram

FUNC = matmul(64, 16, 80, activation="none")


def tiled(func=FUNC):
    """One block, whose operands come through shared memory 16 terms at a time."""
    sch = lr.Schedule(func)
    i, j, r = sch.get_loops("product")
    tile, i = sch.split(i, [None, 64], names=["tile", "i"])
    step, k = sch.split(r, [None, 16], names=["step", "k"])
    sch.reorder(step, i, j)
    sch.bind(tile, "blockIdx.x")
    return sch, step, (i, j, k), sch.cache_operands("product", step, [[i, k], [j, k]])


def in_fragments(intrinsic, copy=None, swizzled=True, lanes=(8, 4), func=FUNC):
    sch, step, (i, j, k), copies = tiled(func)
    warp, h, lane_row = sch.split(i, [4, None, lanes[0]])
    j, lane_column, e = sch.split(j, [2, lanes[1], None])
    sch.reorder(warp, lane_row, lane_column, j, h, e, k)
    lane = sch.fuse(lane_row, lane_column)
    clear, store = sch.cache_accumulator("product", step)
    for loops in ([warp, lane], sch.get_loops(clear)[1:], sch.get_loops(store)[1:]):
        sch.bind(loops[0], "threadIdx.y")
        sch.bind(loops[1], "threadIdx.x")
    for block in copies:
        row, column = sch.get_loops(block)[-2:]
        if copy == "cp.async.bulk.tensor":
            sch.tensorize(row, copy)
            continue
        _, copier, copier_lane, vector = sch.split(sch.fuse(row, column), [None, 4, 32, 2])
        sch.bind(copier, "threadIdx.y")
        sch.bind(copier_lane, "threadIdx.x")
        if copy:
            sch.tensorize(vector, copy)
    sch.tensorize(j if intrinsic == "wgmma" else h, intrinsic)
    if swizzled:
        sch.swizzle(step)
    sch.fuse_epilogue(store, "epilogue")
    sch.mark_scheduled()
    return sch, step


@pytest.mark.parametrize(
    ("intrinsic", "copy", "stages"),
    [
        ("mma.sync", None, 0),
        ("mma.sync", None, 2),
        ("wgmma", "cp.async", 0),
        ("wgmma", "cp.async.bulk.tensor", 2),
    ],
)
def test_instructions_copies_and_pipelines_combine(intrinsic, copy, stages):
    sch, step = in_fragments(intrinsic, copy, swizzled=intrinsic == "wgmma")
    if stages:
        sch.pipeline(step, stages)
    assert lr.verify(sch.func).proved
    check_kernel(FUNC, lr.build(sch.func, target="sm_90", backend="cpu"))


def test_tensorize_refuses_another_layout():
    with pytest.raises(lr.ScheduleError, match="register r of a lane must be row"):
        in_fragments("mma.sync", lanes=(4, 8))


def test_tensorize_refuses_what_is_no_instruction():
    sch, _, (i, _, k), _ = tiled()
    for loop, intrinsic, why in (
        (i, "wmma", "no such intrinsic"),
        (k, "mma.sync", "single store"),
        (sch.get_loops("A_shared")[-1], "wgmma", "product of two 16-bit floats"),
        (sch.get_loops("A_shared")[-1], "cp.async", "32 bytes"),
        (sch.get_loops("A_shared")[-1], "cp.async.bulk.tensor", "last two dimensions"),
    ):
        with pytest.raises(lr.ScheduleError, match=why):
            sch.tensorize(loop, intrinsic)


def test_a_bulk_copy_of_a_slice_has_zeros_past_its_end():
    text = matmul(64, 16, 72, activation="none").script()
    sliced = lr.parse(text.replace("A: T.Buffer((64, 72)", "A: T.Buffer((64, 80)"))
    sch, step = in_fragments("wgmma", "cp.async.bulk.tensor", func=sliced)
    sch.pipeline(step, 2)
    arrays = random_arguments(sliced)
    arrays[0][:, 72:] = np.nan
    check_kernel(sliced, lr.build(sch.func, target="sm_90", backend="cpu"), arrays)


def test_a_bulk_copy_cannot_supply_zeros_inside_a_tensor():
    text = matmul(64, 16, 72).script()
    sch, *_ = tiled(lr.parse(text.replace("A[i, r]", "T.if_then_else(r != 5, A[i, r], T.float16(0))")))
    sch.tensorize(sch.get_loops("B_shared")[-2], "cp.async.bulk.tensor")
    with pytest.raises(lr.ScheduleError, match="zeros in place of elements that `A` has"):
        sch.tensorize(sch.get_loops("A_shared")[-2], "cp.async.bulk.tensor")


def test_caches_need_every_loop_that_they_depend_on():
    sch = lr.Schedule(FUNC)
    i, j, r = sch.get_loops("product")
    with pytest.raises(lr.ScheduleError, match="among them `j_`, `r_`"):
        sch.cache_operands("product", i, [[r], [r]])
    with pytest.raises(lr.ScheduleError, match="outermost reduce loop"):
        sch.cache_accumulator("product", j)
    with pytest.raises(lr.ScheduleError, match="must be a sum of products"):
        sch.cache_accumulator("epilogue", sch.get_loops("epilogue")[0])
    with pytest.raises(lr.ScheduleError, match="have no init"):
        sch.cache_loads("product", i, "global", "local")


@pytest.mark.parametrize("init", ["X[0, j]", "Y[i, j]"])
def test_an_accumulator_starts_from_the_init(init):
    square = ([24, 24], "float16")
    product = ("product", {"i": 24, "j": 24, "r": 24}, "Y[i, j] += X[i, r] * X[j, r]")
    text = program({"X": square, "Y": square}, {}, product).script()
    func = lr.parse(text.replace("Y[i, j] = 0.0", f"Y[i, j] = {init}"))
    assert f"Y[i, j] = {init}\n" in func.script()
    # Products of small integers are exact, whether or not they are rounded before the sum.
    arrays = [(np.arange(24 * 24).reshape(24, 24) % n).astype("float16") for n in (5, 7)]
    check_kernel(func, lr.build(func, [lr.rules.Matmul()], "sm_80", "cpu"), arrays)


def test_pipeline_refuses_loops_without_tiles_to_fill_ahead():
    sch, step, (i, _, _), _ = tiled()
    with pytest.raises(lr.ScheduleError, match="2 stages or more"):
        sch.pipeline(step, 1)
    with pytest.raises(lr.ScheduleError, match="first fill tiles"):
        sch.pipeline(i, 2)
    with pytest.raises(lr.ScheduleError, match="`C` changes while the pipeline runs"):
        sch.pipeline(step, 2)
    with pytest.raises(lr.ScheduleError, match="writes no shared memory"):
        sch.swizzle(i)
    with pytest.raises(lr.ScheduleError, match="bound to blockIdx"):
        sch.persist(step, 4)


def test_an_epilogue_cannot_overwrite_an_operand():
    square, points = ([16, 16], "float32"), {"i": 16, "j": 16}
    func = program(
        {"A": square, "B": square},
        {"C": square},
        ("product", points | {"r": 16}, "C[i, j] += A[i, r] * B[r, j]"),
        ("back", points, "A[i, j] = C[i, j]"),
    )
    sch = lr.Schedule(func)
    _, store = sch.cache_accumulator("product", sch.get_loops("product")[2])
    with pytest.raises(lr.ScheduleError, match="writes `A`, which the producer's nest uses"):
        sch.fuse_epilogue(store, "back")


def test_combining_keeps_the_values():
    func = branches(5, (3, 8), 4)
    sch = lr.Schedule(func)
    with pytest.raises(lr.ScheduleError, match="differ in number"):
        sch.pair_products(["product_Q", "product_K"])
    with pytest.raises(lr.ScheduleError, match="one sum of products"):
        sch.concatenate_products(["product_Q", "epilogue_Q"])
    sch.concatenate_products(["product_Q", "product_K"], multiple=4)
    assert [extent.value for extent in sch.buffer("Combined").shape] == [5, 12]
    check_kernel(func, lambda *arrays: lr.evaluate(sch.func, *arrays))

    func = gate_and_up(5, 3, 4)
    paired = lr.Schedule(func)
    paired.pair_products(["gate", "up"])
    assert len(paired.func.body) == 2
    check_kernel(func, lambda *arrays: lr.evaluate(paired.func, *arrays))


def test_the_emitter_checks_annotations_again():
    sch, _ = in_fragments("mma.sync")
    text = sch.func.script()
    for changed, target, why in (
        (text, "sm_75", "sm_75 has no such instruction"),
        (
            text.replace('"mma.sync"', '"wgmma"').replace(', annotations={"swizzle": 1}', ""),
            "sm_90",
            "swizzled",
        ),
        (text.replace('"mma.sync"', '"cp.async"'), "sm_90", "cannot run as `cp.async`"),
        (text.replace('"swizzle": 1', '"pipeline_stages": 0'), "sm_90", "cannot be pipelined"),
        (
            in_fragments("wgmma", "cp.async.bulk.tensor")[0].func.script(),
            "sm_90",
            "directly in a pipelined loop",
        ),
    ):
        with pytest.raises(lr.EmitError, match=why):
            lr.emit_cuda(lr.parse(changed), target)


@pytest.mark.parametrize(
    ("copy", "right", "wrong"),
    [
        ("cp.async", "lr_wait_copies<0>();", "lr_wait_copies<1>();"),
        ("cp.async.bulk.tensor", "lr_wgmma_wait<1>();", "lr_wgmma_wait<2>();"),
        ("cp.async.bulk.tensor", "lr_mbarrier_wait(&full", "(void)(&full"),
        ("cp.async.bulk.tensor", "lr_describe_tile<32,", "lr_describe_tile<64,"),
    ],
)
def test_the_cpu_back_end_notices_a_broken_pipeline(copy, right, wrong):
    sch, step = in_fragments("wgmma", copy)
    sch.pipeline(step, 2)
    emitted = lr.emit_cuda(sch.func, "sm_90")
    assert right in emitted.source
    mutant = replace(emitted, source=emitted.source.replace(right, wrong))
    with pytest.raises((AssertionError, lr.EvaluationError)):
        check_kernel(FUNC, Kernel(sch.func, SingleProgram(mutant), "cpu"))
