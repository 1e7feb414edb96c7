"""Running on a GPU: what the `pycuda` and `nvrtc` back ends share."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_int, c_size_t, c_uint64, c_void_p

from looprules.cuda_emit.program import Program
from looprules.errors import ArgumentError, BackendError
from looprules.runtime import driver
from looprules.runtime.arrays import DEFAULT_STREAM, Array, empty_like
from looprules.runtime.cache import cached
from looprules.runtime.launcher import Launcher
from looprules.runtime.launches import SizedProgram
from looprules.runtime.memo import Memo
from looprules.runtime.timing import device_time
from looprules.tir.dtypes import DType

# Values of the driver's enumeration of a function's attributes.
_STATIC_SHARED_BYTES, _MOST_DYNAMIC_SHARED_BYTES, _NON_PORTABLE_CLUSTER = 1, 8, 14
_PORTABLE_CLUSTER = 8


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
        executable = GpuExecutable(self, program)
        executable.cubin(driver.current_device())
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
        self._cubins: dict[int, bytes] = {}
        self._functions: dict[driver.Context, dict[str, c_void_p]] = {}
        self._launchers: Memo[tuple[int, driver.Context, SizedProgram], Launcher] = Memo()

    def cubin(self, device: driver.Device) -> bytes:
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
                key = [self._backend.identity(), arch, program.source]
                build = lambda: self._backend.compile_cubin(program.source, arch)
                self._cubins[device.sm] = cached(key, ".cubin", build)
            return self._cubins[device.sm]

    def launcher(self, context: driver.Context, sized: SizedProgram) -> Launcher:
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

    def _load(self, context: driver.Context) -> dict[str, c_void_p]:
        cubin, functions = self.cubin(context.device), {}
        with context, driver.outside_capture():
            module = context.module(cubin)
            for launch in self._program.launches:
                function = c_void_p(driver.get(c_void_p, "cuModuleGetFunction", module, launch.name.encode()))
                # Only a ceiling: each launch takes what it asks for.
                static_bytes = driver.get(c_int, "cuFuncGetAttribute", _STATIC_SHARED_BYTES, function)
                most = context.device.shared_bytes - static_bytes
                driver.call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED_BYTES, most)
                if launch.cluster > _PORTABLE_CLUSTER:
                    driver.call("cuFuncSetAttribute", function, _NON_PORTABLE_CLUSTER, 1)
                functions[launch.name] = function
        return functions

    def run(self, sized: SizedProgram, arrays: Sequence[Array], written: Sequence[bool]) -> None:
        with _Call(self._program, sized, arrays) as call:
            addresses = [
                array.address if array.on_gpu and array.address % slot.alignment == 0 else call.copy_in(array)
                for slot, array in zip(sized.arrays, arrays, strict=True)
            ]
            workspace = [call.allocate(slot.nbytes) for slot in sized.workspace]
            self.launcher(call.context, sized).launch(addresses + workspace, call.stream)
            for array, address, is_written in zip(arrays, addresses, written, strict=True):
                if is_written and (address != array.address or not array.on_gpu):
                    call.copy_out(array, address)

    def time(
        self, sized: SizedProgram, arrays: Sequence[Array], written: Sequence[bool], budget: float
    ) -> float:
        with _Call(self._program, sized, arrays) as call:
            addresses = [
                array.address
                if array.on_gpu and array.address % slot.alignment == 0 and not is_written
                else call.copy_in(array)
                for slot, array, is_written in zip(sized.arrays, arrays, written, strict=True)
            ]
            addresses += [call.allocate(slot.nbytes) for slot in sized.workspace]
            launcher = self.launcher(call.context, sized)
            driver.call("cuStreamSynchronize", c_void_p(call.stream))
            return device_time(lambda stream: launcher.launch(addresses, stream), budget)


class _Call(ExitStack):
    """The context, the stream and the temporary memory of one call.

    The work goes to the stream of the first array that has one. It comes after what the other arrays'
    streams have been given, and before what they get next. Where an array's stream is unknown, or it is on
    the host, only waiting can ensure that.
    """

    def __init__(self, program: Program, sized: SizedProgram, arrays: Sequence[Array]) -> None:
        super().__init__()
        self._name = program.func.name
        self._arrays = arrays
        self._streams = list(dict.fromkeys(array.stream for array in arrays if array.stream is not None))
        self.stream = self._streams[0] if self._streams else DEFAULT_STREAM
        self.context = self._find_context(sized)
        self._temporaries: list[Array] = []

    def _find_context(self, sized: SizedProgram) -> driver.Context:
        found: driver.Context | None = None
        for slot, array in zip(sized.arrays, self._arrays, strict=True):
            if not (array.on_gpu and slot.nbytes):
                continue
            is_primary = array.library in ("torch", "cupy")
            context = (
                driver.primary_context(array.device or 0) if is_primary else driver.context_of(array.address)
            )
            if context is None:
                raise ArgumentError(f"{self._name}: `{slot.name}` must be in a GPU's memory, but is not")
            if found and context.device != found.device:
                raise ArgumentError(
                    f"{self._name}: `{slot.name}` must be on the device cuda:{found.device.ordinal}, as the "
                    f"arrays before it are, got cuda:{context.device.ordinal}"
                )
            # A stream belongs to a context, so the array that gives the one gives the other.
            if not found or (array.stream == self.stream != DEFAULT_STREAM):
                found = context
        return found or driver.primary_context(driver.current_device().ordinal)

    def __enter__(self) -> _Call:
        with ExitStack() as undo:
            undo.enter_context(self.context)
            stream = c_void_p(self.stream)
            if unordered := [array for array in self._arrays if array.stream is None]:
                if driver.is_capturing(self.stream):
                    raise ArgumentError(
                        f"{self._name}: a call with a {type(unordered[0].owner).__name__} has to wait for "
                        "the GPU, so no graph can capture it: pass only GPU arrays of the capturing library"
                    )
                if any(array.on_gpu for array in unordered):
                    driver.call("cuCtxSynchronize")
                undo.callback(driver.call, "cuStreamSynchronize", stream)
            for other in self._streams[1:]:
                driver.order(other, self.stream)
                undo.callback(driver.order, self.stream, other)
            self.push(undo.pop_all())
        return self

    def allocate(self, nbytes: int) -> int:
        """Memory for this call alone. It is reused only by later work on the same stream."""
        if nbytes == 0:
            return 0
        # A library's own allocator is the quickest, knows about its graphs, and may hold all the memory.
        for array in self._arrays:
            if array.library in ("torch", "cupy") and array.stream == self.stream:
                self._temporaries.append(empty_like(array, (nbytes,), DType.UINT8))
                return self._temporaries[-1].address
        stream = c_void_p(self.stream)
        address: int = driver.get(c_uint64, "cuMemAllocAsync", c_size_t(nbytes), stream)
        self.callback(driver.call, "cuMemFreeAsync", c_uint64(address), stream)
        return address

    def copy_in(self, array: Array) -> int:
        """Outputs are copied in too: a kernel may leave some of their elements as they are."""
        address = self.allocate(array.nbytes)
        self._copy(address, array.address, array.nbytes)
        return address

    def copy_out(self, array: Array, address: int) -> None:
        self._copy(array.address, address, array.nbytes)

    def _copy(self, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            driver.call(
                "cuMemcpyAsync", c_uint64(to), c_uint64(source), c_size_t(nbytes), c_void_p(self.stream)
            )
