"""Sums whose terms are more than `a * b`: other functions of two operands, masks, and gathered rows."""

import textwrap
from dataclasses import replace

import numpy as np
import pytest
from programs.gemms import program
from support.check_kernel import check_kernel, random_arguments

import looprules as lr
from looprules.rules import CombineParallelBatchMatmul, Matmul, ProductPlan

HOPPER = lr.Target("sm_90", multiprocessors=2)
FMA = ProductPlan("fma", 32, 32, 16, (2, 2), 2, chunk=0)
SIZES = {"m": 37, "n": 35, "r": 21}
AB = "T.float32(A[i, k]) * T.float32(B[j, k])"


def summing(update, sizes=SIZES, dtype="float32", sums="float32", init="0", **buffers):
    """`update` for each `i < m`, `j < n` and `k < r`. What `sizes` lacks is symbolic."""
    buffers = {"A": ("m, r", dtype), "B": ("n, r", dtype), **buffers, "Y": ("m, n", sums)}
    lines = [
        *(f"{size} = T.int64({sizes.get(size, '')})" for size in "mnr"),
        *(f"{x} = T.match_buffer({x}_, ({shape},), '{kind}')" for x, (shape, kind) in buffers.items()),
        "for i_, j_, k_ in T.grid(m, n, r):",
        "    with T.block('sum'):",
        "        i, j, k = T.axis.remap('SSR', [i_, j_, k_])",
        *(["        with T.init():", f"            Y[i, j] = {init}"] if init else []),
        textwrap.indent(update, " " * 8),
    ]
    head = f"@T.prim_func\ndef main({', '.join(f'{x}_: T.handle' for x in buffers)}):\n"
    return lr.parse(head + textwrap.indent("\n".join(lines), "    "))


def check(func, rules=None, arguments=None, rule="Matmul", compiled=True):
    """Returns the first kernel's plan. The evaluator sees to it that nothing is read out of bounds."""
    explained = lr.explain(func, rules, HOPPER)
    assert type(explained.kernels[0].rule).__name__ == rule, explained
    arguments = random_arguments(func, **SIZES) if arguments is None else arguments
    check_kernel(func, lambda *arrays: lr.evaluate(explained.func, *arrays), arguments)
    if compiled:
        check_kernel(func, lr.build(explained.func, target=HOPPER, backend="cpu"), arguments)
    return explained.kernels[0].plan


TERMS = {
    "minus": summing("Y[i, j] -= A[i, k] * B[j, k]", init=None),
    "scaled": summing(f"Y[i, j] += {AB} * 0.125", dtype="float16"),
    "distance": summing("d = A[i, k] - B[j, k]\nY[i, j] += d * d", sizes={}),
    "not_zero_at_zeros": summing("Y[i, j] += T.exp(-T.abs(A[i, k] - B[j, k]))", sizes={}),
    "nan_at_zeros": summing("Y[i, j] += A[i, k] * A[i, k] / (T.abs(A[i, k]) + T.abs(B[j, k]))"),
    "equal": summing("if A[i, k] == B[j, k]:\n    Y[i, j] += 1", dtype="int8", sums="int32"),
    "column_scale": summing("Y[i, j] += A[i, k] * B[j, k] * S[j]", S=("n", "float32")),
    "weighted": summing("Y[i, j] += A[i, k] * B[j, k] * S[k]", S=("r", "float32")),
}


@pytest.mark.parametrize("name", TERMS)
def test_any_function_of_two_operands_is_tiled(name):
    assert check(TERMS[name]).engine == "fma"


@pytest.mark.parametrize(
    "plan",
    [replace(FMA, rows=8, warps=(2, 1)), replace(FMA, columns=8, warps=(2, 1)), replace(FMA, splits=3)],
    ids=["one_row_a_thread", "one_column_a_thread", "split"],
)
@pytest.mark.parametrize("mask", ["True", "j <= i", "k <= i"])
def test_terms_and_masks_suit_any_plan(plan, mask):
    func = summing(f"if {mask}:\n    d = A[i, k] - B[j, k] + 1.0\n    Y[i, j] += d * d", SIZES | {"r": 70})
    assert check(func, [Matmul(plan), lr.rules.Fallback()], compiled=False) == plan


def test_an_operand_in_pieces_of_one_step_each_is_pipelined():
    joined = "T.float32(T.if_then_else(k < 64, T.abs(A[k, i]), T.abs(C[k - 64, i])))"
    half, plan = ("64, m", "float16"), ProductPlan("mma", 16, 64, 64, (1, 2), 2)
    sizes = {"m": 5, "n": 3, "r": 128}
    func = summing(f"Y[i, j] += {joined} * T.float32(B[j, k])", sizes, "float16", A=half, C=half)
    check(func, [Matmul(plan)], random_arguments(func), compiled=False)


def test_an_infinite_scale_meets_no_zeros_past_the_end():
    func = summing("Y[i, j] += A[i, k] * B[j, k] * S[0]", S=("1", "float32"))
    a, b, _, y = random_arguments(func)
    check(func, arguments=[abs(a), abs(b), np.float32([np.inf]), y])


def poisoned(func, **sizes):
    """Arguments with an infinity in a row of `A`, and a NaN and an infinity in late terms of late rows of `B`."""
    a, b, *rest = random_arguments(func, **(SIZES | sizes))
    a[3, -1], b[-2, -2], b[-3, -3] = np.inf, np.nan, -np.inf
    return [a, b, *rest]


@pytest.mark.parametrize(
    ("sizes", "init"), [(SIZES | {"m": 70, "r": 72}, "1"), ({}, None)], ids=["aligned", "symbolic"]
)
def test_a_mask_on_the_outputs_keeps_tensor_cores(sizes, init):
    func = summing(f"if j <= i:\n    Y[i, j] += {AB}", sizes, "float16", init=init)
    assert check(func, arguments=poisoned(func)).engine != "fma"


@pytest.mark.parametrize("init", ["0", "2", None])
@pytest.mark.parametrize("mask", ["True", "j <= i", "i // 128 == j // 128"])
def test_16_bit_sums_fit_shared_memory_on_their_way_out(mask, init):
    sizes = {"m": 4096, "n": 4096, "r": 128}
    func = summing(f"if {mask}:\n    Y[i, j] += A[i, k] * B[j, k]", sizes, "float16", "float16", init)
    assert "lr_wgmma" in lr.emit_cuda(lr.schedule(func, target="sm_90"), "sm_90").source


@pytest.mark.parametrize(("sums", "splits"), [("float32", True), ("float16", False)])
def test_a_long_masked_sum_is_split_unless_it_has_16_bits(sums, splits):
    update = f"if j <= i:\n    Y[i, j] += T.{sums}(A[i, k]) * T.{sums}(B[j, k])"
    func = summing(update, {"m": 64, "n": 64, "r": 16384}, "float16", sums)
    plan = lr.explain(func, target="sm_90").kernels[0].plan
    assert plan.engine == "wgmma" and (plan.splits > 1) == splits


@pytest.mark.parametrize("sizes", [SIZES, {}], ids=["constant", "symbolic"])
@pytest.mark.parametrize("mask", ["k <= i", "M[i, k] > 0 and j < 34"])
def test_a_mask_along_the_sum_hides_infinities(mask, sizes):
    func = summing(f"if {mask}:\n    Y[i, j] += {AB}", sizes, "float16", M=("m, r", "int32"))
    assert check(func, arguments=poisoned(func)).engine == "fma"


@pytest.mark.parametrize(
    "update",
    [
        "if k <= i:\n    Y[i, j] += A[i, k] * B[j, k] + A[i, k]",
        "if j < i and j > 1:\n    Y[i, j] += A[i - 1, k] * B[j - 2, k]",
        "if k < i and k < j:\n    Y[i, j] += A[i - 1, k] * B[j - 1, k]",
        "Y[i, j] += A[i - 1, k] * B[j, k] if k < i else T.float32(1)",
        "if k > 0 and i > j and M[i - 1, j] > 0:\n    Y[i, j] += A[i, k - 1] * B[j, k]",
        "if M[0, j] > 0 and j <= i:\n    Y[i, j] += A[i, k] * B[M[0, j] - 1, k]",
    ],
)
def test_what_a_mask_skips_may_not_exist(update):
    check(summing(update, M=("m, n", "int32")), compiled=False)


def test_a_mask_that_picks_one_tile_leaves_each_block_its_own_operands():
    func = summing(f"if i // 64 == j // 64:\n    Y[i, j] += {AB}", {"n": 10}, "float16")
    assert lr.verify(lr.schedule(func, target=HOPPER)).proved


def test_the_unwritten_half_of_a_temporary_is_not_read():
    square, points = ([20, 20], "float32"), {"i": 20, "k": 20}
    func = program(
        dict.fromkeys("XVY", square),
        {"P": square},
        ("lower", points, "if k <= i: P[i, k] = T.exp(X[i, k])"),
        ("sum", points | {"j": 20}, "Y[i, j] += P[i, k] * V[k, j] if k <= i else 0.0"),
    )
    explained = lr.explain(func, target=HOPPER)
    assert isinstance(explained.kernels[-1].rule, Matmul) and lr.verify(explained.func).proved


def test_the_mask_of_an_empty_sum_is_not_read():
    func = summing("if M[0, j] + i > 9:\n    Y[i, j] += A[i, k] * B[j, k]", {}, M=("r, n", "int32"))
    for r in (0, 5):
        check(func, arguments=random_arguments(func, **(SIZES | {"r": r})), compiled=False)


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        ("Y[i, j] += A[i, k] // B[j, k]", "divide by an integer that may be zero"),
        ("if k <= i:\n    Y[i, j] += A[i, k] * (9 // B[j, k])", "a condition skips the division"),
        ("Y[i, j] += A[i, k] * B[j, k] - M[i, k] * B[j, k]", "have 3 operands"),
    ],
)
def test_matmul_says_why_a_term_has_no_tiles(update, reason):
    with pytest.raises(lr.ScheduleError, match=reason):
        lr.schedule(summing(update, dtype="int32", sums="int32", M=("m, r", "int32")), [Matmul()], HOPPER)


def two_sums(term, *epilogue):
    operand, result = ([20, 12], "float32"), ([20, 20], "float32")
    sums = [(y, {"i": 20, "j": 20, "k": 12}, f"{y}[i, j] += {term.replace('W', w)}") for y, w in ("PU", "QV")]
    return program(dict.fromkeys("XUV", operand) | dict.fromkeys("PQY", result), {}, *sums, *epilogue)


def test_combined_products_keep_their_terms_and_masks():
    rule = CombineParallelBatchMatmul.__name__
    check(two_sums("T.abs(X[i, k] - W[j, k]) if k <= i else 0.0"), rule=rule, compiled=False)
    check(two_sums("X[i, k] * W[j, k] if i % 3 > 0 else 0.0"), rule=rule, compiled=False)
    causal = "X[i, k] * W[j, k] if j <= i else 0.0"
    both = ("both", {"i": 20, "j": 20}, "Y[i, j] = P[i, j] * Q[i, j]")
    check(two_sums(causal, both), rule=rule, compiled=False)
    with pytest.raises(lr.ScheduleError, match="depend on its output features"):
        lr.Schedule(two_sums(causal)).concatenate_products(["P", "Q"])


@pytest.mark.parametrize(("sizes", "kind"), [(SIZES, "int32"), ({}, "int64"), (SIZES, "uint8")])
def test_a_sum_of_gathered_rows_has_its_threads_along_the_rows(sizes, kind):
    check(
        summing("Y[i, j] += W[Ix[i, k], j]", sizes, W=("50, n", "float32"), Ix=("m, r", kind)),
        rule="Reduction",
    )


def test_a_sum_gathered_within_a_row_has_its_threads_along_the_sum():
    func = summing("Y[i, j] += W[i, j, Ix[i, j, k]]", W=("m, n, 50", "float32"), Ix=("m, n, r", "int32"))
    check(func, rule="WarpSoftmax", compiled=False)
