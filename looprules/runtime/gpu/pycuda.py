"""The `pycuda` back end, which compiles with PyCUDA and the toolkit's nvcc."""

from __future__ import annotations

import importlib
import os
import shutil
import subprocess
from functools import cache

from looprules.errors import BackendError
from looprules.runtime.gpu import cuda_driver
from looprules.runtime.gpu.backend import GpuBackend, compile_failure

# Warnings are off because PyCUDA would pass on each remark about an unused variable.
_OPTIONS = ("-std=c++17", "-w")


class PycudaBackend(GpuBackend):
    name = "pycuda"

    def __init__(self) -> None:
        cuda_driver.library()
        try:
            self._errors = importlib.import_module("pycuda.driver")
            self._compiler = importlib.import_module("pycuda.compiler")
        except ImportError as error:
            raise BackendError(
                f"the pycuda back end needs PyCUDA ({error}): install it with `pip install 'looprules[cuda]'`"
            ) from error
        toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        if not (nvcc := shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)):
            raise BackendError(
                "the pycuda back end needs nvcc: put the CUDA toolkit on the PATH or set CUDA_HOME, or use "
                'backend="nvrtc", which needs no toolkit'
            )
        self._nvcc = nvcc

    def identity(self) -> str:
        return f"{_version(self._nvcc)} {_OPTIONS}"

    def compile_cubin(self, source: str, arch: str) -> bytes:
        # PyCUDA's own cache is off: it writes entries in place, and runs the preprocessor at each lookup.
        try:
            cubin = self._compiler.compile(
                source, nvcc=self._nvcc, options=list(_OPTIONS), no_extern_c=True, arch=arch, cache_dir=False
            )
        except self._errors.CompileError as error:
            raise compile_failure("nvcc", arch, error.stderr or error.stdout or str(error)) from None
        return bytes(cubin)


@cache
def _version(nvcc: str) -> str:
    try:
        return subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise BackendError(
            f'{nvcc} does not run ({error}): repair the toolkit, or use backend="nvrtc"'
        ) from error
