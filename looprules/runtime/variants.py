"""Where a kernel gets its programs: one for each class of calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from looprules.cuda_emit.program import Program
from looprules.errors import EmitError
from looprules.runtime.arrays.layouts import Layouts
from looprules.target import Target
from looprules.tir.nodes import Var


class Variants(ABC):
    """No two of these methods run at the same time, so they need not be thread-safe."""

    def on(self, target: Target) -> Variants:
        """The variants for arguments that lie on a GPU of this kind."""
        return self

    def for_views(self, layouts: Layouts) -> tuple[Variants, list[Var]]:
        """The variants for arguments that lie in these ways, and their sizes for the strides that are left open."""
        raise EmitError("its one program is for dense arrays")

    @abstractmethod
    def classify(self, values: Mapping[Var, int | float], misaligned: frozenset[int]) -> Hashable:
        """The class of a call, from its sizes and scalars, and the positions of the parameters whose
        addresses are no multiple of 16."""

    @abstractmethod
    def program(self, key: Any) -> Program:
        """The program for a class. Its function has the kernel's parameter positions and size variables."""

    @abstractmethod
    def check(self, key: Any, values: Mapping[Var, int | float]) -> None:
        """Raises if the program of this class must not run with these values."""

    def why_partly_written(self, key: Any, position: int) -> str | None:
        """None if the program of this class writes every element of the output at this position."""
        return None


@dataclass(frozen=True)
class SingleProgram(Variants):
    """One program for every call."""

    only: Program

    def classify(self, values: Mapping[Var, int | float], misaligned: frozenset[int]) -> Hashable:
        return ()

    def program(self, key: Hashable) -> Program:
        return self.only

    def check(self, key: Hashable, values: Mapping[Var, int | float]) -> None:
        """Every call that fits the parameters may run."""
