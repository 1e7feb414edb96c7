"""Loop unswitching: steps well inside a row lose their guards, so that their loads can be issued together."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from functools import partial

from looprules.analysis.arith.facts import Facts
from looprules.cuda_emit.kernel_ir import map_bodies_with_facts
from looprules.cuda_emit.scalar.simplify import simplify_body
from looprules.cuda_emit.vector.alignment import SHIFTED_COPY, VectorLoop
from looprules.tir.annotations import SPLIT_INTERIOR
from looprules.tir.build import all_of, as_int, ceildiv, conjuncts, index
from looprules.tir.nodes import FALSE, TRUE, Body, Effect, Expr, If, Let, Loop, Stmt, Store, Var
from looprules.tir.visit import substitute, substitute_body

MAX_GUARDED_STEPS, GROUP = 8, 4


def split_off_interior(body: Body, facts: Facts, *, repeated: bool = False) -> Body:
    """Inside a loop annotated "split_interior", tests the guard of an unrolled loop once, for all its iterations."""

    def split(stmt: Stmt) -> Body:
        if repeated and isinstance(stmt, Loop) and stmt.kind == "unroll" and (as_int(stmt.extent) or 0) > 1:
            vector_loop, guards, inner = VectorLoop(stmt, facts, frozenset()), list[Expr](), stmt.body
            while len(inner) == 1 and isinstance(inner[0], If):
                parts = conjuncts(inner[0].condition)
                if not all(map(vector_loop.is_monotone, parts)):
                    break
                guards, inner = guards + parts, inner[0].then
            if (
                not all(map(vector_loop.is_uniform, guards))
                and (always := vector_loop.in_all(guards)) != FALSE
            ):
                return (If(always, (replace(stmt, body=inner),), (stmt,)),)
        if isinstance(stmt, Loop) and (batched := _in_batches(stmt)):
            return (map_bodies_with_facts(batched, facts, partial(split_off_interior, repeated=True)),)
        if isinstance(stmt, Loop) and (cut := _cut_steps(stmt, facts)):
            return cut
        inside = repeated or (isinstance(stmt, Loop) and bool(stmt.annotations.get(SPLIT_INTERIOR)))
        return (map_bodies_with_facts(stmt, facts, partial(split_off_interior, repeated=inside)),)

    return tuple(new for stmt in body for new in split(stmt))


def _in_batches(loop: Loop) -> Loop | None:
    """Copies that were to be asynchronous, but must be shifted in registers, are at least issued in groups."""
    match loop.body:
        case (If(condition, (Effect() as copy,), otherwise),) if (
            loop.kind == "serial" and copy.call.op.startswith(SHIFTED_COPY)
        ):
            batch, step = Var("batch", loop.var.dtype), Var("step", loop.var.dtype)
            exists = loop.var < loop.extent
            body: Body = (If(all_of([exists, condition]), (copy,), (If(exists, otherwise),)),)
            steps = Loop(
                step, index(GROUP), substitute_body(body, {loop.var: batch * GROUP + step}), "unroll"
            )
            return Loop(batch, ceildiv(loop.extent, GROUP), (steps,))
    return None


def _cut_steps(loop: Loop, facts: Facts) -> Body:
    """Cuts a long unrolled loop of guarded scalars into the steps that always run, and groups that may be skipped.

    A thread has few predicate registers, so it cannot keep a guard for every step.
    """
    match loop.body:
        case (If(condition, (Store() | Let(), *_) as then, ()),) if loop.kind == "unroll":
            count, vector_loop = as_int(loop.extent) or 0, VectorLoop(loop, facts, frozenset())
        case _:
            return ()
    uniform = vector_loop.uniform_part(conjuncts(condition))
    guards = [guard for guard in conjuncts(condition) if guard not in uniform]
    if count <= MAX_GUARDED_STEPS or len(guards) != 1 or not vector_loop.is_monotone(guards[0]):
        return ()

    def passes(step: Expr | int) -> Expr:
        return facts.simplify(substitute(guards[0], {loop.var: index(step)}))

    def steps(start: int, end: int, body: Body) -> Loop:
        return replace(
            loop, extent=index(end - start), body=substitute_body(body, {loop.var: loop.var + start})
        )

    if passes(0) != TRUE:
        return ()
    sure = bisect_left(range(count), True, key=lambda step: passes(step) != TRUE)
    result: list[Stmt] = [steps(0, sure, then)]
    for start in range(sure, count, GROUP):
        result.append(If(passes(start), (steps(start, min(start + GROUP, count), (If(guards[0], then),)),)))
    return simplify_body((If(all_of(uniform), tuple(result)),), facts)
