"""Kernels that are right but leave most of the GPU idle: which, why, and what their author can do."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.memory.dependence import Conflict, Independent, carried_dependence
from looprules.analysis.patterns.assignments import written_out
from looprules.rules.engine.apply import Decision
from looprules.rules.fallback import Fallback
from looprules.rules.scan.rule import Scan
from looprules.target import Target
from looprules.tir.annotations import TENSORIZE
from looprules.tir.nodes import Body, Expr, Loop, LoopKind, PrimFunc, Stmt, Store, While
from looprules.tir.visit import blocks, bodies, loads, statements, stores, subexprs, variables

# One thread takes tens of microseconds over this many steps, which is longer than a whole good kernel.
MANY_STEPS = 1024
# With fewer threads than this for each multiprocessor, most of the GPU waits.
FEW_THREADS = 64
_AS_A_KNOWN_RECURRENCE = (
    "write it as a sum, an extreme or a linear recurrence for the default rules, "
    "or give it more independent rows."
)


def launches_of(
    func: PrimFunc, decisions: list[Decision]
) -> Iterator[tuple[Stmt, tuple[str, ...], Decision | None]]:
    """Each launch of a scheduled function, with the names of its blocks and the decision that made it."""
    made = {name: decision for decision in decisions for name in decision.launches}
    for nest in func.body:
        names = tuple(block.name for block in blocks(nest))
        yield nest, names, made.get(names[0]) if names else None


def slow_kernel_warnings(
    func: PrimFunc, decisions: list[Decision], target: Target
) -> Iterator[tuple[str, str]]:
    """What `build` says: each slow kernel's name, and the message. They are cached with the program."""
    for position, (nest, names, decision) in enumerate(launches_of(func, decisions)):
        if why := why_slow(nest, decision, function_facts(func), target):
            names = decision.claim.blocks if decision else names
            name = f"block `{names[0]}`" if names else f"launch {position}"
            yield name, f"{name} of `{func.name}` {why}"


def why_slow(
    nest: Stmt, decision: Decision | None, facts: Facts, target: Target, any_size: bool = False
) -> str | None:
    """If a launch gives few threads much to do, or Fallback a long reduction to each: why, and a way out.

    With `any_size`, a loop that Fallback leaves serial counts as long if its extent has no bound.
    """
    is_fallback = decision is not None and isinstance(decision.rule, Fallback)
    # The unrolled steps of a scan wait for one another too.
    is_scan = decision is not None and isinstance(decision.rule, Scan)
    kinds: tuple[LoopKind, ...] = ("serial", "unroll", "vectorized") if is_scan else ("serial", "parallel")
    count = _Count(is_fallback, math.inf if any_size and is_fallback else 1, kinds)
    steps, longest = count.longest_path((nest,), facts)
    if longest is None or steps < MANY_STEPS:
        return None
    loops = [stmt for stmt in statements(nest) if isinstance(stmt, Loop) and stmt.thread]
    axes = ([loop for loop in loops if loop.thread == axis] for axis in {loop.thread for loop in loops})
    threads = math.prod(max(_most(loop.extent, facts, math.inf) for loop in axis) for axis in axes)
    reduces = is_fallback and any(it.kind != "spatial" for block in blocks(nest) for it in block.iters)
    faults = ["is a large reduction or recurrence"] * reduces
    faults += ["leaves most of the GPU idle"] * (threads < FEW_THREADS * target.multiprocessors)
    if not faults or not threads:
        return None
    each = f"each of {threads:.0f} threads" if threads < math.inf else "each thread"
    who = "one thread" if threads == 1 else each
    many = f"up to {steps:.0f}" if steps < math.inf else "any number of"
    cause, way_out = _diagnosis(longest.loop, longest.facts)
    lines = [f"{', and '.join(faults)}: {who} takes {many} steps in order.", f"Why: {cause}"]
    if decision is not None and is_fallback:
        reasons = Counter(why.rpartition("is not a plain stage: ")[2] for _, why in decision.declined)
        lines += [f"It is left to Fallback: {why}." for why, _ in reasons.most_common(1)]
    return "\n  ".join([*lines, f"Way out: {way_out}"])


def _most(extent: Expr, facts: Facts, unbounded: float) -> float:
    most = facts.bounds(extent)[1]
    return unbounded if most is None or most >= extent.dtype.highest // 2 else max(most, 0)


@dataclass(frozen=True)
class _Serial:
    loop: Loop | While
    facts: Facts
    trips: float


@dataclass(frozen=True)
class _Count:
    """Counts serial steps. Rules other than Fallback have planned for their loaded extents, so those count as 0."""

    is_fallback: bool
    unbounded: float
    kinds: tuple[LoopKind, ...]

    def trips(self, loop: Loop | While, facts: Facts) -> float:
        if isinstance(loop, While):
            moved: set[Expr] = {store.target for store in stores(loop) if _counts(store)}
        elif loads(loop.extent):
            own = (it.var for block in blocks(loop) for it in block.iters if loop.var in variables(it.value))
            moved = {loop.var, *own}
        else:
            return _most(loop.extent, facts, self.unbounded)
        # It can be as long as the axes that it walks along.
        axes = (
            n
            for e in (*loads(loop), *(store.target for store in stores(loop)))
            for i, n in zip(e.indices, e.buffer.shape, strict=True)
            if moved & {*subexprs(i)}
        )
        return min((_most(n, facts, self.unbounded) for n in axes), default=1) if self.is_fallback else 0

    def longest_path(self, body: Body, facts: Facts) -> tuple[float, _Serial | None]:
        """The most iterations that nested serial loops make, and the longest of those loops."""
        found: list[tuple[float, _Serial | None]] = [(1, None)]
        for stmt in body:
            for inner in () if isinstance(stmt, Loop) and TENSORIZE in stmt.annotations else bodies(stmt):
                steps, longest = self.longest_path(inner, facts.inside(stmt))
                if (isinstance(stmt, Loop) and stmt.kind in self.kinds) or (
                    isinstance(stmt, While) and self.is_fallback
                ):
                    own = _Serial(stmt, facts, self.trips(stmt, facts))
                    steps = own.trips and steps * own.trips
                    longest = longest if longest and longest.trips > own.trips else own
                found.append((steps, longest))
        return max(found, key=lambda pair: pair[0])


def _counts(store: Store) -> bool:
    return store.value in (store.target + 1, store.target - 1) if store.buffer.dtype.is_index else False


def _diagnosis(loop: Loop | While, facts: Facts) -> tuple[str, str]:
    """What keeps `loop` in order, and how to change that."""
    if isinstance(loop, While):
        return "a `while` loop runs in order.", "write it as a `for` loop, with an `if` for its condition."
    name, verdict = f"loop `{loop.var.name}`", carried_dependence(loop, facts)
    if isinstance(verdict, Independent):
        return (
            f"{name} has no threads, though its iterations are independent.",
            "give each computation a loop nest of its own, with no threads bound, and use the default rules.",
        )
    scatters = any(len(loads(store.target)) > 1 for store in stores(written_out(loop.body, loaded=True)))
    if not isinstance(verdict, Conflict) and not scatters:
        return f"{name} may carry a dependence, since {verdict.reason}.", _AS_A_KNOWN_RECURRENCE
    if not isinstance(verdict, Conflict):
        return (
            f"in {name}, {verdict.reason}.",
            "if the indices of a store never repeat, say so with T.distinct; else give it a nest of its own.",
        )
    if verdict.element.dtype.is_half:
        return (
            f"each step of {name} rounds `{verdict.element.buffer.name}` to 16 bits, so their order matters.",
            "accumulate in float32, and cast once at the end.",
        )
    return f"{name} carries a dependence. {verdict.describe()}", _AS_A_KNOWN_RECURRENCE
