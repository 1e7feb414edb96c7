"""The best k of each row."""

from __future__ import annotations

import math
from dataclasses import dataclass

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.patterns.stage import Stage, is_bound
from looprules.primitives.checks import why_not_compute_inline
from looprules.primitives.recurrence.select_top_k import top_k_at
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names, find_block
from looprules.rules.engine.anchors import nest_name, stages_from
from looprules.rules.engine.loop_helpers import split_named
from looprules.rules.engine.rule import Claim, Context, Declined
from looprules.rules.fallback import Fallback
from looprules.rules.indexed.match import past_fill
from looprules.rules.rows.plan import RowPlan, ceil_div, ceil_power, floor_power
from looprules.rules.rows.planner import MAX_BLOCK, MIN_BLOCK, USUAL_BLOCK
from looprules.rules.rows.rule import RowRule
from looprules.rules.rows.thread_layout import AlongRows, Factors
from looprules.target import MAX_THREADS, PORTABLE_CLUSTER, VECTOR_BYTES, Target
from looprules.tir.build import product
from looprules.tir.nodes import PrimFunc
from looprules.tir.visit import blocks, buffers_written

# How many elements a thread searches in each round: where rows are few, where they are many, and at most.
FEW_ELEMENTS, USUAL_ELEMENTS, MAX_ELEMENTS = 4, 32, 64
# A smaller group would not be a whole sector of memory.
MIN_GROUP = 8
# Groups cost a launch and a second run of rounds, so they must save this many elements in all the rounds.
MIN_SAVED = 16 * 1024


@dataclass(frozen=True, repr=False)
class TopK(RowRule):
    """Insertion into a sorted list, or repeated argmax: `k` rounds of an argmax over a row in registers.

    In a long row, only the `k` groups of `plan.chunk` elements with the best maxima take part.
    """

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        found, facts = _selection(sch.func, anchor), function_facts(sch.func)
        if isinstance(found, Declined):
            return found
        position, leading = found
        if (top_k := top_k_at(sch.func, position)) is None:
            return Declined(
                f"{nest_name(sch.func.body[position])} is not proved to keep the best k of each row"
            )

        rows, length = (facts.bounds(product(each.values()))[1] for each in (top_k.rows, top_k.steps))
        vector = VECTOR_BYTES // top_k.floor.dtype.bytes
        plan = self.plan or plan_top_k(rows, length, top_k.k, vector, context.target, distinct=top_k.distinct)
        if plan.chunk and top_k.distinct:
            return Declined(f"{plan} has groups, but a value that has won must be skipped in all of them")
        if obstacle := _why_not_fit(plan, length, top_k.k, context.target):
            return Declined(obstacle)
        name, known = blocks(sch.func.body[position])[0].name, set(block_names(sch.func))
        made = [block.name for block in sch.select_top_k(name, plan.chunk)]
        _inline_leading(sch, leading, known)
        _schedule(sch, made, plan)
        if not top_k.numbers_only:
            return Claim((name,), plan)
        Fallback().claim(sch, name, context)
        return Claim((name,), plan, (f"`{name}` as written runs only for the rows that have a NaN",))


def _selection(func: PrimFunc, anchor: str) -> tuple[int, list[str]] | Declined:
    """The position of the first nest that is no stage, and the blocks that lead up to it."""
    start = find_block(func, anchor).ancestor(0).position
    leading: list[str] = []
    for _, stage in stages_from(func, anchor):
        if not isinstance(stage, Stage):
            return start + len(leading), leading
        if stage.reduction:
            # Once the start of a list has threads, it no longer shows what the list starts from.
            user = func.body.index(past_fill(func, anchor))
            is_start = user > start and not is_bound(func.body[user]) and top_k_at(func, user)
            return (user, []) if is_start else Declined(f"`{stage.name}` is a reduction")
        leading.append(stage.name)
    return Declined("there is no selection")


def plan_top_k(
    rows: int | None, length: int | None, k: int, vector: int, target: Target, *, distinct: bool = False
) -> RowPlan:
    if length is None:
        return RowPlan(USUAL_BLOCK, hold="stream")
    group = max(ceil_power(math.isqrt(length // k // 2)), MIN_GROUP)
    if distinct or (length - length // group - k * group) * k < MIN_SAVED:
        group = 0
    searched = _searched(length, k, group)
    threads = ceil_power(ceil_div(searched, USUAL_ELEMENTS))
    idle = 0 if rows is None else target.multiprocessors * MIN_BLOCK // max(rows, 1)
    threads = max(threads, min(floor_power(idle), ceil_power(ceil_div(searched, FEW_ELEMENTS)), MIN_BLOCK))
    block = min(threads, MAX_BLOCK)
    cluster = min(ceil_power(ceil_div(threads, block)), PORTABLE_CLUSTER, target.max_cluster)
    fits = searched <= block * cluster * MAX_ELEMENTS
    return RowPlan(
        threads=block,
        rows=min(max(MIN_BLOCK // block, 1), ceil_power(rows or MIN_BLOCK)),
        vector=vector if not group and length % vector == 0 else 1,
        hold="registers" if fits else "stream",
        cluster=cluster,
        chunk=group,
    )


def _searched(length: int, k: int, group: int) -> int:
    """The most elements that one round looks at."""
    return max(ceil_div(length, group), k * group) if group else length


def _why_not_fit(plan: RowPlan, length: int | None, k: int, target: Target) -> str | None:
    if plan.threads * plan.rows > MAX_THREADS or plan.cluster > target.max_cluster:
        return f"{plan} has more threads or a larger cluster than {target.arch} allows"
    if plan.hold == "shared" or plan.staged or plan.repeats > 1 or plan.steps > 1 or plan.resident:
        return (
            f"{plan} does not suit a top-k, whose rows are in registers or are read again, one for each team"
        )
    room = plan.threads * plan.cluster * MAX_ELEMENTS
    if plan.hold == "registers" and (length is None or _searched(length, k, plan.chunk) > room):
        return f"{plan} cannot keep what a round searches in registers"
    return None


def _inline_leading(sch: Schedule, leading: list[str], known: set[str]) -> None:
    """A working copy that the source overwrote now has one writer, and need not exist."""
    for name in (name for name in leading if name in block_names(sch.func)):
        others = (nest for nest in sch.func.body if any(block.name in known for block in blocks(nest)))
        is_ours = not footprint(sch.get(name)).writes & joint_footprint(others).reads
        if is_ours and why_not_compute_inline(sch, name) is None:
            sch.compute_inline(name)


def _schedule(sch: Schedule, made: list[str], plan: RowPlan) -> None:
    """`made` has, for each run of rounds, the blocks of its values, of its positions and of its search."""
    for name in list(made):
        block = sch.get(name)
        is_free = plan.hold == "stream" or not footprint(block).reads
        if not block.init and is_free and why_not_compute_inline(sch, name) is None:
            sch.compute_inline(name)
            made.remove(name)

    # What a round hands on stays with the threads that made it, but for the groups that it has chosen.
    *inner, _ = blocks(find_block(sch.func, made[-1]).ancestor(0).stmt)
    for block in inner:
        site = find_block(sch.func, block.name)
        ends_round = site.position > 0 and site.position == len(site.siblings) - 1
        if plan.hold == "registers" or block.init or block.name not in made:
            for buffer in (b for b in buffers_written(site.stmt) if b.scope == "global"):
                sch.set_scope(block.name, buffer.name, "shared" if ends_round else "local")

    rows = split_named(sch, sch.get_loops(made[-1])[0], {"tile": None, "team": plan.rows})
    shared = {"rank": plan.cluster, "thread": plan.threads, "element": plan.vector}
    for name in made:
        column = sch.get_loops(name)[-1]
        longest = function_facts(sch.func).bounds(sch.get(column).extent)[1] or 0
        steps = max(ceil_div(longest, math.prod(shared.values())), 1)
        outer: Factors = {"step": steps} if plan.hold == "registers" else {"chunk": None}
        for role, loop in split_named(sch, column, outer | shared).items():
            if role in AlongRows.axes:
                sch.bind(loop, AlongRows.axes[role])
            elif role == "element":
                sch.vectorize(loop)
            elif role == "step":
                sch.unroll(loop)
    if "team" in rows:
        sch.bind(rows["team"], AlongRows.axes["team"])
    sch.bind(rows["tile"], "blockIdx.x")
