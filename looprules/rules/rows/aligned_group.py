"""A group after its blocks have been given the same iterators: (row, column), or (row) alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import filterfalse, pairwise
from typing import NamedTuple

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage
from looprules.primitives.checks import why_not_merge_max_sum, why_not_merge_mean_variance
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names
from looprules.rules.engine.loop_helpers import lay_out
from looprules.rules.rows.align_iterators import equalities
from looprules.rules.rows.match import RowGroup
from looprules.rules.rows.plan import REGISTER_BYTES, RowShape
from looprules.target import VECTOR_BYTES
from looprules.tir.build import index, product
from looprules.tir.nodes import Block, Expr, Load, Var
from looprules.tir.signature import symbols
from looprules.tir.strides import offset_of
from looprules.tir.visit import loads, stores, substitute, variables

# An operand this large does not outlast, in the L2 cache, the streams that pass beside it.
MIN_UNCACHED_BYTES = 4 << 20
# An operand of up to this many elements, each used this often, is served by the L1 cache.
MAX_REUSED, MIN_REUSES = 8192, 16


@dataclass(frozen=True, eq=False)
class Step:
    """A lined-up block. Its accesses are written over the group's variables, so that blocks can compare them."""

    block: Block
    length: Expr | None
    reads: dict[Load, Load]
    writes: list[Load]

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def reduces(self) -> bool:
        return any(it.kind == "reduce" for it in self.block.iters)


class Merge(NamedTuple):
    """Two reductions, and the `primitive` that makes one pass of them."""

    first: str
    second: str
    primitive: Callable[[Schedule, str, str], object]


def tell_equalities(sch: Schedule, group: RowGroup) -> None:
    """Lets the primitives' proofs use what only sympy knew of the group's extents."""
    for equality in equalities(group.pairs, function_facts(sch.func)):
        sch.assume(equality)


def _is_half_sum(stage: Stage) -> bool:
    return stage.reduction is not None and any(slot.is_half_sum for slot in stage.reduction.reducer.slots)


class AlignedGroup:
    """Rewrites the blocks of `group`, and answers questions about them as further primitives add blocks.

    With `across`, neighbouring rows are neighbours in memory, so vectors run across the rows and the
    iterators are (column, row).
    """

    def __init__(self, sch: Schedule, group: RowGroup, *, across: bool) -> None:
        self.sch, self.across, self.rows, self.length = sch, across, group.rows, group.seed.length
        tell_equalities(sch, group)
        self.outside = function_facts(sch.func)
        self.row = tuple(Var("row", extent.dtype) for extent in group.rows)
        self.column = Var("column", (self.length if self.length is not None else index(0)).dtype)
        self.column_sums = {member.stage.name for member in group.members if member.is_column_sum}
        for member in group.members:  # The block that rounds a column sum is no part of the group.
            if member.is_column_sum and _is_half_sum(member.stage):
                sch.widen_accumulator(member.stage.name)
        self._others = set(block_names(sch.func)) - set(group.names)
        self.scans = {member.stage.name for member in group.members if member.stage.scan}
        self._sizes = symbols(sch.func)
        self._steps: dict[str, Step] = {}
        for member in group.members:
            order = member.coordinates[::-1] if across else member.coordinates
            lay_out(sch, member.stage, order)
            if _is_half_sum(member.stage) and not member.is_column_sum:
                sch.widen_accumulator(member.stage.name)

    @property
    def steps(self) -> list[Step]:
        return list(map(self.step, filterfalse(self._others.__contains__, block_names(self.sch.func))))

    def step(self, name: str) -> Step:
        block = self.sch.get(name)
        if name not in self._steps or self._steps[name].block is not block:
            iters = block.iters[::-1] if self.across else block.iters
            length = iters[-1].extent if len(iters) > len(self.row) else None
            facts = self.facts(length)

            def common(load: Load) -> Load:
                return Load(
                    load.buffer,
                    tuple(facts.simplify_index(self.in_common_terms(block, i)) for i in load.indices),
                )

            writes = [common(store.target) for store in stores(block.body)]
            reads = {common(load): load for load in loads(block.init + block.body)}
            self._steps[name] = Step(block, length, reads, list(dict.fromkeys(writes)))
        return self._steps[name]

    def in_common_terms(self, block: Block, expr: Expr) -> Expr:
        iters = block.iters[::-1] if self.across else block.iters
        return substitute(expr, dict(zip((it.var for it in iters), (*self.row, self.column), strict=False)))

    def facts(self, length: Expr | None) -> Facts:
        facts = self.outside.with_loops(dict(zip(self.row, self.rows, strict=True)))
        return facts if length is None else facts.with_loop(self.column, length)

    def is_full(self, step: Step) -> bool:
        """Whether `step` visits every element of the group's rows."""
        if step.length is None or self.length is None:
            return step.length is self.length
        return self.outside.equal(step.length, self.length)

    def is_per_row(self, step: Step, element: Load) -> bool:
        """Whether `step` leaves one such element for a row. A scan has those, and one for each column too."""
        return step.length is None or (step.reduces and self.column not in variables(element))

    def is_only_stored(self, step: Step) -> bool:
        """Whether `step` is a reduction whose results no other block of the group uses."""
        touched = footprint(step.block)
        others = (footprint(other.block) for other in self.steps if other.name != step.name)
        is_used = any(other.touches(buffer) for other in others for buffer in touched.writes)
        return step.reduces and step.name not in self.scans and not is_used

    def is_stream(self, element: Load) -> bool:
        """Whether `element` is another one for each row and column, at an address that can be known early."""
        axes = [(self.row[0], self.rows[0]), *([] if self.length is None else [(self.column, self.length)])]
        used = set(variables(element))
        moving = [var for var, extent in axes if not self.outside.prove(extent <= 1)]
        known = {self.column, *self.row, *self._sizes}
        return bool(moving) and set(moving) <= used <= known and element.buffer.scope == "global"

    def position(self, element: Load) -> Expr:
        return offset_of(element)

    def is_dense(self, element: Load, width: int) -> bool:
        """Whether each `width` steps along the vector's direction give consecutive elements.

        A scan sets the direction of its group, which may then be backwards.
        """
        var, extent = (self.row[0], self.rows[0]) if self.across else (self.column, self.length)
        if extent is None or var not in variables(element):
            return False
        tile, offset = Var("tile", var.dtype), Var("element")
        facts = (
            self.facts(self.length).with_loop(tile, (extent + (width - 1)) // width).with_loop(offset, width)
        )
        facts = facts.assuming(tile * width + offset < extent)
        first, later = (facts.simplify(substitute(element, {var: tile * width + at})) for at in (0, offset))
        if not (isinstance(first, Load) and isinstance(later, Load)):
            return False
        # Subscripts that a vector's elements share cancel here, even those that are loaded from memory.
        moves = [index(0) if a == b else b - a for a, b in zip(first.indices, later.indices, strict=True)]
        move = offset_of(Load(element.buffer, tuple(moves)))
        return facts.equal(move, offset) or (bool(self.scans) and facts.equal(move + offset, 0))

    def traffic(self, steps: Sequence[Step] | None = None) -> tuple[list[Load], list[Load]]:
        """The full-size elements that `steps`, by default all, store, and those that they load from before."""
        steps = [step for step in (self.steps if steps is None else steps) if self.is_full(step)]
        results = {e for step in steps if step.reduces for e in step.writes if self.is_per_row(step, e)}
        stored = [e for step in steps for e in step.writes if self.is_stream(e) and e not in results]
        loaded: dict[Load, None] = {}
        for i, step in enumerate(steps):
            made = {e.buffer for earlier in steps[:i] for e in earlier.writes}
            made |= {e.buffer for e in results.intersection(step.writes)}
            loaded |= {e: None for e in step.reads if self.is_stream(e) and e.buffer not in made}
        return stored, list(loaded)

    def start_of_row(self, width: int) -> Expr | None:
        """Where each row starts in the buffer whose alignment matters most, if it is contiguous there."""
        stored, loaded = self.traffic()
        facts = self.facts(self.length)
        for element in (e for e in (*stored, *loaded) if self.is_dense(e, width)):
            start = facts.simplify_index(self.position(element) - self.column)
            if self.scans and self.column in variables(
                start
            ):  # Backwards, a vector ends at an aligned address.
                start = facts.simplify_index(-1 - self.position(element) - self.column)
            return start if is_index(start) and {*variables(start)} <= {self.row[0], *self._sizes} else None
        return None

    def broadcast_period(self) -> Expr | None:
        """After how many elements a group with no columns reads an operand again, if the cache will have lost it."""
        for element in self.traffic()[1] if self.length is None else ():
            size = self.outside.simplify_index(product(element.buffer.shape))
            is_large = self.outside.prove(size * element.dtype.bytes >= MIN_UNCACHED_BYTES)
            recurs = is_large and self.outside.prove(size * 2 <= self.rows[0])
            if recurs and self.facts(None).equal(self.position(element), self.row[0] % size):
                return size
        return None

    def passes(self, steps: Sequence[Step]) -> list[list[Step]]:
        """Runs of blocks that can take a row's columns together, a chunk at a time."""
        runs: list[list[Step]] = []
        for step in steps:
            if runs and self.is_full(step) and all(self._streams_into(earlier, step) for earlier in runs[-1]):
                runs[-1].append(step)
            else:
                runs.append([step])
        return runs

    def _streams_into(self, earlier: Step, later: Step) -> bool:
        shared = footprint(earlier.block).clashes(footprint(later.block))
        elements = {e for step in (earlier, later) for e in (*step.reads, *step.writes) if e.buffer in shared}
        return self.is_full(earlier) and len(elements) == len(shared) and all(map(self.is_stream, elements))

    def merges(self) -> list[Merge]:
        """The reductions that can share a pass with a later one that reads their result."""
        reductions = [step for step in self.steps if step.reduces and step.name not in self.column_sums]
        found: list[Merge] = []
        for first, second in pairwise(reductions):
            pair, written = (first.name, second.name), {e.buffer for e in first.writes}
            later = (e.buffer for step in self.steps if step is not first for e in step.reads)
            if written.isdisjoint(later) or (found and found[-1].second == first.name):
                continue
            if why_not_merge_max_sum(self.sch, *pair) is None:
                found.append(Merge(*pair, Schedule.merge_max_sum))
            elif why_not_merge_mean_variance(self.sch, *pair) is None:
                found.append(Merge(*pair, Schedule.merge_mean_variance))
        return found

    def _is_reused(self, element: Load) -> bool:
        size = product(element.buffer.shape)
        is_small = self.length is None and self.outside.prove(size <= MAX_REUSED)
        return is_small and self.outside.prove(size * MIN_REUSES <= self.rows[0])

    def _vector_width(self, elements: list[Load]) -> int | None:
        """The longest vector that suits all those of `elements` that are contiguous at all."""
        dense = [e for e in elements if self.is_dense(e, 2)]
        if not dense:
            return None
        width = VECTOR_BYTES // max(e.dtype.bytes for e in dense)
        while width > 2 and not any(self.is_dense(e, width) for e in dense):
            width //= 2
        return width

    def shape(self, merged: Sequence[Merge] = ()) -> RowShape:
        """What a planner needs to know, were the `merged` pairs one block each."""
        stored, loaded = self.traffic()
        # An operand that comes round again and again, as a channel's scale does, stays in the cache.
        reused = list(filter(self._is_reused, loaded))
        loaded = [e for e in loaded if e not in reused] or loaded
        # Packed weights are no vectors of elements; then what they are multiplied with sets the width.
        others = (
            [e for step in self.steps for e in step.reads] if any(e.dtype.is_integer for e in loaded) else []
        )
        width = self._vector_width([*stored, *loaded]) or self._vector_width(others) or 1
        start = None if self.across or width == 1 else self.start_of_row(width)
        facts, length = self.facts(self.length), self.length if self.length is not None else index(1)
        aligned = start is None or (facts.divides(width, start) and facts.divides(width, length))
        place = self.row[0] * length + self.column
        flat = all(facts.equal(self.position(e), place) for e in (*stored, *loaded))

        runs = self.passes(
            [step for step in self.steps if step.name not in {merge.second for merge in merged}]
        )
        uses = [{e for step in run for e in (*step.reads, *step.writes)} for run in runs]
        held = [e for e in dict.fromkeys((*stored, *loaded)) if sum(e in used for used in uses) > 1]
        low, high = self.outside.bounds(self.rows[0])
        shortest, longest = self.outside.bounds(length)
        return RowShape(
            rows=None if high is None else math.isqrt(max(low or 0, 1) * high),
            length=longest,
            typical_length=None if longest is None else ((shortest or 0) + longest) // 2,
            vector=width,
            aligned=aligned,
            flat=flat,
            read_bytes=sum(e.dtype.bytes for e in loaded if width == 1 or self.is_dense(e, 2)),
            moved_bytes=sum(e.dtype.bytes for e in (*stored, *loaded)),
            held_bytes=sum(e.dtype.bytes for e in held if width == 1 or self.is_dense(e, 2)),
            summed_bytes=sum(
                max(e.dtype.bytes, REGISTER_BYTES)
                for name in self.column_sums
                for e in self.step(name).writes
            ),
            reused_bytes=sum(e.dtype.bytes for e in reused),
            has_variance=any(merge.primitive is Schedule.merge_mean_variance for merge in merged),
            only_stored=all(self.is_only_stored(step) for step in self.steps if step.reduces),
        )
