"""Chooses the printed name of each variable and buffer."""

from __future__ import annotations

import keyword
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager

from looprules.tir.nodes import Buffer, Var

RESERVED = frozenset({"T", "range", "__debug__", *keyword.kwlist})


def identifier(hint: str) -> str:
    """`hint`, changed as little as makes it a Python name."""
    # Python compares names in this normal form.
    name = "".join(c if f"_{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", hint))
    return name if name.isidentifier() else f"v{name}"


class Names:
    """A name is its owner's hint, with a number added if that is taken. No name hides another."""

    def __init__(self) -> None:
        self._names: dict[Var | Buffer, str] = {}
        self._taken = set(RESERVED)
        self._first_free: dict[str, int] = {}  # for each stem, no lower suffix is free
        self._scopes: list[list[tuple[str, str, int]]] = [[]]

    def __getitem__(self, owner: Var | Buffer) -> str:
        """The name of `owner`. One that nothing declared keeps its name to the end."""
        if owner not in self._names:
            self._names[owner] = self.fresh(owner.name, level=0)
        return self._names[owner]

    @property
    def changed(self) -> dict[Var | Buffer, str]:
        """The names that differ from their owners' hints."""
        return {owner: name for owner, name in self._names.items() if name != owner.name}

    def declare(self, owner: Var | Buffer) -> str:
        self._names[owner] = self.fresh(owner.name)
        return self._names[owner]

    def fresh(self, hint: str, level: int = -1) -> str:
        stem = identifier(hint)
        suffix = self._first_free.get(stem, 0)
        while (name := f"{stem}_{suffix}" if suffix else stem) in self._taken:
            suffix += 1
        self._first_free[stem] = suffix + 1
        self._taken.add(name)
        self._scopes[level].append((name, stem, suffix))
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The names declared inside are free again afterwards."""
        self._scopes.append([])
        yield
        for name, stem, suffix in self._scopes.pop():
            self._taken.remove(name)
            self._first_free[stem] = min(self._first_free[stem], suffix)
