"""A binary search, written out as IR."""

from __future__ import annotations

from collections.abc import Callable

from looprules.analysis.arith.facts import Facts
from looprules.primitives.indexed.new_stages import store
from looprules.tir.build import binary, cast, const, index
from looprules.tir.dtypes import DType
from looprules.tir.nests import guarded
from looprules.tir.nodes import Alloc, Body, Buffer, Expr, Let, Load, Loop, Var

# No array has more elements than this many bits can count.
MAX_SIZE_BITS = 44
# A search settles this many bits with loads that are all in flight together.
SEARCH_BITS = 3


def bits_of(count: Expr, facts: Facts) -> int:
    """How many bits hold every number from 0 to `count`."""
    most = facts.bounds(count)[1]
    return min(MAX_SIZE_BITS if most is None else max(most, 1).bit_length(), MAX_SIZE_BITS)


def count_leading(count: Expr, holds: Callable[[Expr], Expr], facts: Facts) -> tuple[Body, Load]:
    """Binary search, a few levels at a time: how many of `range(count)` satisfy `holds`, if those all come first.

    Whatever the data, the result is at most `count`, and no smaller for a condition that holds of more.
    """
    levels = -(-bits_of(count, facts) // SEARCH_BITS)
    dtype = DType.INT32 if levels * SEARCH_BITS < DType.INT32.bits - 1 else DType.INT64
    found, passed = (Load(Buffer(name, (), dtype, "local"), ()) for name in ("found", "passed"))
    level, probe, stride = Var("level"), Var("probe"), Var("stride", dtype)
    at = binary("min", found + (probe + 1) * stride, count) - 1
    probes = Loop(
        probe, index((1 << SEARCH_BITS) - 1), (store(passed, passed + cast(dtype, holds(at))),), "unroll"
    )
    descend = (
        Let(stride, binary("<<", const(1, dtype), (levels - 1 - level) * SEARCH_BITS)),
        Alloc(passed.buffer),
        store(passed, 0),
        probes,
        store(found, binary("min", found + passed * stride, count)),
    )
    search = guarded(facts.simplify(count > 0), (Loop(level, index(levels), descend),))
    return (Alloc(found.buffer), store(found, 0), *search), found
