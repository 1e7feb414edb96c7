"""The CUDA driver, through ctypes.

Both GPU back ends load and launch through it, and differ only in their compiler. PyCUDA's own launches
could not go to another library's stream, nor be captured in that library's graphs.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from looprules.errors import BackendError
from looprules.target import PORTABLE_CLUSTER

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_OLDEST_VERSION = 12000
# Values of the driver's enumerations.
DEVICE_ATTRIBUTES = (75, 76, 16, 97, 115)  # those that `Device.of` takes
_STATIC_SHARED_BYTES, _MOST_DYNAMIC_SHARED_BYTES, _NON_PORTABLE_CLUSTER = 1, 8, 14
_POINTER_CONTEXT, _POINTER_DEVICE = 1, 9
_CAPTURE_RELAXED = 2
_EVENT_WITHOUT_TIMING = 2

_FAULT = (
    "A kernel has faulted, perhaps an earlier one, and this process cannot use the GPU again. "
    'Run the call with backend="cpu" to see where.'
)
_ADVICE = {
    2: "The GPU is out of memory: free other arrays, or call with smaller sizes.",
    3: "CUDA does not survive a fork: start processes with the spawn method.",
    100: 'Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use backend="cpu".',
    **dict.fromkeys((200, 209, 222, 803), "The compiler may be newer than the driver: update the driver."),
    **dict.fromkeys((700, 714, 715, 716, 717, 718, 719), _FAULT),
    **dict.fromkeys(
        (900, 906), "Only arrays of the capturing library can be used while a graph is captured."
    ),
    912: "This GPU cannot run clusters of that size: build with no `target=`, or give the Target a `max_cluster`.",
}


@cache
def _load() -> ctypes.CDLL | str:
    """The driver, or why there is none."""
    try:
        cuda = ctypes.CDLL(LIBRARY)
    except OSError:
        return f'no NVIDIA driver was found ({LIBRARY}): install one, or use backend="cpu"'
    version = c_int()
    cuda.cuDriverGetVersion(byref(version))
    if version.value < _OLDEST_VERSION:
        return f"the NVIDIA driver is too old: update it to one for CUDA {_OLDEST_VERSION // 1000} or later"
    return cuda


@cache
def _initialise() -> ctypes.CDLL | str:
    if isinstance(cuda := _load(), str):
        return cuda
    status = cuda.cuInit(0)
    return _describe(cuda, "cuInit", status) if status else cuda


def library() -> ctypes.CDLL:
    """The initialised driver."""
    if isinstance(cuda := _initialise(), str):
        raise BackendError(cuda)
    return cuda


def is_initialised() -> bool:
    """Whether any library in this process has initialised CUDA. Raises if there is no driver."""
    if isinstance(cuda := _load(), str):
        raise BackendError(cuda)
    return not cuda.cuCtxGetCurrent(byref(c_void_p()))


def _describe(cuda: ctypes.CDLL, function: str, status: int) -> str:
    text = c_char_p()
    cuda.cuGetErrorString(status, byref(text))
    reason = (text.value or b"unknown error").decode()
    return f"{function} failed: {reason} (CUDA error {status}). {_ADVICE.get(status, '')}".strip()


def failure(function: str, status: int) -> BackendError:
    return BackendError(_describe(library(), function, status))


def call(function: str, *args: Any) -> None:
    """A plain Python integer is passed as a C int, so handles, addresses and sizes must be wrapped."""
    if status := getattr(library(), function)(*args):
        raise failure(function, status)


def get(kind: Any, function: str, *args: Any) -> Any:
    """Calls a function whose first parameter receives a result of the ctypes type `kind`."""
    result = kind()
    call(function, byref(result), *args)
    return result.value


@dataclass(frozen=True, slots=True)
class Device:
    ordinal: int
    sm: int
    multiprocessors: int
    shared_bytes: int
    has_memory_pools: bool

    @staticmethod
    def of(ordinal: int, *attributes: int) -> Device:
        major, minor, multiprocessors, shared_bytes, pools = attributes
        return Device(ordinal, 10 * major + minor, multiprocessors, shared_bytes, bool(pools))


@cache
def device(ordinal: int) -> Device:
    handle = get(c_int, "cuDeviceGet", ordinal)
    return Device.of(ordinal, *(get(c_int, "cuDeviceGetAttribute", a, handle) for a in DEVICE_ATTRIBUTES))


def current_device() -> Device:
    """The device of the calling thread's context, or the first."""
    return device(get(c_int, "cuCtxGetDevice") if get(c_void_p, "cuCtxGetCurrent") else 0)


class CudaContext:
    """A CUDA context. `with context:` makes it current, and then puts back the one that was."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        with self:
            self.device = current_device()
        self._lock = threading.Lock()
        self._modules: dict[bytes, int] = {}

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", c_void_p(self.handle))

    def __exit__(self, *exception: object) -> None:
        get(c_void_p, "cuCtxPopCurrent_v2")

    def function(self, code: bytes, name: str, cluster: int) -> c_void_p:
        """A kernel of a cubin or of PTX, allowed all the shared memory and clusters of that size.

        Each module is loaded once, and stays: a captured graph may run it after its kernel is gone.
        """
        with self._lock, self, outside_capture():
            if code not in self._modules:
                self._modules[code] = get(c_void_p, "cuModuleLoadData", code)
            function = c_void_p(
                get(c_void_p, "cuModuleGetFunction", c_void_p(self._modules[code]), name.encode())
            )
            # Only a ceiling: each launch takes what it asks for.
            most = self.device.shared_bytes - get(c_int, "cuFuncGetAttribute", _STATIC_SHARED_BYTES, function)
            call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED_BYTES, most)
            if cluster > PORTABLE_CLUSTER:
                call("cuFuncSetAttribute", function, _NON_PORTABLE_CLUSTER, 1)
        return function


# By identifier: the handle of a context that was destroyed can come back as another's.
_contexts: dict[int, CudaContext] = {}


def _context(handle: int) -> CudaContext:
    identifier = c_uint64()
    call("cuCtxGetId", c_void_p(handle), byref(identifier))
    return _contexts.get(identifier.value) or _contexts.setdefault(identifier.value, CudaContext(handle))


def current_context() -> CudaContext | None:
    handle = get(c_void_p, "cuCtxGetCurrent")
    return _context(handle) if handle else None


@cache
def _primary_handle(ordinal: int) -> int:
    handle: int = get(c_void_p, "cuDevicePrimaryCtxRetain", get(c_int, "cuDeviceGet", ordinal))
    return handle


def primary_context(ordinal: int) -> CudaContext:
    """The context that PyTorch, CuPy and most other libraries share."""
    return _context(_primary_handle(ordinal))


def context_of(address: int) -> CudaContext | None:
    """The context that owns this memory; None if it is no GPU memory."""
    attributes = (c_int * 2)(_POINTER_CONTEXT, _POINTER_DEVICE)
    handle, ordinal = c_void_p(), c_int(-1)
    results = (c_void_p * 2)(ctypes.addressof(handle), ctypes.addressof(ordinal))
    call("cuPointerGetAttributes", 2, attributes, results, c_uint64(address))
    if handle.value:
        return _context(handle.value)
    return primary_context(ordinal.value) if ordinal.value >= 0 else None


def is_capturing(stream: int) -> bool:
    status = c_int()
    call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return bool(status.value)


@contextmanager
def outside_capture() -> Iterator[None]:
    """Lets this thread load code or allocate while a graph is being captured."""
    mode = c_int(_CAPTURE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


def order(first: int, then: int) -> None:
    """Makes what the stream `then` gets from now on wait for what the stream `first` has got so far."""
    event = c_void_p(get(c_void_p, "cuEventCreate", _EVENT_WITHOUT_TIMING))
    try:
        call("cuEventRecord", event, c_void_p(first))
        call("cuStreamWaitEvent", c_void_p(then), event, 0)
    finally:
        call("cuEventDestroy_v2", event)
