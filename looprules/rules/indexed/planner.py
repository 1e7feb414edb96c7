"""Plans for scatters and segments. The data is unknown, so each must bear the worst skew. Pure arithmetic."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.indexed.match_atomic import atomic_updates
from looprules.analysis.patterns.indexed.match_scatter import Scatter
from looprules.analysis.patterns.indexed.match_segments import Segments
from looprules.primitives.indexed.sort import MAX_DIGIT_BITS
from looprules.rules.indexed.plan import ScatterPlan
from looprules.rules.rows.plan import RowPlan, ceil_div, ceil_power, floor_power
from looprules.target import MAX_THREADS, VECTOR_BYTES, WARP, Target
from looprules.tir.build import index, product
from looprules.tir.nodes import Expr
from looprules.tir.visit import loads, variables

# Threads of a block. Segments are uneven, and a block holds its place until its longest one is done.
BLOCK = 128
# Plans take a size with no bound to be this large.
TYPICAL_SIZE = 1 << 16
# Comparing all pairs of this many items takes about as long as the launches that it saves.
MAX_PAIRWISE_STORES, MAX_RANKED = 1024, 6144
# One thread block copies a row up to this long in a few steps.
MAX_PAIRWISE_COLUMNS = 1 << 14
# A block's own copy of the bins pays once it takes this many items.
MIN_ITEMS_PER_BLOCK = 4096
# A segment whose length nothing tells is taken to be this long.
TYPICAL_LENGTH = 32
# A thread takes at least this many steps of a typical segment, and at most this many of any.
MIN_STEPS, MAX_STEPS = 2, 64
# Loads that a thread has in flight.
MIN_UNROLL, UNROLL = 4, 8


def typical(size: Expr, facts: Facts) -> int:
    low, high = facts.bounds(size)
    return (
        TYPICAL_SIZE
        if high is None or high >= 1 << 40
        else max(math.isqrt(max(low or 0, high // 8) * high), 1)
    )


def plan_scatter(scatter: Scatter, is_filled: bool, target: Target) -> ScatterPlan:
    """`is_filled` says that the targets are first set to a constant, so every key has to be visited anyway."""
    facts, columns = scatter.outside, product(scatter.columns.values())
    items, width = typical(scatter.count, facts), typical(columns, facts)
    # Whole rows of a literal go faster in vectors.
    if not isinstance(atomic_updates(scatter.block), str) and not (scatter.overwrites and width >= WARP):
        blocks = min(
            items * width // MIN_ITEMS_PER_BLOCK, target.multiprocessors * resident_copies(scatter, target)
        )
        return ScatterPlan("shared", blocks) if blocks > 1 else ScatterPlan("atomic")
    if scatter.overwrites:
        is_small = facts.prove(scatter.count <= MAX_PAIRWISE_STORES) and width <= MAX_PAIRWISE_COLUMNS
        return ScatterPlan("pairwise" if is_small else "table")
    sparse = not is_filled and items < typical(scatter.keys, facts)
    return ScatterPlan("sort", 0, 0 if facts.prove(scatter.count <= MAX_RANKED) else MAX_DIGIT_BITS, sparse)


def resident_copies(scatter: Scatter, target: Target) -> int:
    """How many blocks that each keep a copy of the target fit a multiprocessor."""
    (element, *others), facts = scatter.updates, scatter.outside
    size = facts.bounds(product(element.buffer.shape))[1]
    if others or scatter.overwrites or element.dtype.is_float or size is None:
        return 0
    return min(
        target.shared_bytes // max(size * element.dtype.bytes, 1), target.resident_threads // MAX_THREADS
    )


@dataclass(frozen=True)
class SegmentShape:
    """All that the planner knows of segments.

    Attributes:
        rows: about how many segments there are.
        vectors: the accesses that one step of a segment makes side by side.
        vector: the elements in each.
        multiple: a power of two that divides the innermost columns.
        steps: about how many steps all segments have together.
        across: whether neighbouring columns, and not steps, are neighbours in memory.
        is_shared: whether threads may share the steps of a segment.
        is_placed: whether long segments can be cut into pieces.
    """

    rows: int
    vectors: int
    vector: int
    multiple: int
    steps: int
    across: bool
    is_shared: bool
    is_placed: bool


def segment_shape(segments: Segments) -> SegmentShape:
    facts, place = segments.outside, segments.placement
    rows, width = (typical(product(part.values()), facts) for part in (segments.rows, segments.columns))
    last, extent = next(reversed(segments.columns.items()), (None, index(1)))
    terms = [e for e in loads(segments.body) if {segments.step, last} <= set(variables(e))]
    across = width > 1 and all(last in variables(e.indices[-1]) for e in terms[:1])
    multiple = next(n for n in (16, 8, 4, 2, 1) if facts.divides(n, extent))
    vector = (
        min(VECTOR_BYTES // max(e.dtype.bytes for e in terms or segments.targets), multiple) if across else 1
    )
    steps = typical(place.size, facts) if place else rows * TYPICAL_LENGTH
    is_shared = segments.reduction is not None
    return SegmentShape(
        rows, ceil_div(width, vector), vector, multiple, steps, across, is_shared, is_shared and bool(place)
    )


def plan_segments(shape: SegmentShape, target: Target) -> RowPlan:
    team, length = 1, ceil_div(shape.steps, shape.rows)
    if shape.is_shared:
        # Where steps are neighbours in memory, a team reads them together. Otherwise it only fills the chip.
        most = min(floor_power(length // MIN_STEPS), BLOCK if shape.vectors == 1 else WARP)
        team = min(most, max(1 if shape.across else WARP, _filling(shape.rows * shape.vectors, target)))
    is_brief = shape.steps * shape.vectors < MAX_STEPS * target.multiprocessors * target.resident_threads
    chunk = team * (MAX_STEPS // 2 if is_brief or not shape.across else MAX_STEPS)
    # No segment is worth three more launches unless it can be much longer than a piece.
    is_split = shape.is_placed and shape.steps > 4 * chunk
    steps = min(max(floor_power(length // team), MIN_UNROLL if shape.across else 1), UNROLL)
    return replace(_with_team(team, shape.vector), steps=steps, chunk=chunk if is_split else 0)


def plan_pieces(plan: RowPlan, shape: SegmentShape, target: Target) -> tuple[int, list[RowPlan]]:
    """The fan in which pieces are combined, and plans for the kernels that reduce and combine them."""
    slots = max(shape.steps // plan.chunk, 1)
    team = max(_filling(slots * shape.vectors, target), 1 if shape.across else plan.threads)
    pieces = _with_team(min(team, floor_power(plan.chunk // UNROLL), BLOCK), plan.vector)
    team = min(team, floor_power(slots // UNROLL), WARP)
    fan = 0 if slots <= team * MAX_STEPS else floor_power(math.isqrt(slots))
    team = min(max(team, 2 * fan // MAX_STEPS), WARP)
    return fan, [pieces, *[_with_team(team, plan.vector)] * (2 if fan else 1)]


def _filling(points: int, target: Target) -> int:
    """The threads for each point with which they take half of what the chip holds."""
    return ceil_power(target.multiprocessors * target.resident_threads // 2 // max(points, 1))


def _with_team(team: int, vector: int) -> RowPlan:
    return RowPlan(team, max(BLOCK // team, 1), vector, "stream", UNROLL)
