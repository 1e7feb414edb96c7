"""Puts a lined-up group's data where its plan wants it: in registers, or in shared memory."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, TypeAlias

from looprules.analysis.memory.dependence import reads_before_writes
from looprules.analysis.memory.read_write_sets import footprint
from looprules.primitives.checks import (
    why_not_move_before,
    why_not_reindex_cache_write,
)
from looprules.rules.engine.speculation import leaves_holes, reads_around_holes
from looprules.rules.rows.aligned_group import AlignedGroup, Step
from looprules.rules.rows.plan import RowPlan
from looprules.tir.build import as_int
from looprules.tir.nodes import Buffer, Load, Scope
from looprules.tir.visit import variables

Role: TypeAlias = Literal["row", "batch", "column"]


@dataclass(frozen=True)
class Part:
    """A block to be scheduled: what each of its loops stands for, and the pass over the row that it is in, if any.

    `copies` is the buffer of a block that only moves data between global and shared memory.
    """

    roles: tuple[Role, ...]
    run: int | None
    is_full: bool
    copies: Buffer | None = None


class Caches:
    """Adds the cache blocks. `parts` then describes every block of the group."""

    def __init__(self, rows: AlignedGroup, plan: RowPlan, gathered: Collection[str] = ()) -> None:
        self.rows, self.sch, self.plan = rows, rows.sch, plan
        self.runs = [[step.name for step in run] for run in rows.passes(rows.steps)]
        self.names = [name for run in self.runs for name in run]
        self.parts = {
            name: Part(self._roles(rows.step(name)), i, rows.is_full(rows.step(name)))
            for i, run in enumerate(self.runs)
            for name in run
        }
        inputs = rows.traffic()[1]
        for name in self.names:
            for element in () if name in gathered else rows.step(name).writes:
                self._keep_result(name, element)
        for element in inputs:
            self._hold_input(element)
        # One load at a time gains nothing from being issued early.
        if plan.hold != "registers" and plan.steps > 1:
            for run in self.runs:
                self._prefetch(run)

    def _roles(self, step: Step) -> tuple[Role, ...]:
        roles: list[Role] = ["row", "batch"] if len(self.rows.row) > 1 else ["row"]
        roles += [] if step.length is None else ["column"]
        return tuple(reversed(roles) if self.rows.across else roles)

    def _readers(self, element: Load, names: list[str]) -> list[str]:
        """Those of `names` that read `element`, up to the first that overwrites its buffer."""
        readers = []
        for step in map(self.rows.step, names):
            if any(e.buffer is element.buffer and e != element for e in step.writes):
                break
            if (
                element in step.writes
                and not step.reduces
                and not reads_before_writes(step.block, element.buffer, self.rows.outside)
            ):
                break
            if element in step.reads and self.parts[step.name].is_full:
                readers.append(step.name)
            if element.buffer in footprint(step.block).writes:
                break
        return [] if readers and reads_around_holes(self.sch.func, readers[0], element.buffer) else readers

    def _keep_result(self, name: str, element: Load) -> None:
        """Lets later blocks have what `name` stores without a trip through global memory."""
        step, plan, part = self.rows.step(name), self.plan, self.parts[name]
        later = [self.rows.step(other) for other in self.names[self.names.index(name) + 1 :]]
        per_row = self.rows.is_per_row(step, element)
        if element.buffer.scope == "local" or (not per_row and not part.is_full):
            return
        readers = []
        for other in later:
            reads = [e for e in other.reads if e.buffer is element.buffer]
            overwrites = element.buffer in footprint(other.block).writes
            if overwrites and other.reduces:  # What it reads is its own running result.
                break
            if reads == [element] and (per_row or self.parts[other.name].is_full):
                readers.append(other.name)
            if overwrites:
                break

        scope: Scope = "local"
        if not per_row and plan.staged:
            scope = "shared"
        elif not per_row and plan.hold != "registers" and any(self.parts[r].run != part.run for r in readers):
            if plan.hold == "shared":
                scope = "shared"
            else:
                readers = [reader for reader in readers if self.parts[reader].run == part.run]
        needed = readers or scope == "shared" or (step.reduces and per_row and len(step.writes) > 1)
        if not needed or leaves_holes(self.sch.func, name, element.buffer):
            return
        if why_not_reindex_cache_write(self.sch, name, element.buffer, scope, readers):
            return
        if write_back := self.sch.reindex_cache_write(name, element.buffer, scope, readers):
            roles = tuple(role for role in part.roles if not (per_row and role == "column"))
            copies = element.buffer if plan.staged and not per_row else None
            self.parts[write_back.name] = Part(roles, None if per_row else part.run, part.is_full, copies)

    def _hold_input(self, element: Load) -> None:
        plan, readers = self.plan, self._readers(element, self.names)
        if not readers or not self._is_vector(element):
            return
        if plan.staged or (plan.hold == "shared" and len({self.parts[r].run for r in readers}) > 1):
            cache = self._cache(element, readers, "shared")
            self.parts[cache] = replace(self.parts[cache], run=None, copies=element.buffer)
            (shared,) = footprint(self.sch.get(cache)).writes
            element = next(e for e in self.rows.step(readers[0]).reads if e.buffer is shared)
        if plan.hold == "registers":
            cache = self._cache(element, readers, "local")
            # In a loop with barriers the compiler leaves a load where it is, so all of a lap's come first.
            if plan.blocks and why_not_move_before(self.sch, cache, self.names[0]) is None:
                self.sch.move_before(cache, self.names[0])

    def _prefetch(self, run: list[str]) -> None:
        """Loads a whole chunk before any of it is used."""
        for element in self.rows.traffic([self.rows.step(name) for name in run])[1]:
            if self._is_vector(element) and (readers := self._readers(element, run)):
                self._cache(element, readers, "local")

    def _is_vector(self, element: Load) -> bool:
        return self.plan.vector == 1 or self.rows.is_dense(element, self.plan.vector)

    def _cache(self, element: Load, readers: list[str], scope: Scope) -> str:
        first = self.rows.step(readers[0])
        load, part = first.reads[element], self.parts[first.name]
        name = self.sch.reindex_cache_read(first.name, load, scope, readers[1:]).name
        used = variables(load)
        kept = (it.var in used or as_int(it.extent) == 1 for it in first.block.iters)
        roles = tuple(compress(part.roles, kept))
        self.parts[name] = replace(part, roles=roles)
        return name
