"""Elementwise blocks that read along one axis and write along another."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.analysis.patterns.stage import Stage
from looprules.primitives.handles import LoopRef
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.anchors import spatial_stage
from looprules.rules.engine.loop_helpers import lay_out, split_named
from looprules.rules.engine.rule import Claim, Context, Declined, Rule
from looprules.rules.engine.speculation import reads_around_holes
from looprules.target import BANK_BYTES, VECTOR_BYTES, WARP
from looprules.tir.annotations import SHARED_PADDING
from looprules.tir.build import as_int, flat_index, product
from looprules.tir.nodes import Load, Var

# A tile is a cache line wide in both directions, for 16-bit elements; wider elements only make it better.
TILE = 64
THREADS = 256
# Along a shorter axis most of a tile would be idle, and the cache does as well.
MIN_EXTENT = 8
# A longer axis wastes little in its last tile, and is not joined to the next.
MAX_JOINED = 4 * TILE
# Tiles for more inputs than this would leave room for too few blocks.
MAX_TILES = 2


@dataclass(frozen=True)
class TransposePlan:
    """Tiles are `tile` elements square, and each row is followed by `padding` bytes in shared memory."""

    tile: int = TILE
    padding: int = BANK_BYTES


@dataclass(frozen=True)
class Transpose(Rule):
    """Turns tiles in shared memory, so that loads and stores are both coalesced vectors."""

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        stage = spatial_stage(sch.func, anchor)
        if isinstance(stage, Declined):
            return stage
        stored = _contiguous(stage, stage.writes[0])
        turned = [load for load in stage.full_size_loads if _contiguous(stage, load) not in (None, stored)]
        turned = [load for load in turned if not reads_around_holes(sch.func, anchor, load.buffer)]
        loaded = _contiguous(stage, turned[0]) if turned else None
        if stored is None or loaded is None:
            return Declined(f"`{anchor}` reads and writes along the same axis")
        read = _axis(stage, turned[0], loaded, [stored])
        written = _axis(stage, stage.writes[0], stored, read)
        if any(
            stage.outside.prove(product(map(stage.ranges.__getitem__, x)) < MIN_EXTENT)
            for x in (read, written)
        ):
            return Declined(f"an axis of `{anchor}` is shorter than {MIN_EXTENT}")
        if {load.buffer for load in turned} & {element.buffer for element in stage.writes}:
            return Declined(f"`{anchor}` transposes in place")

        rest = [var for var in stage.ranges if var not in (*written, *read)]
        lay_out(sch, stage, [flat_index(x, [stage.ranges[var] for var in x]) for x in (rest, written, read)])
        buffers = [load.buffer for load in turned if _contiguous(stage, load) is loaded]
        lined_up = spatial_stage(sch.func, anchor)
        if isinstance(lined_up, Declined):
            return lined_up
        inputs = [load for load in lined_up.full_size_loads if load.buffer in buffers]
        plan = TransposePlan()
        inputs = inputs[: MAX_TILES if inputs[0].dtype.bytes <= BANK_BYTES else 1]
        copies = [sch.reindex_cache_read(anchor, load, "shared").name for load in inputs]

        tiles = {name: _tile(sch, name, plan) for name in (*copies, anchor)}
        grid = sch.merge(*(loops[0] for loops in tiles.values()))
        width = VECTOR_BYTES // max(e.dtype.bytes for e in (*stage.writes, *inputs))
        for name in copies:
            _spread(sch, tiles[name][1], tiles[name][2], width, plan)
            sch.annotate(sch.get_loops(name)[1], SHARED_PADDING, plan.padding)
        sch.reorder(tiles[anchor][2], tiles[anchor][1])
        _spread(sch, tiles[anchor][2], tiles[anchor][1], width, plan)
        sch.bind(grid, "blockIdx.x")
        return Claim((anchor,), plan)


def _contiguous(stage: Stage, element: Load) -> Var | None:
    """The iterator that moves to the next element, or else to the one after that."""
    moving = stage.moving(stage.ranges)
    return next((var for step in (1, 2) for var in moving if stage.stride(element, var) == step), None)


def _axis(stage: Stage, element: Load, first: Var, taken: list[Var]) -> list[Var]:
    """`first`, and while that leaves ragged tiles, the next iterators in memory: the lines of an image's plane."""
    axis, order = [first], stage.in_memory_order(stage.moving(stage.ranges), element)
    for var in reversed(order[:-1] if order[-1] is first else []):
        length = as_int(product(stage.ranges[each] for each in axis))
        if var in taken or length is None or length % TILE == 0 or length > MAX_JOINED:
            break
        axis.insert(0, var)
    return axis


def _tile(sch: Schedule, name: str, plan: TransposePlan) -> tuple[LoopRef, LoopRef, LoopRef]:
    """The loop over tiles, and those along a tile's stored and loaded axes."""
    *outer, stored, loaded = sch.get_loops(name)
    (a, stored), (b, loaded) = (sch.split(loop, [None, plan.tile]) for loop in (stored, loaded))
    sch.reorder(a, b, stored, loaded)
    return sch.fuse(*outer, a, b, name="tile"), stored, loaded


def _spread(sch: Schedule, down: LoopRef, along: LoopRef, width: int, plan: TransposePlan) -> None:
    """Gives each warp 32 elements along the tile, in several lines.

    A line's pitch is an odd number of banks, so those 32 elements lie in 32 banks when they are read down a
    column, and the lines' vectors interleave when they are written along it.
    """
    side = WARP // width
    lines = split_named(sch, down, {"step": None, "line": min(THREADS // side, plan.tile)})
    parts = split_named(sch, along, {"part": None, "side": side, "element": width})
    sch.reorder(lines["line"], parts["side"], lines["step"], parts["part"])
    sch.bind(lines["line"], "threadIdx.y")
    sch.bind(parts["side"], "threadIdx.x")
    sch.unroll(lines["step"])
    sch.unroll(parts["part"])
    sch.vectorize(parts["element"])
