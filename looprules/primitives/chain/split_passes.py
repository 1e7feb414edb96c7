"""split_passes: the inverse of `roll`, for an online softmax that was written by hand."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.numerics.float_terms import is_literal
from looprules.analysis.patterns.assignments import net_updates
from looprules.analysis.patterns.chain.match_online import is_running_maximum, rescaled_term
from looprules.primitives.normalize import normalize
from looprules.primitives.normalize.spellings.uneven import padded
from looprules.primitives.normalize.storage import expand_locals
from looprules.primitives.support.names import fresh_copy
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.primitives.support.stages import last_fill
from looprules.tir.build import all_of, binary
from looprules.tir.nests import guarded, loop_chain, wrap
from looprules.tir.nodes import (
    TRUE,
    Alloc,
    Block,
    Body,
    Buffer,
    Expr,
    If,
    Let,
    Load,
    Loop,
    PrimFunc,
    Select,
    Stmt,
    Store,
)
from looprules.tir.visit import (
    blocks,
    buffers_allocated,
    buffers_read,
    declared_variables,
    loads,
    substitute_body,
    variables,
)


def split_passes(func: PrimFunc, block: str) -> PrimFunc:
    """Turns a running maximum, and the sums that are rescaled as it grows, into a maximum and then plain sums.

    What each step computes first, such as a dot product, goes to temporaries in a pass of its own. Legal when the
    sums start from 0, and each is rescaled by the repair of its term. It changes roundings.
    """
    site = find_block(func, block)
    with refusing("split the passes of", site):
        nests, made = _passes(site)
    return normalize(replace(site.ancestor(0).replace(*nests), temps=(*func.temps, *made)))


def _passes(site: Site[Block]) -> tuple[Body, list[Buffer]]:
    func, block, facts = site.func, site.stmt, function_facts(site.func)
    loops, inside = loop_chain(site.ancestor(0).stmt)
    if (
        inside != (block,)
        or not loops
        or block.init
        or block.predicate != TRUE
        or blocks(block.body)
        or any(x.thread for x in loops)
    ):
        raise Obstacle("It is not alone in a plain nest, or has an init or a predicate.")
    (nest,) = wrap(loops, substitute_body(block.body, block.bindings))
    loops, body = loop_chain(padded(nest, facts))
    carried = footprint(nest).writes - buffers_allocated(nest)
    guard: Expr = TRUE
    while len(body) == 1 and isinstance(body[0], If) and not body[0].otherwise:
        guard, body = all_of([guard, body[0].condition]), body[0].then
    own = set(declared_variables((nest,)))
    if carried & {*buffers_read(guard)} or any(
        loads(x.extent) or own & {*variables(x.extent)} for x in loops
    ):
        raise Obstacle("Which steps run depends on the results, or has no bound.")

    cut = next((n for n, stmt in enumerate(body) if any(map(footprint(stmt).touches, carried))), len(body))
    if not all(facts.prove(loop.extent >= 0) for loop in loops):
        raise Obstacle("One of its loops may have a negative extent.")
    spare = len(body) - cut
    body, made = expand_locals(body, tuple(loops), spare)
    head, tail = body[: len(body) - spare], body[len(body) - spare :]
    if any(isinstance(stmt, Let | Alloc) for stmt in head):
        raise Obstacle("One of its locals has a size that varies.")
    features: dict[Buffer, Loop] = {}
    updates = net_updates(_flattened(tail, features))
    if not updates or {target.buffer for target in updates} != carried:
        raise Obstacle("What it does to its results is no plain sequence of stores.")
    rows, earlier = [loop.var for loop in loops[:-1]], func.body[: site.ancestor(0).position]
    for target in updates:
        wanted = [*rows, *([features[target.buffer].var] if target.buffer in features else [])]
        if len(target.indices) != len(wanted) or {*target.indices} != {*wanted}:
            raise Obstacle(f"`{target}` is not one element for each row.")

    (top, new_top, step_guard), *others = sorted(
        ((target, *_guarded(target, update, carried)) for target, update in updates.items()),
        key=lambda each: not is_running_maximum(each[0], each[1], carried),
    )
    if not others or top.buffer in features or not is_running_maximum(top, new_top, carried):
        raise Obstacle("It keeps no running maximum with sums beside it.")
    mask = all_of([guard, step_guard])
    passes = [Store(top.buffer, top.indices, new_top)]
    # A sum that is kept divided by another comes after that one.
    done: dict[Expr, Expr] = {}
    for target, update, own_guard in sorted(others, key=lambda each: len(carried & {*buffers_read(each[1])})):
        start = last_fill(target.buffer, earlier, facts)
        if own_guard != step_guard or start is None or not is_literal(start[1], 0):
            raise Obstacle(
                f"`{target.buffer.name}` does not start from 0, or has other steps than the maximum."
            )
        term = rescaled_term(target, update, top, new_top, done, carried)
        if term is None:
            raise Obstacle(
                f"`{target.buffer.name}` is not a sum that is rescaled as `{top.buffer.name}` grows."
            )
        passes.append(Store(target.buffer, target.indices, binary("+", target, term)))
        done |= {} if target.buffer in features else {update: target}

    nests = fresh_copy(wrap(loops, guarded(guard, head))) if head else ()
    for store in passes:
        extra = [features[store.buffer]] if store.buffer in features else []
        nests += fresh_copy(wrap([*loops[:-1], *extra, loops[-1]], guarded(mask, (store,))))
    return nests, made


def _flattened(body: Body, features: dict[Buffer, Loop]) -> Body:
    """`body` with one iteration of each loop over features, which all get the same variable."""
    flat: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, If):
            flat.append(
                If(stmt.condition, _flattened(stmt.then, features), _flattened(stmt.otherwise, features))
            )
        elif isinstance(stmt, Loop):
            first = next(iter(features.values()), stmt)
            if first.extent != stmt.extent or loads(stmt.extent):
                raise Obstacle("Its inner loops differ in length.")
            features |= dict.fromkeys(footprint(stmt).writes, first)
            flat += substitute_body(stmt.body, {stmt.var: first.var})
        else:
            flat.append(stmt)
    return tuple(flat)


def _guarded(target: Load, update: Expr, carried: frozenset[Buffer]) -> tuple[Expr, Expr]:
    """The new value of `target` in the steps that count, and the condition that one does."""
    if (
        isinstance(update, Select)
        and update.otherwise == target
        and carried.isdisjoint(buffers_read(update.condition))
    ):
        value, inner = _guarded(target, update.then, carried)
        return value, all_of([update.condition, inner])
    return update, TRUE
