"""Keeps on disk what the compiler works out about a function, so that a second process need not.

An entry is keyed on the package's own source and on every field of the function and the options. If one of
those is of a user's own class, such as a rule, its code could change unseen, and nothing is kept.
"""

from __future__ import annotations

import hashlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from looprules.runtime import disk_cache
from looprules.tir.attrs import Attrs
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Buffer, PrimFunc, Var

Result = TypeVar("Result")

FOLDER = "programs"
_PLAIN = frozenset({str, int, float, bool, type(None), DType})


def _source_digest() -> str:
    digest, package = hashlib.sha256(sys.version.encode()), Path(__file__).parents[1]
    for folder, folders, files in os.walk(package):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(files):
            # An editor's lock is a dead link.
            with suppress(OSError), open(f"{folder}/{name}", "rb") as file:
                digest.update(os.fsencode(file.name.removeprefix(str(package))) + b"\0" + file.read() + b"\0")
    return digest.hexdigest()


# Read at import, as the code is: the files may change while a process runs.
SOURCE_DIGEST = _source_digest()


class ProgramCache:
    """The entries of one function. What is read from them refers to its own variables and buffers."""

    def __init__(self, func: PrimFunc) -> None:
        self._owners: dict[Var | Buffer, int] = {}
        self._func = _spelled(func, self._owners)

    def get(self, question: tuple[object, ...], compute: Callable[[], Result]) -> Result:
        """What `compute` gives. It may depend on the function and on `question`, and on nothing else."""
        owners = dict(self._owners)
        options = _spelled(question, owners)
        if self._func is None or options is None:
            return compute()
        path = disk_cache.entry_path([SOURCE_DIGEST, self._func, options], ".pickle", FOLDER)
        if (entry := disk_cache.read(path)) is not None:
            result: Result = _Reader(entry, list(owners)).load()
            return result
        result = compute()
        with suppress(RecursionError):  # Then it is too deep to keep.
            _Writer(written := io.BytesIO(), owners).dump(result)
            disk_cache.write(path, written.getvalue())
        return result


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, owners: Mapping[Var | Buffer, int]) -> None:
        super().__init__(file)
        self._numbers = {id(owner): number for owner, number in owners.items()}

    def persistent_id(self, value: object) -> int | None:
        return self._numbers.get(id(value))


class _Reader(pickle.Unpickler):
    def __init__(self, entry: bytes, owners: list[Var | Buffer]) -> None:
        super().__init__(io.BytesIO(entry))
        self._owners = owners

    def persistent_load(self, number: int) -> Var | Buffer:
        return self._owners[number]


def _spelled(root: object, owners: dict[Var | Buffer, int]) -> str | None:
    """Text that only equal values have, or None if a class in `root` is not ours.

    Variables and buffers are numbered in `owners` as they are met.
    """
    words: list[object] = []
    stack: list[Any] = [root]
    while stack:
        kind: Any = type(value := stack.pop())
        if kind in _PLAIN:
            words.append(value)
        elif kind in (Var, Buffer) and value in owners:
            words.append([owners[value]])
        elif kind in (tuple, list, frozenset, Attrs):
            words.append([kind.__name__, len(value)])
            stack += value.items() if kind is Attrs else sorted(value) if kind is frozenset else value
        elif (names := _field_names(kind)) is None:
            return None
        else:
            if kind in (Var, Buffer):
                owners[value] = len(owners)
            words.append([kind.__module__, kind.__name__])
            stack += [getattr(value, name) for name in names]
    return repr(words)


@cache
def _field_names(kind: type) -> list[str] | None:
    is_ours = kind.__module__.startswith("looprules.") and is_dataclass(kind)
    return [field.name for field in fields(kind)] if is_ours else None
