"""The disk cache gives a whole entry or builds a new one, whatever has happened to it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import looprules
from looprules.runtime import disk_cache
from looprules.runtime.disk_cache import cache_directory, cached


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPRULES_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_built_once_for_each_key():
    assert cached(["a", "b"], ".bin", lambda: b"first") == b"first"
    assert cached(["a", "b"], ".bin", lambda: b"second") == b"first"
    assert cached(["ab"], ".bin", lambda: b"third") == b"third"


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?"])
def test_a_torn_entry_is_rebuilt(folder, damage):
    cached(["key"], ".bin", lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached(["key"], ".bin", lambda: b"second") == b"second"
    assert cached(["key"], ".bin", lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert cached(["key"], ".bin", lambda: b"built") == b"built"


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("LOOPRULES_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_directory() == tmp_path / "looprules"


def test_processes_share_it(folder):
    script = """from looprules.runtime.disk_cache import cached
for key in range(50):
    assert cached([str(key)], ".bin", lambda: bytes([key]) * 200_000) == bytes([key]) * 200_000"""
    root = Path(looprules.__file__).parents[1]
    processes = [subprocess.Popen([sys.executable, "-c", script], cwd=root) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert [path.suffix for path in folder.iterdir()] == [".bin"] * 50


def test_a_full_cache_drops_the_entries_unused_longest_and_no_other_files(folder, monkeypatch):
    for key in "abc":
        cached([key], ".cubin", lambda: bytes(100))
    (folder / "notes.cubin").write_bytes(bytes(1000))
    for entry in folder.iterdir():
        os.utime(entry, (1, 1))
    cached(["b"], ".cubin", lambda: b"not built")
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 200)
    disk_cache.prune(folder)
    assert (folder / "notes.cubin").exists()
    assert [cached([key], ".cubin", lambda: b"again") for key in "bac"] == [bytes(100), b"again", b"again"]


def test_writing_prunes(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 1000)
    for key in range(300):
        cached([str(key)], ".cubin", lambda: bytes(100))
    assert len(list(folder.iterdir())) < 100
