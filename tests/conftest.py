import pytest

import looprules as lr
from looprules.runtime.backends import get_backend


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="rewrite the schedules in tests/golden")
    parser.addoption("--all-targets", action="store_true", help="compile each kind of plan for every target")
    parser.addoption("--all-samples", action="store_true", help="compile more of PyTorch's OpInfo samples")


@pytest.fixture(params=["cpu", "pycuda", "nvrtc"])
def backend(request):
    try:
        return get_backend(request.param)
    except lr.BackendError as error:
        pytest.skip(f"needs a GPU and {request.param}: {str(error).splitlines()[0]}")
