"""Whether a plan fits a shape and a target, and which other plans are worth trying."""

from __future__ import annotations

from dataclasses import replace

from looprules.rules.rows.plan import RowPlan, RowShape, ceil_div
from looprules.target import MAX_THREADS, WARP, Target

# A row in registers is unrolled; past this many accesses a thread, fewer blocks fit a multiprocessor.
MAX_STEPS = 8
# What is left of shared memory for the scratch of reductions.
SCRATCH_BYTES = 12 * 1024


def why_not_fit(plan: RowPlan, shape: RowShape, target: Target, *, across: bool) -> str | None:
    """What stops a plan that a user or the tuner chose."""
    if plan.threads * plan.rows > MAX_THREADS or plan.cluster > target.max_cluster:
        return f"{plan} has more threads or a larger cluster than {target.arch} allows"
    if plan.threads * plan.rows * plan.resident > target.resident_threads:
        return f"{plan} asks for more resident threads than {target.arch} has"
    if plan.staged and (across or not shape.flat or plan.hold != "registers" or plan.cluster > 1):
        return f"{plan} is staged, so its rows must follow one another and stay in one block's registers"
    if plan.staged and shape.length == 1:
        return f"{plan} is staged, but rows of one element are a flat run already"
    if plan.hold == "stream" or plan.splits(shape.length):
        return None
    if shape.length is None:
        return f"{plan} holds a row, but the row's length has no bound"
    if plan.hold == "registers" and _accesses(plan, shape, across=across) > MAX_STEPS**2:
        return f"{plan} cannot keep rows of {shape.length} in registers"
    if shared_bytes(plan, shape, across=across) > target.shared_bytes - SCRATCH_BYTES:
        return f"{plan} cannot keep rows of {shape.length} in the shared memory of {target.arch}"
    return None


def _accesses(plan: RowPlan, shape: RowShape, *, across: bool) -> int:
    """How many of a row's accesses each thread makes."""
    lanes = 1 if across else plan.vector
    return ceil_div(
        (shape.length or 0) + (0 if shape.aligned else lanes - 1), plan.threads * plan.cluster * lanes
    )


def shared_bytes(plan: RowPlan, shape: RowShape, *, across: bool) -> int:
    """The most shared memory that a block's rows take."""
    if plan.staged:
        return plan.rows * plan.repeats * (shape.length or 0) * shape.moved_bytes
    if plan.hold != "shared":
        return 0
    accesses = ceil_div(_accesses(plan, shape, across=across), plan.steps) * plan.steps
    return accesses * plan.threads * plan.rows * plan.repeats * plan.vector * shape.held_bytes


def nearby_plans(plan: RowPlan, target: Target) -> list[RowPlan]:
    """The plans worth timing beside `plan`. Some may not fit."""

    def around(value: int) -> list[int]:
        return [n for n in (value // 2, value * 2) if n]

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
