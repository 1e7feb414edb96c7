"""From the shape of a group and the target to a plan, by occupancy and bytes in flight. Pure arithmetic."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from statistics import fmean

from looprules.rules.rows.plan import (
    MAX_STEPS,
    SCRATCH_BYTES,
    RowPlan,
    RowShape,
    ceil_div,
    ceil_power,
    floor_power,
    shared_bytes,
)
from looprules.target import BANK_BYTES, CACHE_LINE, MAX_THREADS, PORTABLE_CLUSTER, VECTOR_BYTES, WARP, Target

# Bandwidth is bytes in flight over latency: each thread asks for this much before it uses any.
BYTES_IN_FLIGHT = 64
# Smaller blocks hit the limit on resident blocks, and larger ones idle longer at their barriers.
MIN_BLOCK, USUAL_BLOCK, MAX_BLOCK = 128, 256, 512
# A cluster's barrier costs about as much as this many vectors do.
MIN_CLUSTER_VECTORS = 2048
# With this many blocks' rows in shared memory, some load while the others compute and store.
RESIDENT_BLOCKS = 3
# This many blocks for each multiprocessor all run at once. A few more would wait, then run on an idle chip.
ONE_WAVE = 4
# Up to this length, the two ragged ends of an odd row cost more than going through shared memory.
MAX_STAGED_LENGTH = 1024
# The most that one thread computes of a staged row, and its best share of the tiles, in and out together.
STAGED_ELEMENTS, STAGED_BYTES = 40, 128
# Staging pays only in a kernel with this many elements for each multiprocessor.
MIN_STAGED_ELEMENTS = 16 * 1024
# The most of a window that a thread loads at once.
WINDOW_BYTES = 256


def plan_rows(shape: RowShape, target: Target) -> RowPlan:
    """For rows that are contiguous in memory."""
    if (
        shape.length
        and shape.flat
        and not shape.aligned
        and is_worth_staging(shape.rows, shape.length, target)
    ):
        plan = _plan_staged(shape, shape.length)
        if shared_bytes(plan, shape, across=False) * RESIDENT_BLOCKS <= target.shared_bytes - SCRATCH_BYTES:
            # Left to itself the compiler saves registers, and loads a row's weights again for each row.
            return replace(plan, resident=target.resident_threads // MIN_BLOCK // 2)
    return plan_unstaged_rows(shape, target)


def plan_unstaged_rows(shape: RowShape, target: Target) -> RowPlan:
    if shape.length is None:
        return plan_streamed(shape, USUAL_BLOCK)
    vector = _vector(shape, shape.length)
    vectors = ceil_div(shape.length, vector)
    plan = share_row(shape, vectors, vector, 1, target)
    if shape.has_variance and shape.held_bytes:
        plan = _plan_three_passes(shape, plan, vectors, target)
    elif (
        shape.only_stored
        and not shape.aligned
        and plan.hold == "registers"
        and plan.threads == MAX_BLOCK
        and plan.cluster == 1
    ):
        plan = plan_streamed(shape, USUAL_BLOCK)  # A piece's ragged ends would hold up a large block.
    return replace(plan, chunk=plan.chunk * vector) if plan.chunk else _fill_block(plan, shape, target)


def _plan_three_passes(shape: RowShape, plan: RowPlan, vectors: int, target: Target) -> RowPlan:
    """Amends the plan of a layer norm, which has more instructions and barriers for each byte than other chains."""
    room = target.shared_bytes - SCRATCH_BYTES
    if plan.hold == "shared" and shared_bytes(plan, shape, across=False) > room // 2:
        # A block that is alone on its multiprocessor cannot load while it computes, so a second read costs less.
        return _in_pieces(
            replace(plan_streamed(shape, USUAL_BLOCK), vector=plan.vector), shape.rows or 1, vectors, target
        )
    typical_slice = (shape.typical_length or 0) * shape.held_bytes // plan.cluster
    can_halve = plan.hold == "shared" and 1 < plan.cluster <= min(target.max_cluster, PORTABLE_CLUSTER) // 2
    if can_halve and not shape.aligned and room // 5 < typical_slice <= room // 4:
        # Its last pass waits for misaligned weights, and twice as many blocks overlap those waits better.
        return replace(plan, threads=MIN_BLOCK, cluster=plan.cluster * 2)
    is_ragged_class = not shape.aligned and shape.typical_length != shape.length
    if (
        is_ragged_class
        and plan.hold == "registers"
        and plan.cluster == 1
        and plan.threads >= USUAL_BLOCK
        and _is_plenty(shape.rows, MIN_BLOCK, target)
    ):
        # In registers each step has guards of its own, and many threads have no step at all.
        threads = MIN_BLOCK if plan.threads > USUAL_BLOCK else MIN_BLOCK - WARP
        return RowPlan(threads, vector=plan.vector, hold="shared", steps=2)
    return plan


def plan_warp_rows(shape: RowShape, target: Target) -> RowPlan:
    """For rows that are each given a warp at most."""
    if shape.length is None or shape.length > WARP * MAX_STEPS * max(shape.vector, 4):
        return _fill_block(plan_streamed(shape, WARP), shape, target)
    vector = _vector(shape, shape.length)
    threads = _team(shape, ceil_div(shape.length, vector), vector, 1, target)
    return _fill_block(RowPlan(min(threads, WARP), vector=vector), shape, target)


def plan_windows(shape: RowShape, target: Target) -> RowPlan:
    """For small windows: each thread takes a vector of outputs, and the cache serves the overlaps."""
    fits = shape.length is not None and shape.length * shape.vector * shape.read_bytes <= WINDOW_BYTES
    return RowPlan(rows=USUAL_BLOCK, vector=shape.vector, hold="registers" if fits else "stream")


def plan_elements(shape: RowShape, target: Target) -> RowPlan:
    """For blocks with no reduction: each element is a row."""
    plenty = _is_plenty(shape.rows, 1 / (shape.vector * MAX_STEPS), target)
    # With two vectors, a thread's loads from the cache wait less, and are often the same for both.
    least = 2 if shape.reused_bytes > shape.read_bytes else 1
    repeats = max(steps_in_flight(shape, shape.vector) // 2, least) if plenty else 1
    return RowPlan(rows=USUAL_BLOCK, vector=shape.vector, repeats=repeats)


def plan_padded_rows(shape: RowShape, target: Target) -> RowPlan:
    """For blocks with no reduction that write rows of an odd length, each of which starts a vector."""
    threads = USUAL_BLOCK if (shape.typical_length or 0) >= 2 * USUAL_BLOCK * shape.vector else WARP
    return RowPlan(threads, USUAL_BLOCK // threads, shape.vector, "stream", steps=2)


def is_worth_staging(rows: int | None, length: int, target: Target) -> bool:
    """Whether rows that are not whole vectors should go through shared memory."""
    return (
        1 < length <= MAX_STAGED_LENGTH
        and (rows or 0) * length >= MIN_STAGED_ELEMENTS * target.multiprocessors
    )


def _plan_staged(shape: RowShape, length: int) -> RowPlan:
    item, typical = VECTOR_BYTES // shape.vector, shape.typical_length or length
    lengths = [length] if typical == length else [typical | 1, (typical | 1) + 2, (typical | 1) - 4]

    def cost(plan: RowPlan) -> float:
        """For one row, in trips through the load/store unit, raised where the tile is too small or too large."""
        conflicts = fmean(_conflicts(plan.threads, n * plan.repeats, item) for n in lengths)
        accesses = ceil_div(typical, plan.threads) * (2 + conflicts) + 2 * plan.threads.bit_length()
        share = plan.repeats * typical * shape.moved_bytes / plan.threads / STAGED_BYTES
        return plan.threads * accesses * math.sqrt(max(share, 1 / share))

    teams = [n for n in (1, 2, 4, 8, 16, WARP) if ceil_div(length, n) <= STAGED_ELEMENTS]
    plans = (
        RowPlan(n, MIN_BLOCK // n, repeats=repeats, staged=True) for n in teams for repeats in range(1, 17)
    )
    # A tile of whole vectors' worth of rows starts aligned whatever the length.
    return min((plan for plan in plans if plan.rows * plan.repeats % shape.vector == 0), key=cost)


def _conflicts(threads: int, pitch: int, item: int) -> int:
    """The most words in one bank when each `threads` lanes of a warp read the start of their own row."""
    words = {(lane // threads * pitch + lane % threads) * item // BANK_BYTES for lane in range(WARP)}
    return max(Counter(word % WARP for word in words).values())


def _vector(shape: RowShape, length: int) -> int:
    # A misaligned row shorter than two vectors may not hold a single whole one.
    return min(shape.vector, ceil_power(length)) if shape.aligned or length >= 2 * shape.vector else 1


def steps_in_flight(shape: RowShape, vector: int) -> int:
    return min(floor_power(BYTES_IN_FLIGHT // max(shape.read_bytes * vector, 1)), MAX_STEPS)


def plan_streamed(shape: RowShape, threads: int) -> RowPlan:
    # When nothing is known of the length, peeling would triple the code. `build` knows more, and peels.
    vector = shape.vector if shape.aligned or shape.length is not None else 1
    return RowPlan(threads, vector=vector, hold="stream", steps=steps_in_flight(shape, vector))


def _is_plenty(rows: int | None, threads: float, target: Target) -> bool:
    """Whether this many rows, with this many threads each, keep the chip busy."""
    return rows is None or rows * threads >= target.multiprocessors * target.resident_threads // 2


def _team(shape: RowShape, vectors: int, vector: int, width: int, target: Target) -> int:
    """How many threads should share a row of `vectors` accesses, if all of it is to be in flight at once."""
    steps: float = steps_in_flight(shape, vector)
    if width > 1:
        # Side by side, each element of a vector is a reduction of its own, so threads meet at a higher price.
        steps *= 2
    elif not shape.aligned and shape.typical_length == shape.length:
        # The warps at a row's ragged ends are slow, and hold up the rest less when each has more to do.
        steps *= 1.6
    threads = ceil_power(int(-(-vectors // steps)))
    if width == 1:
        threads = max(
            threads,
            min(
                ceil_power(vectors) if vectors < 4 else floor_power(vectors),
                CACHE_LINE // VECTOR_BYTES if vector > 1 else WARP,
            ),
        )
    most = MAX_BLOCK // width * (target.max_cluster if vectors * width >= MIN_CLUSTER_VECTORS else 1)
    while threads < min(vectors, most) and not _is_plenty(shape.rows, threads * width, target):
        threads *= 2
    return threads


def share_row(shape: RowShape, vectors: int, vector: int, width: int, target: Target) -> RowPlan:
    """Spreads a row of `vectors` accesses, each made by `width` threads side by side. `chunk` counts accesses."""
    block, team = MAX_BLOCK // width, _team(shape, vectors, vector, width, target)
    if team <= block:
        return RowPlan(team, vector=vector)
    rows = ONE_WAVE * target.multiprocessors if shape.rows is None else max(shape.rows, 1)
    few = rows * team * width <= target.multiprocessors * target.resident_threads
    if few and team <= 2 * block * target.max_cluster and target.max_cluster > 1:
        # Only some groups of multiprocessors can hold the largest cluster, so those must not be many.
        largest = (
            target.max_cluster
            if 2 * rows * target.max_cluster <= target.multiprocessors
            else PORTABLE_CLUSTER
        )
        if team <= 2 * block * largest:
            return RowPlan(block, vector=vector, cluster=min(team // block, largest))

    for_balance = min(floor_power(ONE_WAVE * target.multiprocessors // rows), floor_power(team // block))
    if shape.held_bytes and (plan := _in_shared_memory(shape, vectors, vector, width, for_balance, target)):
        return plan
    plan = replace(plan_streamed(shape, USUAL_BLOCK // width), vector=vector)
    if for_balance == 1 and width == 1:
        return replace(plan, threads=block)
    if for_balance <= target.max_cluster and (for_balance == 1 or not shape.held_bytes):
        return replace(plan, cluster=for_balance)
    return _in_pieces(plan, rows, vectors, target)


def _in_pieces(plan: RowPlan, rows: int, vectors: int, target: Target) -> RowPlan:
    pieces = max(4 * ONE_WAVE * target.multiprocessors // max(rows, 1), 2)
    return replace(plan, chunk=max(floor_power(vectors // pieces), plan.threads * plan.steps))


def _in_shared_memory(
    shape: RowShape, vectors: int, vector: int, width: int, least: int, target: Target
) -> RowPlan | None:
    """Cuts a row into as few slices as let several blocks share a multiprocessor, and `least` at least."""
    held, room = vectors * vector * width * shape.held_bytes, target.shared_bytes - SCRATCH_BYTES
    # Ragged ends cost registers, so such rows do better with more, smaller blocks. In a class of
    # lengths most are well below the bound, and their slices are small already.
    alone = held <= room // RESIDENT_BLOCKS
    resident = RESIDENT_BLOCKS + (not shape.aligned and not alone and shape.typical_length == shape.length)
    cluster = min(max(ceil_power(ceil_div(held, room // resident)), least), target.max_cluster)
    typical = held * (shape.typical_length or 1) // (shape.length or 1) // cluster
    # The fewer slices fit a multiprocessor, the more threads each needs to hide its latencies.
    if typical > room // 2:
        threads = MAX_THREADS
    elif typical > room // 4 or (shape.aligned and cluster == 1):
        threads = MAX_BLOCK
    else:
        threads = (USUAL_BLOCK + MAX_BLOCK) // 2 if shape.aligned and typical > room // 5 else USUAL_BLOCK
    plan = RowPlan(
        threads // width, width, vector, "shared", max(steps_in_flight(shape, vector) // 2, 1), cluster
    )
    return plan if shared_bytes(plan, shape, across=width > 1) <= room else None


def _fill_block(plan: RowPlan, shape: RowShape, target: Target) -> RowPlan:
    """Gives a block enough short rows, and a thread enough bytes."""
    rows = min(max(MIN_BLOCK // plan.threads, 1), ceil_power(shape.rows or MIN_BLOCK))
    in_flight = shape.read_bytes * ceil_div(shape.length or BYTES_IN_FLIGHT * WARP, plan.threads)
    starved = plan.threads <= WARP and 0 < in_flight <= VECTOR_BYTES
    return replace(
        plan, rows=rows, repeats=2 if starved and _is_plenty(shape.rows, plan.threads / 2, target) else 1
    )


def nearby_plans(plan: RowPlan, target: Target) -> list[RowPlan]:
    """The plans worth timing beside `plan`. Some may not fit."""

    def around(value: int) -> list[int]:
        return [n for n in (value // 2, value * 2) if n]

    if plan.tile:
        return _nearby_tiles(plan)
    if plan.blocks:
        free = replace(plan, resident=0)
        return [
            *(replace(free, threads=n) for n in around(plan.threads)),
            *(replace(free, rows=n) for n in around(plan.rows)),
            *(replace(free, repeats=n) for n in around(plan.repeats)),
            *(replace(free, blocks=n) for n in around(plan.blocks)),
        ]
    block = plan.threads * plan.rows
    plans = [
        replace(plan, threads=n, rows=max(block // n, 1) if plan.rows > 1 else 1)
        for n in around(plan.threads)
    ]
    plans += [replace(plan, chunk=n) for n in around(plan.chunk)]
    plans += [
        replace(plan, resident=threads // block)
        for threads in (1024, 1536, 2048)
        if threads <= target.resident_threads
    ]
    if plan.rows > 1:
        plans += [replace(plan, rows=n) for n in around(plan.rows)]
    if plan.hold == "registers" and plan.threads <= WARP:
        plans += [replace(plan, repeats=n) for n in around(plan.repeats)]
    else:
        plans += [replace(plan, cluster=n) for n in around(plan.cluster)]
        plans += [replace(plan, threads=max(plan.threads // 2, 1), cluster=plan.cluster * 2)]
        plans += [replace(plan, steps=n) for n in around(plan.steps) if plan.hold != "registers"]
        plans += [replace(plan, hold="registers", steps=1), replace(plan, hold="shared", steps=2)]
        plans += [replace(plan, hold="stream", steps=4)]
    return [other for other in dict.fromkeys(plans) if other != plan and other.cluster <= target.max_cluster]


def _nearby_tiles(plan: RowPlan) -> list[RowPlan]:
    tiles = [
        (*plan.tile[:at], n, *plan.tile[at + 1 :])
        for at, side in enumerate(plan.tile)
        for n in (side // 2, side * 2)
        if n
    ]
    plans = [replace(plan, tile=tile) for tile in tiles] + [replace(plan, rows=plan.rows * 2)]
    return plans + ([replace(plan, vector=plan.vector // 2)] if plan.vector > 1 else [])
