"""A rough model of a plan's time, by which the planner ranks plans."""

from __future__ import annotations

import math
from typing import NamedTuple

from looprules.analysis.patterns.intrinsics.match_intrinsic import WARPGROUP
from looprules.rules.gemm.plan import ProductPlan, Shape, spans_runs, spare_registers, step_bytes
from looprules.target import CACHE_LINE, Target

# The model counts cycles of one multiprocessor. Its numbers are fitted to about 600 timed plans on an H200.
_RATES = {"wgmma": 2130, "mma": 1300, "fma": 128}  # products in a cycle, for an endless tile
_REUSE = 14  # an operand's way to the arithmetic costs as much as this many products
_BULK_BYTES, _ASYNC_BYTES, _CARRIED_BYTES = 72, 40, 16  # fetched in a cycle, by TMA, cp.async and plain loads
_BOXED = 0.1
_SHORTEST_STEP, _STEP_START, _DECODING_START = 200, 23, 70
_MISSING_ROW = 7  # for each row past the end that all blocks ask TMA for
_INSTRUCTION, _NARROW = 0.008, 0.035  # for each output, and for one in a chunk of under 64 columns
_SCATTERED, _ILL_TIMED = 0.1, 0.04  # for a store that is no vector, and for a byte loaded too late or early
_LIGHT_WORK = 4  # instructions for each output, as for a bias and a residual
_CACHED_BYTES, _UNCACHED = 40 << 20, 10  # operands beyond the L2 cache favour large tiles
_SHALLOW, _CLUSTER_START = 1.04, 1800  # a ring of under four stages runs dry; a cluster is slower to launch
_STARVED = 1.15  # two stages leave decoded weights no time to arrive
_CROWDED = 1.01  # sixteen warps get in one another's way
_PROMOTE, _DECODE, _WAIT = 0.008, 0.04, 50  # for each part of a sum, each weight, and each wait for products
_HIDING = 0.7  # how well several warpgroups fill one another's gaps
_SECOND_KERNEL, _PARTIAL_BYTES = 2100, 2900  # of split-K: its start, and the parts that it reads in a cycle
_SPILLED = 3  # for parts that go to memory and back
_MEMORY_BYTES, _BLEND = 2100, 4  # for all multiprocessors in a cycle; and the norm that stands for a maximum


class _Epilogue(NamedTuple):
    """For each output, a `store` by threads or a `bulk_store`."""

    store: float
    bulk_store: float
    few_warps: float  # four warps cannot hide its latencies
    overlap: float  # the share that is free when another team's products run beside it


# Plain matrices have a fit of their own, to 600 more plans.
_ANY, _PLAIN = _Epilogue(0.06, 0.05, 1.3, 0.35), _Epilogue(0.135, 0.115, 1.5, 0.43)


def box_count(extents: tuple[int, ...], box: tuple[int, ...]) -> int:
    return math.prod(-(-extent // side) for extent, side in zip(extents, box, strict=True))


def tile_count(plan: ProductPlan, shape: Shape) -> int:
    def along(extent: int, side: int, run: int) -> int:
        return (
            extent // run * -(-run // side) if plan.bulk and not spans_runs(side, run) else -(-extent // side)
        )

    rows = math.prod(shape.pixels) if shape.pixels else shape.rows
    down = box_count(shape.pixels, plan.patch) if plan.patch else along(rows, plan.rows, shape.runs[0])
    across = sum(along(width, plan.columns, shape.runs[1]) for width in shape.widths or (shape.columns,))
    return shape.batch * box_count((down, across), plan.cluster) * plan.cluster_size


def step_count(plan: ProductPlan, shape: Shape) -> int:
    window = math.prod(shape.window)
    return window * -(-shape.depth // window // plan.depth)


def cycles(plan: ProductPlan, shape: Shape, target: Target) -> float:
    """A rough time, good enough to rank plans: the busiest multiprocessor's tiles, one after another."""
    rounds = -(-tile_count(plan, shape) * plan.splits // target.multiprocessors)
    summing = -(-step_count(plan, shape) // plan.splits) * _step_cycles(plan, shape) / shape.phases
    rates = _PLAIN if shape.is_plain and plan.engine == "wgmma" else _ANY
    store = (rates.bulk_store if plan.bulk_stores else rates.store) + _NARROW * (plan.chunk != 64)
    if rates is _PLAIN:
        is_late = plan.sums_per_thread * shape.loaded_bytes // 4 > spare_registers(plan, shape)
        # A team with little else to do has time to wait for its loads, and a burst of them holds up the other.
        has_time = plan.teams > 1 and shape.work <= _LIGHT_WORK
        store += _SCATTERED * (not shape.boxed_results) + _ILL_TIMED * shape.loaded_bytes * (
            is_late != has_time
        )
        summing *= _SHALLOW if plan.stages < 4 else 1
    is_wide = rates is _PLAIN or (shape.is_matrices and shape.item_bytes == 4)
    if is_wide and _operand_bytes(shape) > _CACHED_BYTES:
        summing *= 1 + _UNCACHED * (1 / plan.rows + 1 / (plan.columns * shape.terms))
    summing *= _STARVED if shape.code_bits and plan.stages < 3 else 1
    finishing = plan.rows * plan.columns * shape.terms * (store + _INSTRUCTION * shape.work)
    alone = summing + finishing * (rates.few_warps if plan.warp_count <= 4 else 1)
    sharers = plan.teams * plan.resident
    each = alone if sharers == 1 else max(summing + finishing * (1 - rates.overlap), alone / sharers)
    total = alone + (rounds - 1) * each + _CLUSTER_START * (plan.cluster_size > 1)
    if shape.is_matrices:  # Where memory sets the pace, splitting the sums gains less than it costs.
        total = (total**_BLEND + (_operand_bytes(shape) / _MEMORY_BYTES) ** _BLEND) ** (1 / _BLEND)
    if plan.splits > 1:
        parts = shape.batch * shape.rows * shape.columns * plan.splits * 4
        total += _SECOND_KERNEL + parts / _PARTIAL_BYTES * (1 if parts < _CACHED_BYTES else _SPILLED)
    return total


def _operand_bytes(shape: Shape) -> float:
    left = shape.code_bits / 8 or shape.item_bytes
    return (shape.rows * left + shape.columns * shape.terms * shape.item_bytes) * shape.depth


def _with_waits(products: float, plan: ProductPlan, shape: Shape) -> float:
    """A step in which each warpgroup waits for its products, and then adds up parts or decodes weights."""
    parts = plan.depth // math.gcd(plan.depth, shape.part) if shape.part else 0
    between = plan.rows * (
        _PROMOTE * plan.columns * shape.terms * parts + _DECODE * plan.depth * bool(shape.code_bits)
    )
    alone = products + between + _WAIT * max(1, parts) * plan.warp_count // WARPGROUP
    return max(products, between, alone / (plan.warp_count // WARPGROUP * plan.resident) ** _HIDING)


def _step_cycles(plan: ProductPlan, shape: Shape) -> float:
    rows, columns = plan.rows, plan.columns * shape.terms
    arithmetic = (rows * columns + _REUSE * (rows + columns)) * plan.depth / _RATES[plan.engine]
    if plan.engine != "fma":  # Their rate is one of bytes.
        arithmetic *= shape.item_bytes / 2
    arithmetic *= _CROWDED if plan.warp_count * plan.teams > 8 else 1
    if plan.engine == "wgmma" and (shape.part or shape.code_bits):
        arithmetic = _with_waits(arithmetic, plan, shape)
    speed = _BULK_BYTES if plan.bulk else _CARRIED_BYTES if shape.by_registers else _ASYNC_BYTES
    fetching = step_bytes(plan, shape) / speed * (2 if shape.straddles and plan.bulk else 1)
    if plan.bulk and any(shape.runs):  # A row of a narrow panel takes as long as a whole one.
        panels = sum(side // math.gcd(side, CACHE_LINE // shape.item_bytes) for side in (rows, columns))
        fetching = max(fetching, panels * plan.depth * CACHE_LINE / speed)
    fetching *= (rows / plan.cluster[1] + columns / plan.cluster[0]) / (rows + columns)
    # Rows that are a box of pixels come in shorter runs than rows of a matrix.
    fetching *= 1 + _BOXED * rows / (rows + columns) * bool(plan.patch)
    missing = max(0, rows - shape.rows) + max(0, plan.columns - shape.columns)
    shortest = _SHORTEST_STEP + _MISSING_ROW * missing * plan.bulk
    return max(arithmetic, fetching, shortest) + (_DECODING_START if shape.code_bits else _STEP_START)
