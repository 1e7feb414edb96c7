"""Whether a plan fits a shape and a target."""

from __future__ import annotations

from looprules.rules.rows.plan import RowPlan, RowShape, ceil_div
from looprules.target import MAX_THREADS, Target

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
