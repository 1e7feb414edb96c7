"""How a schedule's user refers to a block or a loop. A handle is good until a primitive replaces what it names."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.tir.nodes import Var


@dataclass(frozen=True, slots=True)
class BlockRef:
    """A block, by its name, which is unique within a schedule."""

    name: str


@dataclass(frozen=True, slots=True)
class LoopRef:
    """A loop, by its variable."""

    var: Var
