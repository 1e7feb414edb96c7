"""Plans for reductions down columns: alone, or in the pass of a chain over rows. Pure arithmetic."""

from __future__ import annotations

from dataclasses import replace

from looprules.rules.rows.plan import (
    MAX_STEPS,
    REGISTER_BYTES,
    RowPlan,
    RowShape,
    ceil_div,
    ceil_power,
    floor_power,
)
from looprules.rules.rows.planner import (
    BYTES_IN_FLIGHT,
    MAX_BLOCK,
    MIN_BLOCK,
    ONE_WAVE,
    RESIDENT_BLOCKS,
    USUAL_BLOCK,
    plan_streamed,
    share_row,
    steps_in_flight,
)
from looprules.target import CACHE_LINE, MAX_THREADS, VECTOR_BYTES, WARP, Target

# Columns up to this long are shared within a block, even if they are few.
MAX_SHORT_COLUMN = 2048
# Below this, the launches of a split reduction cost more than any cluster.
MIN_SPLIT_BYTES = 4 << 20
# The registers of a multiprocessor, and what a thread needs of them beside its data.
REGISTERS, SPARE_REGISTERS = 64 * 1024, 32
# The columns of a thread that also holds a row for later passes, and what their sums may take of its registers.
MAX_COLUMNS, MAX_SUMMED_BYTES = 24, 192


def plan_columns(shape: RowShape, target: Target) -> RowPlan:
    """For rows that lie side by side: a tile of them, a cache line wide, is planned as if it were one row."""
    vectors = ceil_div(shape.rows, shape.vector) if shape.rows else USUAL_BLOCK
    width = min(max(ceil_power(vectors), 2), CACHE_LINE // VECTOR_BYTES if shape.vector > 1 else WARP)
    if shape.length is None:
        return replace(plan_streamed(shape, USUAL_BLOCK // width), rows=width)
    tiles = ceil_div(vectors, width) if shape.rows else ONE_WAVE * target.multiprocessors
    plan = share_row(replace(shape, rows=shape.rows and tiles), shape.length, shape.vector, width, target)
    is_few, is_in_registers = tiles < target.multiprocessors, plan.hold == "registers"
    # In a cluster each thread combines a whole vector of results several times over. That costs more than
    # further kernels where they are variances, or where all must wait for them before they can store.
    is_large = (shape.rows or 0) * shape.length * shape.read_bytes >= MIN_SPLIT_BYTES
    is_slow = (shape.has_variance and plan.hold == "stream") or (
        is_large and (shape.held_bytes or shape.has_variance)
    )
    if shape.vector > 1 and (plan.chunk or (plan.cluster > 1 and is_slow)):
        return _plan_pieces(shape, tiles, width, target)
    if shape.vector > 1 and shape.only_stored and not is_few:
        streamed = _plan_one_wave(
            shape, width * 2 if tiles > RESIDENT_BLOCKS * target.multiprocessors else width
        )
        if shape.length >= 4 * streamed.threads * streamed.steps:
            return streamed
    if shape.rows and is_few and is_in_registers and MAX_STEPS < shape.length <= MAX_SHORT_COLUMN:
        return _plan_short_columns(shape, shape.rows, shape.length, target)
    block = MIN_BLOCK if is_in_registers else 1
    return replace(plan, rows=max(width, min(ceil_power(vectors), block // plan.threads)))


def _plan_short_columns(shape: RowShape, rows: int, length: int, target: Target) -> RowPlan:
    """Too few tiles for the chip, as partial sums are. Narrower ones cost less than a cluster's barrier."""
    width, vector = CACHE_LINE // VECTOR_BYTES, shape.vector
    while vector * 4 > shape.vector and vector > 1 and rows < width * vector * target.multiprocessors // 2:
        vector //= 2
    threads = min(ceil_power(ceil_div(length, 4)), MAX_BLOCK // width)
    if length > threads * MAX_STEPS:
        return RowPlan(threads, width, vector, "stream", MAX_STEPS)
    return RowPlan(threads, width, vector)


def _plan_one_wave(shape: RowShape, width: int) -> RowPlan:
    """For results that are only stored. Threads meet once, at the end, so blocks should be few and long."""
    return replace(plan_streamed(shape, USUAL_BLOCK // width), rows=width, resident=RESIDENT_BLOCKS)


def _plan_pieces(shape: RowShape, tiles: int, width: int, target: Target) -> RowPlan:
    """Cuts columns into enough pieces for one wave. Tiles twice as wide leave each thread half as much to gather."""
    wider = 2 if tiles > 1 else 1
    plan, length = _plan_one_wave(shape, width * wider), shape.length or 0
    turn, pieces = (
        plan.threads * plan.steps,
        max(RESIDENT_BLOCKS * target.multiprocessors * wider // tiles, 2),
    )
    least = ceil_div(shape.typical_length or length, pieces * turn)
    # Pieces that divide the column need no guards.
    turns = next((n for n in range(least, least * 4 // 3 + 1) if length % (n * turn) == 0), least)
    return replace(plan, chunk=turns * turn)


def plan_in_turn(shape: RowShape, target: Target) -> RowPlan:
    """For rows that are also summed down their columns: one wave of blocks, which keep those sums in registers."""
    vector = shape.vector if shape.aligned else 1
    vectors = ceil_div(shape.length or 1, vector)
    steps = _steps_in_turn(shape, vector)
    threads = ceil_div(vectors, steps)
    threads = ceil_power(threads) if threads <= WARP else ceil_div(threads, WARP) * WARP
    rows = floor_power(USUAL_BLOCK // threads)
    if shape.only_stored:
        repeats = max(steps_in_flight(shape, vector) // steps, 1)
        data = steps * vector * (shape.summed_bytes + repeats * 2 * shape.read_bytes) // REGISTER_BYTES
        fitting = min(REGISTERS // (SPARE_REGISTERS + data), target.resident_threads)
        resident = max(fitting // (threads * rows), 1)
    else:
        # Each meeting of a row's threads stalls its later passes, so they are few, and each has twice the bytes.
        repeats = min(floor_power(2 * BYTES_IN_FLIGHT // max(steps * vector * shape.read_bytes, 1)), 4)
        resident = max(MAX_BLOCK // (threads * rows), 1)
        if steps == 1 and threads > USUAL_BLOCK:  # Two blocks with half the rows each do better than one.
            repeats, resident = max(repeats // 2, 1), 2 if threads < MAX_BLOCK else 1
    most = resident * target.multiprocessors
    turns = ceil_div(shape.rows or most * rows * repeats, rows * repeats)
    # With a whole number of laps for each block, no row needs a guard.
    blocks = next((n for n in range(most, most * 7 // 8, -1) if turns % n == 0), min(most, turns))
    return RowPlan(threads, rows, vector, repeats=repeats, resident=resident, blocks=max(blocks, 2))


def _steps_in_turn(shape: RowShape, vector: int) -> int:
    """How many vectors of a row a thread takes."""
    vectors = ceil_div(shape.length or 1, vector)
    steps = ceil_div(vectors, MAX_BLOCK) if vector > 1 else min(vectors, MAX_STEPS)
    if shape.only_stored:
        return steps
    most_columns = min(MAX_COLUMNS, MAX_SUMMED_BYTES // max(shape.summed_bytes, 1))
    fitting = (ceil_div(vectors, team) for team in (WARP, USUAL_BLOCK))
    steps = next((n for n in fitting if n * vector <= most_columns), steps)
    # Several guarded steps take so many registers that more threads, with one step each, are faster.
    is_guarded = shape.typical_length != shape.length or (vectors > WARP and vectors % (steps * WARP) != 0)
    return 1 if is_guarded and vectors <= MAX_THREADS else steps
