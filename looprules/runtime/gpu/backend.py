"""Running on a GPU: what the `pycuda` and `nvrtc` back ends share."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import c_void_p

from looprules.cuda_emit.program import Program
from looprules.errors import BackendError
from looprules.runtime.arrays.array import Array
from looprules.runtime.disk_cache import Binary, compiled
from looprules.runtime.gpu import cuda_driver
from looprules.runtime.gpu.launcher import Launcher
from looprules.runtime.gpu.streams import GpuCall
from looprules.runtime.gpu.timing import device_time
from looprules.runtime.memo import Memo
from looprules.runtime.sized_program import SizedProgram


class GpuBackend(ABC):
    """A back end is a compiler from CUDA to cubins. Making one fails unless there is a device to run them."""

    name: str
    on_gpu = True

    @abstractmethod
    def identity(self) -> str:
        """What tells this compiler, its version and its options from others."""

    @abstractmethod
    def compile_cubin(self, source: str, arch: str) -> bytes: ...

    def compile(self, program: Program) -> GpuExecutable:
        """Compiles for the current context's device now, and for others when they are met."""
        executable = GpuExecutable(self, program)
        executable.cubin(cuda_driver.current_device())
        return executable


def compile_failure(compiler: str, arch: str, log: str) -> BackendError:
    return BackendError(
        f"{compiler} could not compile for {arch}. Check that it supports this GPU, and that the kernel was "
        f"built for this GPU's target; emit_cuda gives the source.\n{log.strip()[:4000]}"
    )


class GpuExecutable:
    """A program, compiled for each kind of device and loaded in each context that it is called in."""

    def __init__(self, backend: GpuBackend, program: Program) -> None:
        self._backend = backend
        self._program = program
        self._lock = threading.RLock()
        self._cubins: dict[int, Binary] = {}
        self._functions: dict[cuda_driver.CudaContext, dict[str, c_void_p]] = {}
        self._launchers: Memo[tuple[int, cuda_driver.CudaContext, SizedProgram], Launcher] = Memo()

    def cubin(self, device: cuda_driver.Device) -> Binary:
        """The device's own architecture is compiled for, so a plan made for another runs if it can."""
        program, arch = self._program, f"sm_{device.sm}"
        if program.arch != program.target.arch:
            if program.target.sm != device.sm:
                raise BackendError(
                    f"{program.func.name} uses instructions that only {program.target.arch} has, but the GPU "
                    f'is {arch}: build it with target="{arch}"'
                )
            arch = program.arch
        with self._lock:
            if device.sm not in self._cubins:
                build = lambda distinct: self._backend.compile_cubin(distinct.source, arch)
                self._cubins[device.sm] = compiled(program, [self._backend.identity(), arch], ".cubin", build)
            return self._cubins[device.sm]

    def launcher(self, context: cuda_driver.CudaContext, sized: SizedProgram) -> Launcher:
        """The calling thread's launcher."""
        key = (threading.get_ident(), context, sized)
        if launcher := self._launchers.get(key):
            return launcher
        for launch in sized.launches:
            if launch.shared_bytes > context.device.shared_bytes:
                raise BackendError(
                    f"kernel {launch.name} needs {launch.shared_bytes} bytes of shared memory, but the GPU "
                    f'has {context.device.shared_bytes}: build it with target="sm_{context.device.sm}"'
                )
        with self._lock:
            if context not in self._functions:
                self._functions[context] = self._load(context)
        return self._launchers.remember(key, Launcher(context, self._functions[context], sized))

    def _load(self, context: cuda_driver.CudaContext) -> dict[str, c_void_p]:
        cubin, launches = self.cubin(context.device), self._program.launches
        return {
            launch.name: context.function(cubin.code, cubin.kernels[launch.name], launch.cluster)
            for launch in launches
        }

    def run(self, sized: SizedProgram, arrays: Sequence[Array], written: Sequence[bool]) -> None:
        with GpuCall(self._program, arrays) as call:
            addresses = [
                array.address if array.on_gpu and array.address % slot.alignment == 0 else call.copy_in(array)
                for slot, array in zip(sized.arrays, arrays, strict=True)
            ]
            workspace = [call.allocate(sized.workspace_bytes)] if sized.workspace else []
            self.launcher(call.context, sized).launch(addresses + workspace, call.stream)
            for array, address, is_written in zip(arrays, addresses, written, strict=True):
                if is_written and (address != array.address or not array.on_gpu):
                    call.copy_out(array, address)

    def time(
        self, sized: SizedProgram, arrays: Sequence[Array], written: Sequence[bool], budget: float
    ) -> float:
        with GpuCall(self._program, arrays) as call:
            addresses = [
                array.address
                if array.on_gpu and array.address % slot.alignment == 0 and not is_written
                else call.copy_in(array)
                for slot, array, is_written in zip(sized.arrays, arrays, written, strict=True)
            ]
            addresses += [call.allocate(sized.workspace_bytes)] if sized.workspace else []
            launcher = self.launcher(call.context, sized)
            cuda_driver.call("cuStreamSynchronize", c_void_p(call.stream))
            return device_time(lambda stream: launcher.launch(addresses, stream), budget)
