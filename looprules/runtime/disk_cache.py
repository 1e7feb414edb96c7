"""The disk cache of compiled code, which any number of threads and processes may share.

An entry appears by a rename, so a reader never sees half of one, and it starts with a checksum, so one that
was damaged later is built again. A cache that cannot be written only costs time. When it outgrows
`MAX_BYTES`, the entries that have gone unused longest are removed.
"""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

# Tens of thousands of kernels.
MAX_BYTES = 1 << 30
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The user chooses the folder, and may keep other files in it.
_ENTRY = re.compile(r"[0-9a-f]{40}\.(cubin|cpu)")


def cache_directory() -> Path:
    if chosen := os.environ.get("LOOPRULES_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "looprules"


def cached(key: Sequence[str], suffix: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives. `key` must hold everything that the result depends on."""
    name = hashlib.sha256(repr(tuple(key)).encode()).hexdigest()[:40] + suffix
    path = cache_directory() / name
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(name, contents := entry[_CHECKSUM_BYTES:]):
            with suppress(OSError):
                os.utime(path)
            return contents
    contents = build()
    with suppress(OSError):
        _write_atomically(path, _checksum(name, contents) + contents)
        # Listing a full cache takes as long as a compile, so about one write in sixteen does it.
        if name.startswith("0"):
            prune(path.parent)
    return contents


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
