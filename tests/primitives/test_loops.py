"""split, fuse, reorder, merge, move_before, and the primitives that mark loops."""

import numpy as np
import pytest
from support.builders import check, function, matmul, nest, refuses, softmax
from support.check_kernel import check_kernel

import looprules as lr
from looprules.errors import ScheduleError
from looprules.primitives.checks import why_not_merge
from looprules.primitives.schedule import Schedule
from looprules.tir.nodes import TRUE

EMPTY = ({"n": 3, "m": 5, "p": 2}, {"n": 2, "m": 0, "p": 0})
FIRST_MAX = "if X[i, k] > Top[i]:\n    Top[i] = X[i, k]\n    At[i] = k"


def row_sum(n="n", m="m"):
    return function(f"X[{n},{m}] S[{n}]", "", nest("sum", f"i:{n} k:{m}:R", "S[i] += X[i, k]", "S[i] = 1.0"))


def started(func, block):
    sch = Schedule(func)
    return sch, *sch.get_loops(block)


@pytest.mark.parametrize(
    ("m", "factors", "extents", "guarded"),
    [
        (12, [None, 4], ["3", "4"], False),
        (12, [5, None], ["5", "3"], True),
        (12, [2, 3, 2], ["2", "3", "2"], False),
        (12, [4, 4], ["4", "4"], True),
        ("m", [None, 4], ["(m + 3) // 4", "4"], True),
        ("m*4", [None, 4], ["m", "4"], False),
    ],
)
def test_split_adds_a_predicate_only_where_needed(m, factors, extents, guarded):
    func = row_sum(m=m)
    sch, _, k = started(func, "sum")
    parts = sch.split(k, factors)
    assert [loop.var.name for loop in parts] == [f"lk_{n}" for n in range(len(factors))]
    assert [str(sch.get(loop).extent) for loop in parts] == extents
    assert (sch.get("sum").predicate != TRUE) == guarded
    check(sch, func, *EMPTY)


def test_split_refusals():
    sch, i, k = started(row_sum(), "sum")
    m = sch.size("m")
    refuses(sch, "at most one is None", "split", k, [None, None])
    refuses(sch, "at most one is None", "split", k, 4)
    refuses(sch, "not proved to be positive", "split", k, [None, 0])
    refuses(sch, "not proved to be positive", "split", i, [None, m])
    refuses(sch, "not an integer", "split", k, [None, 2.5])
    refuses(sch, "not proved to cover", "split", k, [4, 4])
    refuses(sch, "between 0 and a constant", "split", k, [None, 4], shift=i.var)
    refuses(sch, "neither a size nor an outer loop", "split", i, [None, 4], shift=k.var % 4)
    sch.assume(m <= 16)
    refuses(sch, "not proved to cover", "split", k, [4, 4], shift=i.var % 4)
    sch.split(k, [4, 4])
    refuses(sch, "has no loop `lk`", "split", k, [None, 2])
    refuses(sch, "expected a loop", "split", sch.get_block("sum"), [None, 2])
    sch.bind(i, "blockIdx.x")
    refuses(sch, "bound, marked or annotated", "split", i, [None, 2])


def test_an_empty_reduction_keeps_its_init_in_unit_loops():
    func = row_sum()
    sch, _, k = started(func, "sum")
    sch.assume(sch.size("m") <= 1)
    sch.split(k, [1, 1])
    check(sch, func, {"n": 2, "m": 0}, {"n": 2, "m": 1})


def test_split_guards_statements_outside_blocks_and_loaded_extents():
    text = """
        for r in range(n):
            first: T.float32 = X[r, 0]
            for k in range(Count[r]):
                Y[r] += X[r, k] * first
    """
    func = function("X[n,m] Count[n]:int32 Y[n]", "", text)
    sch = Schedule(func)
    outer, _ = sch.split(sch.get_loop("r"), [None, 4])
    sch.split(sch.get_loop("k"), [None, 2])
    sch.bind(outer, "blockIdx.x")
    check(sch, func)


def test_fuse():
    func = matmul()
    sch, i, j, k = started(func, "dot")
    refuses(sch, "at least one loop", "fuse")
    refuses(sch, "not the only statement directly in", "fuse", i, k)
    refuses(sch, "even if its reduction is empty", "fuse", j, k)
    fused = sch.fuse(i, j)
    assert fused.var.name == "li_lj_fused"
    assert [str(it.value) for it in sch.get("dot").iters[:2]] == ["li_lj_fused // m", "li_lj_fused % m"]
    sch.bind(sch.split(fused, [None, 4])[0], "blockIdx.x")
    check(sch, func, *EMPTY)


def test_two_negative_extents_do_not_fuse_into_a_positive_one():
    func = function("X[n,m] Y[]", "", "for a, b in T.grid(n - 2, m - 2):\n    Y[()] += X[a, b] + 1.0")
    sch = Schedule(func)
    sch.fuse(sch.get_loop("a"), sch.get_loop("b"))
    check(sch, func, {"n": 1, "m": 1}, {"n": 4, "m": 5})


def test_a_triangle_is_neither_fused_nor_reordered():
    sch = Schedule(
        function("X[n,n]", "", "for a in range(n):\n    for b in range(a):\n        X[a, b] = 0.0")
    )
    a, b = sch.get_loop("a"), sch.get_loop("b")
    refuses(sch, "may change from one iteration", "fuse", a, b)
    refuses(sch, "extent of `b` depends on `a`", "reorder", b, a)


def test_reorder_follows_the_direction_of_dependences():
    def wave(offset):
        body = f"X[i + 1, j + 1] += X[i, j + {offset}]"
        return function("X[6,7]", "", nest("wave", "i:5 j:5", body))

    func = wave(0)
    sch, i, j = started(func, "wave")
    sch.reorder(j, i)
    check(sch, func)
    sch, i, j = started(wave(2), "wave")
    refuses(sch, r"\(li=0, lj=1\) writes X\[1, 2\] and iteration \(li=1, lj=0\) reads it", "reorder", j, i)


def test_reorder_refusals():
    sch = Schedule(softmax())
    (i, k), (r, j) = sch.get_loops("top"), sch.get_loops("exp")
    refuses(sch, "given twice", "reorder", i, i)
    refuses(sch, "not nested", "reorder", k, r)
    sch.merge(i, r)
    refuses(sch, "single chain", "reorder", j, i)


def test_reduce_loops_pass_each_other_only_if_order_does_not_matter():
    first_max = nest("max", "i:n k:m:R", FIRST_MAX, 'Top[i] = T.min_value("float32")\nAt[i] = -1')
    func = function("X[n,m] Top[n] At[n]:int32", "", first_max)
    sch, i, k = started(func, "max")
    outer, inner = sch.split(k, [None, 4])
    sch.reorder(outer, i)
    refuses(sch, "Use order_ties", "reorder", inner, outer)
    check(sch, func)
    # Threads keep the order of its steps, as they do a scan's.
    sch, i, k = started(func, "max")
    sch.bind(i, "blockIdx.x")
    sch.bind(sch.split(k, [None, 4])[1], "threadIdx.x")
    ties = [np.arange(33, dtype="float32").reshape(3, 11) % 3, np.zeros(3, "float32"), np.zeros(3, "int32")]
    check_kernel(func, lr.build(sch.func, backend="cpu"), ties)

    horner = function(
        "X[n,m] S[n]", "", nest("poly", "i:n k:m:R", "S[i] = S[i] * 0.5 + X[i, k]", "S[i] = 0.0")
    )
    sch, _, k = started(horner, "poly")
    refuses(sch, "not a reduction whose order", "reorder", *sch.split(k, [None, 4])[::-1])


def test_reorder_keeps_the_init_first_after_a_shift():
    sch, i, k = started(row_sum(), "sum")
    outer, inner = sch.split(k, [None, 4], shift=i.var % 4)
    refuses(sch, "update before its init", "reorder", inner, outer)


def test_bind_refusals():
    sch, i, k = started(row_sum(), "sum")
    refuses(sch, "not a thread axis", "bind", i, "threadIdx.w")
    refuses(sch, r"lk=0 and lk=1 both write S\[0\](.|\n)*reduce loop", "bind", k, "blockIdx.x")
    refuses(sch, "both write", "parallel", k)
    sch.bind(k, "threadIdx.x")
    refuses(sch, "already bound to threadIdx.x", "bind", i, "threadIdx.x")

    sch, i = started(function("Ids[n]:int32 H[3]", "", nest("count", "i:n", "H[Ids[i]] += 1.0")), "count")
    refuses(sch, "depends on the data", "bind", i, "threadIdx.x")


def test_a_running_sum_that_is_read_is_not_spread_over_threads():
    text = """
        for l in range(n):
            with T.block("sum"):
                k = T.axis.reduce(n, l)
                S[()] += X[k]
            Y[l] = S[()]
    """
    sch, loop = started(function("X[n] S[] Y[n]", "", text), "sum")
    refuses(sch, "`S` is used while block `sum` still updates it", "bind", loop, "threadIdx.x")


def test_a_refusal_shows_the_loop():
    sch, _, k = started(row_sum(4, 8), "sum")
    sch.unroll(k)
    with pytest.raises(ScheduleError) as caught:
        sch.bind(k, "blockIdx.x")
    lines = str(caught.value).splitlines()
    assert lines[0] == "cannot bind loop `lk` of block `sum`"
    assert [line.strip() for line in lines[3:5]] == ["for lk in T.unroll(8):", "^" * 22]


def test_marks_and_annotations():
    func = row_sum(m=8)
    sch, i, k = started(func, "sum")
    refuses(sch, "not a constant", "vectorize", i)
    refuses(sch, "not a constant", "unroll", i)
    refuses(sch, "not a number, a string", "annotate", i, "key", object())
    refuses(sch, "not a string", "annotate", i, 1, 1)
    refuses(sch, "no annotation", "unannotate", i, "key")
    sch.vectorize(k)
    sch.parallel(i)
    sch.annotate(sch.add_unit_loop("sum"), "stages", [0, {"deep": 1.5}])
    sch.annotate("sum", "note", "a")
    sch.annotate("sum", "gone", True)
    sch.unannotate("sum", "gone")
    assert dict(sch.get("sum").annotations) == {"note": "a"}
    assert [sch.get(loop).kind for loop in sch.get_loops("sum")] == ["parallel", "vectorized", "serial"]
    check(sch, func)


def test_assume_refusals():
    sch, i, _ = started(row_sum(), "sum")
    refuses(sch, "not a condition", "assume", True)
    refuses(sch, "only sizes", "assume", i.var < 3)
    refuses(sch, "never true", "assume", sch.size("n") < 0)


def three_nests(middle):
    first, last = nest("a", "i:n", "A[i] = X[i] + 1.0"), nest("c", "i:n", "C[i] = A[i] * B[0]")
    return function("X[n] A[n] B[4] C[n] D[4]", "", first, nest("b", "i:4", middle), last)


@pytest.mark.parametrize(("middle", "order"), [("B[i] = 2.0", "bac"), ("D[i] = A[i]", "acb")])
def test_merge_moves_what_is_between_out_of_the_way(middle, order):
    func = three_nests(middle)
    sch = Schedule(func)
    sch.merge(*sch.get_loops("c"), *sch.get_loops("a"))
    assert "".join(block.name for block in sch.get_blocks()) == order
    check(sch, func)


def test_merge_refusals():
    sch = Schedule(three_nests("B[i] = A[i]"))
    (a,), (b,), (c,) = map(sch.get_loops, "abc")
    refuses(sch, "at least one", "merge")
    refuses(sch, "cannot make way", "merge", a, c)
    refuses(sch, "not proved equal", "merge", a, b)
    assert "cannot make way" in why_not_merge(sch, a, c)

    sch = Schedule(softmax())
    (i, k), (r, j) = sch.get_loops("top"), sch.get_loops("exp")
    refuses(sch, "not siblings", "merge", k, j)
    assert why_not_merge(sch, i, r) is None
    sch.merge(i, r)
    refuses(sch, r"block `exp` depends on another iteration of block `top`.*writes Top\[0\]", "merge", k, j)
    sch.bind(j, "threadIdx.x")
    refuses(sch, "differently", "merge", k, j)


def test_a_square_read_transposed_does_not_merge():
    nests = nest("a", "i:n j:n", "A[i, j] = 1.0"), nest("b", "i:n j:n", "B[i, j] = A[j, i]")
    sch = Schedule(function("A[n,n] B[n,n]", "", *nests))
    refuses(sch, "depends on another iteration", "merge", sch.get_loops("a")[0], sch.get_loops("b")[0])


def test_move_before():
    func = three_nests("D[i] = 1.0")
    sch = Schedule(func)
    refuses(sch, "must come before", "move_before", "c", "a")
    refuses(sch, "not in a sibling nest", "move_before", "a", "a")

    sch.move_before("a", "c")
    assert [block.name for block in sch.get_blocks()] == ["b", "a", "c"]
    check(sch, func)


def test_after_a_loop_of_at_most_one_iteration_a_fused_digit_needs_no_remainder():
    sch = lr.Schedule("""
    @T.prim_func
    def f(y: T.handle):
        n, m = T.int64(), T.int64()
        Y = T.match_buffer(y, (n, 9, m + 1, 8))
        T.assume(1 <= n and n <= 1 and 2 <= m and m <= 8)
        for b, h, w, c in T.grid(n, T.int64(9), m + 1, T.int64(8)):
            with T.block("fill"):
                vb, vh, vw, vc = T.axis.remap("SSSS", [b, h, w, c])
                Y[vb, vh, vw, vc] = 1.0
    """)
    sch.split(sch.fuse(*sch.get_loops("fill")), [None, 128])
    assert "% 9" not in sch.func.script() and lr.verify(sch.func).proved
