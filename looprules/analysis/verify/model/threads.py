"""Which threads run a statement, and which of them see a buffer."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache, reduce
from typing import get_args

from looprules.analysis.verify.model.counterexamples import Instances
from looprules.analysis.verify.model.events import CheckedAccess, Events
from looprules.analysis.verify.model.witnesses import Instance
from looprules.tir.build import fold, index
from looprules.tir.nodes import GRID_AXES, Expr, Loop, Scope, ThreadAxis, Var
from looprules.tir.visit import variables

ALL_AXES: tuple[ThreadAxis, ...] = get_args(ThreadAxis)
# The axes along which each thread has a copy of its own of a buffer.
PRIVATE_AXES: dict[Scope, tuple[ThreadAxis, ...]] = {
    "global": (),
    "shared": (*GRID_AXES, "clusterRank"),
    "local": ALL_AXES,
}


@lru_cache(maxsize=8)
def launch_axes(events: Events, launch: int) -> dict[ThreadAxis, Expr]:
    """How many threads a launch has along each axis: enough for the longest loop bound to it."""
    extents: dict[ThreadAxis, dict[Expr, None]] = {}
    for loop, place in events.loops[launch]:
        if loop.thread:
            extent = place.inside(loop).ranges[loop.var]
            if any(var in place.ranges for var in variables(extent)):
                most = place.facts.bounds(extent)[1]
                extent = Var("threads") if most is None else index(most)
            extents.setdefault(loop.thread, {})[extent] = None
    return {axis: reduce(lambda a, b: fold("max", a, b), found) for axis, found in extents.items()}


def loop_on(event: CheckedAccess, axis: ThreadAxis) -> Loop | None:
    """The innermost loop around `event` that is bound to `axis`."""
    return next((loop for loop in reversed(event.place.loops) if loop.thread == axis), None)


def threads_of(
    event: CheckedAccess, run: Instance, axes: Iterable[tuple[ThreadAxis, Expr]]
) -> tuple[dict[ThreadAxis, Expr], Instances]:
    """A thread in which `run` happens, and the range of the new variables that stand for "any"."""
    thread: dict[ThreadAxis, Expr] = {}
    ranges: dict[Var, Expr] = {}
    for axis, extent in axes:
        if loop := loop_on(event, axis):
            thread[axis] = run.names[loop.var]
        elif axis in PRIVATE_AXES[event.audience]:
            thread[axis] = anyone = Var(axis)
            ranges[anyone] = extent
        else:
            thread[axis] = index(0)
    return thread, Instances(ranges)


def holder(write: CheckedAccess, axis: ThreadAxis) -> Loop | None:
    """The loop whose thread alone gets what `write` stores, or None if all along `axis` do."""
    loop = loop_on(write, axis)
    return None if loop is None or (write.frame and write.frame.combines(loop.var, write.buffer)) else loop
