"""Loop distribution: cuts a nest with several statements into perfect nests with one each; and interchange."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.dependence import Independent, carried_dependence, dependence_between
from looprules.analysis.memory.read_write_sets import footprint
from looprules.primitives.normalize.storage import expand_locals
from looprules.primitives.support.names import fresh_copy
from looprules.tir.attrs import Attrs
from looprules.tir.nests import loop_chain, wrap
from looprules.tir.nodes import TRUE, Alloc, Block, Body, Buffer, Let, Loop, Stmt, Store
from looprules.tir.visit import blocks, declared_variables, loads, stores, substitute_body, variables


def without_hints(stmt: Stmt) -> Body:
    """Drops the hints on a loop, since a rule chooses its own, and opens a block that only holds others."""
    if isinstance(stmt, Loop):
        return (replace(stmt, kind="serial", thread=None, annotations=Attrs()),)
    if isinstance(stmt, Block) and _only_groups(stmt):
        return substitute_body(stmt.body, stmt.bindings)
    return (stmt,)


def _only_groups(block: Block) -> bool:
    return (
        bool(blocks(block.body))
        and not block.init
        and block.predicate == TRUE
        and all(it.kind != "reduce" and not loads(it.value) for it in block.iters)
        and all(isinstance(inner, Loop | Block | Store | Let | Alloc) for inner in block.body)
    )


def distribute(body: Body, outer: tuple[Loop, ...], temps: list[Buffer], facts: Facts) -> Body:
    """Adds to `temps` the buffers that take the place of locals."""
    result: list[Stmt] = []
    for stmt in body:
        loops = (*outer, stmt) if isinstance(stmt, Loop) else ()
        if (
            not loops
            or loads(loops[-1].extent)
            or {loop.var for loop in outer} & set(variables(loops[-1].extent))
        ):
            result.append(stmt)
            continue
        loop = replace(loops[-1], body=distribute(loops[-1].body, loops, temps, facts.inside(stmt)))
        if len(loop.body) == 1 or not any(isinstance(inner, Loop | Block) for inner in loop.body):
            result.append(loop)
            continue
        expanded, made = expand_locals(loop.body, loops)
        is_plain = not any(isinstance(inner, Let | Alloc) for inner in expanded)
        verdict = is_plain and carried_dependence(replace(loop, body=expanded), facts, _scattered(expanded))
        if isinstance(verdict, Independent):
            result += (fresh_copy((Loop(loop.var, loop.extent, (inner,)),))[0] for inner in expanded)
            temps += made
        else:
            result.append(loop)
    return tuple(result)


def rows_first(nest: Stmt, facts: Facts) -> Stmt | None:
    """Loop interchange: those that tie no two accesses go outermost, once neighbours of one length are fused."""
    loops, body = loop_chain(nest)
    while len(body) > 1 and isinstance(first := body[0], Loop):
        parts = [stmt for stmt in body if isinstance(stmt, Loop) and stmt.extent == first.extent]
        fused = tuple(stmt for part in parts for stmt in substitute_body(part.body, {part.var: first.var}))
        (joined,) = wrap([*loops, first], fused)
        if len(parts) < len(body) or not _is_row(first, joined, facts):
            break
        loops, body = loop_chain(joined)
    if not loops or any(loads(loop.extent) for loop in loops):
        return None
    (nest,) = wrap(loops, body)
    rows = [loop for loop in loops if _is_row(loop, nest, facts)]
    order = [*rows, *(loop for loop in loops if loop not in rows)]
    return wrap(order, body)[0] if order != loops else None


def _is_row(loop: Loop, nest: Stmt, facts: Facts) -> bool:
    if loads(loop.extent) or set(declared_variables((nest,))) & set(variables(loop.extent)):
        return False
    found = accesses(nest)
    return isinstance(dependence_between(found, found, [loop.var], facts), Independent)


def _scattered(body: Body) -> set[Buffer]:
    """The buffers that one statement alone touches, to store at loaded indices. It keeps its order in any case."""
    return {
        store.buffer
        for store in stores(body)
        if any(map(loads, store.indices)) and sum(footprint(stmt).touches(store.buffer) for stmt in body) == 1
    }
