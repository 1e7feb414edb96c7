"""Tells when a kernel leaves most of the GPU idle, why, and what its author can do."""

from __future__ import annotations

import math
from collections import Counter

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.dependence import Conflict, Independent, dependence_between
from looprules.rules.engine.apply import Decision
from looprules.rules.fallback import Fallback
from looprules.target import Target
from looprules.tir.annotations import TENSORIZE
from looprules.tir.nodes import Body, Loop, Stmt
from looprules.tir.visit import blocks, bodies, loads, statements, stores, variables

# One thread takes tens of microseconds over this many steps, which is longer than a whole good kernel.
MANY_STEPS = 1024
# With fewer threads than this for each multiprocessor, most of the GPU waits.
FEW_THREADS = 128


def why_slow(nest: Stmt, decision: Decision | None, facts: Facts, target: Target) -> str | None:
    """For a launch that gives few threads much to do, or a long reduction to each: the reason and a way out."""
    is_fallback = decision is not None and isinstance(decision.rule, Fallback)
    loops = [stmt for stmt in statements(nest) if isinstance(stmt, Loop)]
    axes = {loop.thread for loop in loops if loop.thread}
    threads = math.prod(max(_most(loop, facts) for loop in loops if loop.thread == axis) for axis in axes)
    steps, path = _longest_path((nest,), facts, is_fallback)
    reduces = is_fallback and any(it.kind != "spatial" for block in blocks(nest) for it in block.iters)
    if not threads or steps < MANY_STEPS or (threads >= FEW_THREADS * target.multiprocessors and not reduces):
        return None
    loop = max(path, key=lambda each: _trips(each, facts, is_fallback))
    count = "any number of" if steps == math.inf else f"up to {steps:.0f}"
    sharers = f"{threads:.0f} thread{'s' * (threads != 1)}" if threads < math.inf else "its threads"
    if threads < FEW_THREADS * target.multiprocessors:
        lines = [f"leaves most of the GPU idle: {sharers} in all, with {count} steps each"]
    else:
        lines = [f"is a large reduction, and each of {sharers} takes {count} steps alone"]
    cause, way_out = _diagnosis(nest, loop, facts, is_fallback)
    lines += [f"Why: {cause}"]
    if decision is not None and is_fallback:
        reasons = Counter(why.rpartition("is not a plain stage: ")[2] for _, why in decision.declined)
        lines += [f"No other rule takes it: {why}." for why, _ in reasons.most_common(1)]
    return "\n  ".join([*lines, f"Way out: {way_out}"])


def _most(loop: Loop, facts: Facts) -> float:
    most = facts.bounds(loop.extent)[1]
    return math.inf if most is None or most >= loop.extent.dtype.highest // 2 else max(most, 0)


def _trips(loop: Loop, facts: Facts, is_fallback: bool) -> float:
    """A loaded extent can be as long as the axes that it walks along. Other rules have planned for theirs."""
    if not loads(loop.extent):
        return _most(loop, facts)
    moved = {
        loop.var,
        *(it.var for block in blocks(loop) for it in block.iters if loop.var in variables(it.value)),
    }
    elements = (*loads(loop.body), *(store.target for store in stores(loop)))
    axes = [
        n
        for e in elements
        for i, n in zip(e.indices, e.buffer.shape, strict=True)
        if moved & set(variables(i))
    ]
    return min((_most(Loop(loop.var, n, ()), facts) for n in axes), default=1) if is_fallback else 0


def _longest_path(body: Body, facts: Facts, is_fallback: bool) -> tuple[float, list[Loop]]:
    """The most iterations that nested serial loops make, and those loops."""
    found: list[tuple[float, list[Loop]]] = [(1, [])]
    for stmt in body:
        if isinstance(stmt, Loop) and TENSORIZE in stmt.annotations:
            continue
        for inner in bodies(stmt):
            steps, path = _longest_path(
                inner, facts.inside(stmt) if isinstance(stmt, Loop) else facts, is_fallback
            )
            if isinstance(stmt, Loop) and stmt.kind in ("serial", "parallel"):
                trips = _trips(stmt, facts, is_fallback)
                steps, path = trips and steps * trips, [stmt, *path]
            found.append((steps, path))
    return max(found, key=lambda pair: pair[0])


def _diagnosis(nest: Stmt, loop: Loop, facts: Facts, is_fallback: bool) -> tuple[str, str]:
    name, inside = f"loop `{loop.var.name}`", [a for a in accesses(nest) if loop.var in a.ranges]
    halves = [
        a.buffer.name for a in inside if a.is_write and a.buffer.dtype.is_half and a.load in loads(loop)
    ]
    verdict = dependence_between(inside, inside, [loop.var], facts)
    if isinstance(verdict, Independent) and not halves:
        way_out = "give each computation a loop nest of its own, with extents that depend on sizes alone."
        return (
            f"{name} runs in order, though its iterations are independent.",
            way_out if is_fallback else "bind it to threads, or leave the nest to the default rules.",
        )
    if halves:
        return (
            f"{name} runs in order, since `{halves[0]}` is rounded to 16 bits at each step.",
            "accumulate in float32, and cast once at the end.",
        )
    if isinstance(verdict, Conflict):
        way_out = (
            "write the update as a sum, an extreme or a linear recurrence, or give it more independent rows."
        )
        return f"{name} runs in order. {verdict.describe()}", way_out
    way_out = "if the indices of a store never repeat, say so with T.distinct; else give the store a nest of its own."
    return f"{name} runs in order, since {verdict.describe()}", way_out
