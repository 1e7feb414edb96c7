"""How a chain is cut into tiles, what that depends on, and whether it fits the target."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.analysis.patterns.intrinsics.match_copy import MAX_BOX
from looprules.analysis.patterns.intrinsics.match_intrinsic import DEPTH, WARPGROUP
from looprules.rules.gemm.plan import Engine
from looprules.target import MAX_THREADS, QUARTER_REGISTERS, QUARTERS, WARP, Target

# The rows of a fragment, and so of a warp's share of a tile.
FRAGMENT_ROWS = 16
# Registers that a thread needs besides its scores, weights and sums.
WORKING_REGISTERS = 28
_BARRIER_BYTES = 256
# The narrowest panel of a swizzled tile.
_PANEL_BYTES = 32


@dataclass(frozen=True)
class AttentionPlan:
    """A thread block keeps `rows` rows of results in registers, and takes `keys` columns of scores at a step."""

    engine: Engine
    rows: int
    keys: int
    warps: int  # each has whole rows
    stages: int = 2  # steps whose operands are in shared memory at once
    bulk: bool = False  # TMA loads the operands, from a producer warp, in a persistent kernel
    turns: bool = False  # warpgroups use the tensor cores in turn (ping-pong)
    depth: int = 0  # terms of a score at a time; with 0 all of them, and the queries are loaded once
    splits: int = 1  # parts of the keys, whose results a second kernel combines
    chunk: int = 0  # columns of the result that a warp stores through shared memory at a time
    grouped: bool = False  # heads that share their keys also share a tile's rows
    staged: bool = False  # TMA also loads a bias or a mask that has an element for each score

    @property
    def registers(self) -> int:
        """About how many a thread can have."""
        groups = -(-self.warps // QUARTERS)
        return (
            min(240, (QUARTER_REGISTERS - 24) // groups)
            if self.bulk
            else min(255, QUARTER_REGISTERS // groups)
        )


@dataclass(frozen=True)
class ChainShape:
    """What a plan depends on. `depth` and `features` are upper bounds, and `features` is 0 with one product."""

    batch: int
    rows: int
    keys: int
    depth: int
    features: int
    item_bytes: int  # of an operand
    tensor_cores: bool
    second_on_tensor_cores: bool = True
    sum_bytes: int = 4
    group: int = 1  # points of the batch that share their keys
    uneven: bool = False  # a mask gives some tiles more steps than others
    bulk: bool = False  # the operands look like boxes of tensors
    score_bytes: int = 0  # for each score, of the biases and masks that do too

    def tiles(self, plan: AttentionPlan) -> int:
        group = self.group if plan.grouped else 1
        return self.batch // group * -(-self.rows * group // plan.rows) * plan.splits


def padded(length: int, multiple: int = DEPTH) -> int:
    """A length along which an instruction sums, or that a fragment spans."""
    return -(-length // multiple) * multiple


def mixes_on_tensor_cores(plan: AttentionPlan, shape: ChainShape) -> bool:
    return shape.features > 0 and plan.engine != "fma" and shape.second_on_tensor_cores


def query_bytes(plan: AttentionPlan, shape: ChainShape) -> int:
    return 0 if plan.depth else plan.rows * padded(shape.depth) * shape.item_bytes


def shared_bytes(plan: AttentionPlan, shape: ChainShape) -> int:
    step = (plan.rows + plan.keys) * plan.depth or plan.keys * (padded(shape.depth) + padded(shape.features))
    weights = (
        plan.rows * plan.keys * shape.sum_bytes
        if shape.features and not mixes_on_tensor_cores(plan, shape)
        else 0
    )
    return (
        query_bytes(plan, shape)
        + plan.stages * (step * shape.item_bytes + plan.staged * plan.rows * plan.keys * shape.score_bytes)
        + weights
        + plan.rows * plan.chunk * shape.sum_bytes
        + _BARRIER_BYTES
    )


def spare_registers(plan: AttentionPlan, shape: ChainShape) -> int:
    weights = plan.keys // 2 if shape.features else 0
    held = (plan.keys + weights + padded(shape.features)) * plan.rows // (plan.warps * WARP)
    return plan.registers - WORKING_REGISTERS - held * shape.sum_bytes // 4


def why_unfit(plan: AttentionPlan, shape: ChainShape, target: Target) -> str | None:
    """Why `plan`, which may be a user's, cannot run."""
    numbers = (plan.rows, plan.keys, plan.warps, plan.stages, plan.depth, plan.splits, plan.chunk)
    if plan.engine not in ("wgmma", "mma", "fma") or not all(type(n) is int for n in numbers):
        return "its engine must be one of wgmma, mma and fma, and its numbers integers"
    if (
        min(plan.rows, plan.keys, plan.warps, plan.splits, plan.stages - 1, plan.depth + 1, plan.chunk + 1)
        < 1
    ):
        return "its numbers must be positive, and its stages 2 or more"
    if plan.engine != "fma" and not (shape.tensor_cores and target.has_async_copy):
        return "tensor cores take float16 or bfloat16 operands, from sm_80 on"
    if plan.rows % (FRAGMENT_ROWS * plan.warps) or plan.keys % DEPTH or plan.depth % DEPTH:
        return f"each warp needs a multiple of {FRAGMENT_ROWS} rows, and keys and depth multiples of {DEPTH}"
    whole_groups = plan.warps % WARPGROUP == 0 and plan.rows == FRAGMENT_ROWS * plan.warps
    if plan.engine == "wgmma" and not (target.sm == 90 and whole_groups):
        return f"wgmma needs sm_90, and warps in groups of {WARPGROUP} with {FRAGMENT_ROWS} rows each"
    if plan.bulk and (
        target.sm < 90 or max(plan.rows, plan.keys, plan.depth or shape.depth, shape.features) > MAX_BOX
    ):
        return f"TMA needs sm_90 or later, and tiles of up to {MAX_BOX} elements each way"
    if plan.turns and not (
        plan.bulk and plan.engine == "wgmma" and plan.warps > WARPGROUP and mixes_on_tensor_cores(plan, shape)
    ):
        return "turns need TMA, two wgmma products and several warpgroups"
    if plan.staged and (plan.depth or plan.grouped or not plan.bulk or plan.keys % _PANEL_BYTES):
        return f"staging needs TMA, whole scores, one head in a tile, and a multiple of {_PANEL_BYTES} keys"
    if plan.depth and shape.features:
        return "with a second product, a score takes all its terms at once"
    if plan.chunk and (plan.chunk % DEPTH or padded(shape.features) % plan.chunk):
        return f"its chunk must be 0, or a multiple of {DEPTH} that divides the features"
    if (
        (plan.warps + WARPGROUP * plan.bulk) * WARP > MAX_THREADS
        or max(plan.keys, shape.features) > MAX_BOX
        or spare_registers(plan, shape) < 0
        or shared_bytes(plan, shape) > target.shared_bytes
    ):
        return "its tiles do not fit in registers and shared memory"
    return None
