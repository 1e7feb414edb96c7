"""The disk cache of programs and compiled code, which any number of threads and processes may share.

An entry appears by a rename, so a reader never sees half of one, and it starts with a checksum, so one that
was damaged later is built again. A cache that cannot be written only costs time. When a folder of it
outgrows `MAX_BYTES`, the entries that have gone unused longest are removed.
"""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from looprules.cuda_emit.program import Program
from looprules.cuda_emit.text.anonymous import without_twins

# Tens of thousands of kernels.
MAX_BYTES = 1 << 30
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The user chooses the folder, and may keep other files in it.
_ENTRY = re.compile(r"[0-9a-f]{40}\.(cubin|cpu|pickle)")


def cache_directory() -> Path:
    if chosen := os.environ.get("LOOPRULES_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "looprules"


@dataclass(frozen=True)
class Binary:
    """Machine code, and for each launch's name the kernel in it, named as when it was first compiled."""

    code: bytes
    kernels: Mapping[str, str]


def compiled(
    program: Program, tools: Sequence[str], suffix: str, build: Callable[[Program], bytes]
) -> Binary:
    """Builds kernels that differ only in names once. `tools` must hold all else that `build` depends on."""
    distinct, anonymous, positions = without_twins(program)

    def entry() -> bytes:
        return " ".join(launch.name for launch in distinct.launches).encode() + b"\n" + build(distinct)

    heading, _, code = cached([*tools, anonymous], suffix, entry).partition(b"\n")
    names = heading.decode().split()
    return Binary(code, {name: names[position] for name, position in positions.items()})


def cached(key: Sequence[str], suffix: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives. `key` must hold everything that the result depends on."""
    path = entry_path(key, suffix)
    if (contents := read(path)) is None:
        write(path, contents := build())
    return contents


def entry_path(key: Sequence[str], suffix: str, folder: str = "") -> Path:
    return cache_directory() / folder / (hashlib.sha256(repr(tuple(key)).encode()).hexdigest()[:40] + suffix)


def read(path: Path) -> bytes | None:
    """None if the entry is missing or damaged."""
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(path.name, contents := entry[_CHECKSUM_BYTES:]):
            with suppress(OSError):
                os.utime(path)
            return contents
    return None


def write(path: Path, contents: bytes) -> None:
    with suppress(OSError):
        _write_atomically(path, _checksum(path.name, contents) + contents)
        # Listing a full cache takes as long as a compile, so about one write in sixteen does it.
        if path.name.startswith("0"):
            prune(path.parent)


def prune(folder: Path) -> None:
    entries = []
    for path in folder.iterdir():
        if _ENTRY.fullmatch(path.name):
            with suppress(FileNotFoundError):  # Another process is pruning too.
                entries.append((path.stat(), path))
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _write_atomically(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
