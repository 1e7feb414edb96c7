"""Random plans for random attention: each that fits is proved, and gives the values of the plain loops.

Set LOOPRULES_EXAMPLES for a longer run.
"""

import os
import random

import numpy as np
import pytest
from support.check_kernel import check_kernel, random_arguments

import looprules as lr
from looprules import ops
from looprules.rules import Attention, AttentionPlan, default_rules


def random_case(choose):
    engine, bulk = choose(["wgmma", "wgmma", "mma", "fma"]), choose([True, False])
    warps = choose([4, 8] if engine == "wgmma" else [1, 2, 3])
    options = {
        "dtype": choose(["float32", "float16"] if engine == "fma" else ["float16", "bfloat16"]),
        "head_size": choose([8, 16, 24, 40] if bulk else [5, 12, 16, 32]),
        "value_size": choose([None, 8, 48]),
        "key_heads": choose([1, 2]),
        "layout": choose(["BHSD", "BSHD"]),
        "causal": choose([True, False]),
        "window": choose([None, None, 20]),
        "lengths": choose([True, False]),
        "alibi": choose([True, False]),
        "lse": choose([True, False]),
    }
    sizes = {"batch": choose([1, 2]), "queries": choose([2, 33, 130]), "keys": choose([7, 48, 75])}
    func = ops.attention(
        heads=2, **{name: choose([size, size, None]) for name, size in sizes.items()}, **options
    )
    plan = AttentionPlan(
        engine,
        16 * warps * (1 if engine == "wgmma" else choose([1, 2])),
        choose([16, 32, 48]),
        warps,
        choose([2, 3]),
        bulk,
        turns=bulk and warps == 8 and choose([True, False]),
        # TMA takes no part that is all padding, and a part does not end at a loaded length.
        splits=1 if bulk and (options["lengths"] or sizes["keys"] < 49) else choose([1, 1, 2]),
        chunk=choose([0, 16]),
        grouped=not bulk and choose([True, False]),
    )
    return func, plan, sizes


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPRULES_EXAMPLES", "1"))))
def test_a_random_plan_keeps_the_values(seed):
    choose = random.Random(seed).choice
    (func, plan, sizes), target = random_case(choose), lr.Target("sm_90", multiprocessors=choose([1, 3]))
    explained = lr.explain(func, [Attention(plan), *default_rules()], target)
    assert explained.kernels[0].plan == plan, explained.kernels[0].declined[0]
    arguments = dict(zip((p.name for p in func.params), random_arguments(func, **sizes), strict=True))
    # With values of one sign no result cancels, so each is right to a rounding or two of its own size.
    arguments["V"] = np.abs(arguments["V"])
    if "Lengths" in arguments:
        arguments["Lengths"][:] = [choose(range(sizes["keys"] + 1)) for _ in arguments["Lengths"]]
    else:
        assert lr.verify(explained.func).proved
    check_kernel(func, lr.build(explained.func, target=target, backend="cpu"), list(arguments.values()))
