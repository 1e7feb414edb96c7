"""cache_stores, TMA stores and multicast."""

from dataclasses import replace

import pytest
from programs.gemms import matmul, program
from support.check_kernel import check_kernel

import looprules as lr
from looprules.analysis.patterns.intrinsics.match_intrinsic import BULK_STORE
from looprules.primitives.checks import why_not_cache_stores, why_not_tensorize
from looprules.rules import Matmul, ProductPlan
from looprules.runtime.kernel import Kernel
from looprules.runtime.variants import SingleProgram


def staged(statement, pitch=20):
    """A schedule with tiles of 8 x 16 in shared memory, and the blocks that drain them."""
    params = {"X": ([11, 24], "float32"), "Y": ([11, pitch], "float32")}
    sch = lr.Schedule(func := program(params, {}, ("fill", {"i": 11, "j": 20}, statement)))
    (down, i), (across, j) = (
        sch.split(x, [None, n]) for x, n in zip(sch.get_loops("fill"), (8, 16), strict=True)
    )
    sch.reorder(down, across, i, j)
    return func, sch, sch.cache_stores("fill", sch.fuse(down, across), "shared")


@pytest.mark.parametrize(
    ("statement", "count"), [("Y[10 - i, j] = X[i, j + 1]", 1), ("Y[i, j] = Y[i, j] * 2.0", 0)]
)
def test_cached_stores_change_no_value(statement, count):
    func, sch, drains = staged(statement)
    assert len(drains) == count and lr.verify(sch.func).proved
    check_kernel(func, lambda *arrays: lr.evaluate(sch.func, *arrays))


def test_cache_stores_refuses_a_sum():
    sch = lr.Schedule(matmul(8, 8, 8))
    assert "must be spatial" in why_not_cache_stores(sch, "product", sch.get_loops("product")[0], "shared")


@pytest.mark.parametrize(
    ("statement", "pitch", "why"),
    [
        ("Y[i, j] = X[i, j]", 20, None),
        ("Y[i, j] = X[i, j]", 24, None),
        ("Y[0, j] = X[i, j]", 20, "a box of 2"),
        ("Y[i, j] = X[i, j]", 21, "multiples of 16 bytes"),
        ("Y[10 - i, j] = X[i, j]", 20, "in steps of"),
    ],
)
def test_a_bulk_store_must_be_a_box(statement, pitch, why):
    _, sch, (drain,) = staged(statement, pitch)
    found = why_not_tensorize(sch, sch.get_loops(drain)[-2], BULK_STORE)
    assert found is None if why is None else why in found


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("lr_wait_stores<1>();", "lr_wait_stores<2>();"), ("lr_copy_box<2>(", "lr_copy_box<1>(")],
)
def test_the_cpu_back_end_notices_a_missing_wait_or_tile(right, wrong):
    plan = ProductPlan("wgmma", 64, 48, 16, (4, 1), 2, True, chunk=16, bulk_stores=True, cluster=(2, 1))
    scheduled = lr.schedule(func := matmul(70, 48, 32), [Matmul(plan)], "sm_90")
    emitted = lr.emit_cuda(scheduled, "sm_90")
    assert right in emitted.source
    mutant = replace(emitted, source=emitted.source.replace(right, wrong))
    with pytest.raises((AssertionError, lr.EvaluationError)):
        check_kernel(func, Kernel(scheduled, SingleProgram(mutant), "cpu"))
