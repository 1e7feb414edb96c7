"""Compiling emitted CUDA, and the simulated GPU that runs it, with the host's C++ compiler."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from looprules.cuda_emit.program import Program
from looprules.errors import BackendError
from looprules.runtime.disk_cache import Binary, cached, compiled

_INCLUDE = Path(__file__).parent / "include"
_DEVICE = Path(__file__).parent / "simulator"
_COMMON = ("-std=c++17", "-O1", "-w", "-pipe", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off")
_SANITIZE = ("-fsanitize=address", "-g1", "-DLR_SANITIZE")
# A kernel takes the hooks and the C library from the device's process, so there is next to nothing to link.
_LIBRARY = ("-DLR_CPU", "-shared", "-fPIC", "-fvisibility-inlines-hidden", "-fno-exceptions", "-fno-rtti")
_LINK_LIBRARY = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-nostdlib", "-lgcc")
_LINK_DEVICE = () if sys.platform == "darwin" else ("-rdynamic", "-Wl,--no-as-needed", "-lm", "-ldl")
_POISON_LOCALS = "-ftrivial-auto-var-init=pattern"


def entry_point(kernel: str) -> str:
    return f"lr_cpu_entry_{kernel}"


class HostCompiler:
    def __init__(self, command: tuple[str, ...], sanitize: bool) -> None:
        self.command = (*command, *_COMMON, *(_SANITIZE if sanitize else ()))
        # The predefined macros tell compilers, versions and processors apart. Old compilers lack the flag.
        for flags in ((_POISON_LOCALS,), ()):
            probe = self._run([*flags, "-dM", "-E", "-x", "c++", os.devnull])
            if probe.returncode == 0:
                break
        else:
            raise BackendError(
                f"{shlex.join(command)} does not work; set CXX to a C++17 compiler\n{probe.stderr}"
            )
        self._kernel_flags = (*_LIBRARY, *flags)
        self._identity = "".join(sorted(probe.stdout.splitlines())) + _headers_digest()
        self._lock = threading.Lock()
        self._device: bytes | None = None

    def device(self) -> bytes:
        """The executable of the simulated GPU."""
        with self._lock:
            if self._device is None:
                source = '#include "main.cpp"\n'
                build = lambda: self._build("the simulated GPU", source, ("-O2",), _LINK_DEVICE)
                self._device = cached([self._identity, *self.command, *_LINK_DEVICE, source], ".cpu", build)
            return self._device

    def library(self, program: Program) -> Binary:
        """A shared library of the program's source as it is, with an entry point for each kernel."""
        tools = [self._identity, *self.command, *self._kernel_flags, *_LINK_LIBRARY]
        return compiled(program, tools, ".cpu", self._library)

    def _library(self, program: Program) -> bytes:
        names = set(re.findall(r"\blr_\w+", program.source))
        twins = [header for header, defined in _twins().items() if defined & names]
        lines = [f'#include "{header}"' for header in ("lr_cuda.h", *twins)]
        lines += ['#line 1 "program.cu"', program.source, '#line 1 "entry points"']
        for name, count in ((launch.name, len(launch.args)) for launch in program.launches):
            lines.append(
                f'extern "C" void {entry_point(name)}(void* const* lr_args, const long* lr_sizes) '
                f"{{ lr_cpu_call<{', '.join(map(str, range(count)))}>({name}, lr_args, lr_sizes); }}"
            )
        return self._build(program.func.name, "\n".join(lines) + "\n", self._kernel_flags, _LINK_LIBRARY)

    def _build(self, what: str, source: str, flags: Sequence[str], link: Sequence[str]) -> bytes:
        with tempfile.TemporaryDirectory(prefix="looprules-") as folder:
            Path(folder, "program.cpp").write_text(source, encoding="utf-8")
            paths = [f"-I{_INCLUDE}", f"-I{_DEVICE}", f"{folder}/program.cpp", "-o", f"{folder}/result"]
            result = self._run([*flags, *paths, *link])
            if result.returncode:
                raise BackendError(
                    f"{self.command[0]} could not compile {what} for the cpu back end. It needs a "
                    f"working C++17 compiler: set CXX to choose another.\n{result.stderr[:4000]}"
                )
            return Path(folder, "result").read_bytes()

    def _run(self, arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run([*self.command, *arguments], capture_output=True, errors="replace")
        except OSError as error:
            raise BackendError(
                f"cannot run {self.command[0]}: {error}; set CXX to a C++17 compiler"
            ) from error


_compiler = cache(HostCompiler)


def host_compiler(sanitize: bool) -> HostCompiler:
    """The compiler that $CXX names, or the first of the usual ones."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name in chosen[:1] or ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return _compiler((path, *chosen[1:]), sanitize)
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "none was found on the PATH"
    raise BackendError(
        f"the cpu back end needs a C++ compiler, and {missing}: install g++ or clang++, or set CXX"
    )


@cache
def _twins() -> dict[str, set[str]]:
    """For each header of twins, the helpers that it defines: the names on its unindented lines."""
    return {
        f"twins/{path.name}": set(
            re.findall(r"\blr_\w+", "\n".join(re.findall(r"(?m)^\w.*", path.read_text("utf-8"))))
        )
        for path in sorted(_INCLUDE.glob("twins/*.h"))
    }


@cache
def _headers_digest() -> str:
    """With this file, which writes the entry points."""
    paths = sorted([*_INCLUDE.rglob("*.h"), *_DEVICE.iterdir(), Path(__file__)])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
