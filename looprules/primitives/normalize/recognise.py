"""Tells whether a nest has reached the shape that rules take."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.indexed.match_scatter import as_scatter
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.support.reduction_nest import accumulate
from looprules.tir.nests import loop_chain, wrap
from looprules.tir.nodes import Block, Stmt


def stage_of(nest: Stmt, facts: Facts) -> Stage | None:
    """Like `as_stage`, but it also takes an argmax that is a stage once its ties are ordered."""
    if isinstance(stage := as_stage(nest, facts), Stage):
        return stage
    loops, body = loop_chain(nest)
    match body:
        case (Block() as block,) if (found := match_reduction(block, facts)) and found.ordered:
            unordered = replace(block, body=accumulate(found.reducer, found.targets, found.values))
            if isinstance(as_stage(wrap(loops, (unordered,))[0], facts), Stage):
                return Stage(block, found, facts)
    return None


def is_scatter(nest: Stmt, facts: Facts) -> bool:
    return not isinstance(as_scatter(nest, facts), str)
