"""From an element back to the iteration in which a store writes it.

The way back has two steps where it can: from subscripts to the block's iterators, and from those to loops.
Each is simple even where a reshape and a split cut an index at different places.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.verify.model.events import CheckedAccess
from looprules.tir.build import all_of
from looprules.tir.nodes import Expr, Var


def iterators_for(write: CheckedAccess, other: CheckedAccess) -> dict[Var, Expr]:
    """The iterators of `write` that its element determines, at the element of `other` and in its terms."""
    place = write.place
    outside = {*place.ranges, *place.opaque}.difference(place.local_ranges)
    inverse = inverse_of(write.local_indices, place.local_ranges, place.base, varying=outside)
    found = inverse.at(other.local_indices)
    facts = other.place.local_facts
    return {var: facts.simplify_index(value) for var, value in found.items() if other.place.is_static(value)}


@dataclass(frozen=True)
class Link:
    """If a store and another access touch one element, `ours`, over the store's loops, equal `theirs`."""

    write: CheckedAccess
    ours: tuple[Expr, ...]
    theirs: tuple[Expr, ...]

    def solve(self, given: Collection[Var] = ()) -> dict[Var, Expr]:
        """The store's loops, as far as the element and its loops `given` determine them."""
        place = self.write.place
        ranges = {var: extent for var, extent in place.ranges.items() if var not in given}
        facts = place.base.with_loops({var: extent for var, extent in place.ranges.items() if var in given})
        return inverse_of(self.ours, ranges, facts, all_of(place.guards), place.opaque).at(self.theirs)


def links(write: CheckedAccess, other: CheckedAccess) -> Iterator[Link]:
    """The likelier first."""
    if write.place.entry is not None and (iterators := iterators_for(write, other)):
        ours = tuple(map(write.place.resolve, iterators))
        yield Link(write, ours, tuple(map(other.place.resolve, iterators.values())))
    pairs = zip(write.indices, other.indices, strict=True)
    static = [(a, b) for a, b in pairs if write.place.is_static(a) and other.place.is_static(b)]
    yield Link(write, tuple(a for a, _ in static), tuple(b for _, b in static))


def agreeing(
    write: CheckedAccess,
    other: CheckedAccess,
    wanted: Mapping[Var, Expr],
    given: Collection[Var],
    facts: Facts,
) -> set[Var]:
    """The loops of `write` that must have their `wanted` value when it touches the element of `other`.

    Both are taken to be in the same iteration of the loops `given`, and `facts` hold at `other`.
    """
    found: set[Var] = set()
    for link in links(write, other):
        for fixed in dict.fromkeys(((), tuple(given))):
            solved = link.solve(fixed)
            found |= {v for v in wanted.keys() - found if v in solved and facts.equal(solved[v], wanted[v])}
            if len(found) == len(wanted):
                return found
    return found
