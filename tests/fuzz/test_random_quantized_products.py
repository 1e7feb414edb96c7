"""Quantised products in random types, layouts and plans: each is proved, and gives the values of the plain loops.

Set LOOPRULES_EXAMPLES for a longer run.
"""

import os
import random

import pytest
from programs.quantized import block_scaled, coded_weights, full_range_arguments, scaled
from support.check_kernel import check_kernel

import looprules as lr
from looprules.rules import Matmul, ProductPlan, default_rules

FLOAT8, BYTES = ["float8_e4m3fn", "float8_e5m2"], ["int8", "uint8"]


def random_function(choose):
    sizes = {"m": choose([1, 3, 17, 72, 130]), "n": choose([16, 42, 80, 144])}
    m, n = choose([sizes["m"], "m"]), sizes["n"]
    flag, kind = lambda: choose([True, False]), choose(["scaled", "blocks", "weights", "weights"])
    if kind == "scaled":
        types = choose([FLOAT8, BYTES, ["float32"]])
        layout, inside = choose(["nt", "nt", "nn", "tn"]), flag() and types != ["float32"]
        return scaled(
            m, n, choose([40, 96, 256]), choose(types), choose(types), layout, inside, flag()
        ), sizes
    if kind == "blocks":
        return block_scaled(
            m, n, choose([128, 384]), choose([*FLOAT8, "int8"]), choose([16, 32, 128]), flag()
        ), sizes
    dtype, bits, group = choose(["float16", "bfloat16", "int8"]), choose([2, 4, 4, 8]), choose([0, 16, 32])
    word = choose(["int32", "uint8", "uint16"])
    return coded_weights(m, n, choose([96, 256]), dtype, bits, group, flag(), word, flag()), sizes


def random_plan(choose):
    depth, splits = choose([32, 64, 128]), choose([1, 1, 2])
    if choose([True, False, False]):
        return ProductPlan("mma", 32, 32, depth, (2, 2), 2, chunk=0, splits=splits)
    (rows, warps), bulk = choose([(64, 4), (128, 4), (128, 8)]), choose([True, True, False])
    teams, chunk = choose([1, 2]) if bulk else 1, choose([0, 32])
    options = {"splits": splits, "chunk": chunk, "bulk_stores": bulk and chunk > 0 and choose([True, False])}
    return ProductPlan("wgmma", rows, 32, depth, (warps, 1), 2, bulk, teams, **options)


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPRULES_EXAMPLES", "1"))))
def test_a_random_quantised_product_keeps_the_values(seed, backend):
    """A plan that does not fit is declined, and the planner's is taken."""
    choose = random.Random(seed).choice
    (func, sizes), rules = random_function(choose), [Matmul(random_plan(choose)), *default_rules()]
    target = lr.Target(choose(["sm_90"] * 4 + ["sm_80", "sm_89"]), multiprocessors=2)
    if backend.name != "cpu":
        target = lr.runtime.backends.present_target()
    explained = lr.explain(func, rules, target, choose([None, None, False]))
    assert "a primitive refused" not in repr(explained), explained
    assert lr.verify(explained.func).proved
    kernel = lr.build(explained.func, target=target, backend=backend)
    check_kernel(func, kernel, full_range_arguments(func, **sizes))
