"""Finds the maximum behind a softmax's weights, for the primitives that need to know their range."""

from __future__ import annotations

from collections.abc import Collection

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.numerics.float_terms import peel_mask
from looprules.analysis.patterns.match_follower import MAXIMA, Leader, match_follower
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.nodes import Block, Const, Expr, Load, PrimFunc
from looprules.tir.visit import buffers_read, substitute

# A maximum that starts this low is taken to be that of its scores: masks fill with -1e4 or less.
LOW_START = -1e4


def stage_of(site: Site[Block]) -> Stage:
    stage = as_stage(site.ancestor(0).stmt, function_facts(site.func))
    if isinstance(stage, str):
        raise Obstacle(f"It is no plain stage: {stage}.")
    return stage


def leader_for(func: PrimFunc, maximum: Stage, stage: Stage) -> Leader | None:
    """`maximum` over the iterators of `stage`, if they are lined up, and what it read and wrote is unchanged."""
    leader = Leader.of(maximum.reduction, maximum.facts) if maximum.reduction else None
    ours = [*list(stage.spatial)[: len(maximum.spatial)], *stage.reduce]
    theirs = [*maximum.spatial, *maximum.reduce]
    if (
        leader is None
        or leader.kind not in MAXIMA
        or (len(ours), len(stage.reduce)) != (len(theirs), len(maximum.reduce))
    ):
        return None
    pairs = dict(zip(theirs, ours, strict=True))
    first, last = (find_block(func, each.name).ancestor(0).position for each in (maximum, stage))
    touched = footprint(maximum.block)
    if first >= last or joint_footprint(func.body[first + 1 : last + 1]).writes & (
        touched.reads | touched.writes
    ):
        return None
    if not all(stage.outside.equal(maximum.ranges[a], stage.ranges[b]) for a, b in pairs.items()):
        return None
    target = Load(leader.target.buffer, tuple(substitute(i, pairs) for i in leader.target.indices))
    operand = stage.facts.simplify(substitute(leader.operand, pairs))
    return Leader(leader.kind, target, substitute(leader.start, pairs), operand)


def is_bounded_weight(func: PrimFunc, stage: Stage, guards: Collection[Expr], term: Expr) -> bool:
    """Whether `term`, in the sum `stage`, is `exp(x - max(x))`: at most 1, and about 1 somewhere in its row."""
    own, term = peel_mask(term, 0)
    for nest in func.body:
        if footprint(nest).writes.isdisjoint(buffers_read(term)):
            continue
        maximum = as_stage(nest, stage.outside)
        leader = leader_for(func, maximum, stage) if isinstance(maximum, Stage) else None
        if leader and isinstance(leader.start, Const) and leader.start.value <= LOW_START:
            follower = match_follower(leader, [*guards, *own], term, stage.facts)
            if not isinstance(follower, str) and follower.is_weight:
                return True
    return False
