"""Plans for scans. They are the plans of reductions, but for what it costs threads to meet at every step."""

from __future__ import annotations

from dataclasses import replace

from looprules.rules.rows.plan import RowPlan, RowShape, ceil_div, ceil_power, floor_power
from looprules.rules.rows.planner import MAX_BLOCK, MIN_BLOCK, plan_rows
from looprules.target import BANK_BYTES, PORTABLE_CLUSTER, VECTOR_BYTES, WARP, Target

# A thread that has a row to itself loads this many bytes of it at a time, since few others hide its latency.
SERIAL_BYTES = 128
MAX_SERIAL_STEPS = 16
# Across rows: the steps that a thread takes between meetings, and the threads that keep a multiprocessor busy.
RUN, BUSY_THREADS = 16, 1024
# Fewer neighbouring words than this would waste part of each sector of memory.
SECTOR_WORDS = 8
# Along rows: the most 16-byte vectors that a thread takes as one, and the steps in a piece of a long row.
MAX_VECTORS, PIECE = 4, 4096


def plan_scan(shape: RowShape, target: Target) -> RowPlan:
    """For rows that are contiguous in memory."""
    plan = plan_rows(shape, target)
    if shape.moved_bytes > shape.read_bytes or not shape.aligned or plan.staged or shape.length is None:
        return plan
    # With nothing to store, the threads' meetings set the pace. They meet once for each vector.
    if plan.hold == "stream" and plan.cluster > 1 and not shape.held_bytes:
        return replace(plan, cluster=1, chunk=PIECE)
    share = ceil_div(shape.length, plan.threads * plan.cluster * plan.vector)
    wider = min(floor_power(share if plan.hold == "registers" else plan.steps), MAX_VECTORS)
    wider = wider if shape.length % (plan.vector * wider) == 0 else 1
    return replace(plan, vector=plan.vector * wider, steps=max(plan.steps // wider, 1))


def plan_scan_across(shape: RowShape, target: Target) -> RowPlan:
    """For rows that lie side by side. A thread takes a run of steps of one word, and as few share a row as will do."""
    vector = max(shape.vector * BANK_BYTES // VECTOR_BYTES, 1)
    words = None if shape.rows is None else ceil_div(shape.rows, vector)
    wanted = floor_power(BUSY_THREADS * target.multiprocessors // max(words or 0, 1))
    threads = min(wanted, ceil_power(ceil_div(shape.length or wanted * RUN, RUN)))
    if words is None or threads == 1:
        return plan_serial_across(shape, target)
    most = MAX_BLOCK // min(SECTOR_WORDS, ceil_power(words))
    width = min(MAX_BLOCK // min(threads, most), WARP, ceil_power(words))
    plan = RowPlan(min(threads, most), width, vector, "stream", RUN)
    if shape.length is None or threads <= most:
        return plan
    if threads <= most * target.max_cluster // 2:
        return replace(plan, cluster=min(threads // most, PORTABLE_CLUSTER))
    return replace(plan, chunk=most * RUN)


def plan_serial(shape: RowShape, target: Target) -> RowPlan:
    """A thread for each contiguous row."""
    vector = shape.vector if shape.aligned else 1
    return RowPlan(
        rows=block_size(shape.rows, target), vector=vector, hold="stream", steps=_steps(shape, vector)
    )


def plan_serial_across(shape: RowShape, target: Target) -> RowPlan:
    """A thread for each row, or for a vector of them if that still leaves enough threads."""
    spare = shape.vector if shape.rows is None else shape.rows // (MIN_BLOCK * target.multiprocessors)
    vector = min(shape.vector, floor_power(spare))
    threads = block_size(shape.rows and ceil_div(shape.rows, vector), target)
    return RowPlan(rows=threads, vector=vector, hold="stream", steps=_steps(shape, vector))


def block_size(threads: int | None, target: Target) -> int:
    """Small blocks, if larger ones would leave multiprocessors idle."""
    return (
        MIN_BLOCK
        if threads is None
        else min(max(ceil_power(threads // target.multiprocessors), WARP), MIN_BLOCK)
    )


def _steps(shape: RowShape, vector: int) -> int:
    most = min(MAX_SERIAL_STEPS, ceil_power(ceil_div(shape.length or MAX_SERIAL_STEPS * vector, vector)))
    return min(floor_power(SERIAL_BYTES // max(shape.read_bytes * vector, 1)), most)
