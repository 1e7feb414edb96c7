"""A softmax in lined-up stages: a maximum, and the sums whose terms have its weights."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.numerics.float_terms import canonical, masked, peel_mask
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.chain.match_follower import (
    MAXIMA,
    Follower,
    Leader,
    Weighted,
    match_follower,
    split_weight,
)
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.sites import Site, find_block
from looprules.primitives.support.stages import stage_at
from looprules.tir.build import binary, cast
from looprules.tir.nodes import Block, Const, Expr, Load, PrimFunc, Var
from looprules.tir.visit import buffers_read, substitute

# A maximum that starts this low is taken to be that of its scores: masks fill with -1e4 or less.
LOW_START = -1e4


def _pairs(maximum: Stage, stage: Stage) -> dict[Var, Var] | None:
    """The iterator of `stage` for each of `maximum`, if they are lined up."""
    if len(stage.spatial) < len(maximum.spatial) or len(stage.reduce) != len(maximum.reduce):
        return None
    pairs = dict(zip(maximum.spatial, stage.spatial, strict=False)) | dict(
        zip(maximum.reduce, stage.reduce, strict=True)
    )
    return (
        pairs
        if all(stage.outside.equal(maximum.ranges[a], stage.ranges[b]) for a, b in pairs.items())
        else None
    )


def leader_for(func: PrimFunc, maximum: Stage, stage: Stage) -> Leader | None:
    """`maximum` over the iterators of `stage`, if they are lined up, and what it read and wrote is unchanged."""
    leader = Leader.of(maximum.reduction, maximum.facts) if maximum.reduction else None
    pairs = _pairs(maximum, stage)
    if leader is None or leader.kind not in MAXIMA or pairs is None:
        return None
    first, last = (find_block(func, each.name).ancestor(0).position for each in (maximum, stage))
    touched = footprint(maximum.block)
    if first >= last or joint_footprint(func.body[first + 1 : last + 1]).writes & (
        touched.reads | touched.writes
    ):
        return None
    target = Load(leader.target.buffer, tuple(substitute(i, pairs) for i in leader.target.indices))
    operand = canonical(substitute(leader.operand, pairs), stage.facts)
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
                return leader.fill(follower.guards, stage.facts) <= LOW_START
    return False


@dataclass(frozen=True)
class WeightedSum:
    """A sum whose `term` has the weights of a maximum, over whose iterators it runs as `pairs` says."""

    stage: Stage
    term: Weighted
    follower: Follower
    pairs: dict[Var, Var]

    def with_weight(self, func: PrimFunc, weight: Expr) -> PrimFunc:
        term = masked(self.term.guards, self.term.of(masked(self.term.own, weight, 0)), 0)
        return with_term(func, self.stage, term)


def with_term(func: PrimFunc, stage: Stage, term: Expr) -> PrimFunc:
    """`func` with another term in the sum `stage`."""
    target = stage.writes[0]
    body = assign_together([target], [binary("+", target, cast(target.dtype, term))])
    return find_block(func, stage.name).replace(replace(stage.block, body=body))


def softmax_of(site: Site[Block]) -> tuple[Stage, Leader, list[WeightedSum]]:
    """The maximum at `site`, and the reductions that read it. Each must be a sum of its weights."""
    func, maximum = site.func, stage_at(site)
    leader = Leader.of(maximum.reduction, maximum.facts) if maximum.reduction else None
    if leader is None or leader.kind not in MAXIMA:
        raise Obstacle("It is not a lone maximum of floats, with an init.")
    sums = []
    for nest in func.body[site.ancestor(0).position + 1 :]:
        stage = as_stage(nest, maximum.outside) if leader.target.buffer in footprint(nest).reads else None
        if not isinstance(stage, Stage) or stage.reduction is None:
            continue
        ours, pairs = leader_for(func, maximum, stage), _pairs(maximum, stage)
        if ours is None or pairs is None or stage.reduction.reducer.kinds != ("sum",):
            raise Obstacle(f"Block `{stage.name}` reads the maximum, but is no sum that is lined up with it.")
        features = list(stage.spatial)[len(maximum.spatial) :]
        term = split_weight(canonical(stage.reduction.values[0], stage.facts), features)
        follower = match_follower(ours, (*term.guards, *term.own), term.weight, stage.facts)
        if isinstance(follower, str) or follower.use != "exponent":
            raise Obstacle(f"Block `{stage.name}` reads the maximum other than in a softmax's weights.")
        sums.append(WeightedSum(stage, term, follower, pairs))
    if not sums:
        raise Obstacle("No sum has its weights.")
    return maximum, leader, sums
