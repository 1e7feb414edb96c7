"""The smallest input of each kind of fault that random programs have found."""

import numpy as np
import pytest
from support.builders import function, nest
from support.check_kernel import check_kernel, random_arguments

import looprules as lr
from looprules import ops
from looprules.rules import GEMV, Elementwise, GeneralReduction, RowPlan, default_rules
from looprules.tir.visit import subexprs


def check(func, *first, target=None, **sizes):
    """Runs `func` under the rules `first` and then the defaults. No rule may have asked for an illegal step."""
    rules = [*first, *default_rules()]
    kernel = lr.build(func, rules, target, backend="cpu")
    check_kernel(func, kernel, **sizes)
    program = kernel.compile_for(*random_arguments(func, **sizes))
    assert "a primitive refused" not in repr(lr.explain(func, rules, target))
    return program


def row_sum(name, source, rows, length, init="0.0"):
    return nest(
        name, f"i:{rows} k:{length}:R", f"{name}[i] = {name}[i] + {source}", init and f"{name}[i] = {init}"
    )


# Degenerate sizes


def test_an_empty_axis_of_constant_size_launches_nothing():
    func = function("X[0,8] Y[3,0,8]", "", nest("copy", "a:3 b:0 c:8", "Y[a, b, c] = X[b, c]"))
    assert [launch.grid[0] for launch in check(func).launches] == [0]


@pytest.mark.parametrize(("rows", "length"), [(4, 0), (0, 4), (0, 0)])
def test_empty_rows_and_no_rows(rows, length):
    check(ops.softmax(rows, length))
    check(function(f"X[{rows},{length}] Y[{rows}]", "", row_sum("Y", "X[i, k]", rows, length, "3.0")))


@pytest.mark.parametrize("n", [0, 1])
def test_a_reduction_of_at_most_one_term_keeps_its_init_on_fallback(n):
    func = function("X[5,n] Y[5]", "", "T.assume(n <= 1)", row_sum("Y", "X[i, k]", 5, "n", "3.0"))
    check(func, lr.rules.Fallback(), n=n)


def test_a_batch_of_one_gets_the_kernel_of_any_other_batch():
    func = function(
        "X[n,m,64] Y[n,m]",
        "",
        nest("sum", "a:n b:m k:64:R", "Y[a, b] = Y[a, b] + X[a, b, k]", "Y[a, b] = 0.0"),
    )
    for sizes in ({"n": 1, "m": 8}, {"n": 8, "m": 1}, {"n": 1, "m": 1}):
        assert "__shfl_xor_sync" in check(func, **sizes).source


def test_a_class_that_holds_one_size():
    func = function("X[n,51] Y[51]", "", row_sum("Y", "X[k, i]", 51, "n"))
    check(func, target=lr.Target("sm_90", multiprocessors=4), n=8)


def test_two_negative_extents_run_nothing():
    func = lr.parse("""
        @T.prim_func
        def corner(Y: T.Buffer((8, 8)), a: T.int32):
            T.assume(a >= 0)
            for i, j in T.grid(8 - a, 8 - a):
                Y[i, j] = 1.0
    """)
    for kernel in (lr.build(func, backend="cpu"), lr.build(func, lr.rules.Fallback(), backend="cpu")):
        for a in (3, 8, 10):
            kernel(y := np.zeros((8, 8), "float32"), a)
            assert y.sum() == max(8 - a, 0) ** 2


def test_the_only_row_in_a_block_of_several():
    func = function(
        "X[1,6] S[1] Y[1,6]", "", row_sum("S", "X[i, k]", 1, 6), nest("y", "i:1 j:6", "Y[i, j] = S[0]")
    )
    check(func, GeneralReduction(RowPlan(threads=4, rows=4)))


# Groups of blocks over rows


def test_a_reduction_over_a_reversed_row_of_the_same_kernel():
    func = function(
        "X[3,40] S[3] Y[3,40] Z[3]",
        "",
        row_sum("S", "X[i, k]", 3, 40),
        nest("y", "i:3 j:40", "Y[i, j] = X[i, j] + S[i]"),
        row_sum("Z", "Y[i, 39 - k]", 3, 40),
    )
    assert len(check(func).launches) == 1


@pytest.mark.parametrize("length", [1, 9])
def test_a_reduction_whose_start_is_stored_by_another_block(length):
    func = function(
        f"X[2,{length}] S[2] Y[2]",
        "",
        nest("start", "i:2", "S[i] = X[i, 0]"),
        row_sum("S", "X[i, k]", 2, length, init=None),
        nest("y", "i:2", "Y[i] = S[i] * 2.0"),
    )
    check(func, GeneralReduction(RowPlan(threads=4, rows=2)))


def test_a_consumer_of_rolled_rows():
    func = function(
        "X[n,m,8] B[n,m,16] Y[n,m]",
        "",
        nest("left", "a:n b:m j:8", "B[a, b, j] = X[a, b, j]"),
        nest("right", "a:n b:m j:8", "B[a, b, 15 - j] = X[a, b, j] + 1.0"),
        nest("sum", "a:n b:m k:16:R", "Y[a, b] = Y[a, b] + B[a, (b + 4) % m, k]", "Y[a, b] = 0.0"),
    )
    check(func, n=2, m=7)


def test_a_scan_along_an_axis_of_one():
    scan = """
        for i, j, k, l in T.grid(2, 1, 6, 9):
            if j == 0:
                Y[i, l, j, k] = X[i, l, j, k]
            else:
                Y[i, l, j, k] = T.max(Y[i, l, j - 1, k], X[i, l, j, k])
    """
    check(function("X[2,9,1,6] Y[2,9,1,6]", "", scan))


@pytest.mark.parametrize(("length", "chunk"), [("n", 64), (300, 1)])
def test_pieces_that_would_be_split_for_ever_are_declined(length, chunk):
    func = function(f"X[2,{length}] Y[2]", "", row_sum("Y", "X[i, k]", 2, length))
    with pytest.raises(lr.ScheduleError, match="would go on splitting"):
        lr.schedule(func, GeneralReduction(RowPlan(32, hold="stream", chunk=chunk)))


def test_a_staged_group_with_a_shorter_member():
    func = function(
        "X[40,16] W[40,3] S[40] Y[40]",
        "",
        row_sum("S", "X[i, k]", 40, 16),
        row_sum("Y", "W[i, k] * S[i]", 40, 3),
    )
    check(func, GeneralReduction(RowPlan(rows=16, repeats=2, staged=True)))


def test_a_batch_of_vectors_of_odd_length():
    dot = nest("dot", "b:3 j:9 k:37:R", "Y[b, j] = Y[b, j] + X[b, k] * W[j, k]", "Y[b, j] = 0.0")
    use = nest("use", "b:3 j:9 k:37:R", "Z[b, j] = Z[b, j] + V[b, j, k] * Y[b, j]", "Z[b, j] = 0.0")
    check(function("X[3,37] W[9,37] V[3,9,37] Y[3,9] Z[3,9]", "", dot, use), GEMV())
    dot = nest("dot", "h:2 b:3 j:9 k:37:R", "Y[h, b, j] += X[h, b, k] * W[h, j, k]", "Y[h, b, j] = 0.0")
    check(function("X[2,3,37] W[2,9,37] Y[2,3,9]", "", dot), GEMV())


def test_rank_zero_in_a_block_of_many_threads():
    func = function("X[] Y[]", "", nest("x", "", "X[()] = X[()] * 2.0"), nest("y", "", "Y[()] = X[()] + 1.0"))
    check(func, Elementwise(RowPlan(rows=32)))


# Products


def test_a_consumer_that_is_larger_than_the_product_is_no_epilogue():
    func = function(
        "A[16,16] B[16,16] Y[16,20]",
        "C[16,16]",
        nest("dot", "i:16 j:16 k:16:R", "C[i, j] = C[i, j] + A[i, k] * B[k, j]", "C[i, j] = 0.0"),
        nest("pad", "i:16 j:20", "Y[i, j] = T.if_then_else(j < 16, C[i, j], 1.0)"),
    )
    check(func)


def test_a_ragged_product_whose_output_is_updated_later_is_not_refuted():
    func = function(
        "A[9,67] B[24,67] Y[9,24]",
        "",
        nest("dot", "i:9 j:24 k:67:R", "Y[i, j] = Y[i, j] + A[i, k] * B[j, k]", "Y[i, j] = 0.0"),
        "for i, j in T.grid(9, 23):\n    Y[i, j + 1] = Y[i, j + 1] + Y[i, j]",
    )
    assert lr.verify(lr.schedule(func)).proved


# Loops written by hand


def test_a_nest_with_threads_and_no_block_after_one_that_rules_take():
    by_hand = """
        for i in T.thread_binding(32, thread="threadIdx.x"):
            Y[i] = Z[31 - i]
    """
    check(function("X[32] Y[32]", "Z[32]", nest("z", "i:32", "Z[i] = X[i] * 2.0"), by_hand))


@pytest.mark.parametrize("n", [0, 24])
def test_a_total_that_starts_before_its_loop_stays_in_registers(n):
    rows = """
        for i in range(5):
            total = T.float32(3)
            for k in range(n):
                total = total + X[i, k]
            Y[i] = total * 2.0
    """
    assert not check(function("X[5,n] Y[5]", "", rows), n=n).workspace


def test_a_start_that_covers_more_than_the_reduction_is_kept():
    check(
        function("X[4,9] Y[5]", "", nest("start", "i:5", "Y[i] = 3.0"), row_sum("Y", "X[i, k]", 4, 9, None))
    )


def test_time_steps_use_the_threads_of_a_block():
    steps = """
        for b, t in T.grid(2, 3):
            for i in range(300):
                Next[b, i] = X[b, i] + X[b, (i + 1) % 300]
            for i in range(300):
                X[b, i] = Next[b, i]
    """
    (launch,) = check(function("X[2,300]", "Next[2,300]", steps)).launches
    assert (launch.grid[0], launch.block[0]) == (2, 256)


def test_a_wavefront_uses_the_threads_of_a_block():
    scan = "for t, i in T.grid(4, n):\n    X[t + 1, i] = X[t, i] + X[t, n - 1 - i]"
    (launch,) = check(function("X[5,n]", "", scan), n=300).launches
    assert launch.block[0] == 256


def test_elimination_whose_fused_loops_would_not_be_affine():
    steps = """
        for k in range(n):
            for i, j in T.grid(n - k - 1, n - k - 1):
                A[k + 1 + i, k + 1 + j] -= A[k + 1 + i, k] * A[k, k + 1 + j] * 0.1
    """
    (launch,) = check(function("A[n,n]", "", steps), n=12).launches
    assert launch.block[0] == 256


def test_loops_under_a_condition_and_a_local_use_the_threads_of_a_block():
    steps = """
        for t in range(3):
            first = X[0]
            if X[1] < 9.0:
                for i in range(300):
                    X[i] = X[i] + first
    """
    (launch,) = check(function("X[300]", "", steps)).launches
    assert launch.block[0] == 256


def test_a_buffer_that_grows_with_its_loop():
    rows = """
        for i in range(n):
            Row = T.decl_buffer((i + 1,), "float32", scope="local")
            for k in range(i + 1):
                Row[k] = X[i, k]
            Y[i] = Row[i] + Row[0]
    """
    check(function("X[n,n] Y[n]", "", rows), n=9)


def test_a_scratch_buffer_that_rows_share_does_not_tie_them_together():
    rows = """
        for i in range(50):
            for k in range(40):
                Scratch[k] = X[i, k] * 2.0
            Y[i] = 0.0
            for k in range(40):
                Y[i] = Y[i] + Scratch[39 - k]
    """
    assert "__shfl_xor_sync" in check(function("X[50,40] Y[50]", "Scratch[40]", rows)).source


def test_a_scratch_buffer_that_carries_a_value_does():
    rows = """
        Last[0] = 0.0
        for i in range(50):
            Y[i] = X[i] + Last[0]
            Last[0] = X[i]
    """
    check(function("X[50] Y[50]", "Last[1]", rows))


# Growth


def chain(count, value):
    nests = (nest(f"b{i}", "j:64", f"X{i + 1}[j] = {value.replace('X', f'X{i}')}") for i in range(count))
    return function(f"X0[64] X{count}[64]", " ".join(f"X{i}[64]" for i in range(1, count)), *nests)


@pytest.mark.parametrize("value", ["T.max(X[j], 0.5 - X[j])", "T.max(X[j], X[(j + 1) % 64])"])
def test_forty_blocks_that_each_read_the_last_twice_do_not_blow_up(value):
    short, long = (sum(1 for _ in subexprs(check(chain(n, value)).func.body)) for n in (10, 40))
    assert long < 8 * short


# Arithmetic


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_signed_data_wraps_though_c_takes_it_not_to(dtype, backend):
    func = function(f"X[4]:{dtype} Y[4]:bool", "", nest("sign", "i:4", "Y[i] = X[i] * 3 + 1 > X[i]"))
    kernel, top = lr.build(func, backend=backend), np.iinfo(dtype).max
    assert kernel(np.array([1, top // 2, -1, -top // 2], dtype)).tolist() == [True, False, False, True]
    assert "unsigned" in kernel.source[kernel.source.index("Y_result[lane] =") :].splitlines()[0]


def test_a_hash_wraps_inside_a_subscript(backend):
    func = function(
        "K[9]:int32 X[7] Y[9]", "", nest("look", "i:9", "Y[i] = X[(K[i] * 1103515245 + 12345) % 7]")
    )
    arguments = [np.arange(100, 109, dtype="int32"), np.arange(7, dtype="float32"), np.zeros(9, "float32")]
    check_kernel(func, lr.build(func, backend=backend), arguments)


# What only a GPU's compiler shows


def test_a_buffer_that_threads_exchange_through_is_not_restrict(backend):
    """If it were, the compiler could load from it before the barrier."""
    func = lr.parse("""
        @T.prim_func
        def share(X: T.Buffer((64,)), First: T.Buffer((1,)), Y: T.Buffer((64,))):
            for b in T.thread_binding(1, thread="blockIdx.x"):
                First[0] = X[0]
                for t in T.thread_binding(64, thread="threadIdx.x"):
                    Y[t] = X[t] + First[0]
    """)
    kernel = lr.build(func, backend=backend)
    check_kernel(func, kernel)
    assert "const float* __restrict__ X, float* First" in kernel.source


@pytest.mark.parametrize(("dtype", "header"), [("float16", "cuda_fp16.h"), ("bfloat16", "cuda_bf16.h")])
def test_a_double_that_only_passes_through_16_bits_gets_their_header(dtype, header, backend):
    func = function("X[5]:float64 Y[5]", "", nest("round", "i:5", f'Y[i] = T.Cast("{dtype}", X[i])'))
    kernel = lr.build(func, backend=backend)
    check_kernel(func, kernel)
    assert header in kernel.source


# Less common programs and steps


def test_a_width_that_is_a_sum_of_sizes_is_elementwise():
    concat = """
@T.prim_func
def concat(A: T.Buffer(("n", "p")), B: T.Buffer(("n", "q")), Y: T.Buffer(("n", "p + q"))):
    n, p = A.shape
    for i, j in T.grid(n, Y.shape[1]):
        Y[i, j] = A[i, j] if j < p else B[i, j - p]
"""
    kernel = lr.build(lr.schedule(concat, [lr.rules.Elementwise()]), backend="cpu")
    for n, p, q in [(3, 5, 2), (2, 0, 3), (2, 0, 0), (0, 1, 1), (70, 9, 0)]:
        a, b = np.arange(n * p, dtype="f4").reshape(n, p), -np.arange(n * q, dtype="f4").reshape(n, q)
        np.testing.assert_array_equal(kernel(a, b), np.hstack([a, b]))


def test_the_steps_of_dlights_reduction_rule_find_their_loops_in_tvms_order():
    func = lr.ops.sum(5, 128, "float32")
    sch = lr.Schedule(func)
    partial = sch.rfactor(sch.split(sch.get_loops("sum")[1], [None, 32])[1], 0)
    row, step, thread = sch.get_loops(partial)
    sch.reorder(row, thread, step)
    sch.bind(row, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.set_scope(partial, 0, "shared.dyn")
    sch.reverse_compute_at("sum", row, preserve_unit_loops=True)
    assert [sch.get(loop).extent.value for loop in sch.get_loops("sum")] == [5, 32, 1]
    sch.bind(sch.get_loops("sum")[1], "threadIdx.x")
    x = np.arange(640, dtype="f4").reshape(5, 128)
    np.testing.assert_array_equal(lr.build(sch.func, backend="cpu")(x), x.sum(1))


def test_a_pragma_is_dropped_and_any_other_attr_refused():
    script = "@T.prim_func\ndef f(Y: T.Buffer((1,))):\n    {}\n    Y[0] = 1.0"
    lr.assert_structural_equal(script.format('T.attr({"pragma_scope": "seq"})'), script.format("pass"))
    with pytest.raises(lr.ParseError, match="only a dict of `pragma_` hints"):
        lr.parse(script.format('T.attr(0, "thread_extent", 4)'))


@pytest.mark.parametrize("guard", ["True", "i != 1"])
def test_an_empty_reduction_beside_other_statements_stores_its_init(guard):
    func = f"""
@T.prim_func
def main(X: T.Buffer(("n", "m")), Y: T.Buffer(("n", "m")), S: T.Buffer(("n",))):
    for i, k in T.grid(*X.shape):
        Y[i, k] = S[i]
        if {guard}:
            with T.block("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    S[vi] = 1.0
                S[vi] = S[vi] + X[vi, vk]
"""
    kernel = lr.build(func, backend="cpu")
    for m in (0, 2):
        total = np.full(3, 9, "f4")
        kernel(np.ones((3, m), "f4"), np.zeros((3, m), "f4"), total)
        assert total.tolist() == [1 + m, 1 + m if guard == "True" else 9, 1 + m]


def test_an_empty_reduction_with_no_init_leaves_its_target_alone():
    func = """
@T.prim_func
def main(X: T.Buffer(("n", "m")), Y: T.Buffer(("n", "m"))):
    for i, k in T.grid(*X.shape):
        Y[0, 0] += X[i, k]
"""
    kernel = lr.build(func, backend="cpu")
    kernel(np.ones((3, 0), "f4"), np.ones((3, 0), "f4"))
    kernel(np.ones((3, 2), "f4"), y := np.ones((3, 2), "f4"))
    assert y[0, 0] == 7


@pytest.mark.parametrize("primitive", ["compute_inline", "reverse_compute_inline", "fuse_epilogue"])
@pytest.mark.parametrize(
    ("stored", "use"),
    [("v + 1", "A[v] * 1103515245 // 7"), ("v * 1103515245", "A[v] // 7"), ("v", "A[v] * 1103515245 // 5")],
)
def test_a_stored_integer_still_wraps_once_its_store_is_gone(primitive, stored, use):
    func = lr.parse(f"""
@T.prim_func
def main(Q: T.Buffer((9,), "int32")):
    A = T.alloc_buffer((9,), "int32")
    for k in range(9):
        with T.block("make"):
            v = T.axis.spatial(9, k)
            A[v] = {stored}
    for k in range(9):
        with T.block("use"):
            v = T.axis.spatial(9, k)
            Q[v] = {use}
""")
    v = np.arange(9, dtype="int32")
    expected = eval(use, {"A": eval(stored, {"v": v}), "v": v})
    sch = lr.Schedule(func)
    blocks = {"compute_inline": ["make"], "reverse_compute_inline": ["use"], "fuse_epilogue": ["make", "use"]}
    getattr(sch, primitive)(*blocks[primitive])
    for form in (func, sch.func.script()):
        np.testing.assert_array_equal(lr.evaluate(form), expected)
        np.testing.assert_array_equal(lr.build(form, backend="cpu")(), expected)
