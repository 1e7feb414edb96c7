"""How many bytes a launch must move: each element of global memory that it touches, once each way."""

from __future__ import annotations

from collections.abc import Iterable

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.accesses import Access, accesses
from looprules.tir.build import fold, index, product
from looprules.tir.nodes import Buffer, Expr, Stmt
from looprules.tir.visit import variables


def bytes_moved(nest: Stmt, facts: Facts) -> tuple[Expr, Expr]:
    """What `nest` reads of memory that it did not write first, and what it writes."""
    reads: dict[Buffer, list[Access]] = {}
    writes: dict[Buffer, list[Access]] = {}
    for access in accesses(nest):
        if access.buffer.scope == "global" and (access.is_write or access.buffer not in writes):
            (writes if access.is_write else reads).setdefault(access.buffer, []).append(access)

    def total(groups: dict[Buffer, list[Access]]) -> Expr:
        each = (_elements(buffer, found, facts) * buffer.dtype.bytes for buffer, found in groups.items())
        return facts.simplify_index(sum(each, index(0)))

    return total(reads), total(writes)


def _elements(buffer: Buffer, found: Iterable[Access], facts: Facts) -> Expr:
    """The whole buffer, unless the accesses are too few to cover it, as in a slice or a gather."""
    whole, count = product(buffer.shape), index(0)
    for access in {access.load: access for access in found}.values():
        used = set(variables(access.load))
        extents = [extent for var, extent in access.context.local.items() if var in used]
        if any(set(variables(extent)) & {*access.ranges, *access.context.local} for extent in extents):
            return whole
        count += product(extents)
    return facts.simplify_index(fold("min", whole, count))
