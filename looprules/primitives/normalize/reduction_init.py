"""Gives a reduction the init that was written as a nest of its own, as in `total = 0` before a loop."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.normalize.recognise import stage_of
from looprules.tir.nodes import Block, Body, Expr, Load, Stmt, Store
from looprules.tir.visit import loads, rewrite_stmts, variables


def fold_starts(nests: Body, facts: Facts) -> Body:
    """Without this, the start would reach the threads that reduce through global memory and a barrier."""
    done: list[Stmt] = []
    for nest in nests:
        stage = stage_of(nest, facts) or as_stage(nest, facts, scans=True)
        if isinstance(stage, Stage) and (fold := stage.reduction or stage.scan) and not stage.block.init:
            found = {e: start for e in fold.targets if (start := _start(e, stage, done, facts))}
            # An argmax needs the start of its index to order its ties, wherever its best value starts.
            if not stage.reduction or len(found) == len(fold.targets) or stage.reduction.ordered:
                nest = _with_init(nest, tuple(Store(e.buffer, e.indices, v) for e, (_, v) in found.items()))
                for position in sorted((position for position, _ in found.values()), reverse=True):
                    del done[position]
        done.append(nest)
    return tuple(done)


def _start(target: Load, stage: Stage, earlier: list[Stmt], facts: Facts) -> tuple[int, Expr] | None:
    """Where in `earlier` the whole of the target's buffer is last set to one value, and that value."""
    users = (i for i in reversed(range(len(earlier))) if footprint(earlier[i]).touches(target.buffer))
    position = next(users, None)
    fill = None if position is None else as_stage(earlier[position], facts)
    if position is None or not isinstance(fill, Stage) or fill.reduction:
        return None
    match fill.block.body:
        case (Store(buffer, indices, value),) if buffer is target.buffer and not loads(value):
            is_uniform = fill.ranges.keys().isdisjoint(variables(value))
            sides = ((indices, fill.spatial), (target.indices, stage.spatial))
            if is_uniform and all(covers(at, ranges, buffer.shape, facts) for at, ranges in sides):
                return position, value
    return None


def _with_init(nest: Stmt, init: Body) -> Stmt:
    return rewrite_stmts((nest,), lambda s: (replace(s, init=init) if isinstance(s, Block) else s,))[0]
