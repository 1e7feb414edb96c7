"""One small convolution for each way of laying it out for TMA, or for a thread's registers."""

from dataclasses import replace

from programs.convolutions import convolution
from programs.kinds import Kind

from looprules.rules import Conv2d, DirectPlan, Matmul, ProductPlan

# A plan with TMA gets the copies that it needs, even where they are too small to pay.
RUNS = ProductPlan("wgmma", 64, 32, 32, (4, 1), 3, bulk=True, window=2)
WHOLE = replace(RUNS, window=0)


def kind(func, rule, marks, launches=1):
    return Kind(func, None, tuple(marks.split("; ")), launches, rule)


KINDS = {
    "stem": kind(convolution("forward", 1, [9, 10], 3, 16, 7, 2, 3), Conv2d(RUNS), "im2col; X_global_map", 3),
    "ragged_groups": kind(convolution("forward", 2, [5, 5], 24, 24, groups=2), Conv2d(RUNS), "im2col"),
    "groups_in_a_tile": kind(
        convolution("input", 2, [4, 6], 16, 16, stride=2, groups=3),
        Conv2d(replace(RUNS, groups=2)),
        "im2col; group < 2",
    ),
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
    "merged_groups": kind(convolution("weights", 2, [4, 5], 16, 16, groups=5), None, "im2col"),
    "depthwise_weights": kind(
        convolution("weights", 3, [4, 6], 1, 1, groups=8),
        Conv2d(DirectPlan(32, 4, (3, 3), (2, 3), steps=5)),
        "_rf_local[36]; lr_copy<4, 8>(X_local",
        launches=2,
    ),
    "planar_grouped_weights": kind(
        convolution("weights", 3, [3, 8], 2, 2, groups=3, planar=True),
        Conv2d(DirectPlan(32, 1, (3, 3, 1, 2), (4,), steps=2)),
        "_rf_local[18]; lr_copy<4, 8>(G_local",
        launches=2,
    ),
    "narrow_groups": kind(
        convolution("forward", 1, [4, 5], 4, 4, groups=4),
        Conv2d(DirectPlan(32, 4, (4, 2), (3, 4))),
        "Sums_local[32]; lr_copy<8, 16>(X_local; lr_copy<8, 16>(&Y",
    ),
    "narrow_phases": kind(
        convolution("input", 1, [5, 12], 2, 2, stride=2, groups=3, planar=True),
        Conv2d(DirectPlan(32, 4, (2, 2), (3, 3))),
        "Sums_local[16]",
    ),
    "large_window": kind(convolution("forward", 1, [6, 5], 1, 1, 5, 1, 2, groups=8), None, "X_local"),
    "planes": kind(convolution("forward", 2, [16, 17], 32, 16, 1, 1, 0, planar=True), Matmul(WHOLE), "X_map"),
}
