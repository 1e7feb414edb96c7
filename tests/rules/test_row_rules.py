"""What the row rules take, what they decline, and the edges that they must get right."""

import numpy as np
import pytest
from support.builders import function, nest
from support.check_kernel import check_kernel, random_arguments

import looprules as lr
from looprules import ops
from looprules.rules import (
    ApplyDefaultSchedule,
    Elementwise,
    Fallback,
    GeneralReduction,
    RowPlan,
    WarpSoftmax,
)

CHAINS = {
    "softmax": (ops.softmax(), {}),
    "log_softmax": (ops.log_softmax(dtype="bfloat16"), {}),
    "logsumexp": (ops.logsumexp(dtype="float32"), {}),
    "layer_norm": (ops.layer_norm(), {}),
    "add_rms_norm": (ops.add_rms_norm(), {}),
    "argmax": (ops.argmax(), {}),
    "sum": (ops.sum(), {}),
    "group_norm": (ops.group_norm(channels=64), {"batch": 2, "positions": 21}),
}
MATMUL = function(
    "A[70,70] B[70,70] C[70,70]",
    "",
    nest("dot", "i:70 j:70 k:70:R", "C[i, j] = C[i, j] + A[i, k] * B[k, j]", "C[i, j] = 0.0"),
)


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_over_rows_is_one_kernel(name, backend):
    func, sizes = CHAINS[name]
    kernel = lr.build(func, [GeneralReduction()], backend=backend)
    check_kernel(func, kernel, **(sizes or {"rows": 5, "length": 333}))
    assert [len(program.launches) for program in kernel.variants.values()] == [1]


@pytest.mark.parametrize("length", [1, 7, 64, 1000])
def test_warp_softmax_uses_shuffles_only_even_with_a_cast(length):
    func = ops.softmax(1 << 20, length, "float32", out_dtype="float16")
    program = lr.emit_cuda(lr.schedule(func, [WarpSoftmax()], "sm_90"))
    assert "__syncthreads" not in program.source and "__shared__" not in program.source
    assert program.launches[0].shared_bytes == 0


@pytest.mark.parametrize(
    ("func", "rule", "reason"),
    [
        (ops.softmax(4, 4096), WarpSoftmax(), "longer than"),
        (ops.gelu(4, 8), GeneralReduction(), "no reduction"),
        (MATMUL, GeneralReduction(), "is a product"),
        (ops.sum(4, 8), Elementwise(), "is a reduction"),
        (ops.softmax(), GeneralReduction(RowPlan(64)), "no bound"),
        (ops.softmax(4, 1 << 20), GeneralReduction(RowPlan(64, hold="shared")), "shared memory"),
    ],
)
def test_a_rule_declines_with_its_reason(func, rule, reason):
    with pytest.raises(lr.ScheduleError, match=f"{type(rule).__name__}: .*{reason}"):
        lr.schedule(func, [rule], "sm_90")


@pytest.mark.parametrize("hold", ["registers", "shared", "stream"])
@pytest.mark.parametrize("init", ['T.min_value("float32")', 'T.float32("-inf")'])
def test_rows_of_minus_infinity_keep_their_meaning_in_one_pass(hold, init, backend):
    func = function(
        "X[4,600] Y[4]",
        "M[4] S[4]",
        nest("top", "i:4 k:600:R", "M[i] = T.max(M[i], X[i, k])", f"M[i] = {init}"),
        nest("total", "i:4 k:600:R", "S[i] = S[i] + T.exp(X[i, k] - M[i])", "S[i] = 0.0"),
        nest("out", "i:4", "Y[i] = T.log(S[i]) + M[i]"),
    )
    x, y = random_arguments(func)
    x[0], x[1, :-1], x[2, 1:] = -np.inf, -np.inf, -np.inf
    rules = [GeneralReduction(RowPlan(32, vector=4, hold=hold, steps=2, cluster=2))]
    check_kernel(func, lr.build(func, rules, "sm_90", backend), [x, y])


def test_the_init_counts_once_and_an_empty_row_stores_it(backend):
    func = function("X[n,m] B[n] Y[n]", "", nest("sum", "i:n k:m:R", "Y[i] = Y[i] + X[i, k]", "Y[i] = B[i]"))
    for kernel in (lr.build(func, backend=backend), lr.build(lr.schedule(func), backend=backend)):
        for n, m in [(3, 700), (3, 0), (0, 5)]:
            check_kernel(func, kernel, n=n, m=m)


def test_a_row_reversed_in_place_is_read_before_it_is_written(backend):
    func = function(
        "X[3,700]",
        "R[3,700] S[3]",
        nest("flip", "i:3 j:700", "R[i, j] = X[i, 699 - j]"),
        nest("sum", "i:3 k:700:R", "S[i] = S[i] + R[i, k]", "S[i] = 0.0"),
        nest("out", "i:3 j:700", "X[i, j] = R[i, j] - S[i] / 700.0"),
    )
    check_kernel(func, lr.build(func, [GeneralReduction()], backend=backend))


@pytest.mark.parametrize(
    ("loops", "column", "mask"),
    [
        ("i, k in T.grid(9, 100)", "k", "k <= i"),
        ("a, i, b in T.grid(4, 9, 32)", "a * 32 + b", "a * 32 + b < 100"),
    ],
)
def test_masked_and_split_loops_are_row_reductions_too(loops, column, mask):
    body = f"""
    for {loops}:
        with T.block("sum"):
            vi = T.axis.spatial(9, i)
            vk = T.axis.reduce(100, {column})
            T.where({mask})
            with T.init():
                Y[vi] = 1.0
            Y[vi] = Y[vi] + X[vi, vk]
    """
    func = function("X[9,100] Y[9]", "", body)
    check_kernel(func, lr.build(func, [GeneralReduction()], backend="cpu"))


def test_general_reduction_alone_keeps_everything_over_the_same_rows_in_one_launch():
    func = function(
        "X[5,40] Z[5,100] Y[5,900]",
        "S[5] U[5]",
        nest("first", "i:5 k:40:R", "S[i] = S[i] + X[i, k]", "S[i] = 0.0"),
        nest("second", "i:5 k:100:R", "U[i] = T.max(U[i], Z[i, k] * S[i])", "U[i] = 0.0"),
        nest("out", "i:5 j:900", 'Y[i, j] = U[i] + T.Cast("float32", j)'),
    )
    check_kernel(func, lr.build(func, [GeneralReduction()], backend="cpu"))
    for chain in (func, ops.softmax(4, 1 << 24)):
        assert len(lr.explain(chain, [GeneralReduction()], "sm_90").kernels) == 1


def test_loops_written_without_blocks_get_the_same_kernel():
    body = """
    for i in range(6):
        total = T.float32(0)
        for k in range(2048):
            total = total + X[i, k] * X[i, k]
        scale = T.rsqrt(total)
        for j in range(2048):
            Y[i, j] = X[i, j] * scale
    """
    func = function("X[6,2048] Y[6,2048]", "", body)
    assert [type(kernel.rule) for kernel in lr.explain(func).kernels] == [GeneralReduction]
    check_kernel(func, lr.build(func, backend="cpu"))


@pytest.mark.parametrize("func", [ops.softmax(4, 1 << 24), ops.softmax(256, 1 << 22), ops.argmax(1, 1 << 26)])
def test_a_few_long_rows_fill_the_chip(func):
    launches = lr.emit_cuda(lr.schedule(func, target="sm_90")).launches
    assert launches[0].grid[0] >= lr.Target("sm_90").multiprocessors
    assert len(launches) == 2 or launches[-1].grid[0] >= launches[0].grid[0]


@pytest.mark.parametrize(
    ("dtype", "fast_math", "approximate"),
    [("float16", None, True), ("float32", None, False), ("float32", True, True), ("float16", False, False)],
)
def test_fast_math_shows_in_the_schedule(dtype, fast_math, approximate):
    text = lr.schedule(ops.softmax(4, 64, dtype), fast_math=fast_math).script()
    assert ("T.fast_exp" in text) == ("T.fast_reciprocal" in text) == approximate


def test_apply_default_schedule_leaves_alone_what_no_rule_takes():
    module = lr.IRModule({"softmax": ops.softmax(4, 64), "gelu": ops.gelu(4, 64)})
    with lr.Target("nvidia/nvidia-a100"):
        result = ApplyDefaultSchedule(GeneralReduction())(module)
    assert result["softmax"].is_scheduled
    assert result["gelu"] is module["gelu"]


def test_a_module_is_made_of_functions_and_names_what_it_has():
    with pytest.raises(lr.Error, match="dict from names"):
        lr.IRModule(ops.gelu(4, 64))
    with pytest.raises(lr.Error, match=r"only \['gelu'"):
        lr.IRModule({"gelu": ops.gelu(4, 64)})["silu"]


def test_explain_gives_bytes_and_reasons():
    explanation = lr.explain(ops.add_rms_norm(8, 4096), target="sm_90")
    (kernel,) = explanation.kernels
    assert (kernel.bytes_read, kernel.bytes_written) == ((2 * 8 + 1) * 4096 * 2, 2 * 8 * 4096 * 2)
    assert "not WarpSoftmax: rows of 4096" in str(explanation)


def test_build_warns_when_a_large_reduction_falls_back():
    with pytest.warns(UserWarning, match="large reduction"):
        lr.build(ops.sum(2, 1 << 16), [Fallback()], backend="cpu")


@pytest.mark.parametrize(
    "options",
    [{"rules": [GeneralReduction]}, {"rules": "Fallback"}, {"target": "sm_1"}, {"fast_math": "yes"}],
)
def test_bad_options_are_errors(options):
    with pytest.raises(lr.Error):
        lr.schedule(ops.gelu(4, 8), **options)


def test_classic_declines_a_buffer_that_two_blocks_write():
    func = function(
        "X[4,9] Y[4,9]",
        "S[4]",
        nest("sum", "i:4 k:9:R", "S[i] = S[i] + X[i, k]", "S[i] = 0.0"),
        nest("more", "i:4 k:9:R", "S[i] = S[i] + X[i, k] * X[i, k]"),
        nest("out", "i:4 j:9", "Y[i, j] = X[i, j] - S[i]"),
    )
    with pytest.raises(lr.ScheduleError, match="two blocks write `S`"):
        lr.schedule(func, [GeneralReduction(classic=True)])


def test_a_staged_plan_still_serves_a_symbolic_length_of_one():
    func = ops.softmax()
    rules = [GeneralReduction(RowPlan(1, 16, staged=True)), GeneralReduction()]
    check_kernel(func, lr.build(func, rules, backend="cpu"), rows=40, length=1)
