"""Orders one call with its caller's streams, and lends it memory."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_size_t, c_uint64, c_void_p

from looprules.cuda_emit.program import Program
from looprules.errors import ArgumentError
from looprules.runtime.arrays.allocation import empty_like
from looprules.runtime.arrays.view import DEFAULT_STREAM, Array
from looprules.runtime.gpu import cuda_driver
from looprules.runtime.sized_program import SizedProgram
from looprules.tir.dtypes import DType


class GpuCall(ExitStack):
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

    def _find_context(self, sized: SizedProgram) -> cuda_driver.CudaContext:
        found: cuda_driver.CudaContext | None = None
        for slot, array in zip(sized.arrays, self._arrays, strict=True):
            if not (array.on_gpu and slot.nbytes):
                continue
            is_primary = array.library in ("torch", "cupy")
            context = (
                cuda_driver.primary_context(array.device or 0)
                if is_primary
                else cuda_driver.context_of(array.address)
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
        return found or cuda_driver.primary_context(cuda_driver.current_device().ordinal)

    def __enter__(self) -> GpuCall:
        with ExitStack() as undo:
            undo.enter_context(self.context)
            stream = c_void_p(self.stream)
            if unordered := [array for array in self._arrays if array.stream is None]:
                if cuda_driver.is_capturing(self.stream):
                    raise ArgumentError(
                        f"{self._name}: a call with a {type(unordered[0].owner).__name__} has to wait for "
                        "the GPU, so no graph can capture it: pass only GPU arrays of the capturing library"
                    )
                if any(array.on_gpu for array in unordered):
                    cuda_driver.call("cuCtxSynchronize")
                undo.callback(cuda_driver.call, "cuStreamSynchronize", stream)
            for other in self._streams[1:]:
                cuda_driver.order(other, self.stream)
                undo.callback(cuda_driver.order, self.stream, other)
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
        address: int = cuda_driver.get(c_uint64, "cuMemAllocAsync", c_size_t(nbytes), stream)
        self.callback(cuda_driver.call, "cuMemFreeAsync", c_uint64(address), stream)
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
            cuda_driver.call(
                "cuMemcpyAsync", c_uint64(to), c_uint64(source), c_size_t(nbytes), c_void_p(self.stream)
            )
