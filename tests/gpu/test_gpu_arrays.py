"""Other libraries' GPU arrays: their kinds, streams, graphs and contexts."""

import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import handmade
from support.handmade import GPU_BACKENDS, kernel, need, need_torch_gpu

import looprules as lr
from looprules.errors import ArgumentError, BackendError
from looprules.runtime.backends import present_target
from looprules.runtime.gpu import cuda_driver, devices
from looprules.tir.dtypes import DType

# Long enough that work which ignores a stream's order overtakes it.
DELAY_CYCLES = 50_000_000


@pytest.fixture(params=GPU_BACKENDS)
def backend(request):
    return need(request.param)


@pytest.fixture
def torch(backend):
    return need_torch_gpu()


@pytest.fixture
def cupy(backend):
    return pytest.importorskip("cupy")


def ramp(torch, length):
    return torch.arange(length, dtype=torch.float32, device="cuda")


def test_torch_calls_first_and_repeated(backend, torch):
    scale = kernel(handmade.scale(DType.BFLOAT16), backend)
    for length, factor in [(100, 2), (100, 2), (100, 0.5), (100, 0.5), (7, 2), (0, 2), (0, 2), (100, 2)]:
        x = torch.randn(length, device="cuda").bfloat16()
        y = torch.empty_like(x)
        assert scale(x, factor, y) is None
        assert torch.equal(y, x * factor) and torch.equal(scale(x, factor), y)


def test_a_repeated_call_is_still_checked(backend, torch):
    scale, x, y = kernel(handmade.scale(), backend), ramp(torch, 16), ramp(torch, 8)
    scale(x[:8], 2, y)
    for bad, message in [
        ((x[:8], 2, x[4:12]), "overlaps"),
        ((x[::2], 2, y), "contiguous"),
        ((x[:8].int(), 2, y), "dtype"),
        ((x[:8], 2, y.cpu()), r"`y` .* on the device cuda:0, as `x` is, got the CPU"),
        ((x[:8].to_sparse(), 2, y), "cannot be passed"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            scale(*bad)
    assert torch.equal(x, ramp(torch, 16))


def test_misaligned_tensors_and_numpy_beside_them(backend, torch):
    increment, x, y = kernel(handmade.increment_vectors(), backend), ramp(torch, 20), ramp(torch, 20)
    expected = y.clone()
    for start in (0, 0, 1, 1, 4):
        increment(x[start : start + 16], y[start : start + 16])
        expected[start : start + 16] += x[start : start + 16]
    increment(np.ones(20, np.float32), y)
    assert torch.equal(y, expected + 1)


def test_work_is_ordered_with_the_current_stream(backend, torch):
    reverse, x, side = kernel(handmade.reverse_and_sum(), backend), ramp(torch, 64), torch.cuda.Stream()
    reverse.compile_for(x)
    for value in (1, 2, 3):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY_CYCLES)
            assert reverse(x.fill_(value))[1].item() == 64 * value


@pytest.mark.parametrize("warm", [False, True])
def test_graphs(backend, torch, warm):
    reverse, increment = (
        kernel(handmade.reverse_and_sum(), backend),
        kernel(handmade.increment_vectors(), backend),
    )
    x, graph = ramp(torch, 65), torch.cuda.CUDAGraph()
    if warm:
        reverse(x[1:])
    with torch.cuda.graph(graph):
        y, total = reverse(x[1:])
        increment(x[1:], y)
    del reverse, increment
    for _ in range(2):
        x.add_(1)
        graph.replay()
        assert torch.equal(y, x[1:].flip(0) + x[1:]) and total == x[1:].sum()


def test_threads_with_their_own_streams(backend, torch):
    reverse = kernel(handmade.reverse_and_sum(), backend)
    inputs = [ramp(torch, 500) + seed for seed in range(8)]
    torch.cuda.synchronize()

    def check(x):
        first = reverse(x)[0]
        with torch.cuda.stream(torch.cuda.Stream()):
            right = all(torch.equal(y, x.flip(0)) for y, _ in [reverse(x) for _ in range(200)])
        return right and torch.equal(first, x.flip(0))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, inputs))


def test_a_tensor_map_follows_its_tensor(backend, torch):
    tile = kernel(handmade.corner_tile(), need(backend, sm=90))
    for x in [torch.randn(12, 32, device="cuda") for _ in range(3)]:
        assert torch.equal(tile(x)[:, :28], x[2:10, 4:])


def test_many_calls_keep_no_gpu_memory(backend, torch):
    reverse, x = kernel(handmade.reverse_and_sum(), backend), ramp(torch, 64)
    reverse(x)
    before = torch.cuda.memory_allocated()
    for _ in range(100_000):
        reverse(x)
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("on_host", [False, True])
def test_a_full_gpu(backend, torch, on_host):
    program = handmade.scale()
    huge = kernel(replace(program, workspace=(handmade.array("all", 2**40),)), backend)
    x = ramp(torch, 4)
    with pytest.raises(BackendError, match=r"[Ff]ree other arrays"):
        huge(x.cpu().numpy() if on_host else x, 1)
    assert torch.equal(kernel(program, backend)(x, 2), 2 * x)


def test_cupy(backend, cupy):
    reverse, x = kernel(handmade.reverse_and_sum(), backend), cupy.arange(50, dtype="float32")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        results = [reverse(x + step) for step in range(3)]
        stream.synchronize()
    for step, (y, total) in enumerate(results):
        assert isinstance(y, cupy.ndarray) and total == 1225 + 50 * step
        cupy.testing.assert_array_equal(y, x[::-1] + step)
    with pytest.raises(ArgumentError, match="contiguous"):
        reverse(x[::-1])


def test_jax_gets_a_new_array_each_time(backend, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    scale, x = kernel(handmade.scale(), backend), jax.numpy.arange(4.0)
    results = [scale(x, factor) for factor in (2, 3)]
    assert isinstance(results[0], jax.Array)
    assert [y.tolist() for y in (x, *results)] == [[0, 1, 2, 3], [0, 2, 4, 6], [0, 3, 6, 9]]


def test_two_libraries_streams_are_ordered_both_ways(backend, torch, cupy):
    increment, x, y = kernel(handmade.increment_vectors(), backend), cupy.ones(8, "float32"), ramp(torch, 8)
    increment(x, y)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        increment(x, y.fill_(5))
        assert y.tolist() == [6] * 8


class Only:
    def __init__(self, array, *names):
        self.array = array
        for name in names:
            setattr(self, name, getattr(array, name))


@pytest.mark.parametrize("protocol", [("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)])
@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.BFLOAT16])
def test_the_protocols(backend, torch, protocol, dtype):
    scale, x = kernel(handmade.scale(dtype), backend), ramp(torch, 40).to(getattr(torch, dtype))
    y = torch.empty_like(x)
    scale.compile_for(x, 2, y)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        scale(Only(x.fill_(3), *protocol), 2, Only(y, *protocol))
        assert y.tolist() == [6] * 40
    assert scale(Only(x, *protocol), 3).tolist() == [9] * 40


@pytest.mark.parametrize("own_context", [False, True])
def test_pycuda_arrays_in_any_context(backend, own_context):
    cuda = pytest.importorskip("pycuda.driver")
    gpuarray = importlib.import_module("pycuda.gpuarray")
    cuda.init()
    context = cuda.Device(0).make_context() if own_context else cuda.Device(0).retain_primary_context()
    if not own_context:
        context.push()
    try:
        x = np.arange(30, dtype=np.float32)
        y, total = kernel(handmade.reverse_and_sum(), backend)(gpuarray.to_gpu(x))
        assert isinstance(y, gpuarray.GPUArray) and total.get() == x.sum()
        np.testing.assert_array_equal(y.get(), x[::-1])
        del y, total
    finally:
        context.pop()


@pytest.mark.parametrize("own_context", [False, True])
def test_a_made_gpuarray_lies_in_its_inputs_context(backend, own_context):
    cuda = pytest.importorskip("pycuda.driver")
    gpuarray = importlib.import_module("pycuda.gpuarray")
    cuda.init()
    context = cuda.Device(0).make_context()
    x = gpuarray.to_gpu(np.arange(30, dtype=np.float32))
    context.pop()
    other = own_context and cuda.Device(0).make_context()
    try:
        y = kernel(handmade.scale(), backend)(x, 2)
    finally:
        if other:
            other.pop()
    address = int(y.gpudata)
    assert cuda_driver.context_of(address).handle == context.handle
    context.push()
    try:
        assert y[1:].get().tolist() == list(range(2, 60, 2))
        del x, y
        assert cuda_driver.context_of(address) is None
    finally:
        context.pop()


@pytest.fixture(params=[True, False], ids=["pools", "no pools"])
def pools(request, backend, monkeypatch):
    context = cuda_driver.primary_context(0)
    if not request.param:
        monkeypatch.setattr(context, "device", replace(context.device, has_memory_pools=False))


def test_workspace_from_the_driver(backend, pools):
    x = np.arange(30, dtype=np.float32)
    np.testing.assert_array_equal(kernel(handmade.reverse_and_sum(), backend)(x)[0], x[::-1])


@pytest.mark.parametrize("warm", [False, True])
def test_a_cupy_graph_keeps_its_temporary_memory(backend, cupy, pools, warm):
    reverse, increment = (
        kernel(handmade.reverse_and_sum(), backend),
        kernel(handmade.increment_vectors(), backend),
    )
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y, total = (
            cupy.arange(257, dtype="float32")[1:],
            cupy.zeros(256, "float32"),
            cupy.zeros((), "float32"),
        )
        if warm:
            reverse(x, y, total)
        stream.begin_capture()
        reverse(x, y, total)
        increment(x, y)  # through an aligned copy of x
        graph = stream.end_capture()
        others = [cupy.full(256, 7, "float32") for _ in range(16)]
        for _ in range(2):
            graph.launch(stream)
        assert y.tolist() == [257] * 256 and all((other == 7).all() for other in others)


def test_the_fast_path_sees_negated_views_and_missing_storage(backend, torch):
    scale, whole = kernel(handmade.scale(), backend), ramp(torch, 16)
    head, tail = whole[:8], whole[8:]
    scale(head, 2)
    with pytest.raises(ArgumentError, match="one by one"):
        scale(torch._neg_view(head), 2)
    with pytest.raises(ArgumentError, match="memory of its own"):
        scale(torch._efficientzerotensor(8, device="cuda"), 2)
    for nbytes, gone in [(48, tail), (0, tail), (0, head)]:
        whole.untyped_storage().resize_(nbytes)
        with pytest.raises(ArgumentError, match=r"freed or shrunk|memory of its own"):
            scale(gone, 2)


def test_jax_does_not_narrow_an_output_unseen(backend, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    widen = lr.build(
        """
        @T.prim_func
        def widen(X: T.Buffer((4,), "int32"), Y: T.Buffer((4,), "int64")):
            for i in range(4):
                Y[i] = X[i]
        """,
        backend=backend,
    )
    with pytest.raises(ArgumentError, match=r"dtype int32 .*jax_enable_x64"), pytest.warns(UserWarning):
        widen(jax.numpy.arange(4))


def test_making_text_leaves_cuda_usable_after_a_fork(backend):
    code = """
import ctypes, os, looprules as lr
gelu = lr.ops.gelu(8, 64)
lr.schedule(gelu), lr.explain(gelu), lr.build(gelu, backend="cpu")
target = lr.emit_cuda(gelu).target
if (child := os.fork()) == 0:
    os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))
print(os.waitpid(child, 0)[1], target.sm, target.multiprocessors)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["0", str(present_target().sm), str(present_target().multiprocessors)]


def test_the_largest_cluster_that_the_device_reports_runs(backend):
    need(backend, sm=90)
    cluster = devices.target_of(cuda_driver.primary_context(0)).max_cluster
    ranks = handmade.one_block("y[blockIdx.x * 32 + t] = lr_cluster_rank();", blocks=cluster, cluster=cluster)
    assert kernel(ranks, backend)(np.zeros(32 * cluster, "float32"))[::32].tolist() == list(range(cluster))
