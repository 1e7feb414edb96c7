"""How large a program may be. Each limit is far above real use, and passing it gives a quick refusal."""

from __future__ import annotations

from typing import NamedTuple

from looprules.tir.nodes import Expr
from looprules.tir.visit import operands

MAX_TEXT = 4_000_000  # characters in a script
MAX_BLOCKS = 10_000  # in one function
MAX_RANK = 32

# Passes recurse over statements and expressions with a few Python frames for each level, and
# Python allows 1,000 frames in all.
MAX_NESTING = 64
MAX_EXPR_DEPTH = 128
# Counted as a tree, which is how passes walk it: an alias used twice counts twice.
MAX_EXPR_SIZE = 20_000

# The Python that the parser interprets.
MAX_INTEGER_BITS = 1024
MAX_ITEMS = 10_000  # in a string, list, tuple or dict, nested ones included
MAX_CALL_DEPTH = 32
# Helpers and macros may expand a script by this many steps beyond what its length accounts for.
MAX_EXPANSION = 200_000


class Measure(NamedTuple):
    depth: int
    size: int


def measure(expr: Expr, known: dict[int, Measure] | None = None) -> Measure:
    """The depth and size of `expr` as a tree, in time linear in its distinct nodes and without recursion.

    `known` holds, by `id`, nodes that are already measured.
    """
    known = {} if known is None else known
    stack = [expr]
    while stack:
        node = stack.pop()
        if id(node) in known:
            continue
        parts = operands(node)
        if pending := [part for part in parts if id(part) not in known]:
            stack += [node, *pending]
            continue
        inner = [known[id(part)] for part in parts]
        known[id(node)] = Measure(
            1 + max((m.depth for m in inner), default=0), 1 + sum(m.size for m in inner)
        )
    return known[id(expr)]
