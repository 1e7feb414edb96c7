"""What a call does, on every back end."""

import copy
import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import handmade
from support.handmade import BACKENDS, kernel, need

from looprules.errors import ArgumentError, BackendError, Error, VerifyError
from looprules.runtime import memo
from looprules.runtime.kernel import Kernel
from looprules.runtime.variants import Variants
from looprules.tir.dtypes import DType

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def ramp(length):
    return np.arange(length, dtype=np.float32)


@every_backend
def test_outputs_are_written_or_made(backend):
    scale, x, y = kernel(handmade.scale(), backend), ramp(1000), np.zeros(1000, np.float32)
    assert scale(x, 2, y) is None
    np.testing.assert_array_equal(y, 2 * x)
    np.testing.assert_array_equal(scale(x, np.float32(0.5)), x / 2)
    assert scale(ramp(0), 1.0).shape == (0,)
    assert np.signbit([scale(ramp(2), a)[1] for a in (0.0, -0.0)]).tolist() == [False, True]


@every_backend
@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16])
def test_every_16_bit_value_rounds_as_numpy_does(backend, dtype):
    scale, x = kernel(handmade.scale(dtype), backend), np.arange(65536, dtype=np.uint16).view(dtype.numpy)
    for factor in (1.0, 0.5, 1.5, 1.0004883, 3e-5):
        with np.errstate(all="ignore"):
            expected = (np.float32(factor) * x.astype(np.float32)).astype(dtype.numpy).astype(np.float32)
        np.testing.assert_array_equal(scale(x, factor).astype(np.float32), expected)


@every_backend
@pytest.mark.parametrize("length", [0, 5, 14000])
def test_workspace_and_shared_memory_follow_the_sizes(backend, length):
    x = ramp(length) % 7
    y, total = kernel(handmade.reverse_and_sum(), backend)(x)
    np.testing.assert_array_equal(y, x[::-1])
    assert total.shape == () and total == x.sum()


@every_backend
@pytest.mark.parametrize("size", [2, 16])
def test_clusters(backend, size):
    need(backend, sm=90)
    body = f"""s[t] = x[blockIdx.x * 32 + t];
        lr_cluster_sync();
        y[blockIdx.x * 32 + t] = lr_peer(s, (lr_cluster_rank() + 1) % {size})[t];
        lr_cluster_sync();"""
    x = ramp(64 * size)
    y = kernel(handmade.one_block(body, blocks=2 * size, shared=128, cluster=size), backend)(x)
    np.testing.assert_array_equal(y, np.roll(x.reshape(2, size, 32), -1, 1).ravel())


@every_backend
def test_tensor_maps(backend):
    need(backend, sm=90)
    tile = kernel(handmade.corner_tile(), backend)
    for rows in (20, 5):
        x = ramp(rows * 32).reshape(rows, 32)
        np.testing.assert_array_equal(tile(x), np.pad(x, ((0, 10), (0, 4)))[2:10, 4:])


@every_backend
def test_misaligned_views_are_right(backend):
    increment, memory = kernel(handmade.increment_vectors(), backend), ramp(64)
    expected = memory.copy()
    expected[35:51] += expected[1:17]
    increment(memory[1:17], memory[35:51])
    np.testing.assert_array_equal(memory, expected)


@every_backend
def test_threads_share_a_kernel(backend):
    reverse = kernel(handmade.reverse_and_sum(), backend)

    def check(seed):
        x = ramp(100 + seed % 3) + seed
        return np.array_equal(reverse(x)[0], x[::-1])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(100)))


@every_backend
def test_timing_changes_no_array(backend):
    increment, x, y = kernel(handmade.increment_vectors(), backend), ramp(64), ramp(64)
    assert increment.time(x, y, budget=0.001) > 0
    np.testing.assert_array_equal(y, x)


@every_backend
def test_a_failed_compile_shows_the_compilers_words(backend):
    with pytest.raises(BackendError, match=r"(?s)could not compile.*nonsense"):
        kernel(handmade.one_block("nonsense();"), backend)(ramp(32))


def read_only(array):
    array.flags.writeable = False
    return array


SHARED = ramp(12)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((ramp(8),), r"takes 2 to 3 arguments, got 1: `a` must be given"),
        ((ramp(8), 1, ramp(8), 2), "got 4"),
        ((np.zeros(8), 1), r"`x` \(argument 1\) must have dtype float32, got float64"),
        ((ramp(8).astype(">f4"), 1), "got >f4"),
        ((ramp(8).reshape(2, 4), 1), "must have rank 1"),
        (([1.0], 1), "must be a float32 array of shape .* got list"),
        ((ramp(8), "1"), r"`a` \(argument 2\) must be a number"),
        ((ramp(8), 1, ramp(9)), r"`y` .* = \(8,\), got \(9,\) \(n = 8 from `x`\)"),
        ((ramp(16)[::2], 1), r"`x` .* strides \(4,\), got \(8,\)"),
        ((ramp(8), 1, read_only(ramp(8))), "`y` .* writable"),
        ((SHARED[:8], 1, SHARED[4:]), "`x` .* overlaps the output `y`"),
    ],
)
def test_bad_calls_name_the_parameter(args, message):
    scale = kernel(handmade.scale())
    scale(ramp(8), 1, ramp(8))
    with pytest.raises(ArgumentError, match=message):
        scale(*args)
    np.testing.assert_array_equal(SHARED, ramp(12))


def test_read_only_inputs_and_neighbouring_views_are_fine():
    memory = ramp(16)
    kernel(handmade.scale())(read_only(memory[:8]), 2, memory[8:])
    np.testing.assert_array_equal(memory[8:], 2 * ramp(8))


def test_the_hardwares_limits_are_refused():
    tall = handmade.with_launch(handmade.scale(), grid=(1, handmade.n, 1))
    with pytest.raises(ArgumentError, match=r"n = 65536.* 65536 blocks along blockIdx.y"):
        kernel(tall)(ramp(65536), 1)
    with pytest.raises(ArgumentError, match="400000 bytes of shared memory"):
        kernel(handmade.reverse_and_sum())(ramp(100000))


def test_assumptions_are_checked_at_each_call():
    program = handmade.scale()
    scale = kernel(replace(program, func=replace(program.func, assumptions=(handmade.n <= 8,))))
    scale(ramp(8), 1)
    with pytest.raises(ArgumentError, match=r"assumes n <= 8, but this call has n = 9"):
        scale(ramp(9), 1)


class ByAlignment(Variants):
    def __init__(self):
        self.only, self.made = handmade.scale(), []

    def classify(self, values, misaligned):
        return misaligned

    def program(self, key):
        self.made.append(key)
        return self.only

    def check(self, key, values):
        if values[handmade.n] == 13:
            raise VerifyError("unlucky")


def test_each_class_is_compiled_once_and_checked_for_each_size():
    variants = ByAlignment()
    scale = Kernel(variants.only.func, variants, "cpu")
    with pytest.raises(Error, match="depends on its arguments"):
        scale.source  # noqa: B018
    assert scale.compile_for(ramp(4), 1) is variants.only
    for length in (5, 6):
        scale(ramp(length), 1)
        scale(ramp(length), 1, ramp(length + 1)[1:])
    assert variants.made == list(scale.variants) == [frozenset(), frozenset({2})]
    assert "void scale" in scale.source and copy.deepcopy(scale) is scale
    for _ in range(2):
        with pytest.raises(VerifyError):
            scale(ramp(13), 1)


@every_backend
def test_memory_is_bounded_however_many_sizes_come(backend, monkeypatch):
    monkeypatch.setattr(memo, "MEMO_ENTRIES", 8)
    scale, x, used = kernel(handmade.scale(), backend), ramp(400), []
    tracemalloc.start()
    for start in (1, 200):
        for length in range(start, start + 150):
            scale(x[:length], 2)
        gc.collect()
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[1] - used[0] < 20_000


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@every_backend
def test_dlpack_on_the_host(backend):
    scale, x, y = kernel(handmade.scale(), backend), ramp(9), ramp(9)
    scale(OnlyDLPack(x), 3, OnlyDLPack(y))
    np.testing.assert_array_equal(y, 3 * x)
    with pytest.raises(ArgumentError, match="writable"):
        scale(x, 3, OnlyDLPack(read_only(y)))
    with pytest.raises(ArgumentError, match="contiguous"):
        scale(OnlyDLPack(x[::2]), 3)


@every_backend
def test_torch_tensors_on_the_host(backend):
    torch = pytest.importorskip("torch")
    scale, x = kernel(handmade.scale(DType.BFLOAT16), backend), torch.arange(9, dtype=torch.bfloat16)
    assert torch.equal(scale(x, 2), 2 * x)
    assert scale(OnlyDLPack(x), 2).tolist() == (2 * x).tolist()
    for unusable in (x.to("meta"), x.to_sparse()):
        with pytest.raises(ArgumentError, match=r"`x` .* cannot be passed"):
            scale(unusable, 2)


def test_the_cpu_back_end_refuses_gpu_arrays():
    class Remote:
        def __init__(self):
            self.__cuda_array_interface__ = {"shape": (4,), "typestr": "<f4", "data": (4096, False)}

    with pytest.raises(ArgumentError, match=r"`x` .* host memory"):
        kernel(handmade.scale())(Remote(), 1)
