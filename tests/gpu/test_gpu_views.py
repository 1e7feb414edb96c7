"""Views of GPU arrays are used where they lie, on the fast path too."""

import pytest
from support.handmade import GPU_BACKENDS, need, need_torch_gpu

import looprules as lr
from looprules import ops

SWAP = """
@T.prim_func
def swap(Q: T.Buffer(("n", 8)), K: T.Buffer(("n", 8))):
    for i, j in T.grid(n, 8):
        Q[i, j], K[i, j] = K[i, j], Q[i, j]
"""
LOOKUP = """
@T.prim_func
def lookup(Table: T.Buffer((9,)), Ids: T.Buffer((5,), "int64"), Y: T.Buffer((5,))):
    for i in range(5):
        Y[i] = Table[Ids[i]]
"""


@pytest.fixture(params=GPU_BACKENDS)
def backend(request):
    return need(request.param)


def test_views_of_one_shape_do_not_share_a_cached_launch(backend):
    torch = need_torch_gpu()
    total, x = (
        lr.build(ops.sum(dtype="float32"), backend=backend),
        torch.randint(9, (64, 192), device="cuda").float(),
    )
    for view in [
        x[:, :64].contiguous(),
        x[:, :64],
        x[:, 1:65],
        x[:, :64].T,
        x[:, ::3],
        x[:1, :64].expand(64, 64),
    ] * 2:
        assert torch.equal(total(view), view.sum(1))


def test_interleaved_outputs_are_checked_at_each_distance(backend):
    torch = need_torch_gpu()
    swap, packed = lr.build(SWAP, backend=backend), torch.arange(24.0, device="cuda").repeat(5, 1)
    for _ in range(3):
        swap(packed[:, :8], packed[:, 8:16])
    assert packed.tolist() == [[*range(8, 16), *range(8), *range(16, 24)]] * 5
    with pytest.raises(lr.ArgumentError, match="overlaps"):
        swap(packed[:, :8], packed[:, 4:12])


def test_a_reversed_cupy_array(backend):
    cupy = pytest.importorskip("cupy")
    total, x = (
        lr.build(ops.sum(dtype="float32"), backend=backend),
        cupy.arange(40, dtype="float32").reshape(5, 8),
    )
    for _ in range(2):
        assert total(x[::-1]).tolist() == x.sum(1).tolist()[::-1]


def test_a_product_of_views_allocates_only_its_result(backend):
    torch = need_torch_gpu()
    linear = lr.build(ops.linear(None, 256, 256), backend=backend)
    x, w = (torch.randint(-2, 3, (512, 768), device="cuda").half() for _ in range(2))
    for a, b in [(x[:, 256:512], w[:256, :256].T), (x[:1, :256].expand(512, 256), w[::2, :256])]:
        before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
        y = linear(a, b)
        made = torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - before
        assert made == y.nbytes or linear.compile_for(a, b).workspace
        assert torch.equal(y, a @ b.T)


def test_a_bad_index_leaves_the_gpu_usable(backend):
    torch = need_torch_gpu()
    lookup = lr.build(LOOKUP, backend=backend, check_indices=True)
    args = table, ids = torch.randn(9, device="cuda"), torch.arange(5, device="cuda")
    for _ in range(2):
        assert torch.equal(lookup(*args), table[:5])
    ids[3] = 1 << 30
    with pytest.raises(lr.EvaluationError, match=f"index {1 << 30} on axis 0"):
        lookup(*args)
    assert table.isfinite().all()
