"""unfold, pad_einsum, merge_batches and skip_zero_steps."""

import numpy as np
import pytest
from programs.convolutions import convolution
from programs.gemms import matmul, program
from support.check_kernel import check_kernel

import looprules as lr
from looprules.primitives.checks import (
    why_not_merge_batches,
    why_not_pad_einsum,
    why_not_skip_zero_steps,
    why_not_unfold,
)


def assert_same_values(func, sch, **sizes):
    stored = lr.parse(sch.func.script())
    lr.assert_structural_equal(stored, sch.func)
    sch.trace.apply_to_schedule(replayed := lr.Schedule(func))
    lr.assert_structural_equal(replayed.func, stored)
    assert lr.verify(stored).proved
    check_kernel(func, lambda *arrays: lr.evaluate(stored, *arrays), **sizes)


@pytest.mark.parametrize(("axes", "shape"), [([], (2, 4, 5, 3)), ([2, 3], (2, 4, 3, 3, 3))])
def test_unfolding_keeps_the_padding(axes, shape):
    sch = lr.Schedule(func := convolution("forward", 2, [4, 5], 3, 2, stride=2))
    sch.unfold("conv", 0, axes)
    assert tuple(extent.value for extent in sch.buffer("X_global").shape) == shape
    assert_same_values(func, sch)


def test_what_unfold_refuses():
    params = {"X": ([6], "float32"), "Y": ([5], "float32")}
    sch = lr.Schedule(program(params, {}, ("step", {"i": 5}, "Y[i] = X[i + 1] - X[i]")))
    assert "one element of `X`" in why_not_unfold(sch, "step", 0, [0])
    sch = lr.Schedule(matmul(2, 3, 4))
    assert "dimensions 0 to 1" in why_not_unfold(sch, "product", 0, [2])
    sch.split(sch.get_loops("product")[0], [2, 2])
    assert "plain stage" in why_not_unfold(sch, "product", 0, [0])


@pytest.mark.parametrize("size", [5, "k"])
def test_padding_a_product_changes_no_value(size):
    sch = lr.Schedule(func := matmul(3, 6, size, "float32"))
    sch.pad_einsum("product", [4, 1, 8])
    assert tuple(extent.value for extent in sch.buffer("C").shape) == (4, 6)
    assert_same_values(func, sch, k=5)


def test_what_pad_einsum_refuses():
    sch = lr.Schedule(convolution("forward", 1, [5], 3, 2, relu=False))
    assert "each of its 5 iterators" in why_not_pad_einsum(sch, "conv", [2])
    assert "no dense temporary" in why_not_pad_einsum(sch, "conv", [1, 2, 1, 1, 1])
    assert "one sum of products" in why_not_pad_einsum(lr.Schedule(matmul(2, 3, 4)), "epilogue", [2, 2])


def every_second_row(term):
    params = {"A": ([2, 4, 3], "float32"), "B": ([2, 4, 3], "float32"), "Y": ([2, 2], "float32")}
    update = "Y[i, j] += " + term.format(a="(A[i, r, k] if r % 2 == 0 else 0.0)", b="B[j, r, k]")
    sch = lr.Schedule(func := program(params, {}, ("sum", {"i": 2, "j": 2, "r": 4, "k": 3}, update)))
    i, j, r, k = sch.get_loops("sum")
    sch.reorder(r, i, j)
    sch.cache_operands("sum", r, [[i, k], [j, k]])
    return func, sch, r


def test_steps_of_zeros_are_skipped():
    func, sch, step = every_second_row("{a} * {b}")
    assert "cache_accumulator first" in why_not_skip_zero_steps(sch, "sum", step)
    sch.cache_accumulator("sum", step)
    sch.skip_zero_steps("sum", step)
    assert "if r_ % 2 == 0:" in sch.func.script()
    assert_same_values(func, sch)


def test_terms_of_zeros_are_skipped_within_a_step():
    func, sch, step = every_second_row("{a} * {b}")
    sch.cache_accumulator("sum", step)
    sch.skip_zero_steps("sum", sch.get_loops("sum")[-1])
    assert "if r_ % 2 == 0:" in sch.func.script()
    assert_same_values(func, sch)


def test_a_product_without_zeros_has_no_steps_to_skip():
    _, sch, step = every_second_row("A[i, r, k] * {b}")
    sch.cache_accumulator("sum", step)
    assert "No operand is a tile" in why_not_skip_zero_steps(sch, "sum", step)


def test_one_zero_does_not_cancel_a_difference():
    _, sch, step = every_second_row("T.abs({a} - {b})")
    sch.cache_accumulator("sum", step)
    assert "must be `a * b`" in why_not_skip_zero_steps(sch, "sum", step)


def batches(term="A[g, i, k] * B[g, j, k]"):
    params = {"A": ([5, 2, 3], "float32"), "B": ([5, 2, 3], "float32"), "Y": ([5, 2, 2], "float32")}
    return program(params, {}, ("sum", {"g": 5, "i": 2, "j": 2, "k": 3}, f"Y[g, i, j] += {term}"))


def test_merged_batches_keep_their_values_and_their_nans():
    sch = lr.Schedule(func := batches())
    sch.merge_batches("sum", 0, 2)
    assert [it.extent.value for it in sch.get("sum").iters] == [3, 2, 2, 2, 2, 3]
    assert_same_values(func, sch)
    a, b = np.ones((2, 5, 2, 3), "float32")
    a[2] = np.nan
    assert np.isnan(lr.evaluate(sch.func, a, b)).any(axis=(1, 2)).tolist() == [
        False,
        False,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("term", "axis", "count", "reason"),
    [
        ("A[g, i, k] * B[g, j, k]", 1, 2, "both depend on"),
        ("A[g, i, k] * B[g, j, k]", 3, 2, "position of a spatial"),
        ("A[g, i, k] * B[g, j, k]", 0, 0, "positive integer"),
        ("T.abs(A[g, i, k] - B[g, j, k])", 0, 2, "terms `a * b`"),
    ],
)
def test_what_cannot_be_merged(term, axis, count, reason):
    assert reason in why_not_merge_batches(lr.Schedule(batches(term)), "sum", axis, count)
