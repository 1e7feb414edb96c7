"""Convolutions in random directions, layouts and geometries: each is proved, and gives the plain loops' values.

Set LOOPRULES_EXAMPLES for a longer run.
"""

import os
import random

import pytest
from programs.convolutions import convolution
from support.check_kernel import check_kernel

import looprules as lr
from looprules.rules import Conv2d, DirectPlan, default_rules
from looprules.rules.direct import tables
from looprules.rules.gemm.rewrites import packing

# These convolutions are too small for a second kernel to pay.
THRESHOLDS = [
    (packing, "MIN_MULTIPLICATIONS"),
    (packing, "MIN_USES"),
    (tables, "MIN_TERMS"),
    (tables, "MIN_USES"),
]


def random_case(choose):
    window, stride, dilation = choose([1, 2, 3, 3]), choose([1, 2, 2, 3]), choose([1, 1, 2])
    sizes = {"n": choose([1, 2, 3]), "w": choose([5, 8, 9])}
    batch, width = (choose([size, size, size, name]) for name, size in sizes.items())
    pad = choose(range(window))
    # A size that may leave no outputs gets no tiles.
    width = width if 2 * pad >= dilation * (window - 1) else sizes["w"]
    narrow = (*choose([(1, 1), (1, 1), (1, 2), (2, 2), (3, 3), (4, 4), (8, 4), (8, 8)]), choose([3, 4, 8]))
    wide = choose([3, 8, 10, 16, 16, 24, 32]), choose([8, 10, 16, 16, 24]), choose([1, 1, 2, 3, 5])
    channels, filters, groups = widths = choose([narrow, wide])
    sides = choose([[], [5], [6], [8], [5, 5]] if window < 3 else [[], [5], [8]])
    sides = [choose([n, n, n, "w"]) if width == "w" else n for n in sides]
    direction = choose(["forward", "input", "weights"])
    func = convolution(
        direction,
        batch,
        [*sides, width],
        channels,
        filters,
        window,
        stride,
        pad,
        dilation=dilation,
        groups=groups,
        planar=choose([False, True]),
        relu=choose([False, True]),
        dtype=choose(["float16", "bfloat16", "bfloat16", "float32"]),
    )
    plan = random_direct_plan(choose, direction) if widths is narrow else None
    rules = [*[Conv2d(plan)] * bool(plan), *default_rules()]
    return func, sizes, choose(["sm_90", "sm_90", "sm_90", "sm_80"]), rules


def random_direct_plan(choose, direction):
    """The planner gives such small convolutions small tiles, so most get a plan."""
    tile, depth = (tuple(choose([1, 1, 2, 3, 4]) for _ in range(choose(range(4)))) for _ in range(2))
    steps = choose([0, 1, 2, 3] if direction == "weights" else [0, 0, 0, 2])
    return choose([None, *[DirectPlan(choose([32, 96]), choose([1, 2, 4, 8]), tile, depth, steps)] * 2])


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPRULES_EXAMPLES", "2"))))
def test_a_random_convolution_keeps_the_values(seed, backend, monkeypatch):
    for module, name in THRESHOLDS:
        monkeypatch.setattr(module, name, 2)
    func, sizes, arch, rules = random_case(random.Random(seed).choice)
    if backend.name != "cpu":
        arch = lr.runtime.backends.present_target().arch
    explained = lr.explain(func, rules, target=(target := lr.Target(arch, multiprocessors=2)))
    assert "a primitive refused" not in repr(explained)
    assert lr.verify(explained.func).proved
    check_kernel(func, lr.build(explained.func, target=target, backend=backend), **sizes)
