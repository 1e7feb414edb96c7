"""Single assignment for whole temporaries, so that the stages that fill them can be inlined."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.assignments import net_updates
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.support.names import unique_name
from looprules.tir.build import const, select
from looprules.tir.nests import loop_chain, wrap
from looprules.tir.nodes import Block, Body, Buffer, Const, Expr, Load, Select, Stmt, Store
from looprules.tir.visit import buffers_read, loads, replace_buffers


def fill_whole(nests: Body, fresh: Collection[Buffer], facts: Facts) -> Body:
    """Where a mask keeps the first stores to one of the `fresh` temporaries from some elements, those get 0."""
    done, unwritten = list(nests), set(fresh)
    for n, nest in enumerate(nests):
        stage = as_stage(nest, facts) if footprint(nest).writes <= unwritten else None
        if isinstance(stage, Stage) and (found := _only_store(stage, stage.block.init or stage.block.body)):
            target, value = found
            if (stage.block.init or not stage.reduce) and target in loads(value):
                whole = _without(value, target)
                if target not in loads(whole):
                    block, stores = stage.block, (Store(target.buffer, target.indices, whole),)
                    block = replace(block, init=stores) if block.init else replace(block, body=stores)
                    done[n] = _with_block(nest, block)
        unwritten -= footprint(nest).writes
    return tuple(done)


def _without(value: Expr, old: Load) -> Expr:
    """`value` with a constant where it would keep the `old` one."""
    match value:
        case Select(_, Const() as new, kept) | Select(_, kept, Const() as new) if kept == old:
            return new
        case Select(condition, a, b):
            a, b = _without(a, old), _without(b, old)
            return a if a == b else select(condition, a, b)
    return const(0, old.dtype) if value == old else value


def rename_updates(nests: Body, own: Collection[Buffer], temps: list[Buffer], facts: Facts) -> Body:
    """An elementwise update in place of all of one of the `own` temporaries stores to a new one, for later nests."""
    done, whole = list(nests), set[Buffer]()
    for n in range(len(done)):
        nest, writes = done[n], footprint(done[n]).writes
        stage = as_stage(nest, facts) if writes <= {*own, *whole} else None
        found = _only_store(stage, stage.block.init or stage.block.body) if isinstance(stage, Stage) else None
        if not isinstance(stage, Stage) or found is None or (stage.reduce and not stage.block.init):
            continue
        target, value = found
        if target.buffer not in buffers_read(value):
            whole.add(target.buffer)
        elif target.buffer in whole and not stage.reduce:
            new = replace(target.buffer, name=unique_name(target.buffer.name, {temp.name for temp in temps}))
            done[n] = _with_block(nest, replace(stage.block, body=(Store(new, target.indices, value),)))
            done[n + 1 :] = (
                replace_buffers((later,), {target.buffer: new})[0]
                if footprint(later).touches(target.buffer)
                else later
                for later in done[n + 1 :]
            )
            temps.append(new)
            whole.add(new)
    return tuple(done)


def _only_store(stage: Stage, body: Body) -> tuple[Load, Expr] | None:
    """The element that `body` stores and its new value, if the stage's points fill that one buffer exactly."""
    if len(stage.writes) != 1 or len(updates := net_updates(body) or {}) != 1:
        return None
    ((target, value),) = updates.items()
    fills = not loads(target)[1:] and covers(
        target.indices, stage.spatial, target.buffer.shape, stage.outside
    )
    return (target, value) if fills else None


def _with_block(nest: Stmt, block: Block) -> Stmt:
    return wrap(loop_chain(nest)[0], (block,))[0]
