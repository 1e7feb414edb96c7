"""Plans for scans. They are the plans of reductions, but for what it costs threads to meet at every step."""

from __future__ import annotations

from looprules.rules.rows.plan import RowPlan, RowShape, ceil_div, ceil_power, floor_power
from looprules.rules.rows.planner import MIN_BLOCK, plan_columns, plan_rows
from looprules.target import WARP, Target

# A thread that has a row to itself loads this many bytes of it at a time, since few others hide its latency.
SERIAL_BYTES = 128
MAX_SERIAL_STEPS = 16


def plan_scan(shape: RowShape, target: Target) -> RowPlan:
    """For rows that are contiguous in memory."""
    return plan_rows(shape, target)


def plan_scan_across(shape: RowShape, target: Target) -> RowPlan:
    """For rows that lie side by side."""
    if shape.rows is None or shape.rows >= MIN_BLOCK * target.multiprocessors * shape.vector:
        return plan_serial_across(shape, target)
    return plan_columns(shape, target)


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
