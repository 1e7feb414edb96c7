"""Tensors of more than 2**31 elements. They need PyTorch and a GPU with room for them."""

import pytest

import looprules as lr

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 24 << 30, reason="needs 24 GB on a GPU"
)

ROWS, LENGTH = (1 << 19) + 77, 4099


@pytest.fixture(scope="module")
def x():
    return torch.randn(ROWS, LENGTH, dtype=torch.float16, device="cuda")


@pytest.mark.parametrize("sizes", [(), (ROWS, LENGTH)], ids=["symbolic", "constant"])
def test_softmax(x, sizes):
    y = lr.build(lr.ops.softmax(*sizes))(x)
    for got, source in zip(y.split(1 << 15), x.split(1 << 15), strict=True):
        torch.testing.assert_close(got, source.float().softmax(-1).half(), rtol=2e-3, atol=1e-7)


def test_transpose(x):
    assert torch.equal(lr.build(lr.ops.transpose())(x), x.T)


def test_argmax_of_one_row(x):
    flat = x.clone().reshape(1, -1)
    flat[0, -5] = 100
    assert lr.build(lr.ops.argmax())(flat).item() == ROWS * LENGTH - 5
