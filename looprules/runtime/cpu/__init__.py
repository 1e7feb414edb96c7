"""The `cpu` back end: the emitted CUDA itself, run on a simulated GPU that is built to show mistakes.

`compiler` builds a kernel against `include/`, and `process` sends each call to the program in `simulator/`.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from looprules.cuda_emit.program import Program
from looprules.errors import BackendError
from looprules.runtime.arrays.array import Array
from looprules.runtime.cpu.compiler import HostCompiler, host_compiler
from looprules.runtime.cpu.process import DeviceBuffer, borrow_device
from looprules.runtime.disk_cache import Binary
from looprules.runtime.sized_program import SizedProgram, Slot
from looprules.target import VECTOR_BYTES

__all__ = ["CpuBackend"]

_OPTIONS = ("reverse", "sanitize")


class CpuBackend:
    """`reverse` runs blocks and threads last to first. `sanitize` builds with AddressSanitizer.

    An option that is None is on if $LOOPRULES_CPU names it, as in `LOOPRULES_CPU=reverse,sanitize`.
    """

    name = "cpu"
    on_gpu = False

    def __init__(self, reverse: bool | None = None, sanitize: bool | None = None) -> None:
        chosen = os.environ.get("LOOPRULES_CPU", "").replace(",", " ").split()
        if unknown := [option for option in chosen if option not in _OPTIONS]:
            raise BackendError(
                f"LOOPRULES_CPU names {unknown[0]!r}: its options are {' and '.join(_OPTIONS)}"
            )
        self.reverse = "reverse" in chosen if reverse is None else reverse
        self.sanitize = "sanitize" in chosen if sanitize is None else sanitize

    def compile(self, program: Program) -> CpuExecutable:
        compiler = host_compiler(self.sanitize)
        return CpuExecutable(compiler, compiler.library(program), self.reverse)


@dataclass(frozen=True)
class CpuExecutable:
    compiler: HostCompiler
    library: Binary
    reverse: bool

    def run(self, sized: SizedProgram, arrays: Sequence[Array], written: Sequence[bool]) -> None:
        self._run(sized, list(map(_buffer, sized.arrays, arrays, written)))

    def time(
        self, sized: SizedProgram, arrays: Sequence[Array], written: Sequence[bool], budget: float
    ) -> float:
        """The least wall time of the simulation, which says nothing about a GPU."""
        buffers = [
            replace(buffer, contents=memoryview(bytearray(buffer.contents or b"")))
            for buffer in map(_buffer, sized.arrays, arrays, written)
        ]
        with borrow_device(self.compiler):  # Starting the process is no part of a run.
            times: list[float] = []
        while not times or sum(times) < budget:
            start = time.perf_counter()
            self._run(sized, buffers)
            times.append(time.perf_counter() - start)
        return min(times)

    def _run(self, sized: SizedProgram, buffers: list[DeviceBuffer]) -> None:
        workspace = [_buffer(slot, None, False) for slot in sized.workspace]
        with borrow_device(self.compiler) as device:
            device.call(self.library, buffers + workspace, sized.launches, self.reverse)


def _buffer(slot: Slot, array: Array | None, is_written: bool) -> DeviceBuffer:
    """The copy is as misaligned as the array, unless the program needs better."""
    align = max(slot.alignment, VECTOR_BYTES)
    if array is None:
        return DeviceBuffer(f"`{slot.name}`", slot.nbytes, align, 0, None, False)
    offset = 0 if array.address % slot.alignment else array.address % align
    return DeviceBuffer(f"`{slot.name}`", slot.nbytes, align, offset, array.host_memory(), is_written)
