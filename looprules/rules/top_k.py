"""The best k of each row."""

from __future__ import annotations

import math
from dataclasses import dataclass

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.patterns.stage import Stage, is_bound
from looprules.primitives.checks import why_not_bind, why_not_compute_inline
from looprules.primitives.handles import LoopRef
from looprules.primitives.recurrence.select_top_k import MAX_FAN, longest_row, top_k_at, why_no_tournament
from looprules.primitives.recurrence.top_k_nests import CANDIDATES_MULTIPLE, tournament_levels
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import block_names, find_block
from looprules.rules.engine.anchors import nest_name, stages_from
from looprules.rules.engine.loop_helpers import split, split_named
from looprules.rules.engine.rule import Claim, Context, Declined
from looprules.rules.fallback import Fallback
from looprules.rules.indexed.match import past_fill
from looprules.rules.rows.plan import RowPlan, ceil_div, ceil_power, floor_power
from looprules.rules.rows.planner import MAX_BLOCK, MIN_BLOCK, USUAL_BLOCK
from looprules.rules.rows.rule import RowRule
from looprules.rules.rows.thread_layout import AlongRows, Factors
from looprules.target import MAX_THREADS, PORTABLE_CLUSTER, VECTOR_BYTES, WARP, Target
from looprules.tir.annotations import UNROLL_FACTOR
from looprules.tir.build import product
from looprules.tir.nodes import PrimFunc
from looprules.tir.visit import blocks, buffers_written

# How many elements a thread searches in each round: where rows are few, where they are many, and at most.
FEW_ELEMENTS, USUAL_ELEMENTS, MAX_ELEMENTS = 4, 32, 64
# The least fan of a tournament, and the least candidates that it ranks at a time: where rows are few, and many.
FEW_ROWS, MANY_ROWS = (4, 64), (2, 16)
# A level of a tournament takes as long as this many rounds, and a step of a round as this many of a ranking.
LEVEL_ROUNDS, ROUND_STEPS = 4, 2


@dataclass(frozen=True, repr=False)
class TopK(RowRule):
    """Insertion into a sorted list, or repeated argmax: `k` rounds of an argmax over a row in registers.

    With `plan.chunk` it is a tournament instead, in which the best `k` groups are cut in that many parts each time.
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

        rows, length = facts.bounds(product(top_k.rows.values()))[1], longest_row(top_k, facts)
        vector, why = VECTOR_BYTES // top_k.floor.dtype.bytes, why_no_tournament(top_k, facts)
        plan = self.plan or plan_top_k(rows, length, top_k.k, vector, context.target, in_rounds=bool(why))
        if plan.chunk and (why or not 2 <= plan.chunk <= MAX_FAN or plan.cluster > 1):
            return Declined(f"{plan} is no tournament that fits. {why or ''}")
        if obstacle := _why_not_fit(plan, length, context.target):
            return Declined(obstacle)
        name, known = blocks(sch.func.body[position])[0].name, set(block_names(sch.func))
        made = [block.name for block in sch.select_top_k(name, plan.chunk)]
        _inline_leading(sch, leading, known)
        (_schedule_tournament if plan.chunk else _schedule_rounds)(sch, made, plan)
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
    rows: int | None, length: int | None, k: int, vector: int, target: Target, *, in_rounds: bool = False
) -> RowPlan:
    if length is None:
        return RowPlan(USUAL_BLOCK, hold="stream")
    idle = 0 if rows is None else target.multiprocessors * MIN_BLOCK // max(rows, 1)
    if not in_rounds and (plan := _plan_tournament(rows, length, k, is_few=idle >= WARP)):
        return plan
    threads = ceil_power(ceil_div(length, USUAL_ELEMENTS))
    threads = max(threads, min(floor_power(idle), ceil_power(ceil_div(length, FEW_ELEMENTS)), MIN_BLOCK))
    block = min(threads, MAX_BLOCK)
    cluster = min(ceil_power(ceil_div(threads, block)), PORTABLE_CLUSTER, target.max_cluster)
    return RowPlan(
        threads=block,
        rows=_teams(block, rows),
        vector=vector if length % vector == 0 else 1,
        hold="registers" if length <= block * cluster * MAX_ELEMENTS else "stream",
        cluster=cluster,
    )


def _plan_tournament(rows: int | None, length: int, k: int, *, is_few: bool) -> RowPlan | None:
    """Few rows wait for their steps in a row, and many for all the work that there is."""
    least, candidates = FEW_ROWS if is_few else MANY_ROWS
    fan = min(max(floor_power(candidates // k), least), MAX_FAN)
    counts = tournament_levels(length, k, fan).values()
    saves_work = sum(count * count for count in counts) < ROUND_STEPS * k * length
    saves_time = LEVEL_ROUNDS * len(counts) < k or length > MIN_BLOCK * USUAL_ELEMENTS
    threads = max(counts)
    is_better = saves_time if is_few else saves_work
    return RowPlan(threads, _teams(threads, rows), chunk=fan) if is_better else None


def _teams(threads: int, rows: int | None) -> int:
    return min(max(MIN_BLOCK // threads, 1), ceil_power(rows or MIN_BLOCK))


def _why_not_fit(plan: RowPlan, length: int | None, target: Target) -> str | None:
    if plan.threads * plan.rows > MAX_THREADS or plan.cluster > target.max_cluster:
        return f"{plan} has more threads or a larger cluster than {target.arch} allows"
    if plan.hold == "shared" or plan.staged or plan.repeats > 1 or plan.steps > 1 or plan.resident:
        return (
            f"{plan} does not suit a top-k, whose rows are in registers or are read again, one for each team"
        )
    room = plan.threads * plan.cluster * MAX_ELEMENTS
    if plan.hold == "registers" and not plan.chunk and (length is None or length > room):
        return f"{plan} cannot keep what a round searches in registers"
    return None


def _inline_leading(sch: Schedule, leading: list[str], known: set[str]) -> None:
    """A working copy that the source overwrote now has one writer, and need not exist."""
    for name in (name for name in leading if name in block_names(sch.func)):
        others = (nest for nest in sch.func.body if any(block.name in known for block in blocks(nest)))
        is_ours = not footprint(sch.get(name)).writes & joint_footprint(others).reads
        if is_ours and why_not_compute_inline(sch, name) is None:
            sch.compute_inline(name)


def _schedule_tournament(sch: Schedule, made: list[str], plan: RowPlan) -> None:
    """A thread for each candidate, which keeps its rank to itself. All else is in shared memory."""
    rows = split_named(sch, sch.get_loops(made[-1])[0], {"tile": None, "team": plan.rows})
    for name in made:
        block, (column, *rivals) = sch.get(name), sch.get_loops(name)[len(rows) :]
        for buffer in (b for b in buffers_written(block) if b.scope == "global" and name != made[-1]):
            sch.set_scope(name, buffer.name, "local" if rivals else "shared")
        if name == made[-1] and why_not_bind(sch, column, "threadIdx.x"):
            continue  # The results are stored in order.
        turn, thread = split(sch, column, turn=None, thread=plan.threads)
        sch.unroll(turn)
        sch.bind(thread, "threadIdx.x")
        for loop in rivals:
            step, element = split(sch, loop, step=None, element=CANDIDATES_MULTIPLE)
            sch.vectorize(element)
            sch.annotate(step, UNROLL_FACTOR, 4)
    _bind_rows(sch, rows)


def _bind_rows(sch: Schedule, rows: dict[str, LoopRef]) -> None:
    if "team" in rows:
        sch.bind(rows["team"], AlongRows.axes["team"])
    sch.bind(rows["tile"], "blockIdx.x")


def _schedule_rounds(sch: Schedule, made: list[str], plan: RowPlan) -> None:
    """`made` has the blocks of the values, of the positions and of the search."""
    for name in list(made):
        block = sch.get(name)
        is_free = plan.hold == "stream" or not footprint(block).reads
        if not block.init and is_free and why_not_compute_inline(sch, name) is None:
            sch.compute_inline(name)
            made.remove(name)

    # What a round hands on stays with the threads that made it.
    *inner, _ = blocks(find_block(sch.func, made[-1]).ancestor(0).stmt)
    for block in inner:
        if plan.hold == "registers" or block.init or block.name not in made:
            for buffer in (b for b in buffers_written(sch.get(block.name)) if b.scope == "global"):
                sch.set_scope(block.name, buffer.name, "local")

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
    _bind_rows(sch, rows)
