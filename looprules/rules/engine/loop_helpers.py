"""Short forms for what rules do to loops again and again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.dependence import Independent, dependence_between
from looprules.analysis.patterns.stage import Stage
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.loops.block_layout import IndexMap
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.build_nest import new_loop
from looprules.tir.build import all_of, as_int, ceildiv, index, product
from looprules.tir.nests import unflatten, wrap
from looprules.tir.nodes import Body, Expr, If, Loop, Var
from looprules.tir.visit import substitute_body


@dataclass(frozen=True)
class Tiling:
    """Variables that are fused and cut into tiles, on paper: for asking the analyses before a step is taken.

    `values` has each in terms of the empty loops `tile` and `within`, and they are in range where `inside` holds.
    """

    tile: Loop
    within: Loop
    values: dict[Var, Expr]
    inside: Expr

    @staticmethod
    def of(ranges: Mapping[Var, Expr], side: int, facts: Facts) -> Tiling:
        total = facts.simplify_index(product(ranges.values()))
        tile, within = (
            new_loop("tile", facts.simplify_index(ceildiv(total, side))),
            new_loop("i", index(side)),
        )
        position = tile.var * side + within.var
        values = dict(zip(ranges, unflatten(position, list(ranges.values())), strict=True))
        return Tiling(tile, within, values, position < total)


def stays_parallel(body: Body, tilings: Sequence[Tiling], facts: Facts) -> bool:
    """Whether `body` is still proved independent across the variables of `tilings`, once those are fused and cut.

    Fusing divides by an extent, and isl cannot follow a division by a symbolic one.
    """
    loops = [loop for tiling in tilings for loop in (tiling.tile, tiling.within)]
    values = {var: value for tiling in tilings for var, value in tiling.values.items()}
    each = If(all_of(tiling.inside for tiling in tilings), substitute_body(body, values))
    found = accesses(wrap(loops, (each,))[0])
    return isinstance(dependence_between(found, found, [loop.var for loop in loops], facts), Independent)


def loops_of(sch: Schedule, block: BlockRef, *groups: Sequence[Var]) -> list[list[LoopRef]]:
    """Orders a stage's loops by these groups of its iterators, the last of them the sum's, and returns them.

    An empty group gets a loop of extent 1, and the stage's own such loops are fused away.
    """
    iters, loops = {it.var: it for it in sch.get(block).iters}, sch.get_loops(block)
    found = [[loop for var in group for loop in loops if loop.var is iters[var].value] for group in groups]
    units = [loop for loop in loops if not any(loop in group for group in found)]
    summed = [it.value for it in iters.values() if it.kind == "reduce"]
    *outer, spatial, depth = (group or [sch.add_unit_loop(block)] for group in found)
    spare = [[unit for unit in units if (unit.var in summed) == is_summed] for is_summed in (False, True)]
    sch.reorder(*(loop for group in (*outer, spatial, spare[0], depth, spare[1]) for loop in group))
    for group, extra in zip((spatial, depth), spare, strict=True):
        group[-1] = sch.fuse(group[-1], *extra, name=group[-1].var.name) if extra else group[-1]
    return [*outer, spatial, depth]


def split(sch: Schedule, loop: LoopRef, **factors: int | None) -> list[LoopRef]:
    """Splits `loop` into loops with these names and extents, outermost first."""
    return sch.split(loop, list(factors.values()), names=list(factors))


def fuse(sch: Schedule, loops: Sequence[LoopRef], name: str | None = None) -> LoopRef:
    """One loop for `loops`, of which there may be just one already."""
    return sch.fuse(*loops, name=name) if len(loops) > 1 else loops[0]


def extent(sch: Schedule, loop: LoopRef) -> int | None:
    return as_int(sch.get(loop).extent)


def bind_warps(sch: Schedule, warp: LoopRef, lane: LoopRef) -> None:
    sch.bind(warp, "threadIdx.y")
    sch.bind(lane, "threadIdx.x")


def unroll(sch: Schedule, *loops: LoopRef) -> None:
    for loop in loops:
        sch.unroll(loop)


def split_named(
    sch: Schedule, loop: LoopRef, factors: dict[str, int | None], shift: Expr | None = None
) -> dict[str, LoopRef]:
    """Splits `loop` into named parts, leaving out those of extent 1 unless nothing else would be left."""
    kept = {name: factor for name, factor in factors.items() if factor != 1} or dict(
        [next(iter(factors.items()))]
    )
    return dict(zip(kept, sch.split(loop, list(kept.values()), shift=shift, names=list(kept)), strict=True))


def lay_out(sch: Schedule, stage: Stage, coordinates: Sequence[Expr]) -> list[LoopRef]:
    """Makes `coordinates`, which are over the iterators of `stage`, its iterators. Returns a loop for each."""
    sch.transform_block_layout(stage.name, IndexMap(tuple(stage.ranges), tuple(coordinates)))
    return sch.get_loops(stage.name)
