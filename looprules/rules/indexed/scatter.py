"""Stores and updates at loaded indices, with their sequential meaning and the same results in every run."""

from __future__ import annotations

from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.patterns.indexed import match_scatter
from looprules.analysis.patterns.indexed.match_atomic import atomic_updates
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.indexed.sort import TILE
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import find_block
from looprules.primitives.support.stages import last_fill
from looprules.rules.engine.rule import Claim, Context, Declined, Rule, check_plan
from looprules.rules.indexed.match import past_fill
from looprules.rules.indexed.plan import Method, ScatterPlan
from looprules.rules.indexed.planner import plan_scatter, resident_copies
from looprules.rules.indexed.schedule import (
    RANKED_TOGETHER,
    schedule_atomics,
    schedule_digit,
    schedule_pairwise,
    thread_each,
)
from looprules.target import Target

# The methods that the tuner times beside each.
_RIVALS: dict[Method, tuple[Method, ...]] = {"shared": ("atomic",), "pairwise": ("table",)}


@dataclass(frozen=True, repr=False)
class Scatter(Rule):
    """Histograms by integer atomics, caches by finding each slot's last store, and float sums by a sort.

    What a table or a sort leaves are plain stages and segments, which go to the other rules.
    """

    plan: ScatterPlan | None = None

    def __post_init__(self) -> None:
        check_plan(self, self.plan, ScatterPlan)

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        nest, facts = past_fill(sch.func, anchor), function_facts(sch.func)
        scatter = match_scatter.as_scatter(nest, facts)
        if isinstance(scatter, str):
            return Declined(scatter)
        if isinstance(as_stage(nest, facts), Stage):
            return Declined("no two of its points meet")
        name = scatter.block.name
        earlier = sch.func.body[: find_block(sch.func, name).ancestor(0).position]
        is_filled = all(last_fill(target.buffer, earlier, facts) for target in scatter.updates)
        plan = self.plan or plan_scatter(scatter, is_filled, context.target)
        if why := _why_unfit(plan, scatter, context.target):
            return Declined(f"{plan} does not fit: {why}")
        if name != anchor and plan.method != "sort":
            return Declined(f"it only fills the buffer that `{name}` updates")

        if plan.method in ("atomic", "shared"):
            schedule_atomics(sch, scatter, plan.blocks if plan.method == "shared" else 0, context.target)
        elif plan.method == "pairwise":
            schedule_pairwise(sch, sch.keep_last_store(name, pairwise=True)[0], sch.get_block(name), 1)
        elif plan.method == "table":
            for block in sch.keep_last_store(name):
                sch.make_atomic(block)
                thread_each(sch, block)
        else:
            *sorting, offsets = sch.sort_by_key(name, plan.digit_bits, plan.sparse)
            if not plan.digit_bits:
                schedule_pairwise(sch, sorting[0], sorting[1], RANKED_TOGETHER)
            for first in range(0, len(sorting), 5) if plan.digit_bits else ():
                schedule_digit(sch, *sorting[first : first + 4])
                thread_each(sch, sorting[first + 4], TILE)  # which share their digits' places in the cache
            thread_each(sch, offsets)
        return Claim((name,), plan)

    def candidates(self, plan: object, context: Context) -> list[Rule]:
        if not isinstance(plan, ScatterPlan):
            return []
        others = [replace(plan, blocks=n) for n in (plan.blocks // 2, plan.blocks * 2) if n]
        if plan.method == "sort":
            others += [replace(plan, digit_bits=n) for n in (0, 6, 8) if n or not plan.digit_bits]
            others.append(replace(plan, sparse=not plan.sparse))
        others += [ScatterPlan(method) for method in _RIVALS.get(plan.method, ())]
        return [Scatter(other) for other in dict.fromkeys((plan, *others))]


def _why_unfit(plan: ScatterPlan, scatter: match_scatter.Scatter, target: Target) -> str | None:
    atomics = atomic_updates(scatter.block)
    if plan.method in ("atomic", "shared") and isinstance(atomics, str):
        return atomics
    if plan.method == "shared" and not resident_copies(scatter, target):
        return "it needs one buffer of integers to combine, small enough for shared memory"
    if plan.method in ("table", "pairwise") and not scatter.overwrites:
        return "it reads what it writes"
    return None
