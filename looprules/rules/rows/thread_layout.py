"""How a tile of rows is dealt to threads: what each block's row and column loops are split into.

A loop is named for its role. Rows become `lap`, `tile`, `repeat` and `team`; columns `chunk`, `step`, `rank` and
`thread`; and one of the two also the `element` of a vector.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from looprules.primitives.checks import why_not_merge
from looprules.primitives.handles import LoopRef
from looprules.rules.engine.loop_helpers import split_named
from looprules.rules.rows.aligned_group import AlignedGroup
from looprules.rules.rows.caches import Part
from looprules.rules.rows.plan import RowPlan, RowShape, ceil_div, peeled_to
from looprules.target import VECTOR_BYTES, WARP
from looprules.tir.annotations import UNROLL_FACTOR
from looprules.tir.build import as_int, index
from looprules.tir.nodes import Expr, ThreadAxis
from looprules.tir.visit import substitute

Loops: TypeAlias = dict[str, LoopRef]
Factors: TypeAlias = dict[str, int | None]

# A loop over rows shorter than this is unrolled to about as many elements.
MIN_UNROLLED = 8
# Partial results that take more shared memory than this meet by shuffles.
MAX_GATHERED_BYTES = 64 * 1024


def thread_layout(group: AlignedGroup, plan: RowPlan, shape: RowShape) -> AlongRows:
    kind = AcrossRows if group.across else Staged if plan.staged else InTurn if plan.blocks else AlongRows
    is_peeled = not (shape.aligned or plan.vector == 1 or group.column_sums)
    start = group.start_of_row(plan.vector) if is_peeled else None
    if kind is AlongRows and start is not None and _fills_cache_lines(group, plan):
        kind = FromCacheLine
    return kind(group, plan, start)


def _fills_cache_lines(group: AlignedGroup, plan: RowPlan) -> bool:
    """Whether a block's warps all take several steps along one row, which `plan` would peel beyond a vector."""
    step = plan.cluster * plan.threads * plan.vector
    is_long = group.length is not None and group.outside.prove(group.length >= 2 * step)
    is_alone = plan.rows == plan.repeats == 1 and plan.threads >= WARP
    return peeled_to(plan) > plan.vector and is_alone and is_long and not group.scans


@dataclass(frozen=True)
class AlongRows:
    """Vectors run along a row, which neighbouring threads share. `start` is where a misaligned row begins."""

    group: AlignedGroup
    plan: RowPlan
    start: Expr | None

    axes: ClassVar[dict[str, ThreadAxis]] = {
        "rank": "clusterRank",
        "team": "threadIdx.y",
        "thread": "threadIdx.x",
    }
    # Inside the grid loop, from the outside in.
    order: ClassVar[tuple[str, ...]] = (
        "chunk",
        "repeat",
        "team",
        "rank",
        "thread",
        "step",
        "batch",
        "element",
    )
    unrolled: ClassVar[tuple[str, ...]] = ("repeat", "step", "batch")

    def row_factors(self, part: Part) -> Factors:
        return {"tile": None, "repeat": self.plan.repeats, "team": self.plan.rows}

    def column_factors(self) -> dict[str, int]:
        """What shares one step along the row."""
        return {"rank": self.plan.cluster, "thread": self.plan.threads, "element": self.plan.vector}

    def split_columns(self, name: str, part: Part, loops: Loops) -> Loops:
        """A row in registers is a constant number of steps. Any other is a serial loop over chunks of some."""
        group, plan, inner, shift = self.group, self.plan, self.column_factors(), self._shift(name, part)
        outer: Factors = {"chunk": None, "step": 1 if part.copies else plan.steps}
        if plan.hold == "registers" and part.is_full and group.length is not None:
            outer = {"step": self._steps(group.length + (0 if shift is None else plan.vector - 1), inner)}
        return split_named(group.sch, loops.pop("column"), self.nested(outer, inner), shift)

    def nested(self, outer: Factors, inner: dict[str, int]) -> Factors:
        """The parts of the column loop, outermost first."""
        return outer | inner

    def gathers(self, name: str) -> bool:
        """Whether a reduction's partial results along `threadIdx.y` meet in shared memory, not by shuffles."""
        return name in self.group.column_sums and self.plan.rows > 1

    def finish(self, repeats: list[LoopRef]) -> None:
        """Deals with the blocks' loops over a team's rows, unless they are unrolled."""

    @property
    def has_spare_threads(self) -> bool:
        """Whether a row may end within one of its steps."""
        length = None if self.group.length is None else as_int(self.group.length)
        return length is None or length % math.prod(self.column_factors().values()) != 0

    @property
    def alignment(self) -> int:
        """What peeling makes a row's start a multiple of, in elements."""
        return self.plan.vector

    def _shift(self, name: str, part: Part) -> Expr | None:
        """Peeling: moves the columns so that vectors fall on aligned addresses, wherever the row starts."""
        if self.start is None or not part.is_full:
            return None
        row = self.group.sch.get(name).iters[0].value if "row" in part.roles else index(0)
        return substitute(self.start, {self.group.row[0]: row}) % self.alignment

    def _steps(self, elements: Expr, inner: dict[str, int]) -> int:
        return max(ceil_div(self.group.outside.bounds(elements)[1] or 0, math.prod(inner.values())), 1)


class FromCacheLine(AlongRows):
    """Peels a long row so far that each warp loads and stores whole cache lines."""

    # Column 0, which starts a reduction, may now be any of several threads'. So all take a step before the next.
    order = ("chunk", "repeat", "team", "step", "rank", "thread", "batch", "element")

    @property
    def alignment(self) -> int:
        return peeled_to(self.plan)


class AcrossRows(AlongRows):
    """Rows lie side by side in memory, so vectors run across them and neighbouring threads take different rows."""

    axes: ClassVar = AlongRows.axes | {"team": "threadIdx.x", "thread": "threadIdx.y"}

    def row_factors(self, part: Part) -> Factors:
        return super().row_factors(part) | {"element": self.plan.vector}

    def column_factors(self) -> dict[str, int]:
        return {"rank": self.plan.cluster, "thread": self.plan.threads}

    def gathers(self, name: str) -> bool:
        plan, step = self.plan, self.group.step(name)
        is_lone = plan.cluster == plan.repeats == len(self.group.row) == 1 and self.group.is_only_stored(step)
        partials = plan.threads * plan.rows * plan.vector * sum(e.dtype.bytes for e in step.writes)
        fits = partials * len(self.group.steps) <= MAX_GATHERED_BYTES
        # The loop over a single tile moves no output, so rfactor would take it for part of the reduction.
        has_tiles = not self.group.outside.prove(self.group.rows[0] <= plan.rows * plan.vector)
        return (
            is_lone
            and fits
            and has_tiles
            and plan.threads > 1
            and plan.vector > 1
            and self.group.is_full(step)
        )

    def nested(self, outer: Factors, inner: dict[str, int]) -> Factors:
        """The threads of a scan meet once for each run of neighbouring columns, so a thread's steps make one run."""
        if not self.group.scans:
            return super().nested(outer, inner)
        return {role: n for role, n in outer.items() if role != "step"} | inner | {"step": outer["step"]}


class InTurn(AlongRows):
    """A fixed number of blocks take the rows in laps. A thread meets the same columns in each, and can sum them."""

    # With its rows inside its reduce loops, a team meets once for all of them.
    order = ("lap", "chunk", "team", "thread", "repeat", "step", "batch", "element")

    def row_factors(self, part: Part) -> Factors:
        return {"lap": None, "tile": self.plan.blocks, "repeat": self.plan.repeats, "team": self.plan.rows}


class Staged(AlongRows):
    """All the threads copy the tile to and from shared memory as one flat run of vectors, and compute from there."""

    unrolled = ("step", "batch")

    def row_factors(self, part: Part) -> Factors:
        if part.copies:
            return {"tile": None, "row": self.plan.repeats * self.plan.rows}
        # A team's rows are neighbours, so `repeats` also sets how far apart the teams are in the banks.
        return {"tile": None, "team": self.plan.rows, "repeat": self.plan.repeats}

    def split_columns(self, name: str, part: Part, loops: Loops) -> Loops:
        if not part.copies:
            return super().split_columns(name, part, loops)
        sch, plan = self.group.sch, self.plan
        flat = sch.fuse(loops.pop("row"), loops.pop("column"))
        inner = {
            "team": plan.rows,
            "thread": plan.threads,
            "element": VECTOR_BYTES // part.copies.dtype.bytes,
        }
        return split_named(sch, flat, {"step": self._steps(sch.get(flat).extent, inner), **inner})

    def finish(self, repeats: list[LoopRef]) -> None:
        """The tile is far more than registers hold, so its rows go through all the blocks a few at a time."""
        sch, length = self.group.sch, self.group.length
        if len(repeats) > 1 and why_not_merge(sch, *repeats) is None:
            repeats = [sch.merge(*repeats)]
        longest = self.group.outside.bounds(index(1) if length is None else length)[1]
        for loop in repeats:
            sch.annotate(loop, UNROLL_FACTOR, ceil_div(MIN_UNROLLED, longest or 1))
