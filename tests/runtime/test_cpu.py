"""The simulated GPU does what the hardware does, and shows the mistakes that hardware may hide."""

import numpy as np
import pytest
from support.handmade import BACKENDS, kernel, one_block, scale

from looprules.errors import BackendError, EvaluationError
from looprules.runtime.cpu import CpuBackend

X = np.arange(64, dtype=np.float32)


def run(body, backend="cpu", **launch):
    program = one_block(body, **launch)
    return kernel(program, backend)(X[: program.func.params[0].shape[0].value])


@pytest.mark.parametrize("backend", BACKENDS)
def test_shuffles_with_masks_widths_and_a_partial_warp(backend):
    body = """unsigned half_warp = t % 32 < 16 ? 0xffff : 0xffff0000;
        y[t] = __shfl_xor_sync(half_warp, x[t], 1);
        y[t] += 100 * __shfl_sync(t < 32 ? ~0u : 0xffff, x[t], 3, 8);"""
    t = np.arange(48)
    np.testing.assert_array_equal(run(body, backend, threads=48), (t ^ 1) + 100 * (t // 8 * 8 + 3))


@pytest.mark.parametrize("backend", BACKENDS)
def test_intrinsics(backend):
    checks = [
        "__funnelshift_r(0x11223344 + t, 0x55667788, 40) == 0x88112233",
        "__clzll(t + 1) == 63 && __popcll(~0ull + t) == 64",
        "fmaxf(__int_as_float(0x7fc00000 + t), 1) == 1 && min(2.f, __int_as_float(0x7fc00000 + t)) == 2",
        "float(half(1 + 0x1p-11 + 0x1p-40 + t)) == 1 + 0x1p-10f",
        "float(half(65519.f + t)) == 65504 && isinf(float(half(65520.f + t)))",
        "float(__nv_bfloat16(1 + 0x1p-8 + 0x1p-40 + t)) == 1 + 0x1p-7f",
        "float(__hadd_rn(half(2048.f), half(1.f + t))) == 2048 && half(1.f) < half(2.f + t)",
        "float(__hmax(half(__int_as_float(0x7fc00000 + t)), half(-3.f))) == -3",
    ]
    body = "".join(f"y[{i}] = {check};\n" for i, check in enumerate(checks))
    assert run(body, backend, threads=1, length=len(checks)).tolist() == [1] * len(checks)


@pytest.mark.parametrize(
    ("body", "launch", "message"),
    [
        ("if (t < 5) __syncthreads();", {}, r"thread \(0, 0, 0\): deadlock.*__syncthreads"),
        ("if (t < 5) __syncthreads();\nelse __syncthreads();", {}, "divergent barrier"),
        ("if (t) y[t] = __shfl_xor_sync(~0u, x[t], 1);", {}, "deadlock.*shuffle"),
        ("__syncwarp(0xffff);", {}, "leaves out the calling lane"),
        ('lr_cpu_wait_until("a flag", [&] { return s[0] == 1; });', {"shared": 4}, "deadlock.*a flag"),
        ("lr_check_aligned(x + t, 16);", {}, r"thread \(1, 0, 0\): misaligned"),
        ("if (t == 7) __trap();", {}, r"kernel probe, block \(0, 0, 0\), thread \(7, 0, 0\).*trapped"),
        ("y[t + 1] = 0;", {}, "out of bounds.* byte 128 of `y`"),
        ("y[t] = x[t + 1];", {}, "out of bounds.* byte 128 of `x`"),
        ("y[t - 1] = 0;", {}, "before the start of `y`"),
        ("s[t] = 0;", {"shared": 124}, "past the end of shared memory"),
        ("((float*)x)[t] = 0;", {}, "`x`, which is only an input"),
        ("y[t] = 100 / t;", {}, "division by zero"),
        ("*lr_peer(s, 1) = 1; lr_cluster_sync();", {"blocks": 2, "cluster": 2, "shared": 4}, "not started"),
        ("lr_cluster_sync(); *lr_peer(s, 0) = 1;", {"blocks": 2, "cluster": 2, "shared": 4}, "has exited"),
    ],
)
def test_faults_are_errors_and_nothing_is_written(body, launch, message):
    length = 32 * launch.get("blocks", 1)
    y = np.ones(length, np.float32)
    with pytest.raises(EvaluationError, match=message):
        kernel(one_block(f"y[t] = 5; {body}", **launch))(X[:length], y)
    assert (y == 1).all()
    np.testing.assert_array_equal(kernel(scale())(X, 2), 2 * X)


def test_a_missing_barrier_shows_in_one_order_or_the_other():
    body = "s[t] = x[t]; {} y[t] = s[0];"
    for reverse in (False, True):
        assert not run(body.format("__syncthreads();"), CpuBackend(reverse), threads=64, shared=256).any()
    assert np.isnan(run(body.format("__syncwarp();"), CpuBackend(reverse=True), threads=64, shared=256)).any()


def test_an_asynchronous_copy_lands_only_when_it_is_waited_for():
    body = """lr_copy_async<4>(s, x + 1); lr_commit_copies();
        lr_copy_async<4>(s + 1, x + 2); lr_copy_async_or_zero<4>(s + 2, nullptr, false); lr_commit_copies();
        y[0] = s[0];
        lr_wait_copies<1>(); y[1] = s[0]; y[2] = s[1];
        lr_wait_copies<0>(); y[3] = s[1]; y[4] = s[2];"""
    np.testing.assert_array_equal(run(body, threads=1, shared=12, length=5), [np.nan, 1, np.nan, 2, 0])


def test_spin_waits_named_barriers_and_meetings():
    body = """if (t == 63) s[0] = 1;
        lr_cpu_wait_until("the flag", [&] { return s[0] == 1; });
        if (t >= 32) s[t - 31] = x[t];
        lr_cpu_named_barrier(3, 64, t < 32);
        float mine = t < 32 ? s[t + 1] : 0;
        lr_cpu_meet_threads(64, "a sum", &mine, [](void* const* all) {
          for (int i = 1; i < 64; ++i) *(float*)all[i] += *(float*)all[i - 1];
        });
        y[t] = mine;"""
    np.testing.assert_array_equal(run(body, threads=64, shared=132), np.pad(X[32:], (0, 32)).cumsum())


def test_the_sanitizer_sees_what_the_guard_bands_cannot(monkeypatch):
    monkeypatch.setenv("LOOPRULES_CPU", "sanitize,reverse")
    try:
        y = run("s[t] = x[t]; __syncthreads(); y[t] = s[31 - t];", shared=128)
    except BackendError as error:
        pytest.skip(f"AddressSanitizer does not work here: {error}")
    np.testing.assert_array_equal(y, X[31::-1])
    with pytest.raises(EvaluationError, match="stack-buffer-overflow"):
        run("float local[4]; for (int i = 0; i <= t && i < 5; ++i) local[i] = x[i]; y[t] = local[t % 4];")


def test_the_portable_fibers(monkeypatch):
    monkeypatch.setenv("CXX", "c++ -DLR_UCONTEXT")
    np.testing.assert_array_equal(
        run("s[t] = x[t]; __syncthreads(); y[t] = s[31 - t];", shared=128), X[31::-1]
    )


def test_bad_settings_say_what_to_do(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BackendError, match=r"needs a C\+\+ compiler.*no-such-compiler"):
        kernel(scale())(X, 1)
    monkeypatch.setenv("LOOPRULES_CPU", "backwards")
    with pytest.raises(BackendError, match="reverse and sanitize"):
        CpuBackend()
