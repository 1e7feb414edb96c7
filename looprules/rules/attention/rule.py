"""Attention: a product, stages over its rows, and perhaps a second product, without storing the first."""

from __future__ import annotations

from dataclasses import dataclass, replace

from looprules.primitives.schedule import Schedule
from looprules.rules.attention.derive import derive
from looprules.rules.attention.line_up import line_up, tidy
from looprules.rules.attention.match import Chain, chain_from
from looprules.rules.attention.plan import AttentionPlan, ChainShape, padded, why_unfit
from looprules.rules.attention.planner import nearby_plans, plan_attention, shares_rows
from looprules.rules.attention.schedule import schedule_chain
from looprules.rules.attention.score_arrays import boxed_arrays
from looprules.rules.engine.rule import Claim, Context, Declined, Poorly, Rule, check_plan
from looprules.rules.gemm.match import TYPICAL_SIZE, typical_size
from looprules.tir.nodes import Buffer
from looprules.tir.visit import buffers_read

# With this many multiprocessors for each tile, and this many steps in each, separate kernels are faster.
_IDLE_MULTIPROCESSORS, _MANY_STEPS = 8, 16


@dataclass(frozen=True, repr=False)
class Attention(Rule):
    """Keeps each tile of scores in registers, and repairs the rows' running results as the tiles go by."""

    plan: AttentionPlan | None = None

    def __post_init__(self) -> None:
        check_plan(self, self.plan, AttentionPlan)

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        chain = chain_from(sch.func, anchor)
        if isinstance(chain, Declined):
            return chain
        if changed := _overwritten_input(chain):
            return Declined(f"it overwrites `{changed.name}`, whose tiles would be loaded ahead of their use")
        names, chain = chain.names, tidy(sch, chain, context)
        if isinstance(chain, Declined):
            return chain
        # Steps that end at a loaded length may start anywhere in a row of a bias, and a box may not.
        arrays = [] if chain.hides_operands else boxed_arrays(chain)
        shape, target = _shape_of(chain, arrays), context.target
        group = line_up(sch, chain, context, share=self.plan.grouped if self.plan else shares_rows(shape))
        if isinstance(group, Declined):
            return group
        shape = replace(shape, second_on_tensor_cores=group.suits_tensor_cores)
        plan = self.plan or plan_attention(shape, target)
        if plan is None:
            return Declined("its rows are too long for any tile to fit in registers and shared memory")
        if why := why_unfit(plan, shape, target):
            return Declined(f"the plan does not fit: {why}")
        is_narrow = shape.tiles(plan) * _IDLE_MULTIPROCESSORS <= target.multiprocessors
        if (
            is_narrow
            and shape.keys > _MANY_STEPS * plan.keys * plan.splits
            and not (self.plan or context.last_resort)
        ):
            return Poorly("it has too few rows to fill the card")
        features = padded(shape.features) or None
        rolled = derive(
            group,
            context,
            rows=plan.rows,
            keys=plan.keys,
            features=features,
            splits=plan.splits,
            align=plan.bulk and chain.hides_operands,
        )
        if isinstance(rolled, Declined):
            return rolled
        followed = schedule_chain(sch, rolled, plan, shape, target, arrays if plan.staged else ())
        if self.plan and followed != plan:
            return Declined("the plan does not fit: TMA needs each operand tile to be a slice of a tensor")
        return Claim(names, followed)

    def candidates(self, plan: object, context: Context) -> list[Rule]:
        if not isinstance(plan, AttentionPlan):
            return []
        return [Attention(other) for other in nearby_plans(plan)]


def _overwritten_input(chain: Chain) -> Buffer | None:
    read: set[Buffer] = set()
    for link in chain.links:
        read |= {load.buffer for load in link.stage.reads}
        if found := next((write.buffer for write in link.stage.writes if write.buffer in read), None):
            return found
    return None


def _shape_of(chain: Chain, arrays: list[Buffer]) -> ChainShape:
    facts, products = chain.first.stage.outside, [each for each in (chain.first, chain.second) if each]
    depth, features = (
        0 if n is None else facts.bounds(n)[1] or TYPICAL_SIZE for n in (chain.depth, chain.features)
    )
    results = {write.buffer for link in chain.links for write in link.stage.writes}
    inputs = [x for each in products for x in each.operands if results.isdisjoint(buffers_read(x.value))]
    return ChainShape(
        batch=typical_size(facts, chain.extents[:-1]),
        rows=typical_size(facts, [chain.rows]),
        keys=typical_size(facts, [chain.keys]),
        depth=depth,
        features=features,
        item_bytes=max(operand.value.dtype.bytes for operand in inputs),
        tensor_cores=chain.has_half_scores,
        sum_bytes=max(
            4,
            *(
                x.dtype.bytes
                for each in products
                for x in (each.terms[0].target, each.terms[0].a, each.terms[0].b)
            ),
        ),
        group=chain.group,
        score_bytes=sum(array.dtype.bytes for array in arrays),
        uneven=chain.bounded,
        bulk=all(operand.is_plain for operand in inputs),
    )
