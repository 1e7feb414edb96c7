"""Choosing a back end, and what is said when one cannot work."""

import pytest
from support import handmade

from looprules.errors import BackendError
from looprules.runtime import backends
from looprules.runtime.gpu import cuda_driver
from looprules.runtime.gpu.nvrtc import compile_cubin
from looprules.target import Target


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setattr(cuda_driver, "LIBRARY", "no-such-driver.so")
    monkeypatch.setattr(cuda_driver, "_load", cuda_driver._load.__wrapped__)
    monkeypatch.setattr(cuda_driver, "_initialise", cuda_driver._initialise.__wrapped__)
    monkeypatch.setattr(backends, "_first_gpu_backend", backends._first_gpu_backend.__wrapped__)


def test_without_a_driver(no_driver):
    assert backends.present_target() is None
    assert backends.get_backend().name == "cpu"
    for name in handmade.GPU_BACKENDS:
        with pytest.raises(BackendError, match=r'no NVIDIA driver .* backend="cpu"'):
            backends.get_backend(name)


def test_a_gpu_that_cannot_be_used_is_pointed_out(no_driver, monkeypatch):
    monkeypatch.setattr(backends, "peek_target", lambda: Target("sm_86", 28))
    assert backends.present_target() == Target("sm_86", 28)
    with pytest.warns(UserWarning, match=r"looprules\[nvrtc\]"):
        assert backends.get_backend().name == "cpu"


def test_an_unknown_back_end_lists_the_known():
    with pytest.raises(BackendError, match="'pycuda', 'nvrtc', 'cpu'"):
        backends.get_backend("opencl")


def test_nvrtc_compiles_without_a_gpu():
    pytest.importorskip("cuda.bindings.nvrtc")
    assert compile_cubin(handmade.corner_tile().source, "sm_90a").startswith(b"\x7fELF")
    with pytest.raises(BackendError, match=r"(?s)could not compile for sm_80.*nonsense"):
        compile_cubin("nonsense", "sm_80")
