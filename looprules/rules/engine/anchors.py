"""The stage that a rule starts from, given the block that it is offered."""

from __future__ import annotations

from collections.abc import Iterator

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.patterns.contraction.match_contraction import match_product
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.support.sites import find_block
from looprules.rules.engine.rule import Declined
from looprules.tir.build import product
from looprules.tir.nodes import PrimFunc, Stmt
from looprules.tir.visit import blocks

# Nests that a rule looks at: twice as many as a kernel can hold, so that scheduling stays linear.
LOOKAHEAD = 48
# A thread for each of so few results leaves the GPU idle, and so many terms are worth sharing.
FEW_RESULTS, MANY_TERMS = 1 << 14, 256


def stages_from(func: PrimFunc, anchor: str, *, scans: bool = False) -> Iterator[tuple[Stmt, Stage | str]]:
    """The top-level nests from that of `anchor` on, each as a stage or with why it is none."""
    start, facts = find_block(func, anchor).ancestor(0).position, function_facts(func)
    return ((nest, as_stage(nest, facts, scans=scans)) for nest in func.body[start : start + LOOKAHEAD])


def nest_name(nest: Stmt) -> str:
    """A nest that arrived with its threads need not have a block."""
    return next((f"block `{block.name}`" for block in blocks(nest)), "a nest with no block")


def first_reduction(func: PrimFunc, anchor: str) -> Stage | Declined:
    """The first reduction from `anchor` on, if only elementwise blocks come before it."""
    for nest, stage in stages_from(func, anchor):
        if isinstance(stage, str):
            return Declined(f"{nest_name(nest)} is not a plain stage: {stage}")
        if stage.reduction:
            return stage
    return Declined("there is no reduction")


def first_row_reduction(func: PrimFunc, anchor: str) -> Stage | Declined:
    """`first_reduction`, unless that is a product, which other rules or a thread for each output serve better."""
    stage = first_reduction(func, anchor)
    if isinstance(stage, Stage) and stage.is_product and not _has_few_odd_results(stage):
        return Declined(f"`{stage.name}` is a product: it uses each element for many outputs")
    return stage


def _has_few_odd_results(stage: Stage) -> bool:
    """Whether it is no sum of products, which would have rules of its own, and has more terms than results."""
    results, terms = (
        stage.outside.bounds(product(part.values()))[1] for part in (stage.spatial, stage.reduce)
    )
    is_few = results is not None and results <= FEW_RESULTS and (terms is None or terms >= MANY_TERMS)
    return is_few and isinstance(match_product(stage.block, stage.outside), str)


def spatial_stage(func: PrimFunc, anchor: str) -> Stage | Declined:
    _, stage = next(stages_from(func, anchor))
    if isinstance(stage, str):
        return Declined(f"block `{anchor}` is not a plain stage: {stage}")
    return Declined(f"block `{anchor}` is a reduction") if stage.reduction else stage
