"""How a primitive refuses: what was asked, where, the evidence and a way out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from looprules.errors import ScheduleError
from looprules.primitives.support.sites import Site
from looprules.tir.nodes import Block, Loop, Stmt, Var
from looprules.tir.printer import print_stmt

# An error shows this many lines of the nest before and after the line at fault.
CONTEXT_LINES = 8


class Refusal(ScheduleError):
    """The error "cannot <action> <statement>", with its nest, the statement underlined, and `why`.

    `why` gives the evidence and, where there is one, the way out. The primitive's `why_not_*` check returns it.
    """

    def __init__(self, action: str, site: Site[Stmt], why: str) -> None:
        super().__init__(why)
        self._action, self._site, self.why = action, site, why

    def __str__(self) -> str:
        # Printed only now, since most refusals answer a rule's question and are never shown.
        return f"cannot {self._action} {self._site.describe()}\n\n{_excerpt(self._site)}\n\n{self.why}"

    def __reduce__(self) -> tuple[object, ...]:
        return ScheduleError, (str(self),)


class Obstacle(Exception):
    """Why a primitive is not legal. Checks raise it, and `refusing` takes it from there."""


@contextmanager
def refusing(action: str, site: Site[Stmt]) -> Iterator[None]:
    """Turns an obstacle into the refusal to do `action` to `site`."""
    try:
        yield
    except Obstacle as obstacle:
        raise Refusal(action, site, str(obstacle)) from None


def _excerpt(site: Site[Stmt]) -> str:
    lines = print_stmt(site.ancestor(0).stmt).rstrip().splitlines()
    # The printer joins loops into grids and renames variables, so find the line by printing a marked copy.
    mark = "at_fault__"
    stmt, at = site.stmt, 0
    if isinstance(stmt, Block | Loop):
        marked = replace(stmt, name=mark) if isinstance(stmt, Block) else replace(stmt, var=Var(mark))
        text = print_stmt(site.replace(marked).body[site.route[0][1]]).splitlines()
        at = min(next((n for n, line in enumerate(text) if mark in line), 0), len(lines) - 1)
    width = len(lines[at].lstrip())
    underline = " " * (len(lines[at]) - width) + "^" * width
    before, after = lines[max(at - CONTEXT_LINES, 0) : at + 1], lines[at + 1 : at + 1 + CONTEXT_LINES]
    return "\n".join(f"    {line}" for line in (*before, underline, *after))


def require_positive(**numbers: int) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int) or isinstance(number, bool) or number < 1:
            raise Obstacle(f"`{name}` must be a positive integer, but it is {number!r}.")
