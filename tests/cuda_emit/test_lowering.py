"""Hand-scheduled functions: what the emitter makes of scopes, bindings and indices, and what it refuses."""

import numpy as np
import pytest
from support.builders import function, nest
from support.check_kernel import check_kernel

import looprules as lr
from looprules import ops


def kernel_text(func):
    source = lr.emit_cuda(func, "sm_90").source
    return source[source.index('extern "C"') :]


def reversal(scope):
    return lr.parse(f"""
    @T.prim_func
    def main(X: T.Buffer((4, 64), "float32"), Y: T.Buffer((4, 64), "float32")):
        S = T.alloc_buffer((4, 64), scope="{scope}")
        for b in T.thread_binding(4, thread="blockIdx.x"):
            for t in T.thread_binding(64, thread="threadIdx.x"):
                S[b, t] = X[b, t]
            for t in T.thread_binding(64, thread="threadIdx.x"):
                Y[b, t] = S[b, 63 - t]
    """)


@pytest.mark.parametrize("scope", ["shared", "global"])
def test_threads_that_exchange_elements_get_a_barrier(scope, backend):
    func = reversal(scope)
    assert kernel_text(func).count("__syncthreads") == 1
    assert lr.emit_cuda(func).launches[0].shared_bytes == (64 * 4 if scope == "shared" else 0)
    check_kernel(func, lr.build(func, backend=backend))


def test_registers_of_another_thread_are_refused():
    with pytest.raises(lr.Error, match=r"`S`|S\["):
        lr.emit_cuda(reversal("local"))


@pytest.mark.parametrize(("x", "y"), [(3, 5), (48, 2), (8, 12), (96, 1)])
@pytest.mark.parametrize("axes", [("x", "y"), ("y", "x")])
def test_a_reduction_across_threads_of_any_shape(x, y, axes, backend):
    func = ops.argmax(7, 200, "float32")
    sch = lr.Schedule(func)
    row, column = sch.get_loops("argmax")
    tile, team = sch.split(row, [None, y])
    _, thread = sch.split(column, [None, x])
    sch.bind(tile, "blockIdx.x")
    sch.bind(thread, f"threadIdx.{axes[0]}")
    sch.bind(team, f"threadIdx.{axes[1]}")
    check_kernel(func, lr.build(sch.func, backend=backend))


def test_indices_are_32_bit_where_they_provably_fit():
    assert "long long" not in kernel_text(ops.softmax(1024, 4096))
    assert "long long" in kernel_text(ops.softmax(1 << 20, 4096))
    assert "long long" in kernel_text(ops.softmax(None, 4096))


def test_a_position_handed_to_a_helper_is_not_cut_to_32_bits():
    loads = [
        line for line in kernel_text(ops.softmax((1 << 19) + 77, 4099)).splitlines() if "_within" in line
    ]
    assert loads and all(", X, (long long)tile * 4099" in line for line in loads)


@pytest.mark.parametrize(("word", "offset"), [("int32", 8), ("uint32", 0)])
@pytest.mark.parametrize("mask", [1, 15, 255])
def test_packed_fields_convert_exactly(word, offset, mask, backend):
    field = f'(X[i] >> T.Cast("{word}", j)) & T.{word}({mask})'
    field = f"({field}) - {offset}" if offset else field
    func = function(
        f"X[64]:{word} Y[64,32]", "", nest("f", "i:64 j:32", f'Y[i, j] = T.Cast("float32", {field})')
    )
    sch = lr.Schedule(func)
    row, bit = sch.get_loops("f")
    sch.bind(row, "threadIdx.x")
    sch.unroll(bit)
    assert "lr_field" in kernel_text(sch.func)
    x = np.random.default_rng(0).integers(0, 2**32, 64, "uint32").view(word)
    np.testing.assert_array_equal(lr.build(sch.func, backend=backend)(x), lr.evaluate(func, x))


def test_division_rounds_down(backend):
    func = function(
        "X[20]:int32 Y[20]:int32",
        "",
        nest("f", "i:20", "Y[i] = (i - 9) // 4 + (X[i] - 2) % 3 + X[(i - 7) % 20] // -2"),
    )
    check_kernel(func, lr.build(func, backend=backend))


def test_a_16_bit_sum_accumulates_in_float32_by_every_route(backend):
    func = function(
        "X[4096]:float16 Y[]:float16", "", nest("sum", "k:4096:R", "Y[()] = Y[()] + X[k]", "Y[()] = 0")
    )
    sch = lr.Schedule(func)
    sch.bind(sch.add_unit_loop(sch.get_loops("sum")[0]), "blockIdx.x")
    for built in (func, sch.func):
        assert (
            lr.build(built, backend=backend)(np.ones(4096, "float16"), y := np.zeros((), "float16")) is None
        )
        assert y == 4096


@pytest.mark.parametrize(
    ("update", "total"),
    [
        ("Y[()] - X[k]", -4096),
        ("T.fma(X[k], X[k], Y[()])", 4096),
        ("Y[()] + X[k] + X[k]", 8192),
        ("Y[()] + X[k] * 0.5", 2048),
    ],
)
def test_every_spelling_of_a_16_bit_sum_is_wide_in_the_evaluator_and_the_kernel(update, total):
    func = function(
        "X[4096]:float16 Y[]:float16", "", nest("sum", "k:4096:R", f"Y[()] = {update}", "Y[()] = 0")
    )
    x = np.ones(4096, "float16")
    assert lr.evaluate(func, x) == lr.build(func, [lr.rules.GeneralReduction()], backend="cpu")(x) == total


def test_a_maximum_that_starts_from_nan_and_meets_nothing_else_is_nan(backend):
    func = function(
        "X[2,300] Y[2]", "", nest("top", "i:2 k:300:R", "Y[i] = T.max(Y[i], X[i, k])", "Y[i] = X[i, 0]")
    )
    x = np.full((2, 300), np.nan, "float32")
    x[1, 7] = -3
    np.testing.assert_array_equal(lr.build(func, backend=backend)(x), [np.nan, -3])


def test_a_race_that_depends_on_data_is_warned_of():
    scatter = 'for t in T.thread_binding(8, thread="threadIdx.x"):\n    Y[At[t]] = Y[At[t]] + 1.0'
    with pytest.warns(UserWarning, match="may be wrong on a GPU"):
        lr.emit_cuda(function("At[8]:int32 Y[8]", "", scatter))


def test_names_that_c_has_a_use_for_stay_names(backend):
    func = function(
        "float[8] half[8] threadIdx[8] NAN[8] größe[8]",
        "",
        nest("*/ end", "int:8", "größe[int] = T.max(float[int], half[int]) + threadIdx[int] * NAN[int]"),
    )
    check_kernel(func, lr.build(func, backend=backend))


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        ('T.thread_binding(2048, thread="threadIdx.x")', "limits are 1024"),
        ('T.thread_binding(32, thread="clusterRank")', "clusters of 32"),
        ('T.thread_binding(n, thread="threadIdx.x")', "limits are 1024"),
    ],
)
def test_a_launch_past_the_hardware_is_refused(loop, message):
    with pytest.raises(lr.EmitError, match=message):
        lr.emit_cuda(function("X[n+2048]", "", f"for t in {loop}:\n    X[t] = 0.0"), "sm_90")


def test_names_that_printing_changes_leave_the_cuda_alone():
    sch = lr.Schedule(lr.ops.gelu(4, 6))
    row, column = sch.get_loops("gelu")
    sch.split(column, [1, 6], names=["part", "part"])
    sch.bind(row, "blockIdx.x")
    assert lr.emit_cuda(sch.func).source == lr.emit_cuda(sch.func.script()).source


def test_asking_to_peel_a_pipelined_loop_changes_nothing():
    script = lr.schedule(lr.ops.linear(16, 64, 256, "float32"), [lr.rules.Matmul()], "sm_80").script()
    peeled = script.replace('"pipeline_stages"', '"peel_last": 1, "pipeline_stages"')
    assert peeled != script
    assert lr.emit_cuda(peeled, "sm_80").source == lr.emit_cuda(script, "sm_80").source
