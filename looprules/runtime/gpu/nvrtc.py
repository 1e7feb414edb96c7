"""The `nvrtc` back end, which compiles with NVIDIA's wheels and needs no CUDA toolkit."""

from __future__ import annotations

import importlib
import importlib.util
import os
from functools import cache
from pathlib import Path
from typing import Any

from looprules.errors import BackendError
from looprules.runtime.gpu import cuda_driver
from looprules.runtime.gpu.backend import GpuBackend, compile_failure

_OPTIONS = ("--std=c++17",)
INSTALL = (
    "install NVRTC with the extra `looprules[nvrtc]` for CUDA 13, or `looprules[nvrtc-cu12]` for CUDA 12"
)


class NvrtcBackend(GpuBackend):
    name = "nvrtc"

    def __init__(self) -> None:
        cuda_driver.library()
        _nvrtc()
        _headers()

    def identity(self) -> str:
        return f"nvrtc {_nvrtc().nvrtcVersion()[1:]} {_OPTIONS}"

    def compile_cubin(self, source: str, arch: str) -> bytes:
        return compile_cubin(source, arch)


def compile_cubin(source: str, arch: str) -> bytes:
    """This needs neither a GPU nor a driver."""
    nvrtc = _nvrtc()
    options = [os.fsencode(option) for option in (*_OPTIONS, f"--gpu-architecture={arch}", f"-I{_headers()}")]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"program.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise compile_failure("NVRTC", arch, log.rstrip(b"\0").decode(errors="replace") or status.name)
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _nvrtc() -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # The compiler itself is loaded at the first call.
    except (ImportError, RuntimeError, OSError) as error:
        raise BackendError(f"the nvrtc back end needs NVRTC ({error}): {INSTALL}") from error
    return nvrtc


@cache
def _headers() -> Path:
    """The folder of the 16-bit floats' headers: a wheel's, or else a toolkit's."""
    wheels = importlib.util.find_spec("nvidia")
    roots = [
        Path(location, name)
        for location in (wheels and wheels.submodule_search_locations) or ()
        for name in (f"cu{_nvrtc().nvrtcVersion()[1]}", "cuda_runtime")
    ]
    for root in [*roots, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]:
        if (root / "include/cuda_fp16.h").exists():
            return root / "include"
    raise BackendError(f"the nvrtc back end needs cuda_fp16.h from nvidia-cuda-runtime: {INSTALL}")
