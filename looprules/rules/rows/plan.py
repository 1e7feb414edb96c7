"""How threads share rows, what that depends on, and whether it fits the target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from looprules.errors import Error
from looprules.rules.engine.rule import short_repr
from looprules.target import CACHE_LINE, MAX_THREADS, VECTOR_BYTES, Target

Hold: TypeAlias = Literal["registers", "shared", "stream"]

# A row in registers is unrolled; past this many accesses a thread, fewer blocks fit a multiprocessor.
MAX_STEPS = 8
# A thread keeps a register for each column that it sums.
MAX_COLUMN_SUMS = 64
REGISTER_BYTES = 4
# What is left of shared memory for the scratch of reductions.
SCRATCH_BYTES = 12 * 1024


@dataclass(frozen=True, repr=False)
class RowPlan:
    """The shape of a kernel over rows.

    Attributes:
        threads: threads of one block that share a row.
        rows: such teams in a block.
        vector: elements in one access.
        hold: where a row stays between passes; "stream" reads it again.
        steps: accesses that a thread has in flight when the row is not held in registers.
        cluster: blocks that share a row.
        repeats: rows, or vectors of rows, that each team takes.
        staged: whether a block's rows go through shared memory as one flat run, which keeps short
            rows of an odd length in whole vectors.
        chunk: if not 0, a longer row is reduced in pieces of this length, which a second kernel combines.
        resident: if not 0, how many blocks must fit a multiprocessor: the occupancy, which limits their registers.
        blocks: if not 0, this many blocks take all the rows in turn. Sums down the columns then share the pass:
            each block leaves a partial sum, and a second kernel adds those.
        tile: for windows that overlap, a thread's outputs along the axes before the last, which has its `vector`.
    """

    threads: int = 1
    rows: int = 1
    vector: int = 1
    hold: Hold = "registers"
    steps: int = 1
    cluster: int = 1
    repeats: int = 1
    staged: bool = False
    chunk: int = 0
    resident: int = 0
    blocks: int = 0
    tile: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.hold not in get_args(Hold):
            raise Error(f"RowPlan: hold must be one of {get_args(Hold)}, got {self.hold!r}")
        optional = ("chunk", "resident", "blocks")
        for name in ("threads", "rows", "vector", "steps", "cluster", "repeats", *optional):
            value = getattr(self, name)
            if not isinstance(value, int) or value < (name not in optional):
                raise Error(f"RowPlan: {name} must be a positive integer, got {value!r}")
        if not isinstance(self.tile, tuple) or not all(type(side) is int and side > 0 for side in self.tile):
            raise Error(f"RowPlan: tile must be a tuple of positive integers, got {self.tile!r}")

    def splits(self, length: int | None) -> bool:
        """Whether rows of up to `length` are reduced in pieces."""
        return bool(self.chunk) and (length is None or length > self.chunk)

    def __repr__(self) -> str:
        return short_repr(self)


@dataclass(frozen=True)
class RowShape:
    """All that a planner knows of a group. None stands for a size with no bound.

    Attributes:
        rows: about how many rows there are.
        length: the most columns there can be.
        typical_length: the middle of what it can be.
        vector: the most elements that one access can take.
        aligned: whether rows start and end at whole vectors.
        flat: whether each row follows the one before in memory.
        read_bytes: what is loaded from memory for each column.
        moved_bytes: what is loaded and stored for each column.
        held_bytes: what a later pass needs again for each column.
        summed_bytes: the registers that sums down the columns take for each column.
        reused_bytes: what is loaded for each column from small operands, which stay in the cache.
        has_variance: whether two of its passes are a mean and a variance, which can merge.
        only_stored: whether no block uses a reduction's result.
    """

    rows: int | None
    length: int | None
    typical_length: int | None
    vector: int
    aligned: bool
    flat: bool
    read_bytes: int
    moved_bytes: int
    held_bytes: int
    summed_bytes: int = 0
    reused_bytes: int = 0
    has_variance: bool = False
    only_stored: bool = False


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
    if plan.tile:
        return f"{plan} has a tile, which only a window of `Reduction` or `Elementwise` can use"
    if plan.blocks == 1:
        return f"in {plan}, `blocks` must be at least 2"
    if plan.blocks and (across or plan.staged or plan.hold != "registers" or plan.cluster > 1 or plan.chunk):
        return f"{plan} has blocks take rows in turn, so each row must lie along memory, in one block's registers"
    if shape.summed_bytes and _accesses(plan, shape, across=across) * plan.vector > MAX_COLUMN_SUMS:
        return f"{plan} gives a thread more than {MAX_COLUMN_SUMS} columns to sum"
    if gathered_bytes(plan, shape) > target.shared_bytes - SCRATCH_BYTES:
        return f"{plan} cannot add its teams' column sums in the shared memory of {target.arch}"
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
    vector, peeled = 1 if across else plan.vector, 0 if shape.aligned or across else peeled_to(plan) - 1
    return ceil_div((shape.length or 0) + peeled, plan.threads * plan.cluster * vector)


def peeled_to(plan: RowPlan) -> int:
    """A misaligned row is shifted to a multiple of this. One long enough for shared memory starts a cache line."""
    return plan.vector * (CACHE_LINE // VECTOR_BYTES if plan.hold == "shared" and plan.vector > 1 else 1)


def shared_bytes(plan: RowPlan, shape: RowShape, *, across: bool) -> int:
    """The most shared memory that a block's rows take."""
    if plan.staged:
        return plan.rows * plan.repeats * (shape.length or 0) * shape.moved_bytes
    if plan.hold != "shared":
        return 0
    accesses = ceil_div(_accesses(plan, shape, across=across), plan.steps) * plan.steps
    return accesses * plan.threads * plan.rows * plan.repeats * plan.vector * shape.held_bytes


def gathered_bytes(plan: RowPlan, shape: RowShape) -> int:
    """The shared memory through which a block's teams add their column sums."""
    columns = _accesses(plan, shape, across=False) * plan.threads * plan.vector
    return plan.rows * columns * shape.summed_bytes if plan.rows > 1 else 0


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def floor_power(n: int) -> int:
    """The greatest power of two that is at most `n`, and at least 1."""
    return 1 << max(n.bit_length() - 1, 0)
