"""compute_at, reverse_compute_at, cache_read, cache_write and set_scope."""

import pytest
from support.builders import check, function, group_norm, matmul, nest, refuses, softmax

from looprules.analysis.structural_equal import assert_structural_equal
from looprules.primitives.schedule import Schedule


def extents(sch, block):
    return [str(sch.get(loop).extent) for loop in sch.get_loops(block)]


def tile(sch, block, rows, columns):
    i, j, *rest = sch.get_loops(block)
    (i0, i1), (j0, j1) = sch.split(i, [None, rows]), sch.split(j, [None, columns])
    sch.reorder(i0, j0, i1, j1)
    return i0, j0, i1, j1, *rest


def test_the_classic_schedule_of_a_chunked_reduction():
    params, load = "X[n,m] Y[n,p]", "T.if_then_else(c * 8 + k < m, X[i, c * 8 + k], 0.0)"
    func = function(
        params,
        "Pad[n,p,8] S[n,p]",
        nest("pad", "i:n c:p k:8", f"Pad[i, c, k] = {load}"),
        nest("sum", "i:n c:p k:8:R", "S[i, c] += Pad[i, c, k]", "S[i, c] = 0.0"),
        nest("out", "i:n c:p", "Y[i, c] = T.sqrt(S[i, c])"),
    )
    sch = Schedule(func)
    sch.compute_inline("pad")
    sch.transform_block_layout("out", lambda i, c: [i, c, 0])
    *rows, last = sch.get_loops("out")
    row = sch.fuse(*rows)
    step, thread = sch.split(last, [None, 4])
    sch.reorder(thread, step)
    sch.bind(row, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.set_scope("sum", 0, "shared")
    sch.compute_at("sum", row, preserve_unit_loops=True)
    step, thread = sch.split(sch.fuse(sch.get_loops("sum")[-1]), [None, 4])
    sch.reorder(thread, step)
    sch.bind(thread, "threadIdx.x")
    names = [loop.var.name for loop in sch.get_loops("sum")]
    assert names == ["ax0_ax1_fused", "ax0", "ax1", "ax2_fused_1", "ax2_fused_0"]
    expected = f"""
        S = T.alloc_buffer((n, p), scope="shared")
        for f in T.thread_binding(n * p, thread="blockIdx.x"):
            for a, b in T.grid(1, 1):
                for t in T.thread_binding(4, thread="threadIdx.x"):
                    for s in range(2):
                        with T.block("sum"):
                            i = T.axis.spatial(n, f % (p * n) // p + a)
                            c = T.axis.spatial(p, f % p + b)
                            k = T.axis.reduce(8, s * 4 + t)
                            with T.init():
                                S[i, c] = 0.0
                            S[i, c] += {load}
            for t in T.thread_binding(4, thread="threadIdx.x"):
                for s in range(1):
                    with T.block("out"):
                        i = T.axis.spatial(n, f // p)
                        c = T.axis.spatial(p, f % p)
                        k = T.axis.spatial(1, s * 4 + t)
                        T.where(s * 4 + t < 1)
                        Y[i, c] = T.sqrt(S[i, c])
    """
    assert_structural_equal(sch.func, function(params, "", expected))
    check(sch, func)


@pytest.mark.parametrize("shape", [("n", "m", "p"), (8, 8, 6), (5, 7, 4)])
def test_a_tiled_matmul_with_shared_operands_and_an_epilogue(shape):
    func = matmul(*shape)
    sch = Schedule(func)
    i0, j0, i1, j1, k = tile(sch, "dot", 4, 4)
    k0, k1 = sch.split(k, [None, 3])
    sch.reorder(k0, i1, j1, k1)
    group = sch.fuse(i0, j0)
    refuses(sch, "shared across iterations", "reverse_compute_at", "relu", k0)
    for name, tile_shape in (("A", ["4", "3"]), ("B", ["3", "4"])):
        copy = sch.cache_read("dot", name, "shared")
        sch.compute_at(copy, k0)
        assert extents(sch, copy)[2:] == tile_shape
        sch.bind(sch.split(sch.fuse(*sch.get_loops(copy)[2:]), [None, 8])[1], "threadIdx.x")
    back = sch.cache_write("dot", 0, "local")
    sch.reverse_compute_at(back, group)
    sch.reverse_compute_at("relu", group)
    assert extents(sch, "relu")[1:] == ["4", "4"]
    sch.bind(group, "blockIdx.x")
    assert len(sch.func.body) == 1
    check(sch, func, {"n": 5, "m": 7, "p": 4}, {"n": 2, "m": 3, "p": 0})


def test_an_epilogue_in_the_registers_of_each_thread():
    func = matmul()
    sch = Schedule(func)
    back = sch.cache_write("dot", 0, "local")
    sch.reverse_compute_inline("relu")
    i0, j0, i1, j1, k = tile(sch, "dot", 4, 4)
    (ti, i2), (tj, j2) = sch.split(i1, [2, 2]), sch.split(j1, [2, 2])
    sch.reorder(ti, tj, k, i2, j2)
    group, thread = sch.fuse(i0, j0), sch.fuse(ti, tj)
    sch.reverse_compute_at(back, group)
    sch.reverse_compute_at(back, thread)
    assert extents(sch, back)[2:] == ["2", "2"]
    sch.compute_at(sch.cache_read("dot", "A", "local"), k)
    sch.bind(group, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    check(sch, func)


def test_a_transpose_through_a_ragged_shared_tile():
    func = function("X[n,m] Y[m,n]", "", nest("flip", "j:m i:n", "Y[j, i] = X[i, j]"))
    sch = Schedule(func)
    j0, i0, j1, i1 = tile(sch, "flip", 4, 2)
    group = sch.fuse(j0, i0)
    sch.bind(sch.split(sch.fuse(j1, i1), [None, 3])[1], "threadIdx.x")
    copy = sch.cache_read("flip", 0, "shared")
    sch.compute_at(copy, group)
    assert extents(sch, copy)[1:] == ["2", "4"]
    sch.bind(group, "blockIdx.x")
    check(sch, func)


@pytest.mark.parametrize("m", ["m", 7])
def test_a_tile_of_whole_rows_whose_loops_are_fused_and_split(m):
    func = function(f"X[n,{m}] Y[n,{m}]", "", nest("twice", f"i:n j:{m}", "Y[i, j] = X[i, j] * 2.0"))
    sch = Schedule(func)
    i, j = sch.get_loops("twice")
    group, member = sch.split(i, [None, 4])
    sch.split(sch.fuse(member, j), [None, 8])
    copy = sch.cache_read("twice", 0, "shared")
    sch.compute_at(copy, group)
    assert extents(sch, copy)[1:] == ["4", str(m)]
    sch.bind(sch.split(sch.fuse(*sch.get_loops(copy)[1:]), [None, 8])[1], "threadIdx.x")
    sch.bind(group, "blockIdx.x")
    check(sch, func)


def test_a_consumer_that_divides_its_channel():
    func = group_norm()
    sch = Schedule(func)
    sch.compute_inline("reshape")
    forward, grouped = sch.copy(), sch.copy()

    sch.reverse_compute_at("out", sch.fuse(*sch.get_loops("moments")[:2]))
    assert extents(sch, "out")[1:] == ["3", "m"]
    forward.compute_at("moments", forward.fuse(*forward.get_loops("out")[:2]), preserve_unit_loops=True)
    assert extents(forward, "moments")[1:] == ["1", "1", "3", "m"]
    grouped.compute_at("moments", grouped.split(grouped.get_loops("out")[1], [None, 4])[0])
    assert extents(grouped, "moments")[2:] == ["2", "3", "m"]
    for each in (sch, forward, grouped):
        check(each, func)


def test_a_stencil_gets_a_halo_that_stops_at_the_edges():
    func = function(
        "X[n] Y[n]",
        "E[n]",
        nest("exp", "i:n", "E[i] = T.exp(X[i])"),
        nest("blur", "i:n", "Y[i] = T.Select(i > 0, E[i - 1], 0.0) + T.Select(i + 1 < n, E[i + 1], 0.0)"),
    )
    sch = Schedule(func)
    refuses(sch, "shared across iterations", "reverse_compute_at", "blur", sch.get_loops("exp")[0])
    outer, _ = sch.split(sch.get_loops("blur")[0], [None, 4])
    sch.compute_at("exp", outer)
    assert extents(sch, "exp")[1:] == ["6"]
    refuses(sch, "both write", "bind", outer, "blockIdx.x")
    sch.set_scope("exp", 0, "shared")
    sch.bind(outer, "blockIdx.x")
    check(sch, func, {"n": 9}, {"n": 1})


def test_a_gather_needs_the_whole_dimension():
    func = function(
        "X[n,m] Ids[n]:int32 Y[n]",
        "E[n,m]",
        nest("exp", "i:n j:m", "E[i, j] = T.exp(X[i, j])"),
        nest("pick", "i:n", "Y[i] = E[i, Ids[i]]"),
    )
    sch = Schedule(func)
    sch.compute_at("exp", sch.get_loops("pick")[0])
    assert extents(sch, "exp") == ["n", "m"]
    check(sch, func)


def test_softmax_by_compute_at():
    func = softmax(out="X")
    sch = Schedule(func)
    row = sch.get_loops("out")[0]
    refuses(sch, "also read by block `sum`, which is not under", "compute_at", "exp", row)
    refuses(sch, "not a temporary", "compute_at", "out", sch.get_loops("sum")[0])
    refuses(sch, "the block's own", "compute_at", "exp", sch.get_loops("exp")[0])
    sch.compute_at("sum", row)
    refuses(sch, "reads `X`, which is written", "compute_at", "exp", row)
    check(sch, func)


def test_what_builds_on_old_values_is_not_computed_again():
    func = function(
        "X[n,m] Y[n,m]",
        "S[n]",
        nest("sum", "i:n k:m:R", "S[i] += X[i, k]"),
        nest("out", "i:n j:m", "Y[i, j] = S[i]"),
    )
    sch = Schedule(func)
    refuses(sch, "not a reduction with an init", "compute_at", "sum", sch.get_loops("out")[1])


def test_a_partial_producer_is_not_widened_out_of_bounds():
    partial = """
        for l in range(7):
            with T.block("shift"):
                i = T.axis.spatial(8, l + 1)
                E[i] = X[i - 1]
    """
    func = function("X[8] Y[8]", "E[8]", partial, nest("out", "i:8", "Y[i] = T.Select(i * i > 0, E[i], 0.0)"))
    sch = Schedule(func)
    refuses(sch, "may leave its buffer", "compute_at", "shift", sch.get_loops("out")[0])


def test_reverse_compute_at_refusals():
    sch = Schedule(softmax())
    row = sch.get_loops("top")[0]
    refuses(sch, "Nothing that it reads is written", "reverse_compute_at", "sum", row)
    refuses(
        sch,
        "would pass a statement that also uses `Sum`",
        "reverse_compute_at",
        "out",
        sch.get_loops("exp")[0],
    )
    sch = Schedule(matmul())
    outer, inner = sch.split(sch.get_loops("dot")[0], [None, 2])
    sch.reorder(inner, outer)
    refuses(sch, "shared across iterations|through its domain once", "reverse_compute_at", "relu", inner)


def test_caches_of_a_buffer_that_is_updated_in_place():
    func = softmax(out="X")
    sch = Schedule(func)
    refuses(sch, "does not read a buffer 'Y'", "cache_read", "top", "Y", "shared")
    refuses(sch, "not a scope", "cache_read", "top", 0, "texture")
    refuses(sch, "not a temporary", "set_scope", "out", 0, "local")
    sch.cache_read("top", 0, "shared", ["exp"])
    sch.cache_read("sum", "E", "local")
    sch.cache_write("top", 0, "local", ["exp"])
    assert [load for load in ("X_shared[", "Top_local[") if load not in sch.func.script()] == []
    check(sch, func)


def test_cache_write_starts_from_what_the_buffer_held():
    func = function(
        "X[n,m] S[n]", "", nest("sum", "i:n k:m:R", "S[i] += X[i, k]"), nest("half", "i:n", "S[i] *= 0.5")
    )
    sch = Schedule(func)
    sch.cache_write("sum", 0, "local")
    sch.cache_write("half", 0, "shared")
    check(sch, func, {"n": 3, "m": 4}, {"n": 3, "m": 0})


def test_cache_write_does_not_copy_back_what_was_never_stored():
    sch = Schedule(function("X[4] Y[8]", "", nest("even", "i:4", "Y[i * 2] = X[i]")))
    refuses(sch, "each element that would be copied back", "cache_write", "even", 0, "local")


def test_the_init_of_an_empty_reduction_keeps_its_producer():
    nests = nest("start", "i:n", "E[i] = 2.0"), nest("sum", "i:n k:m:R", "S[i] += X[i, k]", "S[i] = E[i]")
    func = function("X[n,m] S[n]", "E[n]", *nests)
    sch = Schedule(func)
    row, column = sch.get_loops("sum")
    refuses(sch, "even if the reduction is empty", "compute_at", "start", column)
    sch.compute_at("start", row)
    check(sch, func, {"n": 2, "m": 0}, {"n": 2, "m": 3})


def test_part_of_a_reduction_is_not_computed_again_as_a_whole():
    triangle = """
        for a, b in T.grid(n, n):
            with T.block("sum"):
                i, k = T.axis.remap("SR", [a, b])
                T.where(b <= a)
                with T.init():
                    S[i] = 0.0
                S[i] += X[k]
    """
    sch = Schedule(function("X[n] Y[n]", "S[n]", triangle, nest("out", "i:n", "Y[i] = S[i]")))
    refuses(sch, "visit the whole reduction", "compute_at", "sum", sch.get_loops("out")[0])
