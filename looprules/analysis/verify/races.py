"""Data-race check: no two threads touch an element, one of them to write it, with no barrier in between.

Lowering puts barriers between the thread loops of a block or a cluster, so there only the iterations of one
loop can race. Nothing orders the blocks of a grid, so any two accesses of a launch can race across it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from looprules.analysis.arith.isl_bridge import Point
from looprules.analysis.patterns.indexed.match_atomic import is_atomic
from looprules.analysis.verify.model.counterexamples import Instances, search, valid_sizes
from looprules.analysis.verify.model.events import CheckedAccess, Events
from looprules.analysis.verify.model.ownership import agreeing
from looprules.analysis.verify.model.threads import PRIVATE_AXES, launch_axes, loop_on, threads_of
from looprules.analysis.verify.model.witnesses import (
    Instance,
    conclude,
    doubt_about,
    same_element,
    show_indices,
)
from looprules.analysis.verify.report import Finding, Obligation, worst
from looprules.tir.build import any_of, binary, index
from looprules.tir.distinct import promised_by
from looprules.tir.nodes import BLOCK_AXES, GRID_AXES, Buffer, Expr, Loop, ThreadAxis, Var


def race_claims(events: Events, definitions: set[Buffer]) -> Iterator[Obligation]:
    """The elements of `definitions` have one value, whoever computes them."""
    for buffer, everywhere in events.by_buffer.items():
        launches: dict[int, list[CheckedAccess]] = defaultdict(list)
        for event in everywhere:
            launches[event.launch].append(event)
        for launch, group in launches.items():
            if any(event.is_write for event in group):
                yield from _claims(events, buffer, launch, _distinct(group), buffer in definitions)


def _distinct(group: Sequence[CheckedAccess]) -> list[CheckedAccess]:
    """One of each set of accesses that touch the same elements in the same iterations, writes first."""
    found: dict[object, CheckedAccess] = {}
    for event in sorted(group, key=lambda event: (not event.is_write, event.in_init)):
        found.setdefault(
            (event.element, event.frame, event.audience, event.place.guards, *event.place.ranges), event
        )
    return list(found.values())


def _claims(
    events: Events, buffer: Buffer, launch: int, group: list[CheckedAccess], is_definition: bool
) -> Iterator[Obligation]:
    fresh_in = events.allocated_in.get(buffer, frozenset())
    grid = [(axis, n) for axis, n in launch_axes(events, launch).items() if axis in GRID_AXES]
    grid = [(axis, n) for axis, n in grid if not ((loop := loop_on(group[0], axis)) and loop.var in fresh_in)]
    if grid and buffer.scope == "global":
        findings = (_across_the_grid(events, a, b, grid) for a, b in _pairs(group))
        yield Obligation.of(
            "races",
            f"the thread blocks of launch {launch + 1} do not race on `{buffer.name}`",
            worst(findings),
        )

    for loop in {loop.var: loop for event in group if event.is_write for loop in event.place.loops}.values():
        if loop.kind in ("serial", "unroll") or loop.var in fresh_in:
            continue
        if loop.thread in GRID_AXES or loop.thread in PRIVATE_AXES[buffer.scope]:
            continue
        inside = [event for event in group if loop.var in event.place.ranges]
        if is_definition and loop.thread:
            # An inner loop on the same axis shares a copy out among all threads, between barriers.
            inside = [event for event in inside if loop_on(event, loop.thread) is loop]
        findings = (_within(events, a, b, loop) for a, b in _pairs(inside) if not _is_combined(a, b, loop))
        text = (
            f"the iterations of `{loop.var.name}` ({loop.thread or loop.kind}) do not race on `{buffer.name}`"
        )
        yield Obligation.of("races", text, worst(findings))


def _pairs(group: Sequence[CheckedAccess]) -> Iterator[tuple[CheckedAccess, CheckedAccess]]:
    return ((a, b) for n, a in enumerate(group) if a.is_write for b in group[n:] if not _is_harmless(a, b))


def _is_harmless(a: CheckedAccess, b: CheckedAccess) -> bool:
    """Whether they are one block's atomic update, or its store that `T.distinct` promises never to meet."""
    if a.frame is None or a.frame is not b.frame:
        return False
    is_promised = a.element == b.element and promised_by(a.element.indices, a.frame.block.body) is not None
    return is_promised or is_atomic(a.frame.block)


def _is_combined(a: CheckedAccess, b: CheckedAccess, loop: Loop) -> bool:
    return a.frame is b.frame and a.frame is not None and a.frame.combines(loop.var, a.buffer)


def _within(events: Events, write: CheckedAccess, other: CheckedAccess, loop: Loop) -> Finding | None:
    order = list(write.place.ranges)
    outer = order[: order.index(loop.var)]
    if write.place.facts.prove(write.place.ranges[loop.var] <= 1):
        return None
    if agreeing(write, other, {loop.var: loop.var}, outer, other.place.facts):
        return None
    first, second = Instance.at(write.place), Instance.another(other.place, outer)
    apart = Instances({}, (binary("!=", loop.var, second.names[loop.var]),))
    finding = _collision(events, write, first, other, second, apart)
    if finding and loop.thread in BLOCK_AXES and write.buffer.scope == "shared":
        way_out = "a barrier inside one thread loop is not supported: end the loop between the two, and start another"
        return replace(finding, reason=f"{finding.reason}\n\nTVM may add a barrier there, but {way_out}")
    return finding


def _across_the_grid(
    events: Events, write: CheckedAccess, other: CheckedAccess, grid: list[tuple[ThreadAxis, Expr]]
) -> Finding | None:
    grid = [(axis, extent) for axis, extent in grid if extent != index(1)]
    ours, any_of_ours = threads_of(write, Instance.at(write.place), grid)
    theirs, _ = threads_of(other, Instance.at(other.place), grid)
    wanted = {var: theirs[axis] for axis, var in ours.items() if isinstance(var, Var)}
    if not grid or (
        len(wanted) == len(grid) and agreeing(write, other, wanted, (), other.place.facts) == wanted.keys()
    ):
        return None
    first, second = Instance.at(write.place), Instance.another(other.place)
    theirs, any_of_theirs = threads_of(other, second, grid)
    differ = any_of(binary("!=", ours[axis], theirs[axis]) for axis in ours)
    return _collision(events, write, first, other, second, (any_of_ours & any_of_theirs).where(differ))


def _collision(
    events: Events,
    write: CheckedAccess,
    first: Instance,
    other: CheckedAccess,
    second: Instance,
    apart: Instances,
) -> Finding | None:
    both = (first.all() & second.all() & apart).where(same_element(write, first, other, second))

    def explain(point: Point) -> str:
        element = show_indices(write.buffer.name, write.indices, point)
        verb = "writes" if other.is_write else "reads"
        return (
            f"{write} writes {element} at {first.describe(point)}, "
            f"and {other} {verb} it at {second.describe(point)}"
        )

    return conclude(events.func, search(valid_sizes(events.func), both), explain, doubt_about(write, other))
