"""Multi-buffering: a copy of a shared tile for each stage of a pipeline, or for each team of warps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.cuda_emit.threads.accesses import touches
from looprules.tir.build import index
from looprules.tir.nodes import Body, Buffer, Expr
from looprules.tir.visit import replace_buffers


def replicas(buffers: Iterable[Buffer], count: int) -> dict[Buffer, Buffer]:
    """For each buffer, one that holds `count` of it."""
    return {buffer: replace(buffer, shape=(index(count), *buffer.shape)) for buffer in buffers}


def in_replica(body: Body, copies: Mapping[Buffer, Buffer], which: Expr) -> Body:
    return replace_buffers(body, copies, lambda element: (which, *element.indices))


def shared_written(body: Body) -> list[Buffer]:
    written = (touch.element.buffer for touch in touches(body, Facts()) if touch.writes)
    return list(dict.fromkeys(buffer for buffer in written if buffer.scope == "shared"))
