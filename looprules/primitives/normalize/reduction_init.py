"""Gives a reduction the init that was written as a nest of its own, as in `total = 0` before a loop."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.normalize.recognise import stage_of
from looprules.primitives.support.names import fresh_copy
from looprules.primitives.support.stages import last_fill
from looprules.tir.build import const
from looprules.tir.nests import loop_chain, wrap
from looprules.tir.nodes import Block, Body, Buffer, Const, Expr, Load, Stmt, Store
from looprules.tir.visit import loads, rewrite_stmts


def fold_starts(nests: Body, fresh: Collection[Buffer], facts: Facts) -> Body:
    """Without this, the start would reach the threads that reduce through global memory and a barrier.

    A scan's state in one of the `fresh` temporaries that nothing has written starts from 0, and so is not loaded.
    """
    done: list[Stmt] = []
    unwritten = set(fresh)
    for nest in nests:
        stage = stage_of(nest, facts) or as_stage(nest, facts, scans=True)
        if isinstance(stage, Stage) and (fold := stage.reduction or stage.scan) and not stage.block.init:
            found = {e: start for e in fold.targets if (start := _start(e, stage, done, facts))}
            # An argmax needs the start of its index to order its ties, wherever its best value starts.
            if not stage.reduction or len(found) == len(fold.targets) or stage.reduction.ordered:
                starts: dict[Load, Expr] = {
                    e: const(0, e.dtype) for e in fold.targets if stage.scan and e.buffer in unwritten
                }
                starts |= {e: value for e, (_, value) in found.items()}
                nest = _with_init(nest, tuple(Store(e.buffer, e.indices, v) for e, v in starts.items()))
                for position in sorted((position for position, _ in found.values()), reverse=True):
                    del done[position]
        done.append(nest)
        unwritten -= footprint(nest).writes
    return tuple(done)


def fills_apart(nest: Stmt) -> Body:
    """A nest for each store, if `nest` only sets several buffers to literals, each of which may start a result."""
    loops, body = loop_chain(nest)
    literals = [stmt for stmt in body if isinstance(stmt, Store) and isinstance(stmt.value, Const)]
    if not 1 < len(body) == len({store.buffer for store in literals}) or loads(nest):
        return ()
    return tuple(nest for store in body for nest in fresh_copy(wrap(loops, (store,))))


def _start(target: Load, stage: Stage, earlier: list[Stmt], facts: Facts) -> tuple[int, Expr] | None:
    """Where in `earlier` the whole of the target's buffer is last set to one value, and that value."""
    fill = last_fill(target.buffer, earlier, facts)
    return fill if fill and covers(target.indices, stage.spatial, target.buffer.shape, facts) else None


def _with_init(nest: Stmt, init: Body) -> Stmt:
    return rewrite_stmts((nest,), lambda s: (replace(s, init=init) if isinstance(s, Block) else s,))[0]
