"""Masks: values, such as a dropout's, that are computed from their indices for an elementwise reader."""

from __future__ import annotations

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage, as_stage, is_bound
from looprules.primitives.checks import why_not_move_before
from looprules.primitives.schedule import Schedule
from looprules.tir.build import product
from looprules.tir.nodes import Buffer


def is_mask_of(stage: Stage, reader: Stage) -> bool:
    if stage.reduce or reader.reduce or stage.full_size_loads:
        return False
    written, sizes = footprint(stage.block).writes, (product(x.spatial.values()) for x in (stage, reader))
    return any(load.buffer in written for load in reader.full_size_loads) and stage.outside.equal(*sizes)


def sink_masks(sch: Schedule) -> None:
    """Moves a mask past a product, to the epilogue that reads both, which can then compute it."""
    facts = function_facts(sch.func)
    found = (as_stage(nest, facts) for nest in sch.func.body if not is_bound(nest))
    stages = [stage for stage in found if isinstance(stage, Stage)]
    for n, mask in enumerate(stages):
        written = footprint(mask.block).writes
        if mask.reduce or mask.full_size_loads:
            continue
        sums: set[Buffer] = set()
        for stage in stages[n + 1 :]:
            touched = footprint(stage.block)
            if touched.reads & written:
                is_epilogue = touched.reads & sums and is_mask_of(mask, stage)
                if is_epilogue and why_not_move_before(sch, mask.name, stage.name) is None:
                    sch.move_before(mask.name, stage.name)
                break
            if touched.reads & sums and stage.reduce and not stage.is_product:
                break  # What follows, as a softmax's weights do, waits for whole rows.
            if stage.is_product or touched.reads & sums:
                sums |= touched.writes
