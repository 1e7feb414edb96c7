"""Read and write sets: which buffers a statement loads and stores."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from looprules.analysis.memo import by_identity
from looprules.tir.nodes import Buffer, Loop, Stmt, Store
from looprules.tir.visit import bodies, loads, own_exprs


class Footprint(NamedTuple):
    """The buffers that a statement may read and write."""

    reads: frozenset[Buffer]
    writes: frozenset[Buffer]

    def touches(self, buffer: Buffer) -> bool:
        return buffer in self.reads or buffer in self.writes

    def clashes(self, other: Footprint) -> list[Buffer]:
        """The buffers that one writes and the other touches."""
        if self.writes.isdisjoint(other.reads) and other.writes.isdisjoint(self.reads | self.writes):
            return []
        shared = (self.writes & (other.reads | other.writes)) | (self.reads & other.writes)
        return sorted(shared, key=lambda buffer: buffer.name)


@by_identity
def footprint(stmt: Stmt) -> Footprint:
    if isinstance(stmt, Loop) and len(stmt.body) == 1 and not loads(stmt.extent):
        return footprint(stmt.body[0])
    inner = joint_footprint([child for body in bodies(stmt) for child in body])
    reads = inner.reads.union([load.buffer for expr in own_exprs(stmt) for load in loads(expr)])
    return Footprint(reads, frozenset({stmt.buffer}) if isinstance(stmt, Store) else inner.writes)


def joint_footprint(stmts: Iterable[Stmt]) -> Footprint:
    reads: set[Buffer] = set()
    writes: set[Buffer] = set()
    for part in map(footprint, stmts):
        reads |= part.reads
        writes |= part.writes
    return Footprint(frozenset(reads), frozenset(writes))
