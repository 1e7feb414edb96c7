"""cache_operands with a dimension that a pixel's loop and a tap's share."""

import pytest
from programs.convolutions import convolution
from programs.gemms import program
from support.check_kernel import check_kernel

import looprules as lr


def tiled(func, run):
    """The loop over runs of pixels, and those within one: its pixels, and their taps."""
    sch = lr.Schedule(func)
    *_, pixel, channel, _, tap = loops = sch.get_loops("conv")
    tile, pixel = sch.split(pixel, [None, run])
    sch.reorder(channel, loops[-2], tile, pixel, tap)
    return sch, tile, pixel, tap


@pytest.mark.parametrize(
    ("direction", "options", "span"),
    [
        ("forward", {}, 6),
        ("forward", {"stride": 2}, 9),
        ("forward", {"dilation": 2}, 8),
        ("forward", {"stride": 2, "dilation": 2}, 6),
        ("input", {"stride": 2}, 6),
    ],
)
def test_overlapping_windows_are_cached_once(direction, options, span):
    func = convolution(direction, 2, [13], 2, 2, relu=False, **options)
    sch, tile, pixel, tap = tiled(func, 4)
    image, _ = sch.cache_operands("conv", tile, [[[pixel, tap]], [tap]], "local")
    assert sch.get(sch.get_loops(image)[-1]).extent.value == span
    assert lr.verify(sch.func).proved
    check_kernel(func, lambda *arrays: lr.evaluate(sch.func, *arrays))


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        ("X[y * 2 + r * 3]", "a multiple of the other's"),
        ("X[y * r]", "must add up in a subscript"),
        ("(X[y + r] if r != y else 0.0)", "otherwise than through"),
    ],
)
def test_loops_that_do_not_slide_share_no_dimension(term, reason):
    func = program(
        {"X": ([32], "float32"), "W": ([2, 3], "float32"), "Y": ([8, 2], "float32")},
        {},
        ("conv", {"y": 8, "f": 2, "r": 3}, f"Y[y, f] += {term} * W[f, r]"),
    )
    sch = lr.Schedule(func)
    y, f, r = sch.get_loops("conv")
    sch.reorder(f, y)
    with pytest.raises(lr.ScheduleError, match=reason):
        sch.cache_operands("conv", f, [[[y, r]], [r]], "local")
