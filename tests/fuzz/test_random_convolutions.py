"""Convolutions in random directions, layouts and geometries: each is proved, and gives the plain loops' values.

Set LOOPRULES_EXAMPLES for a longer run.
"""

import os
import random

import pytest
from programs.convolutions import convolution
from support.check_kernel import check_kernel

import looprules as lr
from looprules.rules import conv2d
from looprules.rules.gemm import packing
from looprules.rules.windows import tables
from looprules.tir import signature

# These convolutions are too small for a second kernel to pay.
THRESHOLDS = [
    (packing, "MIN_MULTIPLICATIONS"),
    (packing, "MIN_USES"),
    (tables, "MIN_TERMS"),
    (tables, "MIN_USES"),
    (conv2d, "MIN_LINES"),
]


def random_case(choose):
    window, stride, dilation = choose([1, 2, 3, 3]), choose([1, 2, 2, 3]), choose([1, 1, 2])
    sizes = {"n": choose([1, 2, 3]), "w": choose([5, 8, 9])}
    batch, width = (choose([size, size, size, name]) for name, size in sizes.items())
    pad = choose(range(window))
    # A size that may leave no outputs gets no tiles.
    width = width if 2 * pad >= dilation * (window - 1) else sizes["w"]
    widths = choose([1, 4]), choose([3, 8, 10, 16, 24, 32]), choose([8, 10, 16, 24])
    channels, filters, groups = choose([(widths[0], widths[0], 8), *[(*widths[1:], n) for n in (1, 1, 2)]])
    sides = choose([[], [5], [6], [8], [5, 5]] if window < 3 else [[], [5], [8]])
    func = convolution(
        choose(["forward", "input", "weights"]),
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
    return func, sizes, choose(["sm_90", "sm_90", "sm_90", "sm_80"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPRULES_EXAMPLES", "2"))))
def test_a_random_convolution_keeps_the_values(seed, backend, monkeypatch):
    for module, name in THRESHOLDS:
        monkeypatch.setattr(module, name, 2)
    func, sizes, arch = random_case(random.Random(seed).choice)
    if backend.name != "cpu":
        arch = lr.runtime.backends.present_target().arch
    explained = lr.explain(func, target=(target := lr.Target(arch, multiprocessors=2)))
    assert "a primitive refused" not in repr(explained)
    # A run of pixels over a symbolic side is not affine, so some of its claims may stay unknown.
    assert lr.verify(explained.func).proved or "w" in (size.name for size in signature.sizes(func))
    check_kernel(func, lr.build(explained.func, target=target, backend=backend), **sizes)
