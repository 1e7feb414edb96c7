"""Turns a lined-up group and a plan into one kernel.

Every block's row loop is split the same way, and the outermost parts merge into the grid. Every block's column
loop is split the same way too, so a thread meets the same elements in each, and can keep them in registers.
"""

from __future__ import annotations

import math

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.primitives.checks import why_not_merge
from looprules.primitives.handles import LoopRef
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names
from looprules.rules.engine.loop_helpers import split_named
from looprules.rules.rows.aligned_group import LinedUp
from looprules.rules.rows.caches import Caches, Part
from looprules.rules.rows.plan import RowPlan, ceil_div
from looprules.target import VECTOR_BYTES
from looprules.tir.annotations import ASYNC_VECTORS, MIN_BLOCKS, SPLIT_INTERIOR, UNROLL_FACTOR
from looprules.tir.build import as_int, ceildiv, index
from looprules.tir.nodes import Expr, ThreadAxis
from looprules.tir.visit import substitute

# A short serial loop over a window is unrolled, so that its subscripts become constants.
MAX_UNROLLED_CHUNKS = 49
# A loop over rows shorter than this is unrolled to about as many elements.
MIN_UNROLLED = 8
# Inside the grid loop, from the outside in.
ORDER = ("chunk", "repeat", "team", "rank", "thread", "step", "batch", "lane")


def split_reductions(rows: LinedUp, chunk: int) -> None:
    """Makes each reduction two: one over each piece of a row, and one over the pieces."""
    sch = rows.sch
    for step in rows.steps:
        if step.reduces and rows.is_full(step):
            pieces, _ = sch.split(sch.get_loops(step.name)[0 if rows.across else -1], [None, chunk])
            sch.rfactor(pieces, 0 if rows.across else -1)


def schedule_rows(rows: LinedUp, plan: RowPlan, *, peel: bool) -> None:
    """With `peel`, columns are shifted so that vectors fall on aligned addresses wherever a row starts."""
    sch = rows.sch
    start = rows.start_of_row(plan.vector) if peel else None
    parts = Caches(rows, plan).parts
    parts = {name: parts[name] for name in block_names(sch.func) if name in parts}
    loops: dict[str, dict[str, LoopRef]] = {
        name: _split_row(sch, name, part, plan, rows.across) for name, part in parts.items()
    }
    tiles = [named.pop("tile") for named in loops.values()]
    grid = sch.merge(*tiles) if len(tiles) > 1 else tiles[0]

    for name, part in parts.items():
        if part.copies and plan.staged:
            _flatten_tile(rows, loops[name], part, plan)
        elif "column" in part.roles:
            shift = None
            if start is not None and part.is_full:
                row = sch.get(name).iters[0].value if "row" in part.roles else 0
                shift = substitute(start, {rows.row[0]: index(row)}) % plan.vector
            _split_column(rows, loops[name], part, plan, shift)
        _arrange(sch, name, loops[name], rows.across, plan)
        if part.copies and part.copies not in footprint(sch.get(name)).writes:
            sch.annotate(sch.get_loops(name)[1], ASYNC_VECTORS, 1)

    for run in sorted({part.run for part in parts.values()} - {-1}):
        chunks = [
            loops[name]["chunk"] for name, part in parts.items() if part.run == run and "chunk" in loops[name]
        ]
        if chunks:
            chunk = sch.merge(*chunks) if len(chunks) > 1 else chunks[0]
            count = as_int(sch.get(chunk).extent)
            if count and plan.threads == 1 and count * plan.steps * plan.vector <= MAX_UNROLLED_CHUNKS:
                sch.unroll(chunk)
            else:
                sch.annotate(chunk, UNROLL_FACTOR, 1 if plan.steps > 1 else 4)
                # With no bound on the length, short code matters more: `build` will make the fast variant.
                if plan.steps > 1 and rows.outside.bounds(sch.get(chunk).extent)[1] is not None:
                    sch.annotate(chunk, SPLIT_INTERIOR, 1)
    if plan.staged:
        _join_repeats(rows, [named["repeat"] for named in loops.values() if "repeat" in named])
    if (period := rows.broadcast_period()) is not None:
        # Tiles that use the same part of a large operand run together, while it is still in the cache.
        lap, part_of_lap = sch.split(grid, [None, ceildiv(period, plan.repeats * plan.rows * plan.vector)])
        sch.reorder(part_of_lap, lap)
        grid = sch.fuse(part_of_lap, lap, name="tile")
    sch.bind(grid, "blockIdx.x")
    if plan.resident:
        sch.annotate(grid, MIN_BLOCKS, plan.resident)


def _join_repeats(rows: LinedUp, repeats: list[LoopRef]) -> None:
    """A staged tile is far more than registers hold, so its rows go through all the blocks a few at a time."""
    sch = rows.sch
    if len(repeats) > 1 and why_not_merge(sch, *repeats) is None:
        repeats = [sch.merge(*repeats)]
    length = rows.outside.bounds(index(1) if rows.length is None else rows.length)[1]
    for loop in repeats:
        sch.annotate(loop, UNROLL_FACTOR, ceil_div(MIN_UNROLLED, length or 1))


def _split_row(sch: Schedule, name: str, part: Part, plan: RowPlan, across: bool) -> dict[str, LoopRef]:
    """Splits off the block's tile of rows, and moves the loop over tiles outermost."""
    named: dict[str, LoopRef] = dict(zip(part.roles, sch.get_loops(name), strict=True))
    row = named.pop("row") if "row" in named else sch.add_unit_loop(sch.get_loops(name)[0])
    factors: dict[str, int | None] = {"tile": None, "repeat": plan.repeats, "team": plan.rows}
    if part.copies and plan.staged:
        factors = {"tile": None, "row": plan.repeats * plan.rows}
    elif plan.staged:
        # A team's rows are neighbours, so `repeats` also sets how far apart the teams are in the banks.
        factors = {"tile": None, "team": plan.rows, "repeat": plan.repeats}
    named |= split_named(sch, row, factors | {"lane": plan.vector if across else 1})
    if "batch" in named and as_int(extent := sch.get(named["batch"]).extent) is None:
        # Each thread keeps a result for every member of the batch, in registers, so their number must be constant.
        named |= split_named(sch, named["batch"], {"batch": function_facts(sch.func).bounds(extent)[1]})
    if sch.get_loops(name)[0] != named["tile"]:
        sch.reorder(named["tile"], *(loop for loop in sch.get_loops(name) if loop != named["tile"]))
    return named


def _split_column(
    rows: LinedUp, named: dict[str, LoopRef], part: Part, plan: RowPlan, shift: Expr | None
) -> None:
    inner = {"rank": plan.cluster, "thread": plan.threads, "lane": 1 if rows.across else plan.vector}
    outer: dict[str, int | None] = {"chunk": None, "step": 1 if part.copies else plan.steps}
    if plan.hold == "registers" and part.is_full and rows.length is not None:
        room = (rows.outside.bounds(rows.length)[1] or 0) + (0 if shift is None else plan.vector - 1)
        outer = {"step": max(ceil_div(room, math.prod(inner.values())), 1)}
    named |= split_named(rows.sch, named.pop("column"), outer | inner, shift)


def _flatten_tile(rows: LinedUp, named: dict[str, LoopRef], part: Part, plan: RowPlan) -> None:
    """All the block's threads copy its rows as one run of vectors."""
    flat = rows.sch.fuse(named.pop("row"), named.pop("column"))
    lanes = VECTOR_BYTES // part.copies.dtype.bytes if part.copies else 1
    elements = rows.outside.bounds(rows.sch.get(flat).extent)[1] or 0
    inner = {"team": plan.rows, "thread": plan.threads, "lane": lanes}
    steps = max(ceil_div(elements, math.prod(inner.values())), 1)
    named |= split_named(rows.sch, flat, {"step": steps, **inner})


def _arrange(sch: Schedule, name: str, named: dict[str, LoopRef], across: bool, plan: RowPlan) -> None:
    """Orders a block's loops, and binds, unrolls or vectorizes each."""
    order = [named[role] for role in ORDER if role in named]
    if order != [loop for loop in sch.get_loops(name) if loop in order]:
        sch.reorder(*order)
    # Whichever way vectors run, the threads that are neighbours in memory are neighbours in a warp.
    axes: dict[str, ThreadAxis] = {
        "rank": "clusterRank",
        "team": "threadIdx.x" if across else "threadIdx.y",
        "thread": "threadIdx.y" if across else "threadIdx.x",
    }
    for role, loop in named.items():
        if role in axes:
            sch.bind(loop, axes[role])
        elif role == "lane":
            sch.vectorize(loop)
        elif role in ("step", "batch") or (role == "repeat" and not plan.staged):
            sch.unroll(loop)
