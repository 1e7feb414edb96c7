"""A block as the verifier sees it: its bindings over the loops around it, and what each loop is for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from looprules.analysis.index_maps.iter_map import invert
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.analysis.patterns.match_scan import Scan, match_scan
from looprules.analysis.verify.model.context import Place, covers_once, mentions
from looprules.tir.build import all_of, in_range, index
from looprules.tir.nests import first_step
from looprules.tir.nodes import GRID_AXES, Block, BlockIter, Buffer, Expr, Loop, Var
from looprules.tir.visit import buffers_read, buffers_written, variables


@dataclass(frozen=True, eq=False)
class Frame:
    """`block`, standing at `outside` in the top-level statement number `launch`, inside the block `parent`."""

    block: Block
    outside: Place
    launch: int
    parent: Frame | None

    def is_within(self, other: Frame) -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))

    @cached_property
    def place(self) -> Place:
        """Where the predicate holds."""
        return self.outside.under(self.block.predicate)

    @cached_property
    def bindings(self) -> dict[Var, Expr]:
        return {it.var: self.place.resolve(it.value) for it in self.block.iters}

    @cached_property
    def extents(self) -> dict[Var, Expr]:
        place = replace(self.place, values={**self.place.values, **self.bindings})
        return {it.var: place.resolve(it.extent) for it in self.block.iters}

    @cached_property
    def spatial(self) -> list[Var]:
        return [it.var for it in self.block.iters if it.kind != "reduce"]

    @cached_property
    def reduce(self) -> list[Var]:
        return [it.var for it in self.block.iters if it.kind == "reduce"]

    @cached_property
    def is_static(self) -> bool:
        return all(self.place.is_static(e) for it in self.block.iters for e in (it.value, it.extent))

    @property
    def has_domain(self) -> bool:
        """Whether there is a domain to cover: nothing is claimed of an opaque iterator."""
        return self.is_static and all(it.kind != "opaque" for it in self.block.iters)

    @cached_property
    def in_domain(self) -> Expr:
        return all_of(in_range(self.bindings[var], extent) for var, extent in self.extents.items())

    @cached_property
    def is_trusted(self) -> bool:
        """Whether the iterators are proved to stay within their declared extents."""
        return self.is_static and self.place.facts.prove(self.in_domain)

    def loops_in(self, exprs: Iterable[Expr]) -> set[Var]:
        return {var for expr in exprs for var in variables(expr) if var in self.place.ranges}

    @cached_property
    def spatial_loops(self) -> set[Var]:
        return self.loops_in(self.bindings[var] for var in self.spatial)

    @cached_property
    def direct_loops(self) -> set[Var]:
        """The loops that the body uses, but not through an iterator."""
        used = variables(self.block.init + self.block.body)
        return self.loops_in(map(self.place.resolve, used))

    @cached_property
    def reduce_loops(self) -> set[Var]:
        """The loops that move the reduction on and leave the spatial point where it is."""
        moving = self.loops_in(self.bindings[var] for var in self.reduce) - self.spatial_loops
        order = list(self.place.ranges)
        inner = order[min(map(order.index, moving), default=len(order)) :]
        # A loop of one step may have been simplified out of the bindings.
        idle = {var for var in order if var not in self.spatial_loops and self.place.ranges[var] == index(1)}
        return moving | {var for var in inner if var in idle and var not in self.direct_loops}

    @cached_property
    def points(self) -> Place | None:
        """The spatial points alone, if their loops can be told from those of the reduction."""
        place = self.place.without(self.reduce_loops)
        if not self.reduce_loops and not all(self.place.facts.equal(self.extents[v], 1) for v in self.reduce):
            return None
        # A spatial loop may shift the reduce bindings, but then it must not move while the point stands still.
        if in_both := self.spatial_loops & self.loops_in(self.bindings[var] for var in self.reduce):
            values = [self.bindings[var] for var in self.spatial]
            if (
                not in_both
                <= invert(values, place.ranges, self.spatial, place.base, all_of(place.guards)).keys()
            ):
                return None
        return None if mentions(place.ranges.values(), self.reduce_loops) else place

    @cached_property
    def scan(self) -> Scan | None:
        return match_scan(self.block, self.outside.local_facts)

    def combines(self, loop: Var, buffer: Buffer) -> bool:
        """Whether `buffer` holds state that is `combined` over `loop`. The outputs of a scan are not."""
        return loop in self.combined and not (
            self.scan and any(e.buffer is buffer for e in self.scan.outputs)
        )

    @cached_property
    def combined(self) -> set[Var]:
        """The reduce loops whose threads or vector elements lowering gives a partial result each, and then combines."""
        loops = [loop for loop in self.place.loops if loop.var in self.reduce_loops and loop.kind != "serial"]
        if loops and self.scan:
            return {
                loop.var
                for loop in loops
                if loop.thread not in GRID_AXES and (self.scan.merge or not loop.thread)
            }
        reduction = match_reduction(self.block, self.outside.local_facts) if loops else None
        if reduction is None or reduction.ordered:
            return set()
        return {loop.var for loop in loops if loop.thread not in GRID_AXES}

    @cached_property
    def init_stands_apart(self) -> bool:
        """Whether the init acts as if it ran before the reduce loops, as it does when they are empty."""
        loops = [loop for loop in self.place.loops if loop.var in self.reduce_loops]
        if self.points is None or not self.has_domain:
            return False
        if any(loop.thread and loop.var not in self.combined for loop in loops):
            return False
        inputs = set(buffers_read(self.block.init)) - set(buffers_written(self.block))
        return not loops or inputs.isdisjoint(footprint(loops[0]).writes)

    def body_place(self) -> Place:
        return self._enter(self.place, self.block.iters)

    def first_step_place(self) -> Place:
        """Where the init runs, word for word."""
        return self.body_place().under(first_step(self.block.iters))

    def init_place(self) -> Place:
        """Where the init runs, once for each spatial point."""
        if not self.init_stands_apart or self.points is None:
            return self.first_step_place()
        zeros = dict.fromkeys(self.reduce_loops, index(0))
        place = replace(self.points, values={**self.points.values, **zeros})
        place = self._enter(place, [it for it in self.block.iters if it.kind != "reduce"])
        for var in self.reduce:
            place = place.naming(var, index(0))
        return place

    def box_place(self) -> Place | None:
        """Each declared spatial point, if the block covers its domain and leaves its results for all to see.

        This describes the init when one loop moves both a spatial and a reduce iterator.
        """
        loops, place = self.loops_in(self.bindings.values()), self.place
        is_private = any(buffer.scope != "global" for buffer in buffers_written(self.block))
        if (
            not self.has_domain
            or self.direct_loops
            or (is_private and any(loop.thread for loop in place.loops))
        ):
            return None
        if not covers_once(place, loops, list(self.bindings.values()), list(self.extents.values())):
            return None
        place = replace(place.without(loops), entry=None, local_values=place.values)
        for var in self.spatial:
            place = place.inside(Loop(var, self.extents[var], ()))
        for var in self.reduce:
            place = place.naming(var, index(0))
        return place

    def _enter(self, entry: Place, iters: Iterable[BlockIter]) -> Place:
        place = replace(entry, entry=entry, local_ranges={}, local_guards=(), local_values=entry.values)
        if not self.is_trusted:
            for it in iters:
                place = place.naming(it.var, it.value)
            return place
        ranges = {it.var: entry.resolve(it.extent) for it in iters}
        return replace(
            place, values={**entry.values, **{v: self.bindings[v] for v in ranges}}, local_ranges=ranges
        )
