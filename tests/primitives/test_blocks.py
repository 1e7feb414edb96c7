"""Inlining, transform_block_layout and the reindexed caches."""

import pytest
from support.builders import check, function, group_norm, matmul, nest, refuses, softmax

from looprules.primitives.checks import why_not_compute_inline, why_not_reindex_cache_write
from looprules.primitives.schedule import Schedule
from looprules.tir.nodes import Load
from looprules.tir.visit import loads, stores


def load_of(sch, block, name):
    return next(load for load in loads(sch.get(block)) if load.buffer.name == name)


def chain(first, second, temp="E[n,m]"):
    return function("X[n,m] Y[n,m]", temp, nest("a", "i:n j:m", first), nest("b", "i:n j:m", second))


@pytest.mark.parametrize("method", ["compute_inline", "reverse_compute_inline"])
@pytest.mark.parametrize(
    ("temp", "first", "second"),
    [
        ("E[n,m]", "E[i, j] = X[i, j] + 1.0", "Y[i, j] = E[i, j] * E[i, j]"),
        ("E[m,n]", "E[m - 1 - j, i] = X[i, j] + T.float32(j)", "Y[i, j] = E[j, i]"),
        ("E[n*m]", "x: T.float32 = X[i, j]\nE[i * m + j] = x * x", "Y[i, j] += E[i * m + j]"),
        ("E[n,m]:float16", "E[i, j] = X[i, j] * 300.1", "Y[i, j] = T.float32(E[i, j])"),
    ],
)
def test_inlining_either_way(method, temp, first, second):
    func = chain(first, second, temp)
    sch = Schedule(func)
    getattr(sch, method)("a" if method == "compute_inline" else "b")
    assert (len(sch.get_blocks()), sch.func.temps) == (1, ())
    check(sch, func)


@pytest.mark.parametrize(
    ("temp", "first", "second"),
    [
        ("E[n,m]", "E[i, j] = X[i, j] * 2.0", "X[i, j] = E[i, j] + X[i, j]"),
        ("E[n,m] F[n,m]", "E[i, j] = X[i, j]\nF[i, j] = E[i, j] * 2.0", "Y[i, j] = E[i, j] - F[i, 0]"),
        ("E[n,m]", "if j < 2:\n    E[i, j] = 1.0\nelse:\n    E[i, j] = X[i, j]", "Y[i, j] = E[i, m - 1 - j]"),
        ("E[n,m]", "E[i, j] = X[i, j] + T.float32(j)", "Y[i, j] = E[i, T.int32(X[i, j]) % m]"),
    ],
)
def test_compute_inline(temp, first, second):
    func = chain(first, second, temp)
    sch = Schedule(func)
    assert why_not_compute_inline(Schedule(func), "a") is None
    sch.compute_inline("a")
    assert sch.func.temps == ()
    check(sch, func)


def test_inlining_simplifies_subscripts_and_drops_a_pad_that_pads_nothing():
    func = chain("E[i * m + j] = T.Select(j < m, X[i, j], 0.0)", "Y[i, j] = E[i * m + j]", "E[n*m]")
    sch = Schedule(func)
    sch.compute_inline("a")
    assert str(stores(sch.get("b"))[0].value) == "X[i, j]"


@pytest.mark.parametrize(
    ("first", "second", "why"),
    [
        ("Y[i, j] = X[i, j]", "X[i, j] = Y[i, j]", "not a temporary"),
        ("E[i, j] = X[i, j]", "E[i, j] = 0.0\nY[i, j] = E[i, j]", "also written by block `b`"),
        ("E[i, j] = X[i, 0]", "X[i, j] = E[i, j] + 1.0", "overwritten by block `b`"),
        ("E[i, j] = X[i, j]", "X[i, j] = 0.0\nY[i, j] = E[i, j]", "overwritten by block `b`"),
        ("E[i, 0] = X[i, j]", "Y[i, j] = E[i, 0]", "depends on `j`"),
        ("E[i, j] = X[li, j]", "Y[i, j] = E[i, j]", "depends on `li`"),
        ("if j > 0:\n    E[i, j] = X[i, j]", "Y[i, j] = E[i, j]", "what was there before"),
        ("for k in range(2):\n    E[i, j] = X[i, j]", "Y[i, j] = E[i, j]", "not a plain sequence"),
        ("Y[i, j] = E[i, j]", "E[i, j] = X[i, j]", "comes after block `a`"),
    ],
)
def test_compute_inline_refusals(first, second, why):
    func = chain(first, second)
    block = "b" if "after" in why else "a"
    refuses(Schedule(func), why, "compute_inline", block)
    assert why in why_not_compute_inline(Schedule(func), block)


def test_inlining_under_a_shared_loop():
    func = softmax()
    sch = Schedule(func)
    refuses(sch, "It is a reduction", "compute_inline", "top")
    sch.merge(*(sch.get_loops(block)[0] for block in sch.get_blocks()))
    sch.compute_inline("exp")
    check(sch, func)

    text = """
        for l in range(n):
            with T.block("keep"):
                i = T.axis.spatial(n, l)
                E[i] = X[0]
            Y[l] = E[T.max(l - 1, 0)]
        X[0] = 1.0
    """
    refuses(
        Schedule(function("X[n] Y[n]", "E[n]", text)), "another iteration produced", "compute_inline", "keep"
    )


def test_reverse_inlining_a_slice():
    nests = nest("a", "i:9", "E[i] = X[i] + 1.0"), nest("b", "i:4", "Y[i] = E[i * 2 + 1]")
    func = function("X[9] Y[4]", "E[9]", *nests)
    sch = Schedule(func)
    sch.reverse_compute_inline("b")
    check(sch, func)


@pytest.mark.parametrize(
    ("first", "second", "why"),
    [
        ("E[i, j] = X[i, j]", "Y[i, j] = X[i, j]", "no producer"),
        ("E[i, j] = X[i, j]", "Y[i, j] = E[i, j] + E[i, 0]", "exactly one place"),
        ("E[i, j] = X[i, j]", "Y[i, j] = E[i, 0]", "Several of its instances"),
        ("E[i, j] = X[i, m - 1 - j]", "X[i, j] = E[i, j]", "also uses `X`"),
        ("E[i, j] = X[i, j]", "Y[i, j] = T.Select(j > 0, E[i, j - 1], 0.0)", "every one of its instances"),
        ("E[i, j] = X[i, j]", "Y[i, 0] = E[i, j]", "order of its instances matters"),
        ("E[i, j] = X[i, j]\nX[i, j] = E[i, j]", "Y[i, j] = E[i, j]", "also read by block `a`"),
        ("if j > 0:\n    E[i, j] = X[i, j]", "Y[i, j] = E[i, j]", "in every instance"),
    ],
)
def test_reverse_compute_inline_refusals(first, second, why):
    func = chain(first, second)
    refuses(Schedule(func), why, "reverse_compute_inline", "b")


def test_an_epilogue_is_not_inlined_into_a_reduction():
    refuses(Schedule(matmul()), "Use reverse_compute_at", "reverse_compute_inline", "relu")


def test_remove_dead():
    func = chain("E[i, j] = X[i, j]", "Y[i, j] = X[i, j]")
    sch = Schedule(func)
    refuses(sch, "writes the parameter `Y`", "remove_dead", "b")
    refuses(Schedule(softmax()), "read by block `sum`", "remove_dead", "exp")
    sch.remove_dead("a")
    assert (len(sch.func.body), sch.func.temps) == (1, ())
    check(sch, func)


def test_layouts():
    func = group_norm(2, 5)
    sch = Schedule(func)
    sch.transform_block_layout("moments", lambda i, g, c, k: [k, 0, g * 2 + i, c])
    assert [(it.var.name, it.kind, str(it.extent)) for it in sch.get("moments").iters] == [
        ("v0", "reduce", "5"),
        ("v1", "spatial", "1"),
        ("v2", "spatial", "8"),
        ("v3", "reduce", "3"),
    ]
    assert [loop.var.name for loop in sch.get_loops("moments")] == ["ax0", "ax1", "ax2", "ax3"]
    sch.transform_block_layout("moments", lambda k, _, row, c: [row, k * 3 + c])
    sch.split(sch.get_loops("out")[1], [None, 5])
    sch.transform_block_layout("out", lambda i, c, j: [11 - c, (i * 5 + j) // 2, (i * 5 + j) % 2])
    check(sch, func)


def test_dropping_the_only_reduce_iterator_keeps_the_init():
    func = function("X[n,1] S[n]", "", nest("sum", "i:n k:1:R", "S[i] += X[i, k]", "S[i] = 2.0"))
    sch = Schedule(func)
    sch.transform_block_layout("sum", lambda i, k: i)
    assert sch.get("sum").init == ()
    check(sch, func)


@pytest.mark.parametrize(
    ("index_map", "why"),
    [
        (lambda i, g: [i, g], "fails on the block's 4 iterators"),
        (lambda i, g, c, k: [i, g, c, 0.5], "not an index expression"),
        (lambda i, g, c, k: [i, g, c], "bijection"),
        (lambda i, g, c, k: [i, g, g, c, k], "bijection"),
        (lambda i, g, c, k: [i, g * 2, c, k], "each value of a range"),
        (lambda i, g, c, k: [i, g * 3 + c, k], "mixes spatial and reduce"),
        (lambda i, g, c, k: [i, g, 2 - c, k], "init would run elsewhere"),
    ],
)
def test_layout_refusals(index_map, why):
    refuses(Schedule(group_norm()), why, "transform_block_layout", "moments", index_map)


def test_a_layout_keeps_an_order_that_matters():
    func = function("X[4,6]", "", nest("scan", "i:4 j:6", "X[i, j] += X[0, 5 - j]"))
    sch = Schedule(func)
    refuses(sch, "order of its instances matters", "transform_block_layout", "scan", lambda i, j: [j, i])
    sch.transform_block_layout("scan", lambda i, j: [i * 6 + j])
    check(sch, func)

    horner = function("X[4,6] S[]", "", nest("poly", "i:4:R j:6:R", "S[()] = S[()] * 0.5 + X[i, j]"))
    refuses(Schedule(horner), "not a reduction whose", "transform_block_layout", "poly", lambda i, j: [j, i])


def test_a_layout_needs_a_nest_of_its_own():
    sch = Schedule(chain("E[i, j] = X[li, j]", "Y[i, j] = E[i, j]"))
    refuses(sch, "uses the loop variable `li` directly", "transform_block_layout", "a", lambda i, j: [j, i])
    sch.merge(sch.get_loops("a")[0], sch.get_loops("b")[0])
    refuses(sch, "visit its whole domain", "transform_block_layout", "b", lambda i, j: [j, i])


def test_a_cache_guards_a_load_that_the_block_guarded():
    body = "at: T.int32 = j + 1\nY[i, j] = T.Select(at < m, X[i, at] * W[Ids[j]], 0.0)"
    func = function("X[n,m] W[m] Ids[m]:int32 Y[n,m]", "", nest("b", "i:n j:m", body))
    sch = Schedule(func)
    copy = sch.reindex_cache_read("b", load_of(sch, "b", "X"), "local")
    assert "v1 + 1 < m" in str(stores(sch.get(copy))[0].value)
    sch.reindex_cache_read("b", load_of(sch, "b", "W"), "shared")
    assert [len(temp.shape) for temp in sch.func.temps] == [2, 1]
    assert [load.buffer.name for load in loads(sch.get("b"))] == ["X_local", "W_shared"]
    check(sch, func)


def test_reindex_cache_read_refusals():
    nests = (
        nest("a", "i:4", "Y[i] = X[i]"),
        nest("wider", "i:8", "Z[i] = X[i]"),
        nest("clear", "i:8", "X[i] = 0.0"),
        nest("late", "i:4", "for k in range(2):\n    Y[i] += Z[i + k] + X[i]"),
    )
    sch = Schedule(function("X[8] Y[4] Z[8]", "", *nests))
    load = load_of(sch, "a", "X")
    refuses(sch, "does not read a buffer", "reindex_cache_read", "a", "Z", "local")
    refuses(sch, "has no load", "reindex_cache_read", "a", Load(sch.buffer("Z"), load.indices), "local")
    refuses(sch, "only what the cache holds", "reindex_cache_read", "a", load, "local", ["wider"])
    refuses(sch, "overwritten by block `clear`", "reindex_cache_read", "a", load, "local", ["late"])
    refuses(
        sch,
        "comes after block `a`",
        "reindex_cache_read",
        "wider",
        load_of(sch, "wider", "X"),
        "local",
        ["a"],
    )
    refuses(sch, "depends on `k`", "reindex_cache_read", "late", load_of(sch, "late", "Z"), "local")


def test_a_result_is_copied_back_only_if_it_is_still_needed():
    func = softmax()
    sch = Schedule(func)
    assert sch.reindex_cache_write("top", "Top", "local", ["exp"]) is None
    assert sch.reindex_cache_write("exp", "E", "shared", ["sum"]).name == "E_shared"
    assert sch.reindex_cache_write("out", sch.buffer("Y"), "local").name == "Y_local"
    assert "Top" not in [temp.name for temp in sch.func.temps]
    check(sch, func)


@pytest.mark.parametrize(
    ("iterators", "body", "init"),
    [
        ("i:n k:m:R", "S[n - 1 - i] += X[i, k]", None),
        ("i:n k:m:R", "S[i] += X[i, k]", "S[i] = S[i] * 0.5"),
        ("i:n", "S[i] = S[i] * 2.0\nS[i] = S[i] + 1.0", None),
        ("i:n", "if S[i] > 3.0:\n    S[i] = 0.0", None),
    ],
)
def test_a_cached_result_starts_from_what_the_buffer_held(iterators, body, init):
    func = function("X[n,m] S[n]", "", nest("a", iterators, body, init))
    sch = Schedule(func)
    if "k" in iterators:
        i, k = sch.get_loops("a")
        sch.reorder(sch.split(k, [None, 2])[0], i)
    sch.reindex_cache_write("a", "S", "local")
    check(sch, func, {"n": 5, "m": 3}, {"n": 2, "m": 0})


@pytest.mark.parametrize(
    ("first", "second", "why"),
    [
        ("X[i, j] = 0.0", "Y[i, j] = 0.0", "does not write a buffer 'Y'"),
        ("Y[i, 0] = X[i, j]", "X[i, j] = 0.0", "different element at each spatial point"),
        ("Y[i, j] = Y[i, 0]", "X[i, j] = 0.0", "as well as"),
        ("Y[li, j] = 0.0", "X[i, j] = 0.0", "more than the block's spatial iterators"),
        ("Y[i, j] = 0.0", "Y[i, j] = Y[i, 0] + 1.0", "overwritten by block `b`"),
    ],
)
def test_reindex_cache_write_refusals(first, second, why):
    func = chain(first, second)
    refuses(Schedule(func), why, "reindex_cache_write", "a", "Y", "local", ["b"])
    assert why in why_not_reindex_cache_write(Schedule(func), "a", "Y", "local", ["b"])


def test_a_consumer_of_a_cached_parameter_reads_only_what_was_stored():
    func = function("Y[8] Z[8]", "", nest("a", "i:4", "Y[i] = 1.0"), nest("b", "i:8", "Z[i] = Y[i]"))
    refuses(Schedule(func), "that it does not store", "reindex_cache_write", "a", 0, "local", ["b"])


def test_nested_blocks():
    text = """
        for l in range(n):
            with T.block("outer"):
                r = T.axis.spatial(n, l)
                for a in range(m):
                    with T.block("twice"):
                        j = T.axis.spatial(m, a)
                        E[r, j] = X[r, j] * 2.0
                for a in range(m):
                    with T.block("sum"):
                        k = T.axis.reduce(m, a)
                        with T.init():
                            S[r] = 0.0
                        S[r] += E[r, k]
    """
    func = function("X[n,m] S[n]", "E[n,m]", text)
    sch = Schedule(func)
    inlined = sch.copy()
    inlined.compute_inline("twice")
    check(inlined, func)
    (loop,) = sch.get_loops("sum")
    outer, inner = sch.split(loop, [None, 4])
    sch.compute_at("twice", outer)
    sch.bind(inner, "threadIdx.x")
    sch.cache_read("twice", "X", "shared")
    sch.bind(sch.split(sch.get_loops("outer")[0], [None, 2])[0], "blockIdx.x")
    check(sch, func)


def test_inlining_stops_before_an_expression_is_too_deep_to_parse():
    deep = "T.abs(" * 80 + "{}[i, j]" + ")" * 80
    sch = Schedule(chain("E[i, j] = " + deep.format("X"), "Y[i, j] = " + deep.format("E")))
    refuses(sch, "too large", "compute_inline", "a")
    refuses(sch, "too large", "reverse_compute_inline", "b")
