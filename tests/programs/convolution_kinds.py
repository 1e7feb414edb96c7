"""One small convolution for each way of laying it out for TMA."""

from dataclasses import replace

from programs.convolutions import convolution
from programs.kinds import Kind

from looprules.rules import Conv2d, Matmul, ProductPlan

# A plan with TMA gets the copies that it needs, even where they are too small to pay.
RUNS = ProductPlan("wgmma", 64, 32, 32, (4, 1), 3, bulk=True, window=2)
WHOLE = replace(RUNS, window=0)


def kind(func, rule, marks, launches=1):
    return Kind(func, None, tuple(marks.split("; ")), launches, rule)


KINDS = {
    "stem": kind(convolution("forward", 1, [9, 10], 3, 16, 7, 2, 3), Conv2d(RUNS), "im2col; X_global_map", 3),
    "ragged_groups": kind(convolution("forward", 2, [5, 5], 24, 24, groups=2), Conv2d(RUNS), "im2col"),
    "phases": kind(
        convolution("input", 2, [7, 10], 16, 32, stride=2), Conv2d(replace(RUNS, teams=2)), "im2col; counted"
    ),
    "phases_by_threads": kind(
        convolution("input", 1, [6, 5], 8, 10, stride=2, dtype="float32"), None, "lr_wait_copies; & 1) == 0"
    ),
    "taps_in_a_tile": kind(
        convolution("weights", 5, [7, 9], 32, 16),
        Conv2d(replace(WHOLE, columns=96, splits=3)),
        "im2col; panel < 3",
        launches=2,
    ),
    "lines": kind(convolution("weights", 64, [4, 3], 1, 1, groups=8), None, "_rf_local[36]", launches=2),
    "narrow_groups": kind(convolution("forward", 1, [4, 5], 4, 4, groups=4), None, "X_local"),
    "large_window": kind(convolution("forward", 1, [6, 5], 1, 1, 5, 1, 2, groups=8), None, "X_local[40]"),
    "planes": kind(convolution("forward", 2, [16, 17], 32, 16, 1, 1, 0, planar=True), Matmul(WHOLE), "X_map"),
}
