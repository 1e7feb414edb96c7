"""Orders one call with its caller's streams, and lends it memory."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_size_t, c_uint64, c_void_p

from looprules.cuda_emit.program import Program
from looprules.errors import ArgumentError
from looprules.runtime.arrays.allocation import empty_like
from looprules.runtime.arrays.array import DEFAULT_STREAM, Array
from looprules.runtime.gpu import cuda_driver
from looprules.tir.dtypes import DType
from looprules.tir.nodes import PrimFunc
from looprules.tir.signature import buffer_params


def call_context(func: PrimFunc, arrays: Sequence[Array]) -> cuda_driver.CudaContext:
    """The context that holds the arrays. If all are on the host, the current device's primary context."""

    def refusal(position: int, problem: str) -> ArgumentError:
        return ArgumentError(f"{func.name}: `{buffer_params(func)[position].name}` {problem}")

    stream, found = _streams_of(arrays)[0], None
    for position, array in enumerate(arrays):
        if not array.on_gpu:
            continue
        if array.library in ("torch", "cupy"):
            context = cuda_driver.primary_context(array.device or 0)
        elif not array.nbytes:
            continue
        elif owner := cuda_driver.context_of(array.address):
            context = owner
        else:
            raise refusal(position, "must be in a GPU's memory, but is not")
        if found and context.device != found.device:
            raise refusal(
                position,
                f"must be on the device cuda:{found.device.ordinal}, as the "
                f"arrays before it are, got cuda:{context.device.ordinal}",
            )
        # A stream belongs to a context, so the array that gives the one gives the other.
        if not found or (array.stream == stream != DEFAULT_STREAM):
            found = context
    return found or cuda_driver.primary_context(cuda_driver.current_device().ordinal)


def _streams_of(arrays: Sequence[Array]) -> list[int]:
    return list(dict.fromkeys(a.stream for a in arrays if a.stream is not None)) or [DEFAULT_STREAM]


class GpuCall(ExitStack):
    """The context, the stream and the temporary memory of one call.

    The work goes to the stream of the first array that has one. It comes after what the other arrays'
    streams have been given, and before what they get next. Where an array's stream is unknown, or it is on
    the host, only waiting can ensure that.
    """

    def __init__(self, program: Program, arrays: Sequence[Array]) -> None:
        super().__init__()
        self._name = program.func.name
        self._arrays = arrays
        self._streams = _streams_of(arrays)
        self.stream = self._streams[0]
        self.context = call_context(program.func, arrays)
        self._temporaries: list[Array] = []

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
        # A library's own allocator is the quickest, and may hold all the memory. PyTorch's keeps what a graph
        # has captured for that graph. CuPy's would lend it to the next array, for each replay to overwrite.
        is_captured = cuda_driver.is_capturing(self.stream)
        lenders = ("torch",) if is_captured else ("torch", "cupy")
        for array in self._arrays:
            if array.library in lenders and array.stream == self.stream:
                self._temporaries.append(empty_like(array, (nbytes,), DType.UINT8))
                return self._temporaries[-1].address
        stream = c_void_p(self.stream)

        if self.context.device.has_memory_pools:
            # Under capture these two become nodes of the graph, which then owns the memory.
            address = int(cuda_driver.get(c_uint64, "cuMemAllocAsync", c_size_t(nbytes), stream))
            self.callback(cuda_driver.call, "cuMemFreeAsync", c_uint64(address), stream)
            return address
        with cuda_driver.outside_capture():
            address = int(cuda_driver.get(c_uint64, "cuMemAlloc_v2", c_size_t(nbytes)))
        if not is_captured:  # A graph may be replayed at any time, so its memory stays.
            self.callback(cuda_driver.call, "cuMemFree_v2", c_uint64(address))
            self.callback(cuda_driver.call, "cuStreamSynchronize", stream)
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
