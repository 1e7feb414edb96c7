"""The processes that simulate a GPU, and the messages that they take (see simulator/main.cpp)."""

from __future__ import annotations

import errno
import os
import shutil
import struct
import subprocess
import tempfile
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader, BufferedWriter
from pathlib import Path
from typing import cast

from looprules.errors import BackendError, EvaluationError
from looprules.runtime.cpu.compiler import HostCompiler, entry_point
from looprules.runtime.disk_cache import Binary
from looprules.runtime.sized_program import SizedLaunch, TensorMap

# A process never unloads a library, so after this many it is replaced.
_MAX_LIBRARIES = 256
_TENSOR_MAP = struct.Struct("8x 5q 4q 5i 5B 3B 6h ? 7x")


@dataclass(frozen=True, slots=True)
class DeviceBuffer:
    """Memory for the device to make, `offset` past a multiple of `align`. It is poison without `contents`."""

    name: str
    nbytes: int
    align: int
    offset: int
    contents: memoryview | None
    is_result: bool


class DeviceProcess:
    """Runs one call at a time. It works on copies: nothing is written back from a call that fails."""

    def __init__(self, executable: bytes) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="looprules-"))
        self._libraries: dict[bytes, Path] = {}
        try:
            self._process = self._start(executable)
        except OSError as error:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise BackendError(
                f"the cpu back end cannot run a program in {self._folder.parent}: {error}. "
                "Set TMPDIR to a folder where it can."
            ) from error
        self.close = weakref.finalize(self, _stop, self._process, self._folder, os.getpid())

    def _start(self, executable: bytes) -> subprocess.Popen[bytes]:
        path = self._folder / "device"
        path.write_bytes(executable)
        path.chmod(0o700)
        deadline = time.monotonic() + 2
        with open(self._folder / "log", "ab") as log:
            while True:
                try:
                    return subprocess.Popen([path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
                except OSError as error:
                    # A child that another thread is starting holds the file open for a moment.
                    if error.errno != errno.ETXTBSY or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)

    @property
    def is_usable(self) -> bool:
        return (
            self._process.poll() is None and len(self._libraries) < _MAX_LIBRARIES and self._folder.exists()
        )

    def call(
        self, library: Binary, buffers: Sequence[DeviceBuffer], launches: Sequence[SizedLaunch], reverse: bool
    ) -> None:
        requests = cast(BufferedWriter, self._process.stdin)
        replies = cast(BufferedReader, self._process.stdout)
        if library.code not in self._libraries:
            path = self._folder / f"{len(self._libraries)}.so"
            path.write_bytes(library.code)
            self._libraries[library.code] = path
        with suppress(BrokenPipeError):  # Then the device has failed, and its log says why.
            requests.write(_text(str(self._libraries[library.code])) + _numbers(reverse, len(buffers)))
            for buffer in buffers:
                flags = (buffer.contents is not None, buffer.is_result)
                requests.write(
                    _text(buffer.name) + _numbers(buffer.nbytes, buffer.align, buffer.offset, *flags)
                )
                requests.write(buffer.contents or b"")
            requests.write(_numbers(len(launches)) + b"".join(_launch(one, library) for one in launches))
            requests.flush()
        results = [buffer.contents for buffer in buffers if buffer.is_result and buffer.contents]
        if replies.read(1) != b"+" or any(replies.readinto(result) != len(result) for result in results):
            raise self._failure()

    def _failure(self) -> BackendError | EvaluationError:
        status = self._process.wait()
        log = (self._folder / "log").read_text(errors="replace").strip()
        if "kernel " in log and "out of memory" not in log:
            return EvaluationError(f"on the cpu back end, {log[log.index('kernel ') :][:3000]}")
        reason = log[-3000:] or f"status {status}, perhaps for want of memory"
        return BackendError(f"the cpu back end's process ended: {reason}")


def _stop(process: subprocess.Popen[bytes], folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # A forked child must leave its parent's devices alone.
        return
    process.kill()
    with suppress(BrokenPipeError), process:
        shutil.rmtree(folder, ignore_errors=True)


_idle: defaultdict[tuple[int, HostCompiler], list[DeviceProcess]] = defaultdict(list)


@contextmanager
def borrow_device(compiler: HostCompiler) -> Iterator[DeviceProcess]:
    """An idle process, or a new one: threads that call at the same time each have their own."""
    idle = _idle[os.getpid(), compiler]
    try:
        while not (device := idle.pop()).is_usable:
            device.close()
    except IndexError:
        device = DeviceProcess(compiler.device())
    try:
        yield device
    except BaseException:
        device.close()
        raise
    idle.append(device)


def _numbers(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def _text(text: str) -> bytes:
    encoded = os.fsencode(text)
    return _numbers(len(encoded)) + encoded


def _launch(launch: SizedLaunch, library: Binary) -> bytes:
    sizes = _numbers(*launch.grid, *launch.block, launch.shared_bytes, launch.cluster, len(launch.args))
    names = _text(launch.name) + _text(entry_point(library.kernels[launch.name]))
    return names + sizes + b"".join(map(_argument, launch.args))


def _argument(argument: int | bytes | TensorMap) -> bytes:
    """A slot whose address the device puts in the first eight bytes, or -1; then the argument's bytes."""
    if isinstance(argument, bytes):
        return _numbers(-1, len(argument)) + argument
    if isinstance(argument, int):
        return _numbers(argument, 8, 0)

    def padded(numbers: tuple[int, ...], length: int) -> tuple[int, ...]:
        return numbers + (1,) * (length - len(numbers))

    return _numbers(argument.slot, _TENSOR_MAP.size) + _TENSOR_MAP.pack(
        *padded(argument.shape, 5),
        *padded(argument.strides, 4),
        *padded(argument.box, 5),
        *padded(argument.element_strides, 5),
        len(argument.shape),
        argument.dtype.bytes,
        argument.swizzle_bytes,
        *padded(tuple(end for edge in argument.edges for end in edge), 6),
        bool(argument.edges),
    )
