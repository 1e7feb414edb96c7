"""Which of a function's top-level nests declare a block or a loop, or touch a buffer.

A primitive changes a nest or two, and asks about a few. If it searched them all, scheduling would be quadratic.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from itertools import chain, compress, count
from operator import is_not

from looprules.analysis.memo import by_identity
from looprules.analysis.memory.read_write_sets import footprint
from looprules.tir.nodes import Block, Body, Loop, Stmt, Var
from looprules.tir.visit import bodies

# To search this many nests costs less than to keep an index of them.
FEW_NESTS = 32


@by_identity
def declared(stmt: Stmt) -> dict[str | Var, None]:
    """The names of the blocks in `stmt`, their iterators and the loops' variables, in the order of the text."""
    found: dict[str | Var, None] = {}
    if isinstance(stmt, Loop):
        found[stmt.var] = None
    elif isinstance(stmt, Block):
        found = dict.fromkeys([stmt.name, *[it.var for it in stmt.iters]])
    for body in bodies(stmt):
        for inner in body:
            found |= declared(inner)
    return found


def candidates(body: Body, key: object) -> Iterable[int]:
    """Positions in order, among them those of all nests that declare or touch `key`, or are of that class."""
    if len(body) <= FEW_NESTS:
        return range(len(body))
    _index.follow(body)
    return sorted(map(_index.tokens.index, _index.holders.get(key, ())))


def names_of_blocks(body: Body) -> list[str]:
    if len(body) <= FEW_NESTS:
        return list(chain.from_iterable(map(_names, body)))
    _index.follow(body)
    return _index.names.copy()


def changed(old: Body, new: Body) -> tuple[slice, slice]:
    """The stretch of each body that is left without the nests that both start and end with."""

    def shared(a: Iterable[Stmt], b: Iterable[Stmt], most: int) -> int:
        return min(next(compress(count(), map(is_not, a, b)), most), most)

    shorter = min(len(old), len(new))
    start = shared(old, new, shorter)
    end = shared(reversed(old), reversed(new), shorter - start)
    return slice(start, len(old) - end), slice(start, len(new) - end)


def _names(nest: Stmt) -> list[str]:
    return [key for key in declared(nest) if isinstance(key, str)]


def _keys(nest: Stmt) -> Sequence[object]:
    return [type(nest), *declared(nest), *(footprint(nest).reads | footprint(nest).writes)]


class _Index(threading.local):
    """Of the long body that this thread last asked about. A nest's token stays the same as others come and go."""

    def __init__(self) -> None:
        self.body: Body | None = ()
        self.tokens: list[object] = []
        self.names: list[str] = []
        self.counts: list[int] = []  # of each nest's names
        self.holders: dict[object, set[object]] = {}

    def follow(self, body: Body) -> None:
        if body is self.body:
            return
        old, self.body = self.body, None
        if old is None:  # The last update was interrupted.
            old, self.tokens, self.names, self.counts, self.holders = (), [], [], [], {}
        gone, come = changed(old, body)
        for token, nest in zip(self.tokens[gone], old[gone], strict=True):
            for key in _keys(nest):
                self.holders[key].remove(token)
                if not self.holders[key]:
                    del self.holders[key]
        first, names = sum(self.counts[: gone.start]), list(map(_names, body[come]))
        self.names[first : first + sum(self.counts[gone])] = chain.from_iterable(names)
        self.tokens[gone], self.counts[gone] = [object() for _ in names], map(len, names)
        for token, nest in zip(self.tokens[come], body[come], strict=True):
            for key in _keys(nest):
                self.holders.setdefault(key, set()).add(token)
        self.body = body


_index = _Index()
