import os

import pytest

import looprules as lr
from looprules.driver import program_cache
from looprules.runtime.backends import get_backend


def pytest_configure(config):
    """The suite has a disk cache of its own, for machine code alone.

    A file takes the place of the folder of programs, so a test that patches the compiler neither finds one nor
    leaves one, in any process. A test of that cache sets LOOPRULES_CACHE itself.
    """
    folder = config.rootpath / ".pytest_cache" / "looprules"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / program_cache.FOLDER).touch()
    os.environ["LOOPRULES_CACHE"] = str(folder)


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
