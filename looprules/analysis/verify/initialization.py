"""Initialisation check: a temporary is written before it is read, in memory that the reader can see.

The caller counts as one last reader, of every element of each output.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from looprules.analysis.arith.isl_bridge import Point
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.assignments import always_stored
from looprules.analysis.verify.model.context import mentions
from looprules.analysis.verify.model.counterexamples import Instances, search, valid_sizes
from looprules.analysis.verify.model.events import CheckedAccess, Events, in_block
from looprules.analysis.verify.model.ownership import agreeing
from looprules.analysis.verify.model.reaching_stores import provides
from looprules.analysis.verify.model.threads import PRIVATE_AXES, holder, launch_axes, loop_on, threads_of
from looprules.analysis.verify.model.witnesses import (
    Instance,
    conclude,
    doubt_about,
    precedes,
    same_element,
    show_indices,
)
from looprules.analysis.verify.report import Finding, Obligation, worst
from looprules.tir.build import all_of, eq, negate
from looprules.tir.dtypes import DType
from looprules.tir.host import host_int
from looprules.tir.nodes import Buffer, Expr, Let, Load, Loop, PrimFunc, Var
from looprules.tir.signature import outputs

_WHO_HAS_NOT = {"global": "nothing has", "shared": "its thread block has not", "local": "that thread has not"}


def read_claims(events: Events, buffers: Iterable[Buffer], definitions: set[Buffer]) -> Iterator[Obligation]:
    """The elements of `definitions` have one value, whoever computes them."""
    for buffer in buffers:
        reads: dict[str, dict[object, CheckedAccess]] = defaultdict(dict)
        for event in events.by_buffer[buffer]:
            if not event.is_write and buffer not in events.func.params and not _follows_its_init(event):
                text = f"`{buffer.name}` is written before it is read{in_block(event.frame)}"
                reads[text].setdefault((event.element, event.place), event)
        for text, found in reads.items():
            findings = (_Read(event, events).check(buffer in definitions) for event in found.values())
            yield Obligation.of("reads", text, worst(findings))


def output_claims(events: Events) -> Iterator[Obligation]:
    """Leaving part of an output alone may be meant, so that is never refuted, and is no claim if it is read."""
    for buffer in outputs(events.func):
        finding = gap_in(buffer, events)
        if finding is not None:
            reads = (e for e in events.by_buffer[buffer] if not e.is_write and not _follows_its_init(e))
            if any(_Read(event, events).provider() is None for event in reads):
                continue
            finding = replace(finding, status="unknown")
        yield Obligation.of("coverage", f"every element of `{buffer.name}` is written", finding)


@lru_cache(maxsize=8)
def gap_in(output: Buffer, events: Events) -> Finding | None:
    """An element of `output` that the function does not write."""
    return _read_by_caller(output, events).check(is_definition=True)


def is_filled(buffer: Buffer, func: PrimFunc, launch: int) -> bool:
    """Whether one store before the top-level statement `launch` is proved to write all of a global `buffer`."""
    writers = tuple(s for s in func.body[:launch] if isinstance(s, Let) or buffer in footprint(s).writes)
    events = Events(replace(func, body=writers))
    return buffer.scope == "global" and _read_by_caller(buffer, events).provider() is not None


def _read_by_caller(output: Buffer, events: Events) -> _Read:
    place, indices = events.top, tuple(Var(f"i{n}", extent.dtype) for n, extent in enumerate(output.shape))
    for var, extent in zip(indices, output.shape, strict=True):
        place = place.inside(Loop(var, extent, ()))
    end = len(events.func.body)
    caller = CheckedAccess(
        Load(output, indices), False, place, sys.maxsize, end, "global", frame=None, in_init=False
    )
    return _Read(caller, events)


def _follows_its_init(read: CheckedAccess) -> bool:
    """Whether a reduction reads its own accumulator. `coverage.py` shows that the init comes first."""
    frame = read.frame
    if frame is None or read.in_init or not frame.has_domain or not read.is_static:
        return False
    apart = frame.loops_in(frame.bindings[var] for var in frame.reduce) - frame.combined
    apart -= frame.spatial_loops if frame.points else set()
    if any(loop.thread in PRIVATE_AXES[read.buffer.scope] and loop.var in apart for loop in read.place.loops):
        return False
    if mentions(read.local_indices, {*frame.reduce, *frame.reduce_loops}):
        return False
    return read.element in always_stored(frame.block.init)


class _Read:
    def __init__(self, read: CheckedAccess, events: Events) -> None:
        self.events = events
        self.event = read = _in_bounds(read)
        private = PRIVATE_AXES[read.buffer.scope]
        self.axes = {axis: n for axis, n in launch_axes(events, read.launch).items() if axis in private}
        self.run = Instance.at(read.place)
        self.thread, anyone = threads_of(read, self.run, self.axes.items())
        self.runs = self.run.all() & anyone
        self.facts = read.place.facts.with_loops(anyone.ranges)
        self.fresh_in = events.allocated_in.get(read.buffer, frozenset())
        self.writes = [w for w in events.writes(read.buffer) if self._can_see(w)]
        self.candidates = [w for w in (*self.writes, *events.implied[read.buffer]) if self._is_certain(w)]

    def check(self, is_definition: bool) -> Finding | None:
        provider = self.provider()
        # However intricate its indices, a read is safe once earlier launches have written every element.
        is_written = provider or is_filled(self.event.buffer, self.events.func, self.event.launch)
        findings = [] if is_written else [self._unwritten()]
        if self.axes and not is_definition and not any(findings):
            findings += [self._overwritten(write, provider) for write in self.writes]
        return worst(findings)

    def provider(self) -> CheckedAccess | None:
        """A store that the simplifier proves to write all that is read."""
        for write in self.candidates:
            if provides(write, self.event, self._pins(write), self.facts):
                return write
        return None

    def _can_see(self, write: CheckedAccess) -> bool:
        """Local and shared memory do not outlive a launch."""
        if write.launch == self.event.launch or write.buffer.scope == "global":
            return True
        return not (self.events.func.is_scheduled or self.axes or launch_axes(self.events, write.launch))

    def _is_certain(self, write: CheckedAccess) -> bool:
        """Whether `write` happens, and to a known element, whenever the read does."""
        choices, frame = write.place.choices, write.frame
        skipped = frame.place.ranges.keys() - write.place.ranges.keys() if frame and write.in_init else set()
        if not skipped.isdisjoint(self.event.place.ranges):
            return False  # within the reduce loops, only the init's own step counts
        return (
            write.is_static and self._can_see(write) and self.event.place.choices[: len(choices)] == choices
        )

    def _pins(self, write: CheckedAccess) -> dict[Var, Expr]:
        """The values that the loops of `write` have in the reader's thread."""
        loops = {axis: holder(write, axis) for axis in self.axes}
        return {loop.var: self.thread[axis] for axis, loop in loops.items() if loop}

    def _earlier(self, write: CheckedAccess, run: Instance) -> Instances:
        """The runs of `write` that store the reader's element before it is read."""
        before = precedes(run, self.run, on_a_tie=write.serial < self.event.serial)
        return run.all(self.fresh_in).where(same_element(write, run, self.event, self.run), before)

    def _same_thread(self, write: CheckedAccess, run: Instance) -> Expr:
        return all_of(eq(run.names[var], value) for var, value in self._pins(write).items())

    def _describe(self, point: Point) -> str:
        event = self.event
        element = show_indices(event.buffer.name, event.indices, point)
        if event.launch == len(self.events.func.body):
            return f"the caller may read {element}"
        extra = (
            f"{axis}={host_int(e, point.values)}"
            for axis, e in self.thread.items()
            if not loop_on(event, axis)
        )
        return f"{event} reads {element} at {', '.join((self.run.describe(point), *extra))}"

    def _unwritten(self) -> Finding | None:
        own = []
        for write in self.candidates:
            run = Instance.another(write.place, self.fresh_in)
            own.append(self._earlier(write, run).where(self._same_thread(write, run)))
        who = _WHO_HAS_NOT[self.event.buffer.scope]
        answer = search(valid_sizes(self.events.func), self.runs, own)
        doubt = doubt_about(self.event, *(write for write in self.writes if not self._is_certain(write)))
        return conclude(
            self.events.func, answer, lambda point: f"{self._describe(point)}, but {who} written it", doubt
        )

    def _overwritten(self, write: CheckedAccess, provider: CheckedAccess | None) -> Finding | None:
        """Whether another thread's `write` comes last, so that the program means a value that this one lacks."""
        read = self.event
        around = provider.place.common_loops(read.place) if provider else self.fresh_in
        if any(var not in write.place.ranges for var in around):
            return None  # it comes before the provider, or after the read
        pins = {
            var: value for var, value in self._pins(write).items() if var not in around or var is not value
        }
        if not pins or agreeing(write, read, pins, around, self.facts) == pins.keys():
            return None
        run = Instance.another(write.place, around)
        foreign = self._earlier(write, run).where(negate(self._same_thread(write, run)))
        repairs = []
        for other in self.candidates:
            again = Instance.another(other.place, self.fresh_in)
            later = precedes(run, again, on_a_tie=write.serial < other.serial)
            repairs.append(self._earlier(other, again).where(self._same_thread(other, again), later))

        def explain(point: Point) -> str:
            return (
                f"{self._describe(point)}, but another thread wrote it last: {write} at {run.describe(point)}"
            )

        answer = search(valid_sizes(self.events.func), self.runs & foreign, repairs)
        return conclude(self.events.func, answer, explain, doubt_about(read, *self.writes))


def _in_bounds(read: CheckedAccess) -> CheckedAccess:
    """`read`, with a loop over the whole dimension in place of each index that comes from data."""
    place, indices = read.place, list(read.element.indices)
    for n, extent in enumerate(read.buffer.shape):
        if not place.is_static(indices[n]):
            indices[n] = anywhere = Var("loaded", DType.INT64)
            place = place.undecided().inside(Loop(anywhere, extent, ()))
    return (
        read if place is read.place else replace(read, element=Load(read.buffer, tuple(indices)), place=place)
    )
