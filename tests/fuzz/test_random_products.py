"""Products in random layouts, under random plans with TMA: each is proved, and gives the values of the plain loops.

Set LOOPRULES_EXAMPLES for a longer run.
"""

import os
import random
from dataclasses import replace

import pytest
from programs.gemms import conv2d, dropout, keys, matmul, projection
from support.check_kernel import check_kernel

import looprules as lr
from looprules.rules import Conv2d, Matmul, ProductPlan, default_rules


def random_case(choose):
    rows, warps = choose([(64, 4), (128, 4), (128, 8)])
    chunk, teams = choose([0, 32, 64]), choose([1, 2])
    plan = ProductPlan("wgmma", rows, 64, choose([32, 64]), (warps, 1), 2, True, teams, chunk=chunk)
    sizes = {"m": choose([33, 72, 130]), "n": choose([17, 42, 68, 72]), "k": choose([31, 64, 70])}
    m, n, k = (choose([size, size, name]) for name, size in sizes.items())
    kind = choose(["matrices", "heads", "planes", "keys", "dropout"])
    plan = replace(plan, bulk_stores=bool(chunk) and choose([True, True, False]))
    if kind == "matrices":
        plan = replace(plan, cluster=choose([(1, 1), (2, 1), (1, 2)]))
        layout, activation = choose(["nn", "nt", "tn", "tt"]), choose(["relu", "gelu"])
        return matmul(m, n, k, "bfloat16", layout, choose([None, 2]), activation), Matmul(plan), sizes
    if kind == "keys":
        return keys(choose([1, 3]), choose([33, 64, 72, m]), n, k), Matmul(plan), sizes
    if kind == "dropout":
        return dropout(m, n, k, choose([True, False])), Matmul(plan), sizes
    if kind == "heads":
        func = projection(2, m, choose([2, 3]), n, choose([True, False]), choose([True, False]))
        return func, Matmul(plan), sizes
    options = {
        "stride": choose([1, 2]),
        "layout": choose(["nchw", "nhwc"]),
        "weights": choose(["fcrs", "frsc"]),
    }
    func = conv2d(
        2, 7, choose([7, 10, 16]), choose([17, 32]), sizes["n"], skip=choose(["nyxf", "f"]), **options
    )
    width = choose([2, 8])
    return func, Conv2d(replace(plan, patch=(2, rows // 2 // width, width))), sizes


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPRULES_EXAMPLES", "2"))))
def test_a_random_layout_keeps_the_values(seed, backend):
    func, rule, sizes = random_case(random.Random(seed).choice)
    target = lr.Target("sm_90", multiprocessors=2)
    if backend.name != "cpu" and lr.runtime.backends.present_target().sm != target.sm:
        pytest.skip("these plans are for sm_90")
    explained = lr.explain(func, [rule, *default_rules()], target)
    assert rule.plan in [kernel.plan for kernel in explained.kernels], explained
    assert lr.verify(explained.func).proved
    check_kernel(func, lr.build(explained.func, target=target, backend=backend), **sizes)
