"""What a back end does, and how one is chosen."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Protocol

from looprules.cuda_emit.program import Program
from looprules.errors import BackendError, Error
from looprules.runtime.arrays.array import Array
from looprules.runtime.cpu import CpuBackend
from looprules.runtime.gpu.devices import peek_target
from looprules.runtime.gpu.nvrtc import INSTALL, NvrtcBackend
from looprules.runtime.gpu.pycuda import PycudaBackend
from looprules.runtime.sized_program import SizedProgram
from looprules.target import Target


class Executable(Protocol):
    """A compiled program. `arrays` has one for each buffer parameter, and they have all been checked."""

    def run(self, sized: SizedProgram, arrays: Sequence[Array], written: Sequence[bool]) -> None: ...

    def time(
        self, sized: SizedProgram, arrays: Sequence[Array], written: Sequence[bool], budget: float
    ) -> float:
        """The seconds that one run takes, measured for about `budget` seconds. No array is changed."""


class Backend(Protocol):
    name: str
    on_gpu: bool

    def compile(self, program: Program) -> Executable: ...


_BACKENDS: dict[str, Callable[[], Backend]] = {
    "pycuda": PycudaBackend,
    "nvrtc": NvrtcBackend,
    "cpu": CpuBackend,
}


def get_backend(choice: str | Backend | None = None) -> Backend:
    """The back end of this name; for None, the first that is installed and has a device."""
    if choice is None:
        return _first_gpu_backend() or CpuBackend()
    if isinstance(choice, str) and choice in _BACKENDS:
        return _BACKENDS[choice]()
    if isinstance(choice, str) or not hasattr(choice, "on_gpu"):
        raise BackendError(f"unknown back end {choice!r}: use one of {', '.join(map(repr, _BACKENDS))}")
    return choice


@cache
def _first_gpu_backend() -> Backend | None:
    for make in (PycudaBackend, NvrtcBackend):
        with suppress(BackendError):
            return make()
    if present_target():
        warnings.warn(
            f"there is a GPU but no back end for it, so kernels run on the slow cpu back end: {INSTALL}",
            stacklevel=2,
        )
    return None


def present_target() -> Target | None:
    """The calling thread's GPU, or the first. None without one, or if its architecture is unknown."""
    with suppress(Error):
        return peek_target()
    return None
