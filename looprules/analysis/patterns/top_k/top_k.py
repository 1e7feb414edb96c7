"""A top-k selection, apart from how it was written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.accesses import accesses
from looprules.analysis.memory.dependence import Independent, dependence_between
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.tir.nests import wrap
from looprules.tir.nodes import Body, Buffer, Const, Expr, Loop, Stmt, Store, Var
from looprules.tir.visit import stores

# Each of the k rounds looks at every candidate, so past this many a sort would be the better plan.
MAX_K = 64


@dataclass(frozen=True)
class TopK:
    """For each of `rows`, the `k` best of `value` over the `steps` where `guard` holds. A NaN is passed over.

    `store` does with winner number `rank` what the source does: `found` says whether there is one, and the
    variables of `steps` then name it. Only a value that beats `floor` wins. With `last_ties` a later step
    beats an earlier one of equal value, and so does one that equals `floor`. With `distinct`, a value wins once.
    If `floorless`, `floor` is the worst value that there is, and wins too. If `numbers_only`, all this holds only
    for the rows without a NaN.
    """

    rows: Mapping[Var, Expr]
    steps: Mapping[Var, Expr]
    k: int
    value: Expr
    guard: Expr
    floor: Const
    largest: bool
    last_ties: bool
    distinct: bool
    rank: Var
    found: Var
    winner: Var
    store: Body
    floorless: bool = False
    numbers_only: bool = False


def rows_are_apart(rows: Mapping[Var, Expr], body: Body, facts: Facts) -> bool:
    found = accesses(wrap([Loop(var, extent, ()) for var, extent in rows.items()], body)[0])
    return isinstance(dependence_between(found, found, list(rows), facts), Independent)


def filled_with(buffer: Buffer, earlier: Body, facts: Facts) -> tuple[Stmt, Const] | None:
    """The last nest of `earlier` to touch `buffer`, and the literal that it sets all of it to, if it does so."""
    nest = next((nest for nest in reversed(earlier) if footprint(nest).touches(buffer)), None)
    if nest is None or not isinstance(fill := as_stage(nest, facts), Stage) or fill.reduction:
        return None
    own = [store for store in stores(nest) if store.buffer is buffer]
    if len(own) != 1 or own[0] not in fill.block.body or buffer in footprint(nest).reads:
        return None
    match own[0]:
        case Store(_, indices, Const() as value) if covers(indices, fill.spatial, buffer.shape, facts):
            return nest, value
    return None
