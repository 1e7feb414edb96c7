"""How a product is cut into tiles, what that depends on, and whether it fits the target."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from looprules.analysis.patterns.contraction.operand_types import DEPTH_BYTES
from looprules.analysis.patterns.intrinsics.match_copy import PANEL_WIDTHS
from looprules.analysis.patterns.intrinsics.match_intrinsic import WARPGROUP
from looprules.target import MAX_THREADS, QUARTER_REGISTERS, QUARTERS, WARP, Target

Engine = Literal["wgmma", "mma", "fma"]


@dataclass(frozen=True)
class ProductPlan:
    """A thread block computes `rows` x `columns` outputs, and takes `depth` terms of their sums at a step."""

    engine: Engine
    rows: int
    columns: int
    depth: int
    warps: tuple[int, int]  # down the rows, and across the columns
    stages: int  # pipeline depth: steps whose operands are in shared memory at once
    bulk: bool = False  # TMA loads the operands from a producer warp, in a persistent kernel
    teams: int = 1  # sets of `warps` that take tiles in turn, so that epilogues overlap products
    patch: tuple[int, ...] | None = None  # the rows as a box of pixels, where they are no run in memory
    splits: int = 1  # split-K: parts of each sum, which a second kernel adds up
    chunk: int = 32  # columns that a warp passes through shared memory at a time; 0 stores from registers
    resident: int = 1  # occupancy: blocks on one multiprocessor
    window: int = 0  # leading summed iterators that stay put during a step; with a patch, all but the last
    bulk_stores: bool = False  # the epilogue runs on the tensor cores' registers, and TMA stores its results
    cluster: tuple[int, int] = (1, 1)  # blocks down or across, to which their common operand is multicast
    groups: int = 1  # of a convolution, side by side in a tile: they share out its columns and its depth

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def warp_count(self) -> int:
        return self.warps[0] * self.warps[1]

    @property
    def registers(self) -> int:
        """About how many a thread can have."""
        quarter = QUARTER_REGISTERS // self.resident - 32 * self.bulk
        return min(240, quarter * QUARTERS // (self.warp_count * self.teams) - 8 * self.bulk)

    def fixed(self, summed: int) -> int:
        """How many of `summed` iterators stay put during a step. The others are one run in memory."""
        return summed - 1 if self.patch else min(self.window, summed - 1)

    @property
    def sums_per_thread(self) -> int:
        return self.rows * self.columns // (self.warp_count * WARP)


@dataclass(frozen=True)
class Shape:
    """What a plan depends on.

    For a convolution, `pixels` are the extents of its rows, and `window` those of the summed iterators that
    jump about in the image. The rest of the sum is one run in memory.
    """

    batch: int
    rows: int
    columns: int
    depth: int
    item_bytes: int  # of an operand
    sum_bytes: int  # of a finished sum
    terms: int = 1  # sums that share their left operand, and are made side by side
    tensor_cores: bool = False
    bulk: bool = False  # the operands are slices of tensors, which TMA can load
    by_registers: bool = False  # an operand is computed or misaligned, so no copy can be asynchronous
    can_split: bool = False
    pixels: tuple[int, ...] = ()
    window: tuple[int, ...] = ()
    work: int = 0  # instructions of the epilogue, for each output
    straddles: bool = False  # the operands' rows start in the middle of cache lines
    widths: tuple[int, ...] = ()  # of products that are to be concatenated, each padded to whole tiles
    planar: bool = False  # neighbouring pixels are neighbours in the output
    part: int = 0  # terms that tensor cores may add up before that joins the sum; 0 for all
    whole: int = 0  # if no step may hang over the end of the sum, a number that divides its length
    code_bits: int = 0  # of each element of a left operand that is decoded in registers
    least_depth: int = 1  # what a step must be a multiple of, for a tile of such codes
    patched: bool = False  # TMA can load the pixels only as boxes, and not as runs
    any_splits: bool = False  # the parts of split-K need not be equal
    phases: int = 1  # of a transposed convolution: each takes its share of the steps, and skips the others
    runs: tuple[int, int] = (0, 0)  # channels of each tap among a weight gradient's rows or columns; else 0
    result_bytes: int = 0  # that the epilogue stores for each output; 0 if it may not take all outputs alike
    loaded_bytes: int = 0  # that it loads for each output, such as a residual's
    boxed_results: bool = True  # they lie in aligned rows, as the tile's do, so TMA can store them

    @property
    def is_matrices(self) -> bool:
        """Whether TMA loads tiles for tensor cores, with no window over an image."""
        return self.bulk and self.tensor_cores and not (self.pixels or any(self.runs))

    @property
    def is_plain(self) -> bool:
        """Whether it is a product of matrices of 16-bit floats, which TMA can load."""
        return self.is_matrices and self.item_bytes == 2 and not (self.part or self.code_bits)


def spans_runs(side: int, run: int) -> bool:
    """Whether a tile's `side` can go on from one `run` of 16-bit elements to the next: TMA copies by panels."""
    return run % math.gcd(side, PANEL_WIDTHS[0] // 2) == 0


def step_bytes(plan: ProductPlan, shape: Shape) -> int:
    left, right = shape.code_bits or 8 * shape.item_bytes, 8 * shape.item_bytes * shape.terms
    return (plan.rows * left + plan.columns * right) * plan.depth // 8


def accumulators(plan: ProductPlan, shape: Shape) -> int:
    """A thread's registers for sums and for their parts, of which wgmma needs those of 64 rows at a time."""
    sums = plan.sums_per_thread * shape.terms
    if not shape.part or plan.engine == "fma":
        return sums
    return (
        sums
        + _SCALE_REGISTERS * bool(shape.whole and not shape.code_bits)
        + (sums * 16 * plan.warps[0] // plan.rows if plan.engine == "wgmma" else sums)
    )


def decoded_registers(plan: ProductPlan, shape: Shape) -> int:
    """A thread's registers for a step of the left operand."""
    return plan.rows * plan.depth * shape.item_bytes // (4 * WARP * plan.warps[0]) if shape.code_bits else 0


def spare_registers(plan: ProductPlan, shape: Shape) -> int:
    """What a thread has left for the loads that it starts before the products."""
    working = _WORKING_REGISTERS[plan.bulk and plan.engine == "wgmma"] + _RESULT_REGISTERS * plan.bulk_stores
    return plan.registers - accumulators(plan, shape) - 2 * decoded_registers(plan, shape) - working


def shared_room(plan: ProductPlan, target: Target) -> int:
    """The driver keeps a kilobyte for each block."""
    return (target.shared_bytes + 1024) // plan.resident - 1024


def shared_bytes(plan: ProductPlan, shape: Shape) -> int:
    ring = plan.stages * step_bytes(plan, shape)
    if plan.bulk_stores:  # One chunk fills while another drains.
        staged = 2 * (4 if plan.splits > 1 else shape.result_bytes)
    else:
        staged = 4 if plan.splits > 1 else shape.sum_bytes * shape.terms
    return ring + plan.teams * plan.warp_count * 16 * plan.chunk * staged + _BARRIER_BYTES


def why_unfit(plan: ProductPlan, shape: Shape, target: Target) -> str | None:
    """Why `plan`, which may be a user's, cannot run."""
    if not isinstance(plan.warps, tuple) or not all(
        type(n) is int for n in (plan.stages, plan.window, plan.chunk)
    ):
        return "its warps must be a pair, and its numbers integers"
    numbers = (
        plan.rows,
        plan.columns,
        plan.depth,
        *plan.warps,
        plan.stages - 1,
        plan.teams,
        plan.splits,
        plan.window + 1,
        plan.resident,
        plan.groups,
    )
    if (
        plan.engine not in _GRAINS
        or len(plan.warps) != 2
        or not all(type(n) is int and n > 0 for n in numbers)
    ):
        return (
            f"its engine must be one of {', '.join(_GRAINS)}, its numbers positive, and its stages 2 or more"
        )
    if plan.engine != "fma" and not (shape.tensor_cores and target.has_async_copy):
        return "tensor cores take 16-bit floats, 8-bit integers or tf32 from sm_80 on, and 8-bit floats from sm_89 on"
    if (plan.engine == "wgmma" and (target.sm != 90 or plan.warps[0] % WARPGROUP)) or (
        plan.bulk and target.sm < 90
    ):
        return f"wgmma needs sm_90 and warps in groups of {WARPGROUP} down the rows; TMA needs sm_90 or later"
    (rows, columns), depth = (
        _GRAINS[plan.engine],
        4 if plan.engine == "fma" else DEPTH_BYTES // shape.item_bytes,
    )
    if plan.rows % (rows * plan.warps[0]) or plan.columns % (columns * plan.warps[1]) or plan.depth % depth:
        return f"each warp needs a multiple of {rows} rows and {columns} columns, and a depth of {depth}"
    if plan.engine != "fma" and shape.whole % plan.depth:
        return f"with scales along the sum, its depth must divide {shape.whole}"
    if shape.whole and plan.engine != "fma" and shape.depth // plan.depth % plan.splits:
        return "with scales along the sum, its splits must be equal"
    if shape.code_bits and (plan.warps[1] * plan.cluster_size > 1 or plan.depth % shape.least_depth):
        return f"decoding needs no cluster, one warp across, and a depth that is a multiple of {shape.least_depth}"
    if plan.chunk and (plan.engine == "fma" or plan.chunk % 16 or plan.columns // plan.warps[1] % plan.chunk):
        return "its chunk must be 0, or on tensor cores a multiple of 16 that divides a warp's columns"
    if plan.patch is not None and (
        len(plan.patch) != len(shape.pixels) or math.prod(plan.patch) != plan.rows
    ):
        return f"its patch must have {len(shape.pixels)} extents, whose product is its rows"
    if (plan.teams > 1 and not plan.bulk) or (plan.warp_count * plan.teams + WARPGROUP) * WARP > MAX_THREADS:
        return "its warps must fit a block, and teams need TMA (`bulk=True`)"
    sums = plan.sums_per_thread * shape.terms
    if (
        sums > MAX_SUMS
        or accumulators(plan, shape) + decoded_registers(plan, shape) > plan.registers - 32
        or shared_bytes(plan, shape) > shared_room(plan, target)
    ):
        return "its tiles do not fit in registers and shared memory"
    if plan.bulk_stores and not (plan.bulk and plan.chunk and (shape.result_bytes or plan.splits > 1)):
        return "bulk stores need `bulk=True`, a chunk, and an epilogue that takes all outputs alike"
    can_cluster = not (shape.pixels or shape.widths or any(shape.runs))
    if plan.cluster not in _CLUSTERS or (plan.cluster_size > 1 and not (plan.bulk and can_cluster)):
        return (
            f"its cluster must be one of {_CLUSTERS}, and only a matrix product with TMA can have two blocks"
        )
    if plan.splits > 1 and not (shape.can_split and shape.depth > plan.depth):
        return "this sum does not allow split-K: use `splits=1`"
    return None


# What a warp's share of a tile must be a multiple of: rows and columns.
_GRAINS = {"wgmma": (16, 16), "mma": (16, 8), "fma": (4, 8)}
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
# Registers that a thread needs besides its sums: many, unless both copies and operands bypass it.
_WORKING_REGISTERS = (72, 20)
# And for a chunk's results, on their way to a bulk store.
_RESULT_REGISTERS = 12
_BARRIER_BYTES, _SCALE_REGISTERS = 256, 24
MAX_SUMS = 192
