"""Sinks a condition on scalars and sizes from around whole nests into their blocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.match_reduction import Reduction
from looprules.analysis.patterns.stage import Stage, is_bound
from looprules.primitives.normalize.recognise import stage_of
from looprules.primitives.normalize.storage import expand_locals
from looprules.primitives.support.names import fresh_nest, unique_name
from looprules.primitives.support.speculation import is_total
from looprules.tir.build import all_of, negate, or_zero, within_shape
from looprules.tir.nests import loop_chain, ranges_of, wrap
from looprules.tir.nodes import Alloc, Block, Body, Buffer, Const, Expr, If, Load, Loop, Stmt, Store
from looprules.tir.visit import loads, own_exprs, replace_buffers, statements, variables


def branches(body: Body, condition: Expr, temps: list[Buffer], facts: Facts) -> Iterator[tuple[Expr, Body]]:
    """`body` as runs of nests, each with the condition under which it runs. Their locals join `temps`."""
    for is_branch, group in groupby(body, lambda stmt: _is_branch(stmt, facts)):
        run = tuple(group)
        if not is_branch:
            yield condition, run
            continue
        for test, arm in (arm for stmt in run if isinstance(stmt, If) for arm in _arms(stmt)):
            if not facts.prove(negate(test)):
                nests, made = expand_locals(arm, ())
                temps += made
                inside = condition if facts.prove(test) else all_of((condition, test))
                yield from branches(nests, inside, temps, facts)


def _arms(stmt: If) -> tuple[tuple[Expr, Body], ...]:
    return (stmt.condition, stmt.then), (negate(stmt.condition), stmt.otherwise)


def _is_branch(stmt: Stmt, facts: Facts) -> bool:
    if not isinstance(stmt, If) or loads(stmt.condition) or is_bound(stmt):
        return False
    buffers = (inner.buffer for inner in stmt.then + stmt.otherwise if isinstance(inner, Alloc))
    return any(isinstance(s, Loop) for s in statements(stmt)) and all(
        _can_always_exist(b, facts) for b in buffers
    )


def _can_always_exist(buffer: Buffer, facts: Facts) -> bool:
    return all(_is_harmless(extent, facts) and facts.prove(extent >= 0) for extent in buffer.shape)


def _is_harmless(extent: Expr, facts: Facts) -> bool:
    """Whether `extent` needs no condition: it is made of sizes and loops, and cannot divide by zero."""
    return is_total(extent) and all(facts.prove(var >= 0) for var in variables(extent))


def under(
    condition: Expr, nests: Body, own: list[Buffer], made: list[Buffer], names: set[str], facts: Facts
) -> Body:
    """Nests that do what `if condition: nests` does, or none if their loops cannot run without it.

    They may always write the temporaries that only they use: `own`, and `made`, to which more are added.
    """
    done: list[Stmt] = []
    for nest in nests:
        loops, (block,) = loop_chain(nest)
        assert isinstance(block, Block)
        inside = facts.assuming(all_of(loop.var >= 0 for loop in loops))
        if not all(_is_harmless(e, inside) for e in (*ranges_of(loops).values(), *own_exprs(block))):
            return ()
        if (stage := stage_of(nest, facts)) and stage.reduction:
            block, nest = _reducing_aside(stage, stage.reduction, condition, made, names)
            done += wrap(loops, (block,))
        elif block.init or any(it.kind == "reduce" for it in block.iters):
            return ()
        done.append(_guarded(nest, condition, own + made, facts))
    return tuple(done) if all(_can_always_exist(temp, facts) for temp in made) else ()


def _guarded(nest: Stmt, condition: Expr, own: list[Buffer], facts: Facts) -> Stmt:
    """A store to one of the `own` temporaries always happens, if it may, so that it can be inlined."""
    loops, (block,) = loop_chain(nest)
    assert isinstance(block, Block)
    body: Body = (If(condition, block.body),)
    match block.body, stage_of(nest, facts):
        case (Store() as store,), Stage() as stage if store.buffer in own:
            if not any(map(loads, store.indices)) and stage.facts.prove(within_shape(store.target)):
                body = (replace(store, value=or_zero(condition, store.value)),)
    return wrap(loops, (replace(block, body=body),))[0]


def _reducing_aside(
    stage: Stage, reduction: Reduction, condition: Expr, temps: list[Buffer], names: set[str]
) -> tuple[Block, Stmt]:
    """Threads store a reduction's result even if it had no terms, so it goes to a temporary and is copied."""
    block, point = stage.block, tuple(stage.spatial)
    shape = tuple(stage.spatial.values())
    aside = {t.buffer: Buffer(f"{t.buffer.name}_if", shape, t.dtype) for t in reduction.targets}
    temps += aside.values()
    init = tuple(
        Store(aside[target.buffer], point, start if isinstance(start, Const) else or_zero(condition, start))
        for target, start in zip(reduction.targets, reduction.init or reduction.targets, strict=True)
    )
    body = (If(condition, replace_buffers(block.body, aside, lambda _: point)),)
    results = tuple(Store(t.buffer, t.indices, Load(aside[t.buffer], point)) for t in reduction.targets)
    iters = tuple(it for it in block.iters if it.kind == "spatial")
    copy = Block(unique_name(f"{block.name}_store", names), iters, results)
    names.add(copy.name)
    return replace(block, init=init, body=body), fresh_nest(copy)
