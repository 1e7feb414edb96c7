import pytest


@pytest.fixture(autouse=True)
def no_kept_graphs():
    """A graph from PyTorch's cache would not meet the lowering that a test is about."""
    with pytest.importorskip("torch._functorch.config").patch(enable_autograd_cache=False):
        yield
