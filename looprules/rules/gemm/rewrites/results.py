"""Rewrites what comes of a product's sums, so that all of it can be their epilogue."""

from __future__ import annotations

from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage
from looprules.primitives.checks import why_not_fuse_epilogue, why_not_set_layout
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import find_block
from looprules.rules.engine.masks import is_mask_of
from looprules.rules.gemm.epilogues import epilogues, later_stages, store_runs
from looprules.tir.nodes import PrimFunc, Var
from looprules.tir.visit import blocks


def absorb_masks(sch: Schedule, block: str) -> list[str]:
    """Fuses an epilogue into the maker of a mask that it reads, such as a dropout's, so that both are one epilogue.

    Returns the epilogues that are gone.
    """
    absorbed = []
    for name in [each.name for each in epilogues(sch.func, block)]:
        after, stages = epilogues(sch.func, block), later_stages(sch.func, block)
        reader = next(stage for stage in stages if stage.name == name)
        for mask in (x for x in stages if x.block not in after and is_mask_of(x, reader)):
            if not _awaits_reduction(sch.func, block, name) and not why_not_fuse_epilogue(
                sch, mask.name, name
            ):
                sch.fuse_epilogue(mask.name, name)
                absorbed.append(name)
                break
    return absorbed


def _awaits_reduction(func: PrimFunc, block: str, reader: str) -> bool:
    """Whether `reader` needs a reduction that comes after `block`, and so cannot run in its kernel."""
    start, end = (find_block(func, name).route[0][1] for name in (block, reader))
    between = blocks(func.body[start + 1 : end])
    reads = footprint(func.body[end]).reads
    return any(footprint(x).writes & reads and any(it.kind == "reduce" for it in x.iters) for x in between)


def turn_sums(sch: Schedule, stage: Stage, row: Var) -> bool:
    """Transposes a matrix of sums that is only ever stored transposed, so that the tiles' rows lie as the result's."""
    sums = stage.writes[0]
    if not (len(stage.writes) == 1 and store_runs(sch.func, stage, row, with_epilogues=True).down):
        return False
    order = sorted(range(len(sums.indices)), key=lambda axis: sums.indices[axis] is row)
    if row not in sums.indices or why_not_set_layout(sch, stage.name, sums.buffer, order):
        return False
    sch.set_layout(stage.name, sums.buffer, order)
    return True
