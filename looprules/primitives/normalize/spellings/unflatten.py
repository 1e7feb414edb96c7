"""Undoes loop fusion that was written by hand: a loop whose variable is divided becomes one loop for each digit."""

from __future__ import annotations

from functools import partial

from looprules.analysis.arith.facts import Facts, facts_in_body
from looprules.primitives.support.cleanup import with_indices_written_out
from looprules.tir.build import all_of, as_int, ceildiv
from looprules.tir.nests import guarded, loop_chain
from looprules.tir.nodes import Binary, Block, Body, Cast, Expr, If, Let, Load, Loop, Stmt, Var
from looprules.tir.visit import (
    applications,
    blocks,
    bodies,
    declared_variables,
    divisors,
    loads,
    map_accesses,
    map_bodies,
    map_exprs,
    rewrite_stmts,
    statements,
    substitute_body,
    variables,
)


def is_fused_by_hand(nest: Stmt) -> bool:
    """Whether `nest` has no blocks, and takes both a quotient and a remainder of its only loop's variable."""
    loops, body = loop_chain(nest)
    if len(loops) != 1 or any(isinstance(stmt, Loop | Block) for stmt in statements(body)):
        return False
    return {e.op for e in _divisions(body) if _plain(e.a) is loops[0].var} == {"//", "%"}


def delinearized(nest: Stmt, facts: Facts) -> Body | None:
    """`nest` with plain subscripts, where it takes them from flat positions by division."""
    divided = _divisions(nest)
    if all(isinstance(_plain(e.a), Var) and as_int(e.b) for e in divided) or _reduces(nest):
        return None
    simple = _with_plain_subscripts(with_indices_written_out(rewrite_stmts((nest,), _opened)), facts)
    return simple if len(set(_divisions(simple))) < len(set(divided)) else None


def _divisions(node: Stmt | Body) -> list[Binary]:
    return [e for e in applications(node, ("//", "%")) if isinstance(e, Binary)]


def _reduces(nest: Stmt) -> bool:
    return any(block.init or any(it.kind == "reduce" for it in block.iters) for block in blocks(nest))


def _with_plain_subscripts(body: Body, facts: Facts) -> Body:
    def plain(element: Load) -> Load:
        known = facts.assuming(all_of(extent >= 1 for extent in element.buffer.shape))  # or it has none
        indices = (known.simplify_index(i) if known.is_index(i) else i for i in element.indices)
        return Load(element.buffer, tuple(indices))

    done: list[Stmt] = []
    for stmt in body:
        if bodies(stmt):
            inside = facts.inside(stmt) if isinstance(stmt, Loop) else facts
            done.append(map_bodies(stmt, partial(_with_plain_subscripts, facts=inside)))
        else:
            done += map_accesses((stmt,), plain)
            facts = facts.inside(stmt) if isinstance(stmt, Let) else facts
    return tuple(done)


def unflattened(stmt: Stmt, facts: Facts, outer: frozenset[Var] = frozenset()) -> Stmt:
    """`stmt` with its iterations in the same order. `outer` are the variables declared around it."""
    if isinstance(stmt, Loop) and (parts := _in_digits(stmt, facts, outer)):
        return unflattened(parts, facts, outer)
    inside = iter(facts_in_body(facts, stmt, n) for n in range(len(bodies(stmt))))
    outer |= {stmt.var} if isinstance(stmt, Loop) else set()

    def in_body(body: Body) -> Body:
        known = next(inside)
        return tuple(unflattened(inner, known, outer) for inner in body)

    return stmt if isinstance(stmt, Block) else map_bodies(stmt, in_body)


def _in_digits(loop: Loop, facts: Facts, outer: frozenset[Var]) -> Loop | None:
    if loads(loop.extent) or _reduces(loop):
        return None
    body, declared = rewrite_stmts(loop.body, _opened), {*outer, *declared_variables((loop,))}
    for part in _divisions(body):
        if _plain(part.a) is not loop.var:
            continue
        base = facts.simplify_index(part.b)
        if (
            loads(base)
            or declared.intersection(variables(base))
            or facts.prove(base <= 1)
            or facts.prove(base >= loop.extent)
        ):
            continue
        if (count := _quotient(loop.extent, base, facts)) is None:
            continue
        high, low = (Var(f"{loop.var.name}_{n}", loop.var.dtype) for n in range(2))
        inside = facts.with_loop(high, count).with_loop(low, base)
        moved = map_exprs(substitute_body(body, {loop.var: high * base + low}), inside.simplify)
        if not facts.equal(count * base, loop.extent):
            moved = (If(high * base + low < loop.extent, moved),)
        return Loop(high, count, (Loop(low, base, moved),))
    return None


def _quotient(extent: Expr, base: Expr, facts: Facts) -> Expr | None:
    """How many runs of `base` cover `extent`, without dividing by what may be 0."""
    count = facts.assuming(base >= 1).simplify_index(ceildiv(extent, base))
    is_exact = facts.prove(base >= 0) and not divisors(count) and facts.equal(count * base, extent)
    return count if is_exact or facts.prove(base >= 1) else None


def _plain(value: Expr) -> Expr:
    return value.value if isinstance(value, Cast) else value


def _opened(stmt: Stmt) -> Body:
    """A block that reduces nothing means only its statements."""
    if not isinstance(stmt, Block) or any(loads(it.value) for it in stmt.iters):
        return (stmt,)
    return guarded(stmt.predicate, substitute_body(stmt.body, stmt.bindings))
