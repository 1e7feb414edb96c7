"""An argmax or a top-k has no useful derivative as written, but its values are a gather from its positions."""

from __future__ import annotations

from functools import partial

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.analysis.patterns.top_k.match import match_top_k
from looprules.autodiff.equations import instantiate
from looprules.tir.build import all_of, binary, cast, in_range, index, select
from looprules.tir.nests import wrap
from looprules.tir.nodes import Body, Const, Expr, Load, Loop, Select, Stmt, Store, Var
from looprules.tir.visit import map_exprs, substitute_body


def from_positions(nest: Stmt, earlier: Body, facts: Facts) -> Body:
    """If `nest` is an argmax or a top-k: a nest that gets its values again, as a gather from its positions."""
    if isinstance(stage := as_stage(nest, facts, scans=True), Stage):
        return _from_argmax(stage)
    top_k = match_top_k(nest, earlier, facts)
    if top_k is None or len(top_k.steps) != 1 or not all(isinstance(stmt, Store) for stmt in top_k.store):
        return ()
    (step,), again = top_k.steps, []
    for store in top_k.store:
        match store:
            case Store(buffer, _, Select(top_k.found, offer, Const(value=unset))) if unset < 0:
                if buffer.dtype.is_integer and offer == cast(buffer.dtype, step):
                    found: dict[Var, Expr] = {top_k.found: binary(">=", store.target, 0), step: store.target}
                    floats = tuple(s for s in top_k.store if isinstance(s, Store) and s.buffer.dtype.is_float)
                    valued = substitute_body(floats, {top_k.winner: top_k.value})
                    again = [*map_exprs(valued, partial(instantiate, values=found))]
    ranges = {**top_k.rows, top_k.rank: index(top_k.k)}
    return wrap([Loop(var, extent, ()) for var, extent in ranges.items()], tuple(again)) if again else ()


def _from_argmax(stage: Stage) -> Body:
    reduction, steps = match_reduction(stage.block, stage.outside), stage.moving(stage.reduce)
    if (
        reduction is None
        or not reduction.init
        or sorted(reduction.reducer.kinds) != ["arg_index", "arg_value"]
    ):
        return ()
    at, best = map(reduction.reducer.kinds.index, ("arg_index", "arg_value"))
    slot, start, position = reduction.reducer.slots[best], reduction.init[best], reduction.targets[at]
    offered = reduction.values[at]
    while isinstance(offered, Select) and offered.otherwise == reduction.reducer.slots[at].identity:
        offered = offered.then
    if len(steps) != 1 or offered != cast(position.dtype, steps[0]) or not isinstance(start, Const):
        return ()
    value = instantiate(reduction.values[best], dict.fromkeys(stage.reduce, index(0)) | {steps[0]: position})
    won = all_of([in_range(position, stage.reduce[steps[0]]), slot.beats(value, start)])
    target: Load = reduction.targets[best]
    store = Store(target.buffer, target.indices, select(won, value, start))
    return wrap([Loop(var, extent, ()) for var, extent in stage.spatial.items()], (store,))
