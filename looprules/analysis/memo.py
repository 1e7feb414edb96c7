"""Memoises analyses of statements, which primitives ask for again after each step."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

Node = TypeVar("Node")
Result = TypeVar("Result")
# Enough for every nest of a very large function, and small enough that old versions are soon let go.
MEMO_SIZE = 1 << 15


def by_identity(compute: Callable[[Node], Result]) -> Callable[[Node], Result]:
    """Memoises a function of one node without hashing it, which would walk the whole tree.

    A primitive leaves the nests that it does not touch as the same objects, so they cost it nothing.
    """
    memo: dict[int, tuple[Node, Result]] = {}

    @wraps(compute)
    def memoised(node: Node) -> Result:
        entry = memo.get(id(node))
        if entry is None:
            if len(memo) >= MEMO_SIZE:
                memo.clear()
            # Holding the node keeps its id from being reused.
            entry = memo[id(node)] = (node, compute(node))
        return entry[1]

    return memoised
