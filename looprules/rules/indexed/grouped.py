"""Rows in groups between loaded offsets: grouped matrix products, and whatever else stores a row at each step."""

from __future__ import annotations

from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.patterns.indexed.match_groups import Groups, as_groups
from looprules.errors import Error
from looprules.primitives.indexed.groups import why_not_tiles
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import find_block
from looprules.rules.engine.rule import Claim, Context, Declined, Rule
from looprules.rules.fallback import Fallback
from looprules.rules.indexed.match import past_fill
from looprules.rules.indexed.planner import typical
from looprules.rules.indexed.schedule import thread_each
from looprules.rules.rows.plan import ceil_power
from looprules.tir.build import product
from looprules.tir.nests import loop_chain, ranges_of
from looprules.tir.nodes import Loop, Stmt
from looprules.tir.visit import blocks, declared_variables, loads, variables

# For groups of at least so many rows, the rows of a tile. Each group wastes one tile, on average.
TILES = {256: 128, 32: 64, 2: 16}
# A product with a shorter side than this gains little from tensor cores.
MIN_SIDE = 32


@dataclass(frozen=True, repr=False)
class Grouped(Rule):
    """Looks up the group of each row, or of each `tile` of rows, and leaves plain stages to the other rules."""

    tile: int | None = None

    def __post_init__(self) -> None:
        if self.tile is not None and (type(self.tile) is not int or self.tile < 1):
            raise Error(f"the tile of Grouped must be a positive integer, or None, but it is {self.tile!r}")

    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        facts = function_facts(sch.func)
        nest = past_fill(sch.func, anchor)
        if not sums_on_tensor_cores(nest, facts):
            nest = find_block(sch.func, anchor).ancestor(0).stmt
        groups, anchor = as_groups(nest, facts), blocks(nest)[0].name
        if isinstance(groups, str):
            return Declined(groups)
        tile = self.tile or _tile(groups, facts)
        if tile > 1 and (why := why_not_tiles(groups, facts)):
            return Declined(f"tiles of {tile} rows do not fit: {why}")
        thread_each(sch, sch.flatten_groups(anchor, tile))
        Fallback().claim(sch, anchor, context)
        return Claim(
            (anchor,),
            None,
            (f"tiles of {tile} rows; `{anchor}` as written runs only if its groups are out of order",),
        )

    def candidates(self, plan: object, context: Context) -> list[Rule]:
        return [Grouped(tile) for tile in (1, *TILES.values())]


def sums_on_tensor_cores(nest: Stmt, facts: Facts) -> bool:
    """Whether each group sums outer products of its 16-bit rows, as the gradient of its weights does."""
    groups = as_groups(nest, facts)
    if isinstance(groups, str) or groups.term is None or why_not_tiles(groups, facts):
        return False
    lanes = ranges_of(loop_chain(Loop(groups.row, groups.size, groups.body))[0][1:])
    wide = {var for var, extent in lanes.items() if typical(extent, facts) >= MIN_SIDE}
    sides = {frozenset(wide & set(variables(e))) for e in loads(groups.term) if e.dtype.is_half}
    return len(sides - {frozenset(), frozenset(wide)}) > 1 and _rows_each(groups, facts) >= MIN_SIDE


def _rows_each(groups: Groups, facts: Facts) -> int:
    return typical(groups.size, facts) // typical(product(groups.groups.values()), facts)


def _tile(groups: Groups, facts: Facts) -> int:
    """Tiles pay where each group has a matrix of its own, which its rows can then share."""
    if groups.term is not None:  # Each tile has a result of its own, so there should be few.
        return 1 if why_not_tiles(groups, facts) else ceil_power(_rows_each(groups, facts))
    inner = set(declared_variables(groups.body))
    uses = (set(variables(load)) for load in loads(groups.body))
    if why_not_tiles(groups, facts) or not any(
        len(used & inner) > 1 and groups.row not in used for used in uses
    ):
        return 1
    return next((tile for least, tile in TILES.items() if _rows_each(groups, facts) >= least), 1)
