"""Cumulative sums and other recurrences along any axis, with the blocks before and after them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from looprules.analysis.patterns.stage import Stage
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.anchors import nest_name, stages_from
from looprules.rules.engine.rule import Claim, Context, Declined
from looprules.rules.rows.align_iterators import Member, seed_of
from looprules.rules.rows.match import group_around
from looprules.rules.rows.rule import RowRule
from looprules.rules.scan.planner import plan_scan, plan_scan_across, plan_serial, plan_serial_across
from looprules.rules.scan.serial import schedule_serial
from looprules.tir.nodes import Stmt

# One thread may as well do all the work on a row this short, if it has to run a recurrence along it anyway.
MAX_SERIAL_ROW = 64


@dataclass(frozen=True, repr=False)
class Scan(RowRule):
    """Threads share a recurrence that has an associative merge. Any other gets a thread for each row."""

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        passed: list[Stmt] = []
        for nest, stage in stages_from(sch.func, anchor, scans=True):
            if isinstance(stage, str):
                claim = None if self.plan else schedule_serial(sch, passed, nest, context.target)
                return claim or Declined(f"{nest_name(nest)} is not a plain stage: {stage}")
            if stage.scan:
                return self._claim_rows(sch, anchor, stage, context)
            passed.append(nest)
        return Declined("there is no recurrence")

    def _claim_rows(self, sch: Schedule, anchor: str, stage: Stage, context: Context) -> Claim | Declined:
        serial = _why_serial(stage, context)
        if serial and self.plan and (self.plan.threads * self.plan.cluster > 1 or self.plan.chunk):
            return Declined(f"{self.plan} shares rows, but {serial}")

        def why_not(member: Member) -> str | None:
            if not serial:
                return _why_serial(member.stage, context)
            is_short = member.length is None or stage.outside.prove(member.length <= MAX_SERIAL_ROW)
            is_alike = is_short or _why_serial(member.stage, context)
            return None if is_alike else "threads can share its rows, but not those of the recurrence"

        group = group_around(sch.func, anchor, seed_of(stage), why_not=why_not)
        if isinstance(group, Declined):
            return group
        outputs = stage.scan.outputs if stage.scan else ()
        across = any(map(stage.runs_across_rows, (*stage.full_size_loads, *outputs)[:1]))
        planners = (plan_serial, plan_serial_across) if serial else (plan_scan, plan_scan_across)
        claim = self._schedule(sch, group, context, planners[across], across=across)
        if serial and isinstance(claim, Claim):
            return replace(claim, notes=(*claim.notes, f"gives each row to one thread: {serial}"))
        return claim


def _why_serial(stage: Stage, context: Context) -> str | None:
    if stage.scan is None:
        return None
    if not stage.moving(stage.reduce):
        return f"the rows of `{stage.name}` have one step"
    if stage.scan.merge is None:
        return f"the update of `{stage.name}` has no known associative merge"
    if context.fast_math is False and not stage.scan.merge.only_reorders:
        return f"regrouping the steps of `{stage.name}` is float algebra, which fast_math=False forbids"
    return None
