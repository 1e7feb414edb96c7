"""Finds the temporaries in which an element has one value, however often and by whom it is computed."""

from __future__ import annotations

from looprules.analysis.verify.model.events import Events
from looprules.analysis.verify.model.ownership import iterators_for
from looprules.tir.nodes import Buffer
from looprules.tir.visit import buffers_read, buffers_written, variables


def definitions(events: Events) -> set[Buffer]:
    """Those that one block fills, each element from its own iterators and from buffers that hold still."""
    found: set[Buffer] = set()
    for frame in events.frames:
        block, written = frame.block, buffers_written(frame.block)
        if all(buffer.scope == "global" for buffer in written):
            continue
        data = frame.place.opaque.difference(events.func.params)
        if frame.direct_loops or not data.isdisjoint(variables(block)):
            continue
        inputs = {*buffers_read(block.body)} - {*buffers_written(block.init)} | {*buffers_read(block.init)}
        if any(w.launch == frame.launch for buffer in inputs - found for w in events.writes(buffer)):
            continue
        writes = [write for buffer in written for write in events.writes(buffer)]
        if all(w.frame is frame and iterators_for(w, w).keys() >= set(frame.spatial) for w in writes):
            found.update(written)
    return found
