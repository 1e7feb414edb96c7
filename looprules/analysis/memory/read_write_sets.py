"""Read and write sets: which buffers a statement loads and stores."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from looprules.analysis.memo import by_identity
from looprules.tir.nodes import Buffer, Stmt, Store
from looprules.tir.visit import bodies, loads, own_exprs


@dataclass(frozen=True, slots=True)
class Footprint:
    """The buffers that a statement may read and write."""

    reads: frozenset[Buffer]
    writes: frozenset[Buffer]

    def touches(self, buffer: Buffer) -> bool:
        return buffer in self.reads or buffer in self.writes

    def clashes(self, other: Footprint) -> list[Buffer]:
        """The buffers that one writes and the other touches."""
        shared = (self.writes & (other.reads | other.writes)) | (self.reads & other.writes)
        return sorted(shared, key=lambda buffer: buffer.name)


@by_identity
def footprint(stmt: Stmt) -> Footprint:
    inner = joint_footprint(child for body in bodies(stmt) for child in body)
    reads = {load.buffer for expr in own_exprs(stmt) for load in loads(expr)}
    return Footprint(
        inner.reads | reads, frozenset({stmt.buffer}) if isinstance(stmt, Store) else inner.writes
    )


def joint_footprint(stmts: Iterable[Stmt]) -> Footprint:
    parts = [footprint(stmt) for stmt in stmts]
    reads, writes = (part.reads for part in parts), (part.writes for part in parts)
    return Footprint(frozenset().union(*reads), frozenset().union(*writes))
